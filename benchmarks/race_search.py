"""Search for each contender's fewest steps to the loss at which dense AdamW ends.

Runs that race_runs.jsonl already holds are not repeated.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import common
import horosign as hs
from harness import run_ranks, start_gloo
from quality_runs import TRANSFORMER
from race_entrants import (
    AVERAGER,
    DILOCO,
    FP32,
    LOCAL,
    POWER_SGD,
    VOTE,
    Setting,
    Training,
    held_out_loss,
)
from support import namespaces

RUNS = Path(__file__).with_name("race_runs.jsonl")
DENSE_ADAMW = Setting(FP32, "adamw", 8e-3, 0.2, 1.0)  # As `make quality` has tuned it.
SLOPE = 0.15  # The loss falls by about this much when a run is e times as long.
NEAR = 0.08  # A run has settled its setting if it was within this share of the steps needed.
MOST_STEPS = 2400


@dataclass(frozen=True)
class Run:
    hosts: int
    setting: Setting
    steps: int
    loss: float


@dataclass(frozen=True)
class Entrant:
    start: Setting
    steps: int  # A first guess.
    changes: Sequence[dict[str, Any]] = ()  # Each is kept if it is better.
    sizes: Sequence[int] = ()  # Others to offer with the best tuning. Each link picks its own.
    sizes_on_four: Sequence[int] = ()  # To run on four hosts too.


_ADAMW, _MUON = replace(DENSE_ADAMW, lr=4e-3), Setting(FP32, "muon", 1.6e-2)
_LONGER = {"size": 8, "lr": 8e-3, "outer": (1.0, 0.4)}
ENTRANTS = [
    Entrant(_MUON, 400),
    Entrant(
        replace(_MUON, way=LOCAL, size=4),
        400,
        [{"outer": (0.8, 0.6)}, {"delay": 1}, {"size": 8, "outer": (1.0, 0.4)}, _LONGER],
        [8],
        [8],
    ),
    Entrant(
        replace(_MUON, way=DILOCO, size=64, outer=(1.0, 0.4), mix=0.5),
        560,
        [{"mix": 0.0}, {"outer": (1.0, 0.0)}, {"outer": (1.0, 0.7)}],
        [16, 88],
        [96],
    ),
    Entrant(
        replace(_ADAMW, way=DILOCO, lr=8e-3, size=80, outer=(1.0, 0.4), mix=0.5),
        1000,
        [{"mix": 0.0}, {"outer": (1.0, 0.0)}, {"outer": (1.0, 0.7)}],
        [16, 104],
        [112],
    ),
    Entrant(replace(_MUON, way=VOTE, optimizer="signmuon"), 400, sizes_on_four=[0]),
    Entrant(replace(_ADAMW, way=LOCAL, lr=8e-3, size=4), 700),
    Entrant(replace(_MUON, way=AVERAGER, lr=8e-3, size=128), 600, sizes=[16]),
    Entrant(replace(_ADAMW, way=AVERAGER, size=256), 1100, sizes=[16]),
    Entrant(replace(_MUON, way=POWER_SGD, lr=8e-3, size=4), 800),
    Entrant(replace(_ADAMW, way=POWER_SGD, size=4), 900),
]


class Runs:
    def __init__(self) -> None:
        self.all: list[Run] = []
        for line in RUNS.read_text().splitlines() if RUNS.exists() else ():
            row = json.loads(line)
            row["setting"]["outer"] = tuple(row["setting"]["outer"])
            self.all.append(Run(**row | {"setting": Setting(**row["setting"])}))

    @property
    def target(self) -> float:
        return next(run.loss for run in self.all if run.setting == DENSE_ADAMW)

    def needed(self, run: Run) -> float:
        """The steps that its setting needs, by the slope."""
        return run.steps * math.exp(min((run.loss - self.target) / SLOPE, 10))

    def is_settled(self, run: Run) -> bool:
        return abs(self.needed(run) / run.steps - 1) <= NEAR

    def nearest(self, hosts: int, setting: Setting) -> Run | None:
        own = (run for run in self.all if (run.hosts, run.setting) == (hosts, setting))
        return min(own, key=lambda run: abs(run.loss - self.target), default=None)

    def best(self, hosts: int) -> Iterator[Run]:
        """For each contender, size and delay, its settled run that needs the fewest steps."""
        kinds: dict[object, list[Run]] = {}
        for run in self.all:
            if run is self.nearest(hosts, own := run.setting) and self.is_settled(run):
                kinds.setdefault((own.contender, own.size, own.delay), []).append(run)
        return (min(own, key=self.needed) for own in kinds.values())


class Search(Runs):
    """Every rank of a job takes part."""

    def train(self, setting: Setting, steps: float) -> Run:
        steps = setting.whole(min(steps, MOST_STEPS))
        with Training(setting, steps) as training:
            for _ in range(steps):
                training.step()
            training.finish()
            loss = held_out_loss(training.model)
        self.all.append(run := Run(hs.size(), setting, steps, round(min(99, loss), 4)))
        if hs.rank() == 0:
            with RUNS.open("a") as file:
                print(json.dumps(asdict(run)), file=file)
        return run

    def tried(self, setting: Setting, steps: float) -> Run:
        return self.nearest(hs.size(), setting) or self.train(setting, steps)

    def settled(self, setting: Setting, steps: float) -> Run:
        run = self.tried(setting, steps)
        while not self.is_settled(run) and run.steps < MOST_STEPS * (1 - NEAR):
            run = self.train(setting, self.needed(run))
        return run

    def better(self, best: Run, **changes: Any) -> Run:
        other = self.tried(replace(best.setting, **changes), self.needed(best))
        return min(best, other, key=self.needed)

    def tune(self, entrant: Entrant) -> None:
        best = first = self.tried(entrant.start, entrant.steps)
        for factor in (2, 0.5):
            while (other := self.better(best, lr=best.setting.lr * factor)) is not best:
                best = other
            if best is not first:
                break
        for change in entrant.changes:
            best = self.better(best, **change)
        best = self.settled(best.setting, best.steps)
        for size in entrant.sizes:
            self.settled(
                replace(best.setting, size=size), self.needed(best) * size_factor(best, size)
            )

    def carry_over(self, entrant: Entrant) -> None:
        """To more hosts, with the tuning that two have found for the nearest size."""
        own = [run for run in self.best(2) if run.setting.contender == entrant.start.contender]
        for size in entrant.sizes_on_four if own else ():
            near = min(own, key=lambda run: abs(run.setting.size - size))
            self.settled(replace(near.setting, size=size), self.needed(near) * (1 + size**0.5 / 30))


def size_factor(run: Run, size: int) -> float:
    """A guess at how many more steps a longer round needs."""
    return float((size / run.setting.size) ** 0.08)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        hs.init()
        start_gloo()
        search = Search()
        hs.barrier()  # All have read the file.
        if hs.size() == 2:
            search.tried(DENSE_ADAMW, TRANSFORMER.steps)
        (search.tune if hs.size() == 2 else search.carry_over)(ENTRANTS[int(sys.argv[2])])
    elif why_not := namespaces.unavailable():
        common.fail(f"the search {why_not}")
    else:
        for count in (2, 4):
            with namespaces.cluster(count) as hosts:
                for number, entrant in enumerate(ENTRANTS):
                    print(f"{count} hosts: {entrant.start.contender}", flush=True)
                    run_ranks(__file__, hosts, str(number))
