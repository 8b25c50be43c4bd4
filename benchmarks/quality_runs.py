"""The settings of the training-quality studies, and their file of finished runs."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

RESULTS = Path(__file__).parent.parent / "build" / "quality.jsonl"
BAD_VOTERS = RESULTS.with_name("bad_voters.json")
SEARCH_RANKS = 4
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Task:
    name: str
    steps: int
    batch_size: int  # Of all ranks together, so that every job sees the same samples.
    evaluations: int = 8
    repeats: bool = True  # Whether a sample may be drawn twice.


TRANSFORMER = Task("Transformer", steps=640, batch_size=32, evaluations=1, repeats=False)
LANGUAGE_MODEL = Task("Language model", steps=400, batch_size=32)
FASHION_MNIST = Task("Fashion-MNIST", steps=240, batch_size=256)


@dataclass(frozen=True)
class Contender:
    optimizer: str
    local: int = 0  # The steps of a round, with the rest of hs.Local's arguments.
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    bits: int = 1
    exchange: Literal["auto", "sharded"] = "auto"


RULES = [Contender(name) for name in ("adamw", "sgd", "signadamw", "signum", "lion", "signsgd")]


@dataclass(frozen=True)
class Tuning:
    lr: float
    warm_up: float = 0.1  # As a share of the run.
    clip: float | None = None


def other_rates(tuning: Tuning) -> list[Tuning]:
    return [replace(tuning, lr=tuning.lr * factor) for factor in (0.5, 2)]


def others_of_each(tuning: Tuning) -> list[Tuning]:
    """With the warm-up and the clipping changed too, one at a time."""
    warm_ups = [replace(tuning, warm_up=tuning.warm_up * factor) for factor in (2, 0.5)]
    return [replace(tuning, clip=None if tuning.clip else 1.0), *warm_ups, *other_rates(tuning)]


@dataclass(frozen=True)
class Entrant:
    contender: Contender
    start: Tuning  # Of its search.
    neighbours: Callable[[Tuning], list[Tuning]] = other_rates
    seeds: tuple[int, ...] = SEEDS
    other_ranks: tuple[int, ...] = ()  # Dense steps are the same sums on any number.


DENSE_ADAMW, DENSE_MUON = Contender("adamw"), Contender("muon")
_ROUNDS, _SIZES = Contender("muon", 16, 0.8, 0.6), (2, 8, 16)
RECIPES = [
    Entrant(DENSE_ADAMW, Tuning(8e-3, 0.2, 1.0), others_of_each),
    Entrant(DENSE_MUON, Tuning(8e-3)),
    Entrant(Contender("signmuon"), Tuning(8e-3), other_ranks=_SIZES),
    Entrant(replace(_ROUNDS, bits=32), Tuning(8e-3)),
    Entrant(_ROUNDS, Tuning(8e-3), other_ranks=_SIZES),
    Entrant(replace(_ROUNDS, exchange="sharded"), Tuning(8e-3), lambda _: []),
    Entrant(Contender("adamw", 16), Tuning(8e-3, 0.2, 1.0), seeds=SEEDS[:1]),
    Entrant(Contender("muon", 44, 1.1, 0.4, exchange="sharded"), Tuning(8e-3), seeds=SEEDS[:1]),
]


@dataclass(frozen=True)
class Run:
    task: Task
    contender: Contender
    tuning: Tuning
    ranks: int
    seed: int
    # The three lists have one entry for each evaluation.
    steps: list[int]
    losses: list[float]
    bytes_sent: list[float]  # Mean of the ranks, control messages included.
    fp32_bytes: float = math.nan  # What averaging needs for the gradients alone.
    accuracy: float | None = None

    @property
    def loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


def _parsed(row: dict[str, Any]) -> Run:
    for key, kind in (("task", Task), ("contender", Contender), ("tuning", Tuning)):
        row[key] = kind(**row[key])
    return Run(**row)


def read() -> list[Run]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return [_parsed(json.loads(line)) for line in lines]


def append(run: Run) -> None:
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("a") as file:
        print(json.dumps(asdict(run)), file=file)


def select(runs: list[Run], **wanted: object) -> list[Run]:
    return [run for run in runs if all(getattr(run, key) == wanted[key] for key in wanted)]


def searched(runs: list[Run], task: Task, contender: Contender) -> list[Run]:
    """The runs of one search, best first."""
    found = select(runs, task=task, contender=contender, ranks=SEARCH_RANKS, seed=SEEDS[0])
    return sorted(found, key=lambda run: run.loss)
