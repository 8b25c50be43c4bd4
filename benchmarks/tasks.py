"""What is trained: a model, its data and its batches."""

import functools
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import common
import fashion_mnist
import horosign as hs
import language_model
from benchmarks import sized

HELD_OUT_WINDOWS = sized(2048, quick=128)


@dataclass(frozen=True)
class Task:
    name: str  # By which stored runs know it.
    model: Callable[[], torch.nn.Module]
    load: Callable[[], tuple[torch.Tensor, torch.Tensor]]  # Training and held-out samples.
    loss_of: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]
    steps: int
    batch_size: int  # Of all ranks together, so that every job sees the same samples.
    evaluations: int = 1  # Each follows a flush.
    repeats: bool = True  # Whether a sample may be drawn twice in one pass over the data.

    def batches(self, seed: int, shares: Sequence[int] = ()) -> Iterator[torch.Tensor]:
        """This rank's, without end. `shares` has each rank's samples, in place of `batch_size`."""
        if not shares and self.batch_size % hs.size():
            common.fail(f"{hs.size()} ranks cannot share a batch of {self.batch_size} evenly")
        shares = shares or [self.batch_size // hs.size()] * hs.size()
        first, share, total = sum(shares[: hs.rank()]), shares[hs.rank()], sum(shares)
        train, generator = self.load()[0], torch.Generator().manual_seed(seed)
        order = torch.empty(0, dtype=torch.int64)
        while True:
            if self.repeats:
                yield train[
                    torch.randint(len(train), (total,), generator=generator)[first:][:share]
                ]
                continue
            if len(order) < total:
                order = torch.cat([order, torch.randperm(len(train), generator=generator)])
            yield train[order[first:][:share]]
            order = order[total:]

    def held_out_loss(self, model: torch.nn.Module) -> float:
        return common.mean_over(self.load()[1], functools.partial(self.loss_of, model))


@functools.cache
def python_source() -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct windows that do not overlap, with those of every tenth module held out."""
    length, is_held_out = language_model.CONTEXT + 1, dict[bytes, bool]()
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for number, text in enumerate(map(Path.read_bytes, modules)):
        for end in range(length, len(text) + 1, length):
            is_held_out.setdefault(text[end - length : end], number % 10 == 9)
    train, held_out = (
        torch.tensor([list(window) for window, held in is_held_out.items() if held == wanted])
        for wanted in (False, True)
    )
    return train, held_out[:: len(held_out) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS]


_WIDER = functools.partial(language_model.Transformer, width=128, layers=4)
_MANUAL = language_model.Transformer, functools.cache(language_model.load), language_model.loss_of
_CLOTHES = fashion_mnist.Classifier, functools.cache(fashion_mnist.load), fashion_mnist.loss_of

TRANSFORMER = Task(
    "Transformer", _WIDER, python_source, language_model.loss_of, 640, 32, repeats=False
)
# Its batch is that of one site. Four sites' steps take a small part of two cores.
SMALL = replace(
    TRANSFORMER,
    name="Small transformer",
    model=language_model.Transformer,
    steps=800,
    batch_size=4,
)
LANGUAGE_MODEL = Task("Language model", *_MANUAL, steps=400, batch_size=32, evaluations=8)
UNFLUSHED = replace(LANGUAGE_MODEL, name="Language model, with one flush", evaluations=1)
FASHION_MNIST = Task("Fashion-MNIST", *_CLOTHES, steps=240, batch_size=256, evaluations=8)
TASKS = {task.name: task for task in (TRANSFORMER, SMALL, LANGUAGE_MODEL, UNFLUSHED, FASHION_MNIST)}
