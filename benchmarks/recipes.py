"""The catalogue: what a recipe is, and those that each study starts from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

# The ways in which ranks keep together, by their names in tables and stored runs.
ALONE, FP32, FP16, POWER_SGD = "no communication", "DDP fp32", "DDP fp16", "DDP PowerSGD"
AVERAGER, DILOCO = "PeriodicModelAverager", "torchft's streaming DiLoCo"
DENSE, VOTE, LOCAL = "horosign's averaging", "horosign's vote", "horosign's Local"
DELAYED, ASYNC, SWARM = "horosign's Delayed", "horosign's Async", "horosign's Swarm"

FRAGMENTS = 8  # Of the model, which DiLoCo sends one after another.
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Recipe:
    """Stored runs hold these fields, so a new one needs a default that changes nothing."""

    way: str
    optimizer: str  # Of examples/common.py.
    lr: float = 8e-3
    warm_up: float = 0.1  # As a share of the run.
    clip: float | None = None
    size: int = 0  # The steps of a round. Under Swarm, the fewest.
    outer: tuple[float, float] = (1.0, 0.0)  # A rate, and Nesterov's momentum.
    mix: float = 0.0  # The share of its own weights that a DiLoCo rank keeps at a sync.
    windows: tuple[int, ...] = ()  # Each rank's batch, unless they share the task's evenly.
    # The arguments of that name of horosign's optimizer and schedules.
    delay: int = 1
    bits: int = 1
    exchange: Literal["auto", "sharded"] = "auto"
    voters: Literal["ranks", "hosts"] = "ranks"
    local_update: bool = True
    quorum_of_all: bool = False

    @property
    def has_muon(self) -> bool:
        return "muon" in self.optimizer

    @property
    def contender(self) -> str:
        return f"{self.way}, {'Muon' if self.has_muon else 'AdamW'}"

    @property
    def tuning(self) -> str:
        """For a table."""
        words = [f"rate {self.lr:g}"]
        words += [f"rounds of {self.size}"] * bool(self.size)
        words += [f"delay {self.delay}"] * (self.way == LOCAL)
        words += ["outer step {:g}, {:g}".format(*self.outer)] * (self.outer != (1, 0))
        words += [f"mix {self.mix:g}"] * bool(self.mix)
        words += [f"batches of {'+'.join(map(str, self.windows))}"] * (len(self.windows) > 1)
        return ", ".join(words)

    @property
    def period(self) -> int:
        """The steps that a run's length is a multiple of, so that DiLoCo ends with a sync."""
        return self.size // FRAGMENTS if self.way == DILOCO else 1


def synchronous(optimizer: str, lr: float) -> Recipe:
    return Recipe(DENSE if optimizer in ("adamw", "muon", "sgd") else VOTE, optimizer, lr)


def other_rates(recipe: Recipe) -> list[Recipe]:
    return [replace(recipe, lr=recipe.lr * factor) for factor in (0.5, 2)]


def nearer_rates(recipe: Recipe) -> list[Recipe]:
    """In steps half as large, for a study whose runs are cheap."""
    return [replace(recipe, lr=float(f"{recipe.lr * 2**power:.2g}")) for power in (0.5, -0.5)]


def others_of_each(recipe: Recipe) -> list[Recipe]:
    """With the warm-up and the clipping changed too, one at a time."""
    warm_ups = [replace(recipe, warm_up=recipe.warm_up * factor) for factor in (2, 0.5)]
    return [replace(recipe, clip=None if recipe.clip else 1.0), *warm_ups, *other_rates(recipe)]


class Entrant(NamedTuple):
    """In a study of the loss after a fixed number of steps."""

    start: Recipe  # Of its search.
    neighbours: Callable[[Recipe], list[Recipe]] = other_rates
    seeds: Sequence[int] = SEEDS
    on_other_ranks: bool = False  # Dense steps need none: they are the same sums on any number.


ADAMW, MUON = Recipe(DENSE, "adamw", warm_up=0.2, clip=1.0), Recipe(DENSE, "muon")
MUON_LOCAL = Recipe(LOCAL, "muon", size=16, outer=(0.8, 0.6))
RULES = ["adamw", "sgd", "signadamw", "signum", "lion", "signsgd"]
QUALITY = [
    Entrant(ADAMW, others_of_each),
    Entrant(MUON),
    Entrant(Recipe(VOTE, "signmuon"), on_other_ranks=True),
    Entrant(replace(MUON_LOCAL, bits=32)),
    Entrant(MUON_LOCAL, on_other_ranks=True),
    Entrant(replace(MUON_LOCAL, exchange="sharded"), lambda _: []),
    Entrant(replace(ADAMW, way=LOCAL, size=16), seeds=SEEDS[:1]),
    Entrant(Recipe(LOCAL, "muon", size=44, outer=(1.1, 0.4), exchange="sharded"), seeds=SEEDS[:1]),
]

# Each synchronous one comes before the schedules that are compared with it.
SCHEDULES = {
    "Signum": Recipe(VOTE, "signum"),
    "Signum, Async": Recipe(ASYNC, "signum"),
    "Signum, Async, quorum of all": Recipe(ASYNC, "signum", quorum_of_all=True),
    "Signum, Async, no local step": Recipe(ASYNC, "signum", local_update=False),
    "SignAdamW": Recipe(VOTE, "signadamw"),
    "SignAdamW, Delayed": Recipe(DELAYED, "signadamw"),
    "SignAdamW, Delayed, no local step": Recipe(DELAYED, "signadamw", local_update=False),
}


class Racer(NamedTuple):
    """In a race to a fixed loss."""

    start: Recipe
    steps: int  # A first guess.
    changes: Sequence[dict[str, Any]] = ()  # Tried after the rate. Each is kept if it is better.
    # Of the best tuning. They change the time of a step, so the race chooses among them.
    variants: Sequence[dict[str, Any]] = ()
    rates: Callable[[Recipe], list[Recipe]] = other_rates


DDP_ADAMW = replace(ADAMW, way=FP32)  # As the quality study has tuned it.
