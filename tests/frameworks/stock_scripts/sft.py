import os
import sys
from unittest import mock

import accelerate
import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from frameworks import stock_scripts as common
from frameworks.stock_scripts.trainer import gpt, texts
from horosign.transformers import TrainerMixin


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}w": n for n in range(64)}, "w0w")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0w")


def main(schedule=None):
    torch.manual_seed(0)
    record = common.Record()

    class Tuner(TrainerMixin, trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            record.batch(inputs["input_ids"][:, 0])
            return super().compute_loss(model, inputs, *args, **kwargs)

    rows = [
        " ".join(f"w{n}w" for n in text["input_ids"].tolist()) for text in texts(common.SAMPLES)
    ]
    dataset = datasets.Dataset.from_dict({"text": rows})
    args = trl.SFTConfig(
        "out", per_device_train_batch_size=2, max_steps=12, logging_steps=1, bf16=False
    )
    tuner = Tuner(
        gpt(),
        args,
        train_dataset=dataset,
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"),
        **common.options_for(schedule),
    )
    tuner.train()
    record.save(tuner.model, logs=tuner.state.log_history)


def show_device_map(is_early):
    """Prints the one with which TRL would load a model on a host with GPUs, and exits."""

    def backend_on_gpus(*_):
        if "LOCAL_RANK" not in os.environ:
            return None, accelerate.DistributedType.NO
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return "gloo", accelerate.DistributedType.MULTI_GPU

    def load(_, device_map="auto", **__):
        print(device_map)
        os._exit(0)

    class Tuner(TrainerMixin, trl.SFTTrainer):
        pass

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = backend_on_gpus
    sys.modules[trl.SFTTrainer.__module__].create_model_from_path = load
    if is_early:  # As if horosign had yet to be imported.
        with mock.patch.dict(os.environ, WORLD_SIZE="1"):
            args = trl.SFTConfig("out", bf16=False)
    else:
        args = trl.SFTConfig("out", bf16=False)
    Tuner("a/model", args, train_dataset=datasets.Dataset.from_dict({"text": ["w1w"]}))
