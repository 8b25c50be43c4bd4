"""Fine-tune a Hugging Face language model on a text file, by default Python's reference manual.

pip install transformers
horosignrun -np 2 python examples/finetune.py [--text FILE] [--save FOLDER]
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import common
import horosign as hs
import language_model

RATES = {"signadamw": 4e-4, "lion": 1e-4, "signum": 1e-4, "adamw": 2e-4}
RATES |= {"signmuon": 2e-4, "muon": 2e-4}


def download(name: str) -> tuple[Any, Any]:
    """The tokenizer and the model. The model comes with dropout off, and stays so."""
    try:
        import transformers
    except ImportError as error:
        common.fail(f"{error}; run: pip install transformers")
    transformers.utils.logging.disable_progress_bar()
    try:
        return (
            transformers.AutoTokenizer.from_pretrained(name),
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        )
    except (OSError, ValueError) as error:
        common.fail(f"cannot load the model {name}: {error}")


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    batch = batch.to(next(model.parameters()).device)
    logits = model(batch[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def main() -> None:
    parser = common.flags(__doc__, RATES, "signadamw", steps=20, batch_size=2)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--held-out", type=common.count, default=24, help="windows to score (default: %(default)s)")
    add("--save", type=Path, metavar="FOLDER", help="where rank 0 puts the tuned model")
    args = common.start(parser)
    texts = language_model.split(args.text)
    tokenizer, model = download(args.model)
    train, held_out = (
        language_model.windows(tokenizer.encode(text, verbose=False), args.text) for text in texts
    )
    stride = max(language_model.CONTEXT, len(held_out) // args.held_out)
    held_out = held_out[::stride][: args.held_out]

    model.to(args.device)
    optimizer = common.distribute(model, args.optimizer, args.lr, args.schedule)
    before = common.mean_over(held_out, lambda batch: loss_of(model, batch), batch_size=4)
    for _ in common.train(model, optimizer, loss_of, train, args):
        pass
    after = common.mean_over(held_out, lambda batch: loss_of(model, batch), batch_size=4)

    if args.save and hs.rank() == 0:
        args.save.mkdir(parents=True, exist_ok=True)
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    common.finish(args, model, f"held-out loss from {before:.3f} to {after:.3f} nats per token")


if __name__ == "__main__":
    main()
