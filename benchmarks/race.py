"""Two hosts on a slow link: whole runs until a transformer reaches dense AdamW's held-out loss.

`search` finds each racer's steps, and repeats no run that benchmarks/race_runs.jsonl holds.
`heats` times a few steps of each round and delay. `times` runs those that did best there.
Timed results are kept too: `--again horosign` forgets ours, as do `--again heats` and `--again all`
theirs. A flag that is 0 leaves the choice to the search and the heats.
"""

import contextlib
import functools
import math
import statistics
from dataclasses import replace
from typing import Any

import torch

import horosign as hs
from benchmarks import sized, training
from benchmarks.clock import Conditions, Entry, Race, Timed, on_the_clock
from benchmarks.harness import Hosts, run, seconds_of, set_links
from benchmarks.race_search import MOST_STEPS, RaceRuns
from benchmarks.recipes import ALONE, AVERAGER, DDP_ADAMW, DILOCO, FP32, LOCAL, Racer, Recipe
from benchmarks.report import print_table, spread
from benchmarks.runs import Trial, trial_of
from benchmarks.tasks import TRANSFORMER

SLOWNESS = 75  # The fp32 gradients take so many of AdamW's steps on the link.
SLOPE = 0.15
HEAT_STEPS = sized(24, quick=2)
RUNS, TURNS = sized(3, quick=1), sized(2, quick=1)

DENSE = Racer(Recipe(FP32, "muon", 1.6e-2), 355)
OURS = Racer(
    Recipe(LOCAL, "muon", 1.6e-2, size=4, delay=2),
    368,
    [{"outer": (1.25, 0.0)}],
    [{"delay": 1}, {"delay": 3}, {"size": 8}, {"size": 3, "delay": 1}],
)
_OUTER_STEPS: list[dict[str, Any]] = [{"mix": 0.0}, {"outer": (1.0, 0.0)}, {"outer": (1.0, 0.7)}]
_STREAMING: dict[str, Any] = {"way": DILOCO, "outer": (1.0, 0.4), "mix": 0.5}
PEER = Racer(
    Recipe(optimizer="muon", lr=1.6e-2, size=64, **_STREAMING),
    560,
    [*_OUTER_STEPS, {"outer": (0.7, 0.6)}, {"outer": (1.25, 0.4)}],
    [{"size": 80}, {"size": 88}],
)
# Far behind, and so timed once, in their longest rounds.
OTHERS = [
    Racer(replace(DDP_ADAMW, size=80, **_STREAMING), 1000, _OUTER_STEPS, [{"size": 104}]),
    Racer(Recipe(AVERAGER, "muon", size=128), 600),
]
NO_COMMUNICATION = replace(DENSE.start, way=ALONE)


def searched() -> RaceRuns:
    return RaceRuns(trial_of(TRANSFORMER, DDP_ADAMW, hosts=2, slots=1), SLOPE)


@functools.cache
def _race(again: str) -> Race:
    """One for all parts, so that none forgets what the last has timed."""
    return Race("race", searched(), again)


def _grid(runs: RaceRuns, sizes: tuple[int, ...], delays: tuple[int, ...]) -> dict[Recipe, float]:
    """Ours with their steps, which are infinite for those that the search has not settled."""
    settled = runs.best(OURS.start.contender)
    best, known = min(settled, key=settled.__getitem__), {(r.size, r.delay) for r in settled}
    wanted = [(size, delay) for size in sizes for delay in delays if 0 < delay <= size]
    new = [replace(best, size=size, delay=delay) for size, delay in set(wanted) - known]
    every = sorted([*settled, *new], key=lambda recipe: (recipe.size, recipe.delay))
    return {recipe: settled.get(recipe, math.inf) for recipe in every}


def search(sizes: tuple[int, ...] = (0,), delays: tuple[int, ...] = (0,)) -> None:
    runs = searched()
    for racer in (DENSE, OURS, PEER, *OTHERS):
        runs.tune(racer)
    grid = _grid(runs, sizes, delays)
    for recipe in grid:
        runs.settled(recipe, min(grid.values()))


def _time_compute() -> float:
    own = training.start(TRANSFORMER, replace(DDP_ADAMW, way=ALONE), MOST_STEPS)
    return statistics.median(seconds_of(own.step, 4) for _ in range(sized(12, quick=1)))


def _link(race: Race, mbit: float, round_trip: float) -> Hosts:
    if not (mbit := mbit or sized(0, quick=100)):
        compute = race.store.ensure("compute", run, Hosts(2), _time_compute)
        bits = 32 * sum(map(torch.numel, TRANSFORMER.model().parameters()))
        mbit = round(bits / (SLOWNESS * compute) / 1e6, 2)
    return Hosts(2, mbit=mbit, burst="8kb", round_trip=round_trip)


def _time_heats(recipes: list[Recipe], mbit: float, turns: int) -> list[list[float]]:
    """They take turns of whole periods, with as much in flight at the start as at the end."""
    found: list[list[float]] = [[] for _ in recipes]
    with contextlib.ExitStack() as stack:
        all_ = [stack.enter_context(training.start(TRANSFORMER, r, MOST_STEPS)) for r in recipes]
        set_links(mbit)
        for turn in range(turns):
            for own, seconds in zip(all_, found, strict=True):
                period, is_diloco = own.recipe.period, own.recipe.way == DILOCO
                hs.barrier()
                for _ in range(period * (turn == 0) if is_diloco else own.recipe.delay + 1):
                    own.step()
                seconds.append(seconds_of(own.step, period * math.ceil(HEAT_STEPS / period)))
                own.flush()
        for own in all_:
            own.check()
    return found


def _heats(race: Race, link: Hosts, ours: dict[Recipe, float], turns: int) -> dict[Recipe, float]:
    """Gives each recipe's steps, from the one that should be the first at the race's loss."""
    steps = {NO_COMMUNICATION: min(race.search.best(DENSE.start.contender).values())}
    steps |= ours | race.search.best(PEER.start.contender)
    key, unshaped = f"heats: {list(steps)}, {link}, {turns}", replace(link, mbit=0)
    found = race.store.ensure(key, run, unshaped, _time_heats, list(steps), link.mbit, turns)
    step = {recipe: statistics.mean(own) for recipe, own in zip(steps, found, strict=True)}
    rows = [
        [
            *(recipe.contender, recipe.tuning, spread([1e3 * one for one in own], 0)),
            f"{step[recipe] / step[NO_COMMUNICATION]:.2f}",
            "not searched" if steps[recipe] == math.inf else f"{steps[recipe]:.0f}",
        ]
        for recipe, own in zip(steps, found, strict=True)
    ]
    header = ["Settings", "ms a step", "Over no communication", "Steps to the loss"]
    print_table([f"Heats at {link.mbit:g} Mbit/s", *header], rows)
    return dict(sorted(steps.items(), key=lambda pair: pair[1] * step[pair[0]]))


def heats(
    sizes: tuple[int, ...] = (0,),
    delays: tuple[int, ...] = (0,),
    turns: int = TURNS,
    mbit: float = 0.0,
    round_trip: float = 0.0,
    again: str = "",
) -> None:
    race = _race(again)
    _heats(race, _link(race, mbit, round_trip), _grid(race.search, sizes, delays), turns)


def times(
    runs: int = RUNS,
    size: int = 0,
    delay: int = 0,
    lr: float = 0.0,
    outer_lr: float = 0.0,
    others: bool = False,
    turns: int = TURNS,
    mbit: float = 0.0,
    round_trip: float = 0.0,
    again: str = "",
) -> None:
    race = _race(again)
    link = _link(race, mbit, round_trip)
    steps = _heats(race, link, _grid(race.search, (), ()), turns)
    ours, peer = (next(own for own in steps if own.way == way) for way in (LOCAL, DILOCO))
    changes: dict[str, Any] = {"size": size, "delay": delay, "lr": lr}
    changes["outer"] = outer_lr and (outer_lr, 0.0)
    chosen = replace(ours, **{name: value for name, value in changes.items() if value})
    field = {chosen: steps.get(chosen, steps[ours]), peer: steps[peer]}

    def timer(trial: Trial, _: range) -> list[Timed]:
        timed = on_the_clock(trial, link, Conditions(snapshots=1))
        if trial.recipe.way == ALONE:  # It stands for dense Muon on a link that takes no time.
            timed.curve = [(timed.seconds, race.search.target)]
        return [timed]

    entries: dict[Recipe, Entry] = {}
    for number in range(runs):  # They alternate, so that other load falls on all alike.
        for recipe, length in (field | {NO_COMMUNICATION: steps[NO_COMMUNICATION]}).items():
            if recipe in entries:
                trial, before = entries[recipe]
                more = race.timed(trial, link, timer, range(number, number + 1))
                entries[recipe] = Entry(trial, [*before, *more])
            else:
                entries[recipe] = race.settled(recipe, length, link, timer, range(1))
    for racer in OTHERS if others else ():
        settled = race.search.best(racer.start.contender)
        recipe = max(settled, key=lambda recipe: recipe.size)
        entries[recipe] = race.settled(recipe, settled[recipe], link, timer, range(1))

    by_name = {recipe.contender: entry for recipe, entry in entries.items()}
    race.print_entries(f"2 hosts at {link.mbit:g} Mbit/s", by_name)
    print("\nWith no communication they take dense Muon's steps, and are credited with its loss.")
    own, alone = entries.pop(chosen), entries.pop(NO_COMMUNICATION)
    pairs = {f"{recipe.contender} ÷ horosign": (entry, own) for recipe, entry in entries.items()}
    race.print_ratios(pairs | {"horosign ÷ Muon with no communication": (own, alone)})


PARTS = [search, heats, times]
