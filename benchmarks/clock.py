"""Whole runs on the clock, from the first step to the end of the last flush, and their table."""

import contextlib
import copy
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

import horosign as hs
from benchmarks import QUICK, RESULTS, training
from benchmarks.harness import Hosts, largest, run
from benchmarks.race_search import MOST_LENGTHS, RaceRuns
from benchmarks.recipes import Recipe
from benchmarks.report import Curve, print_table, spread
from benchmarks.runs import Trial
from benchmarks.store import Store
from benchmarks.tasks import TASKS

SNAPSHOTS = 8
_GATE_SECONDS = 300


class Gate(NamedTuple):
    """Jobs that start their clocks together, once none is still importing torch."""

    folder: str
    jobs: int

    def wait(self) -> None:
        os.close(tempfile.mkstemp(dir=self.folder)[0])
        deadline = time.monotonic() + _GATE_SECONDS
        while len(os.listdir(self.folder)) < self.jobs:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another job was not ready within {_GATE_SECONDS} s")
            time.sleep(0.005)


@dataclass(frozen=True)
class Conditions:
    pad: float = 0  # The seconds that a device takes for forward, backward and Muon.
    pauses: Mapping[int, float] = field(default_factory=dict)  # That ranks add to every step.
    away_seconds: float = 0  # The last of the first two ranks is frozen, after twice as long.
    snapshots: int = SNAPSHOTS  # The points of the curve.
    gate: Gate | None = None


@dataclass
class Timed:
    curve: Curve
    steps: int  # Of rank 0, as are the next three.
    step_seconds: float  # Their mean.
    tail_seconds: float  # From the last step to the end.
    start_seconds: float  # Of building the model and connecting, which is off the clock.
    checksum: float
    busy_cores: float = 0  # Of the whole machine, on average. Near all of them, times are too long.

    @property
    def seconds(self) -> float:
        return self.curve[-1][0]

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def _idle_seconds() -> float:
    """Of all cores together, since the machine started."""
    return float(Path("/proc/uptime").read_text().split()[1])


@contextlib.contextmanager
def _frozen_for(seconds: float) -> Iterator[None]:
    pid = os.getpid()
    script = f"sleep {2 * seconds}; kill -STOP {pid}; sleep {seconds}; kill -CONT {pid}"
    with subprocess.Popen(["sh", "-c", script]):
        yield


def time_run(trial: Trial, given: Conditions) -> Timed:
    """A rank's side. Copies of the model are judged afterwards, so the link never gets a rest."""
    task, snapshots, steps = TASKS[trial.task], list[tuple[float, torch.nn.Module]](), 0
    task.load()
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of torch.
    began, machines = time.perf_counter(), training.Machines(given.pad, given.away_seconds > 0)
    with training.start(task, trial.recipe, trial.steps, trial.seed, machines) as own:
        start_seconds = time.perf_counter() - began
        if given.gate and hs.rank() == 0:
            given.gate.wait()
        hs.barrier()
        if given.away_seconds and hs.rank() == min(1, hs.size() - 1):
            own.enter_context(_frozen_for(given.away_seconds))
        idle = _idle_seconds()
        began = stepped = time.perf_counter()
        for number in range(1, given.snapshots + 1):
            # They lie closer together at first, where the loss falls fastest.
            while own.done < round(trial.steps * (number / given.snapshots) ** 1.5):
                if own.step(given.pauses.get(hs.rank(), 0)):
                    steps, stepped = steps + 1, time.perf_counter()
            if number == given.snapshots:
                own.flush()
            with own.judged_weights():
                snapshots.append((time.perf_counter() - began, copy.deepcopy(own.model)))
        busy = (os.cpu_count() or 1) - (_idle_seconds() - idle) / (time.perf_counter() - began)
        own.check()
    curve = [(largest(seconds), task.held_out_loss(model)) for seconds, model in snapshots]
    checksum = sum(float(weight.detach().double().sum()) for weight in own.model.parameters())
    stepping = stepped - began
    tail = curve[-1][0] - stepping
    return Timed(curve, steps, stepping / max(steps, 1), tail, start_seconds, checksum, busy)


def on_the_clock(trial: Trial, hosts: Hosts, given: Conditions) -> Timed:
    return run(hosts, time_run, trial.smallest() if QUICK else trial, given)


class Entry(NamedTuple):
    """A contender's runs in one race."""

    trial: Trial
    runs: Sequence[Timed]

    def seconds(self) -> list[float]:
        return [own.seconds for own in self.runs]


# Times the runs of those numbers at once.
Timer = Callable[[Trial, range], list[Timed]]


class Race:
    """Timed runs are kept as they come, so a race goes on where it was interrupted."""

    def __init__(self, name: str, search: RaceRuns, again: str) -> None:
        """It forgets the results whose names begin with `again`, which may also be "all"."""
        self.search, self.store = search, Store[str, Any](Path(RESULTS, f"{name}.jsonl"))
        if QUICK:
            self.store.results.clear()
        if again:
            self.store.forget(lambda key: again == "all" or key.startswith(again))

    def timed(self, trial: Trial, where: object, timer: Timer, numbers: range) -> list[Timed]:
        key = f"{trial.recipe.contender}: {trial}, {where}, runs {list(numbers)}"
        note = " (stored)" if key in self.store.results else ""
        found = [Timed(**own) for own in self.store.ensure(key, timer, trial, numbers)]
        for own in found:
            what = f"{trial.recipe.contender}, {trial.recipe.tuning}, {trial.steps} steps"
            print(f"{what}: {own.loss:.4f} in {own.seconds:.1f} s{note}", flush=True)
        return found

    def settled(
        self, recipe: Recipe, steps: float, where: object, timer: Timer, numbers: range
    ) -> Entry:
        """Runs that end far from the race's loss are made again, at a better length."""
        for _ in range(MOST_LENGTHS):
            trial = self.search.trial(recipe, steps)
            found = self.timed(trial, where, timer, numbers)
            if self.search.is_near(loss := statistics.mean(own.loss for own in found)):
                return Entry(trial, found)
            steps = trial.steps * self.search.stretch(loss)
        raise RuntimeError(f"no length of run brings {recipe} to {self.search.target:.4f}")

    def print_entries(self, title: str, entries: Mapping[str, Entry]) -> None:
        header = [f"{title}, to a loss of {self.search.target:.4f}", "Settings", "Steps", "Seconds"]
        header += [
            "Held-out loss",
            "ms a step",
            "After the last step, s",
            "Start-up, s",
            "Busy cores",
        ]
        rows = [
            [
                *(name, trial.recipe.tuning, trial.steps),
                spread([own.seconds for own in runs], 1),
                spread([own.loss for own in runs], 4),
                spread([own.step_seconds * 1e3 for own in runs], 0),
                spread([own.tail_seconds for own in runs], 1),
                spread([own.start_seconds for own in runs], 1),
                spread([own.busy_cores for own in runs], 1),
            ]
            for name, (trial, runs) in entries.items()
        ]
        print_table(header, rows)

    def print_ratios(self, pairs: Mapping[str, tuple[Entry, Entry]]) -> None:
        """The last column stretches each run by as much as its loss was off the race's."""

        def corrected(entry: Entry) -> list[float]:
            return [own.seconds * self.search.stretch(own.loss) for own in entry.runs]

        rows = [
            [name, *(ratio(of(above), of(below)) for of in (Entry.seconds, corrected))]
            for name, (above, below) in pairs.items()
        ]
        print_table(["Ratio of seconds", "On the clock", "Corrected to exactly that loss"], rows)


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Of the medians, and the range over every pair of runs."""
    middle = statistics.median(above) / statistics.median(below)
    if math.isclose(least := min(above) / max(below), most := max(above) / min(below)):
        return f"{middle:.2f}"
    return f"{middle:.2f} ({least:.2f} to {most:.2f})"
