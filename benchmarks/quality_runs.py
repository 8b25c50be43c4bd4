"""The settings of the training-quality study, and its file of finished runs."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build" / "quality.jsonl"
BAD_VOTERS = RESULTS.with_name("bad_voters.json")
SEARCH_RANKS = 4
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Task:
    name: str
    steps: int
    batch_size: int  # Of all ranks together, so that every job sees the same samples.


LANGUAGE_MODEL = Task("Language model", steps=400, batch_size=32)
FASHION_MNIST = Task("Fashion-MNIST", steps=240, batch_size=256)


@dataclass(frozen=True)
class Run:
    task: Task
    optimizer: str
    ranks: int
    lr: float
    seed: int
    # The three lists have one entry for each evaluation.
    steps: list[int]
    losses: list[float]
    bytes_sent: list[float]  # Mean of the ranks, control messages included.
    accuracy: float | None

    @property
    def loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


def read() -> list[Run]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return [Run(**{**row, "task": Task(**row["task"])}) for row in map(json.loads, lines)]


def append(run: Run) -> None:
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("a") as file:
        print(json.dumps(asdict(run)), file=file)


def select(runs: list[Run], **wanted: object) -> list[Run]:
    return [run for run in runs if all(getattr(run, key) == wanted[key] for key in wanted)]


def searched(runs: list[Run], task: Task, optimizer: str) -> list[Run]:
    """The runs of one learning-rate search, best first."""
    found = select(runs, task=task, optimizer=optimizer, ranks=SEARCH_RANKS, seed=SEEDS[0])
    return sorted(found, key=lambda run: run.loss)
