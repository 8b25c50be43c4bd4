"""Seconds until a transformer reaches dense AdamW's held-out loss, beside the peers, by link.

`search` finds each racer's steps, and repeats no run that benchmarks/race_runs.jsonl holds.
`times` multiplies them by the time of a step, and checks that with whole runs of the best.
"""

import contextlib
import io
import math
import re
import runpy
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import horosign as hs
from benchmarks import RESULTS, sized, training
from benchmarks.harness import Hosts, Seconds, run, seconds_of, set_links
from benchmarks.race_search import MOST_STEPS, RaceRuns, trial_of_about
from benchmarks.recipes import (
    ALONE,
    AVERAGER,
    DDP_ADAMW,
    DILOCO,
    FP16,
    FP32,
    LOCAL,
    POWER_SGD,
    RACE,
    VOTE,
    Recipe,
)
from benchmarks.report import compare_runs, print_columns
from benchmarks.runs import on_the_clock
from benchmarks.store import Store
from benchmarks.tasks import TRANSFORMER


class Link(NamedTuple):
    name: str
    slowness: float  # How many steps' compute the fp32 gradients take on it.
    round_trip: float = 0


SLOW = Link("slow", sized(75, quick=1))
LINKS = sized([Link("fast", 3), SLOW, Link("slow, 50 ms", 75, 0.05)], quick=[SLOW])
# For each turn: a contender takes it if it is within this factor of the best of its kind.
CLOSE = sized([math.inf, 1.5, 1.25, 1.1, 1.1, 1.1], quick=[math.inf])
WARM_UP_STEPS = 4  # Within these DDP rebuilds its buckets, and PowerSGD starts.
PARAMETERS = sum(map(torch.numel, TRANSFORMER.model().parameters()))

OURS, ADAMW_PEERS, MUON_PEERS = "horosign", "AdamW", "Muon"
ADAMW_ALONE = replace(DDP_ADAMW, way=ALONE)
LOCAL_16 = replace(DDP_ADAMW, way=LOCAL, size=16)
LOCAL_16_LATER = replace(LOCAL_16, delay=2)
# Timed for their steps alone, and set beside the forecast of that name.
FORECAST = {
    "DDP with fp16": replace(DDP_ADAMW, way=FP16),
    "a vote": replace(DDP_ADAMW, way=VOTE, optimizer="signadamw", clip=None),
    "Local(4)": replace(LOCAL_16_LATER, size=4),
    "Local(16)": LOCAL_16_LATER,
}


def kind(recipe: Recipe) -> str:
    if recipe.way == ALONE:
        return ALONE
    if recipe.way.startswith(OURS):
        return OURS
    return MUON_PEERS if recipe.has_muon else ADAMW_PEERS


def steps_needed(runs: RaceRuns, hosts: int) -> dict[Recipe, float]:
    """Of all that are timed. It is infinite for those that do not race."""
    steps = dict.fromkeys([ADAMW_ALONE, LOCAL_16, *FORECAST.values()], math.inf)
    # DDP takes the same steps on any number of hosts. The averager is credited with that too.
    credited = {FP32: [ALONE, FP32, FP16], POWER_SGD: [POWER_SGD], AVERAGER: [AVERAGER]}
    for trial in runs.best(2):
        for way in credited.get(trial.recipe.way, []):
            steps[replace(trial.recipe, way=way)] = runs.needed(trial)
    return steps | {trial.recipe: runs.needed(trial) for trial in runs.best(hosts)}


class Field(NamedTuple):
    """The contenders on one link."""

    hosts: int
    steps: dict[Recipe, float]
    turns: Seconds  # A step's time in each turn, by the text of its recipe.
    exchanges: dict[str, float]  # By way: the seconds of the averager's round, and of a flush.

    @property
    def turns_a_run(self) -> int:
        """Ranges are over three runs of turns."""
        return 2 if self.hosts == 2 else 1

    def step(self, recipe: Recipe, run: int | None = None) -> float:
        """The mean of all its turns, or of those in one run, if it took any."""
        own = self.turns[str(recipe)]
        if run is not None:
            own = own[self.turns_a_run * run :][: self.turns_a_run] or own
        averaging = self.exchanges[AVERAGER] / recipe.size if recipe.way == AVERAGER else 0
        return statistics.mean(own) + averaging

    def seconds(self, recipe: Recipe, run: int | None = None) -> float:
        flush = self.exchanges[LOCAL] if recipe.way == LOCAL else 0
        return self.steps[recipe] * self.step(recipe, run) + flush

    def best(self, name: str) -> Recipe:
        """Of a kind, or of a contender."""
        own = (recipe for recipe in self.steps if name in (kind(recipe), recipe.contender))
        return min(own, key=self.seconds)

    def matters(self, recipe: Recipe, factor: float) -> bool:
        """Whether its time goes into a ratio, or might."""
        if factor == math.inf or recipe in (ADAMW_ALONE, LOCAL_16, LOCAL_16_LATER):
            return True
        is_cheap_forecast = recipe in FORECAST.values() and recipe.way != FP16
        if is_cheap_forecast and len(self.turns[str(recipe)]) < 4:
            return True
        leader = self.best(kind(recipe))
        return recipe.way != ALONE and self.seconds(recipe) <= factor * self.seconds(leader)


def _warmed_up(recipe: Recipe) -> training.Training:
    # The averager's exchange is timed apart, since its rounds are longer than a turn.
    timed = replace(recipe, size=10**6) if recipe.way == AVERAGER else recipe
    own = training.start(TRANSFORMER, timed, MOST_STEPS)
    for _ in range(recipe.period if recipe.way == DILOCO else WARM_UP_STEPS):
        own.step()
    own.flush()
    return own


def _seconds_a_step(own: training.Training) -> float:
    """Over whole periods, with as much in flight at their start as at their end."""
    way, period = own.recipe.way, own.recipe.period
    steps = sized({FP32: 1, FP16: 1, POWER_SGD: 4, VOTE: 8, AVERAGER: 8}.get(way, 16), quick=1)
    hs.barrier()
    for _ in range({LOCAL: 4, VOTE: 1, ALONE: 1, AVERAGER: 1}.get(way, 0)):
        own.step()
    seconds = seconds_of(own.step, period * math.ceil(steps / period))
    own.flush()
    return seconds


def _seconds_an_exchange(own: training.Training) -> float:
    own.step()
    if own.recipe.way == LOCAL:
        return seconds_of(own.flush)
    return seconds_of(lambda: PeriodicModelAverager(2).average_parameters(own.model.parameters()))


def _time_compute() -> float:
    own = _warmed_up(ADAMW_ALONE)
    return statistics.mean(_seconds_a_step(own) for _ in range(8))


def _time_steps(steps: dict[Recipe, float], mbit: float) -> tuple[Seconds, dict[str, float]]:
    field = Field(hs.size(), steps, {str(recipe): [] for recipe in steps}, {})
    with contextlib.ExitStack() as stack:
        trainings = {recipe: stack.enter_context(_warmed_up(recipe)) for recipe in steps}
        set_links(mbit)
        for factor in CLOSE[: 3 * field.turns_a_run]:
            for recipe, own in trainings.items():
                if field.matters(recipe, factor):
                    field.turns[str(recipe)].append(_seconds_a_step(own))
                if recipe.way in (AVERAGER, LOCAL) and recipe.way not in field.exchanges:
                    field.exchanges[recipe.way] = _seconds_an_exchange(own)
        for own in trainings.values():
            own.check()
    return field.turns, field.exchanges


def _forecast(step_seconds: float) -> dict[str, float]:
    """What `python -m horosign.bench` expects on this job's links, in seconds a step."""
    sys.argv[1:] = ["--parameters", str(PARAMETERS), "--step-seconds", str(step_seconds)]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        runpy.run_module("horosign.bench", run_name="__main__")
    rows = re.findall(r"^(.+?) +([\d.]+) +[\d.]+$", said.getvalue(), re.MULTILINE)
    return {name: float(ms) / 1e3 for name, ms in rows}


def _column(field: Field) -> dict[str, str]:
    def ratio(of: Callable[[Recipe, int | None], float], above: Recipe, below: Recipe) -> str:
        least, _, most = sorted(of(above, run) / of(below, run) for run in range(3))
        return f"{of(above, None) / of(below, None):.2f} ({least:.2f} to {most:.2f})"

    cells, ways, ours = {}, list(training.WAYS), field.best(OURS)
    raced = [recipe for recipe, steps in field.steps.items() if steps < math.inf]
    for recipe in sorted(raced, key=lambda recipe: (ways.index(recipe.way), recipe.has_muon)):
        best = field.best(recipe.contender)
        steps, step = field.steps[best], field.step(best)
        text = f"{field.seconds(best):.0f} = {steps:.0f} at {step * 1e3:.0f}"
        cells[best.contender] = f"{text} [{best.size}]" if best.size else text
    return cells | {
        "**Best peer with AdamW ÷ horosign**": ratio(field.seconds, field.best(ADAMW_PEERS), ours),
        "**Best peer with Muon ÷ horosign**": ratio(field.seconds, field.best(MUON_PEERS), ours),
        "**horosign ÷ AdamW with no communication**": ratio(field.seconds, ours, ADAMW_ALONE),
        "**A step of `Local(16)` ÷ no communication**": ratio(field.step, LOCAL_16, ADAMW_ALONE),
        "**The same with `delay=2`**": ratio(field.step, LOCAL_16_LATER, ADAMW_ALONE),
    }


def _whole_runs(store: Store[str, Any], field: Field, hosts: Hosts, target: float) -> None:
    def curve(recipe: Recipe, hosts: Hosts) -> Any:
        trial = trial_of_about(field.steps[recipe], recipe, hosts.count)
        return store.ensure(str(trial), on_the_clock, trial, hosts)

    curves, products = {}, {}
    for recipe in map(field.best, (OURS, MUON_PEERS, ADAMW_PEERS)):
        size = f"rank {recipe.size}" if recipe.way == POWER_SGD else f"rounds of {recipe.size}"
        name = f"{recipe.contender}, {size}" if recipe.size else recipe.contender
        curves[name], products[name] = curve(recipe, hosts), f"{field.seconds(recipe):.1f}"
    # Its link has no limit, but TCP takes time, so it is scaled to the time with no communication.
    dense = curve(DDP_ADAMW, Hosts(hosts.count))
    scale = field.seconds(ADAMW_ALONE) / dense[-1][0]
    curves["dense AdamW on a link of infinite speed"] = [(scale * s, loss) for s, loss in dense]
    print_columns("Whole runs on the slow link", {"Product": products})
    compare_runs("Whole runs on the slow link", RESULTS / "race.png", curves, target)


def search() -> None:
    runs = RaceRuns()
    for racer in RACE:
        runs.tune(racer)


def times(hosts: tuple[int, ...] = sized((2, 4), quick=(2,)), resume: bool = False) -> None:
    runs = RaceRuns()
    for count in hosts:
        store = Store[str, Any](RESULTS / f"race{count}.jsonl", resume=resume)
        compute = store.ensure("compute", run, Hosts(count), _time_compute)
        steps, columns, forecasts = steps_needed(runs, count), {}, {}
        for link in LINKS:
            print(f"timing {count} hosts, {link.name}", flush=True)
            mbit = 32 * PARAMETERS / (link.slowness * compute) / 1e6
            unshaped = Hosts(count, burst="8kb", round_trip=link.round_trip)  # For the warm-up.
            shaped, title = replace(unshaped, mbit=mbit), f"{link.name}: {mbit:.3g} Mbit/s"
            timed = store.ensure(link.name, run, unshaped, _time_steps, steps, mbit)
            field = Field(count, steps, *timed)
            alone = field.step(ADAMW_ALONE)
            expected = store.ensure(f"forecast, {link.name}", run, shaped, _forecast, alone)
            columns[title] = _column(field)
            forecasts[title] = {
                name: f"{expected[name] / field.step(own):.2f} of {field.step(own) * 1e3:.0f} ms"
                for name, own in FORECAST.items()
            }
            if link == SLOW and count == 2:
                _whole_runs(store, field, shaped, runs.target)
        print_columns(f"{count} hosts: seconds = steps at ms each", columns)
        print_columns(f"{count} hosts: forecast ÷ measured", forecasts)


PARTS = [search, times]
