"""One site of a swarm that tunes a LoRA adapter with TRL, by default on Python's reference manual.

pip install ".[swarm,transformers]" trl peft
python examples/swarm_lora.py s3://our-bucket/run-1    # on each machine, whenever it is free
"""

import argparse
from pathlib import Path

import peft
import torch
import trl

import common
import horosign as hs
import language_model
from sft_lora import Tuner, paragraphs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("url", nargs="?", help="of the run: a bucket or a folder (default: train alone)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--paragraphs", type=common.count, default=640, help="at most (default: %(default)s)")
    add("--epochs", type=float, default=1, help="of all sites together (default: %(default)s)")
    add("--lr", type=float, default=1.2e-2, help="peak learning rate (default: %(default)s)")
    add("--batch-size", type=common.count, default=2, help="on this site (default: %(default)s)")
    add("--name", help="of this site (default: the host's)")
    add("--out", default="swarm_lora", metavar="FOLDER", help="for checkpoints and the adapter")
    flags = parser.parse_args()
    train, held_out = language_model.split(flags.text)

    config = trl.SFTConfig(
        flags.out,
        num_train_epochs=flags.epochs,
        max_length=32,
        per_device_train_batch_size=flags.batch_size,
        learning_rate=flags.lr,
        warmup_steps=0.1,
        logging_steps=16,
        save_steps=16,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
    )
    # Without a swarm, op keeps AdamW, which would otherwise become SignAdamW.
    how = {"schedule": hs.Swarm(flags.url, name=flags.name)} if flags.url else {"op": hs.Average}
    tuner = Tuner(
        flags.model,
        config,
        train_dataset=paragraphs(train, flags.paragraphs),
        eval_dataset=paragraphs(held_out, 96),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        **how,
    )
    tuner.train()
    tuner.save_model()
    common.say(f"held-out loss {tuner.evaluate()['eval_loss']:.4f}; the adapter is in {flags.out}")


if __name__ == "__main__":
    main()
