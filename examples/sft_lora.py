"""TRL's SFTTrainer tunes a LoRA adapter on a text file, by default Python's reference manual.

pip install "horosign[transformers]" trl peft
torchrun --nproc-per-node 2 examples/sft_lora.py [--text FILE]
"""

import argparse
from pathlib import Path

import datasets
import peft
import torch
import trl

import common
import horosign as hs
import language_model
from horosign.transformers import TrainerMixin


class Tuner(TrainerMixin, trl.SFTTrainer):  # The one change.
    pass


def paragraphs(text: str, most: int | None = None) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"text": text.split("\n\n")[:most]})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--steps", type=common.count, default=32, help="(default: %(default)s)")
    add("--local", type=common.count, metavar="STEPS", help="exchange once in so many steps")
    add("--out", default="sft_lora", metavar="FOLDER", help="for checkpoints and the adapter")
    add("--resume", action="store_true", help="from the last checkpoint in --out")
    flags = parser.parse_args()
    train, held_out = language_model.split(flags.text)

    config = trl.SFTConfig(
        flags.out,
        max_steps=flags.steps,
        max_length=64,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=8,
        save_steps=16,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
    )
    tuner = Tuner(
        flags.model,
        config,
        train_dataset=paragraphs(train),
        eval_dataset=paragraphs(held_out, 32),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        schedule=hs.Local(flags.local) if flags.local else None,
    )
    before = tuner.evaluate()["eval_loss"]
    tuner.train(resume_from_checkpoint=flags.resume or None)
    after = tuner.evaluate()["eval_loss"]
    tuner.save_model()
    megabytes = hs.comm_stats().bytes_sent / 1e6
    common.say(f"held-out loss from {before:.3f} to {after:.3f}, with {megabytes:.2f} MB sent")


if __name__ == "__main__":
    main()
