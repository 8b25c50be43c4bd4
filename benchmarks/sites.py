"""Races of sites under `hs.Swarm`: whole runs to the held-out loss at which one machine ends alone.

A sleep pads each step to a device's time, which is `--pad` seconds on the fastest. Training and
traffic are real. `search` tunes the machine alone and the peers, and measures no time. Swarm's loss
depends on timing, so try its settings on the clock, with `--runs 1`. Timed runs are kept:
`--again horosign` forgets ours, and `--again all` all.
"""

import contextlib
import functools
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import RESULTS, LeftOut, sized
from benchmarks.clock import SNAPSHOTS, Conditions, Entry, Gate, Race, Timed, on_the_clock, time_run
from benchmarks.harness import Hosts, run_apart
from benchmarks.race_search import PATH, RaceRuns
from benchmarks.recipes import ALONE, DILOCO, FRAGMENTS, LOCAL, SWARM, Racer, Recipe, nearer_rates
from benchmarks.report import IMAGES, picture
from benchmarks.runs import Runs, Trial
from benchmarks.tasks import SMALL
from benchmarks.training import STORE_URL
from support import minio

SLOPE = 0.22
RUNS, AWAY_SECONDS = sized(3, quick=1), sized(14.0, quick=0.2)
MOST_MACHINES_AT_ONCE = 6  # Runs of a peer go side by side if they need no more.
LOST_WHILE_AWAY = 0.25  # A guess at the share of torchft's steps then that it must make up.
UNEQUAL = (1, 1, 1 / 2, 1 / 4)

ONE = Recipe(ALONE, "muon", 1.2e-2, windows=(4,))
# A peer's slower machines take smaller batches, and so keep the pace of the fastest.
_MACHINES: list[dict[str, Any]] = [{"windows": own} for own in [(4, 4, 2), (4, 4, 2, 1), (4, 2, 1)]]
_OUTER_STEPS = (1.0, 0.0), (1.0, 0.7), (0.7, 0.6), (1.25, 0.4)
PEERS = [
    Racer(
        Recipe(LOCAL, "muon", 2.4e-2, size=4, windows=(4, 4)),
        540,
        [{"outer": (1.25, 0.0)}, {"size": 1}],
        _MACHINES,
        nearer_rates,
    ),
    Racer(
        Recipe(DILOCO, "muon", 1.2e-2, size=16, outer=(1.0, 0.4), windows=(4, 4)),
        560,
        [*({"outer": outer} for outer in _OUTER_STEPS), {"mix": 0.5}],
        [*_MACHINES[:2], _MACHINES[0] | {"size": 24}],
        nearer_rates,
    ),
]


class Course(NamedTuple):
    title: str
    speeds: Sequence[float]
    lr: float  # Swarm's, the best on the clock of rates that lie a factor of 1.4 apart.
    steps: int  # Of all sites together: a first guess at what Swarm needs.
    has_absence: bool = False


COURSES = {
    "equal": Course("4 equal sites", (1, 1, 1, 1), 3.4e-2, 1360),
    "unequal": Course("Speeds 1, 1, 1/2, 1/4", UNEQUAL, 2.4e-2, 1190),
    "away": Course(
        "Speeds 1, 1, 1/2, 1/4, a fast one away", UNEQUAL, 2.4e-2, 1200, has_absence=True
    ),
}
CHOICES = {"races": list(COURSES)}


class Plan(NamedTuple):
    """For a peer's run. The seconds are an estimate, and only choose its machines and round."""

    seconds: float
    recipe: Recipe
    steps: float
    given: Conditions


def _alone() -> Trial:
    return Runs(PATH).search(Trial(SMALL.name, ONE, SMALL.steps), nearer_rates)[0]


def search() -> None:
    runs = RaceRuns(_alone(), SLOPE)
    for racer in PEERS:
        runs.tune(racer)


@contextlib.contextmanager
def _gate(jobs: int) -> Iterator[Gate]:
    with tempfile.TemporaryDirectory() as folder:
        yield Gate(folder, jobs)


def _time_swarm(
    speeds: Sequence[float], link: Hosts, given: Conditions, trial: Trial, numbers: range
) -> list[Timed]:
    """One run. Each site has a host of its own, and the last host has the store."""
    trial = replace(trial, steps=sized(trial.steps, quick=48))
    with (
        replace(link, count=len(speeds) + 1).cluster() as hosts,
        tempfile.TemporaryDirectory() as folder,
        _gate(len(speeds)) as gate,
    ):
        # A bucket's own link is far wider than a site's.
        wide = hosts.shaping("1gbit").splitlines()[-2:]
        subprocess.run(["sh", "-ec", "\n".join(wide)], check=True)
        calls = []
        for site, (host, speed) in enumerate(zip(hosts, speeds, strict=False)):
            away_seconds = given.away_seconds if site == 1 else 0
            snapshots = SNAPSHOTS if site == 0 == numbers[0] else 1
            own = Conditions(given.pad / speed, {}, away_seconds, snapshots, gate)
            calls.append((host, functools.partial(time_run, trial, own)))
        with minio.Server(Path(folder), hosts[len(speeds)]) as server:
            run = {STORE_URL: f"{server.url}/race", "HOROSIGN_SECRET": secrets.token_hex()}
            first, *others = run_apart(calls, server.variables | run)
    if any(own.checksum != first.checksum for own in others):
        raise RuntimeError("the sites ended with different weights, so the run is wrong")
    late = max(own.seconds for own in (first, *others)) - first.seconds
    first.curve[-1] = first.seconds + late, first.loss
    first.tail_seconds += late
    return [first]


def _time_jobs(link: Hosts, given: Conditions, trial: Trial, numbers: range) -> list[Timed]:
    """Side by side, each on hosts of its own, since they mostly sleep."""
    hosts = replace(link, count=sized(trial.hosts, quick=min(trial.hosts, 2)))
    with _gate(len(numbers)) as gate, ThreadPoolExecutor(len(numbers)) as pool:
        is_drawn = trial.recipe.way == ALONE
        each = [
            replace(given, gate=gate, snapshots=SNAPSHOTS if is_drawn and not number else 1)
            for number in numbers
        ]
        return list(pool.map(functools.partial(on_the_clock, trial, hosts), each))


def _plan(recipe: Recipe, steps: float, link: Hosts, given: Conditions) -> Plan:
    """Local waits for a machine that is away, and torchft goes on without it."""
    step, machines = given.pad, len(recipe.windows)
    if recipe.windows[:2] != (4, 4):  # It does not use that one.
        given = replace(given, away_seconds=0)
    a_bit_each = sum(map(torch.numel, SMALL.model().parameters())) / (link.mbit * 1e6)
    if recipe.way == LOCAL:
        wire = 1.25 * (machines - 1) * a_bit_each / recipe.size + 1.5 * link.round_trip
        return Plan(steps * max(step, wire) + given.away_seconds, recipe, steps, given)
    # A fragment must arrive within all but one step of its period.
    wire = 64 * (machines - 1) / machines * a_bit_each / FRAGMENTS + 2 * link.round_trip
    steps += LOST_WHILE_AWAY * given.away_seconds / step
    return Plan(steps * max(step, (wire + step) / recipe.period), recipe, steps, given)


def _entry(
    race: Race, recipe: Recipe, steps: float, runs: int, timer: "functools.partial[list[Timed]]"
) -> Entry:
    at_once = 1 if recipe.way == SWARM else max(MOST_MACHINES_AT_ONCE // len(recipe.windows), 1)
    first, *rest = (range(runs)[start:][:at_once] for start in range(0, runs, at_once))
    trial, found = race.settled(recipe, steps, timer.args, timer, first)
    more = [own for numbers in rest for own in race.timed(trial, timer.args, timer, numbers)]
    return Entry(trial, [*found, *more])


def _draw(alone: Entry, swarm: Entry, target: float, mbit: float) -> None:
    """The first run of each. A try with fewer runs leaves the README's picture as it is."""
    folder = IMAGES if len(swarm.runs) >= RUNS else RESULTS
    with picture(folder / "race.png", (8, 3.8)) as axes:
        lines = [
            ("The fastest alone", alone, "tab:gray"),
            ("All four under hs.Swarm", swarm, "tab:blue"),
        ]
        for name, entry, color in lines:
            own = entry.runs[0]
            axes.plot(*zip(*own.curve, strict=True), marker="o", markersize=4, color=color)
            text, place = f"{name}: {own.seconds:.0f} s", (own.seconds, min(own.loss, target))
            style = {"color": color, "fontweight": "bold", "ha": "right", "va": "top"}
            axes.annotate(text, place, (4, -8), textcoords="offset points", **style)
        axes.axhline(target, color="black", linewidth=0.6, linestyle="--")
        axes.set(ylabel="held-out loss, nats per byte", xlim=(0, None))
        axes.set_xlabel("seconds, with a sleep in each step for the device's time")
        axes.set_ylim(target - 0.12, target + 0.9)
        title = f"Machines of speeds 1, 1, 1/2 and 1/4, through a bucket at {mbit:g} Mbit/s"
        axes.set_title(title, loc="left")


def times(
    races: tuple[str, ...] = tuple(COURSES),
    runs: int = RUNS,
    lr: float = 0.0,
    min_steps: int = 4,
    outer_lr: float = 1.0,
    steps: int = 0,
    pad: float = 0.15,
    away_seconds: float = AWAY_SECONDS,
    mbit: float = 5.0,
    round_trip: float = 0.0,
    again: str = "",
) -> None:
    if minio.PROGRAM is None:
        raise LeftOut(minio.MISSING)
    reference, link = _alone(), Hosts(mbit=mbit, burst="8kb", round_trip=round_trip)
    race = Race("sites", RaceRuns(reference, SLOPE), again)
    timer = functools.partial(_time_jobs, Hosts(), Conditions(pad))
    alone = _entry(race, reference.recipe, reference.steps, runs, timer)
    for name in races:
        course = COURSES[name]
        ours = Recipe(SWARM, "muon", lr or course.lr, size=min_steps, outer=(outer_lr, 0.0))
        given = Conditions(pad, away_seconds=away_seconds * course.has_absence)
        timer = functools.partial(_time_swarm, course.speeds, link, given)
        swarm = _entry(race, ours, steps or course.steps, runs, timer)
        rivals = {"The fastest machine alone": alone}
        for racer in PEERS if course.has_absence else ():
            settled = race.search.best(racer.start.contender)
            plans = (_plan(*pair, link, given) for pair in settled.items())
            best = min(plans, key=lambda plan: plan.seconds)
            timer = functools.partial(_time_jobs, link, best.given)
            rivals[best.recipe.way] = _entry(race, best.recipe, best.steps, runs, timer)
        race.print_entries(course.title, {SWARM: swarm} | rivals)
        race.print_ratios({f"{rival} ÷ Swarm": (entry, swarm) for rival, entry in rivals.items()})
        if course.has_absence:
            share = away_seconds / statistics.median(swarm.seconds())
            print(f"\nIt was away for {away_seconds:g} s, which is {share:.0%} of Swarm's run.")
        if name == "unequal":
            _draw(alone, swarm, race.search.target, mbit)


PARTS = [search, times]
