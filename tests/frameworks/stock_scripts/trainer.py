import numpy as np
import torch
import transformers

import horosign as hs
import horosign.transformers
from frameworks import stock_scripts as common


def texts(count):
    """The first token of each is its number."""
    tokens = torch.randint(64, (count, 12), generator=torch.Generator().manual_seed(count))
    tokens[:, 0] = torch.arange(count)
    # Of unlike lengths, so that it matters how the ranks' tokens are counted.
    labels = tokens.masked_fill(torch.arange(12) > 4 + tokens[:, :1] % 7, -100)
    return [{"input_ids": own, "labels": label} for own, label in zip(tokens, labels, strict=True)]


def in_three_files(samples):
    import datasets

    return datasets.Dataset.from_list(samples).to_iterable_dataset(num_shards=3)


def gpt(dropout=0.1):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 144, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def main(
    stock=False,
    optimizer=None,
    schedule=None,
    resume=None,
    stream=False,
    seeds_differ=False,
    wrapped=False,
    dropout=0.1,
    lora=False,
    patience=None,
    averages=False,
    **arguments,
):
    torch.manual_seed(common.rank() * seeds_differ)
    model, record = gpt(dropout), common.Record()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    defaults = {
        "per_device_train_batch_size": common.BATCH,
        "per_device_eval_batch_size": common.BATCH,
        "gradient_accumulation_steps": common.ACCUMULATION,
        "max_steps": common.EPOCHS * common.STEPS_AN_EPOCH,
        "learning_rate": 0.002,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "logging_steps": 100,
    }
    if not hasattr(transformers.TrainingArguments, "activation_checkpointing"):  # Its older name.
        arguments["gradient_checkpointing"] = arguments.pop("activation_checkpointing", False)
    args = transformers.TrainingArguments("out", **defaults | arguments)

    class Watched(transformers.Trainer if stock else horosign.transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                record.batch(inputs["input_ids"][:, 0])
            return super().compute_loss(model, inputs, *args, **kwargs)

    def compute_metrics(found):
        record.evaluation(model)
        record["held_out"] = sorted(found.label_ids[:, 0].tolist())
        return {"worse": len(record["evaluated"]), "top": float(np.max(found.predictions))}

    wrap = {False: list, True: common.Stream, "files": in_three_files}[stream]
    trainer = Watched(
        model,
        args,
        train_dataset=wrap(texts(common.SAMPLES)),
        eval_dataset=wrap(texts(common.HELD_OUT)),
        compute_metrics=compute_metrics,
        optimizers=(optimizer and common.optimizer_for(optimizer, model, wrapped), None),
        callbacks=[transformers.EarlyStoppingCallback(patience)] if patience else None,
        **common.options_for(schedule) | ({"op": hs.Average} if averages else {}),
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model("out/final")
    kind = type(trainer.optimizer.optimizer).__name__
    record.save(model, logs=trainer.state.log_history, state=trainer.state, optimizer=kind)


if __name__ == "__main__":
    common.from_command_line(main)
