"""What the examples share: flags, the choice of optimizer, the schedule and the last line."""

import argparse
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

import horosign as hs

# The first five vote. DistributedOptimizer averages the gradients of the last three in fp32.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "signmuon": hs.optim.SignMuon,
    "signadamw": hs.optim.SignAdamW,
    "lion": hs.optim.Lion,
    "signum": hs.optim.Signum,
    "signsgd": hs.optim.SignSGD,
    "muon": hs.optim.Muon,
    "adamw": functools.partial(torch.optim.AdamW, betas=(0.9, 0.99), fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; pass 1 or more")
    return int(text)


def flags(
    about: str, rates: dict[str, float], optimizer: str, steps: int, batch_size: int
) -> argparse.ArgumentParser:
    """The flags of every example. `rates` has a learning rate for each optimizer on offer."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--optimizer", choices=rates, default=optimizer, help="default: %(default)s")
    add("--lr", type=float, help="peak learning rate (default: one that suits the optimizer)")
    # torchrun can take --local for an abbreviation of its own flags, even after the script's name.
    local = "--local", "--local-steps"
    add(*local, type=count, metavar="STEPS", help="exchange each weight once in so many steps")
    add("--outer-lr", type=float, default=1.0, help="under --local (default: %(default)s)")
    add("--outer-momentum", type=float, default=0.0, help="under --local (default: %(default)s)")
    add("--bits", type=int, choices=(1, 32), default=1, help="under --local (default: %(default)s)")
    add("--steps", type=count, default=steps, help="default: %(default)s")
    add("--batch-size", type=count, default=batch_size, help="per rank (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    add("--seed", type=int, default=0, help="of weights and batches (default: %(default)s)")
    add("--comm-info", action="store_true", help="report where bytes and time went")
    parser.set_defaults(rates=rates)
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Read the flags, join the job and take a device."""
    args = parser.parse_args()
    args.lr = args.rates[args.optimizer] if args.lr is None else args.lr
    outer = args.outer_lr, args.outer_momentum
    if not args.local and (*outer, args.bits) != (1, 0, 1):
        parser.error("--outer-lr, --outer-momentum and --bits need --local")
    try:
        args.schedule = args.local and hs.Local(args.local, *outer, bits=args.bits)
    except ValueError as error:
        parser.error(str(error))
    hs.init()
    if args.device == "cuda":
        if not torch.cuda.is_available():
            fail("torch finds no GPU on this host; pass --device cpu")
        torch.cuda.set_device(hs.local_rank() % torch.cuda.device_count())
    torch.manual_seed(args.seed)
    return args


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def say(text: str) -> None:
    if hs.rank() == 0:
        print(text, flush=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        fail(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8")


def draw(choices: int, batch_size: int, generator: torch.Generator) -> torch.Tensor:
    """This rank's share of a batch of random indices. Seed `generator` alike on all ranks."""
    return torch.randint(choices, (hs.size(), batch_size), generator=generator)[hs.rank()]


def schedule(
    optimizer: torch.optim.Optimizer, steps: int, warm_up: float = 0.1
) -> torch.optim.lr_scheduler.LambdaLR:
    """Up for a share of the run, then straight down: a sign step shrinks only if `lr` does."""
    rise, fall = warm_up * steps, (1 - warm_up) * steps
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / rise, (steps - step) / fall, 1)
    )


def progress(steps: int) -> Iterable[int]:
    """range(steps), with a bar on rank 0."""
    bar: Iterable[int] = tqdm(
        range(steps), disable=hs.rank() != 0, unit="step", mininterval=1, delay=1, ncols=80
    )
    return bar


def build(name: str, model: torch.nn.Module, lr: float, **options: object) -> torch.optim.Optimizer:
    """Muon takes the model itself, to tell its hidden layers from the rest."""
    return OPTIMIZERS[name](model if "muon" in name else model.parameters(), lr=lr, **options)


def distribute(
    model: torch.nn.Module,
    name: str,
    lr: float,
    schedule: hs.Local | None = None,
    **options: object,
) -> Any:
    """Start all ranks from rank 0's weights, and return an optimizer that keeps them together."""
    hs.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = build(name, model, lr, **options)
    return hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=schedule)


def train(
    model: torch.nn.Module,
    optimizer: Any,
    loss_of: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor],
    items: torch.Tensor,
    args: argparse.Namespace,
) -> Iterator[int]:
    """The loop that language_model.py spells out. It yields the number of steps done."""
    rates = schedule(optimizer, args.steps)
    generator = torch.Generator().manual_seed(args.seed)
    for step in progress(args.steps):
        optimizer.zero_grad()
        loss_of(model, items[draw(len(items), args.batch_size, generator)]).backward()
        optimizer.step()
        rates.step()
        yield step + 1
    optimizer.flush()


@torch.no_grad()
def mean_over(
    items: torch.Tensor, mean_of: Callable[[torch.Tensor], torch.Tensor], batch_size: int = 64
) -> float:
    """A mean over all `items`, of which each rank looks at its share."""
    batches = items.split(batch_size)[hs.rank() :: hs.size()]
    total = sum(mean_of(batch).item() * len(batch) for batch in batches)
    return float(hs.allreduce(torch.tensor(total, dtype=torch.float64), op=hs.Sum)) / len(items)


def finish(args: argparse.Namespace, model: torch.nn.Module, result: str) -> None:
    """Check that all ranks hold the same weights, and print the last line."""
    stats = hs.comm_stats()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())
    if len(set(hs.allgather_object(digest.hexdigest()))) > 1:
        fail("the ranks ended with different weights")
    if args.comm_info:
        say(stats.report(args.batch_size))
    if hs.size() == 1:
        say(f"{result}; one rank, so nothing was sent")
        return
    sent, dense = stats.bytes_sent - stats.setup_bytes_sent, stats.fp32_allreduce_bytes
    say(
        f"{result}; {hs.size()} replicas bit-identical; rank 0 sent {sent / 1e6:.2f} MB, "
        f"fp32 allreduce sends {dense / 1e6:.2f} MB ({dense / sent:.1f}x)"
    )
