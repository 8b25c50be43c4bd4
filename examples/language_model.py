"""Train a small byte-level transformer, by default on Python's own reference manual.

horosignrun -np 2 python examples/language_model.py [--text FILE]
"""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import common
import horosign as hs

CONTEXT, HEADS = 64, 4
RATES = {
    "signmuon": 8e-3,
    "muon": 1.6e-2,
    "signadamw": 1.6e-2,
    "lion": 4e-3,
    "signum": 4e-3,
    "signsgd": 8e-3,
    "adamw": 1.6e-2,
    "sgd": 0.4,
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    bias: torch.Tensor

    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        # Attention fades with distance, at another rate in each head, and never looks ahead.
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        bias = -distance / 3.0 ** torch.arange(HEADS).view(1, HEADS, 1, 1)
        self.register_buffer("bias", bias.masked_fill(distance < 0, -torch.inf), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, length = self.embedding(tokens), tokens.shape[1]
        for block in self.blocks:
            x = block(x, self.bias[..., :length, :length])
        logits: torch.Tensor = self.head(x)
        return logits


def split(path: Path | None) -> tuple[str, str]:
    """The text to train on, and every tenth paragraph held out."""
    text = common.read_text(path) if path else "\n\n".join(topics.values())
    if not text.strip():
        common.fail(f"{path} is empty; pass a file with text in it")
    # Without repeats, which would put held-out paragraphs among those trained on.
    pieces = list(dict.fromkeys(re.split(r"\n\s*\n", text.strip())))
    gap = "\n\n"
    if len(pieces) < 10:  # Text without blank lines has a paragraph on each line.
        pieces, gap = list(dict.fromkeys(text.strip().split("\n"))), "\n"
    if len(pieces) < 10:
        common.fail(f"{path} is too short: holding out a tenth takes 10 different lines or more")
    held_out = gap.join(pieces[9::10])
    del pieces[9::10]
    return gap.join(pieces), held_out


def windows(tokens: list[int], path: Path | None) -> torch.Tensor:
    """Every stretch of CONTEXT tokens, with the token that follows it."""
    if len(tokens) <= CONTEXT:
        common.fail(
            f"{path} is too short: its training and held-out parts need {CONTEXT + 1} tokens each, "
            f"and one has {len(tokens)}"
        )
    return torch.tensor(tokens).unfold(0, CONTEXT + 1, 1)


def load(path: Path | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    train, held_out = (windows(list(text.encode()), path) for text in split(path))
    return train, held_out[::CONTEXT]


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def sample(model: nn.Module, tokens: torch.Tensor) -> str:
    for _ in range(300):
        odds = (model(tokens[None, -CONTEXT:])[0, -1] / 0.6).softmax(0).nan_to_num(1)
        tokens = torch.cat([tokens, torch.multinomial(odds, 1)])
    text = bytes(tokens.tolist()).decode(errors="replace")
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)  # A terminal would obey these.


def main() -> None:
    parser = common.flags(__doc__, RATES, "signadamw", steps=2500, batch_size=16)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    args = common.start(parser)
    train, held_out = load(args.text)
    model = Transformer().to(args.device)

    optimizer = common.build(args.optimizer, model, args.lr)
    optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=args.schedule)
    hs.broadcast_parameters(model.state_dict(), root_rank=0)
    schedule = common.schedule(optimizer, args.steps)

    generator = torch.Generator().manual_seed(args.seed)
    for _ in common.progress(args.steps):
        batch = train[common.draw(len(train), args.batch_size, generator)].to(args.device)
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        schedule.step()
    optimizer.flush()  # Only under --local is anything outstanding.

    if hs.rank() == 0:
        print(sample(model, held_out[0, :16].to(args.device)), end="\n\n")
    loss = common.mean_over(held_out, lambda batch: loss_of(model, batch.to(args.device)))
    common.finish(args, model, f"held-out loss {loss:.3f} nats per byte")


if __name__ == "__main__":
    main()
