"""A training step beside no communication, and beside DDP and its compression hooks."""

import contextlib
import functools
import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import horosign as hs
from benchmarks import RESULTS, sized, training
from benchmarks.contenders import AVERAGING, SIGN_ADAMW, SIGNUM, Contenders
from benchmarks.harness import (
    MPI,
    TRANSPORTS,
    Hosts,
    Seconds,
    in_turns,
    require_equal_replicas,
    run,
    seconds_of,
    set_links,
)
from benchmarks.recipes import ADAMW, ALONE, FP16, FP32, LOCAL, Recipe
from benchmarks.report import picture, print_columns, print_table, spread
from benchmarks.store import Store
from benchmarks.tasks import TRANSFORMER
from benchmarks.workloads import MODELS, shapes_of
from horosign._collectives import forecast
from support import namespaces

# Within these, DDP rebuilds its buckets, PowerSGD starts, and horosign audits its first casts.
WARM_UP_TURNS = 4
# By model, hosts and Mbit/s. At 100 Mbit/s a turn is long, and nearly all of it is the wire's.
TURNS = {
    "ResNet-50": {1: {0: 15}, 2: {10_000: 9, 1000: 11, 100: 1}, 4: {1000: 7}},
    "GPT-2 small": {1: {0: 9}, 2: {10_000: 5, 1000: 5, 100: 1}},
}
PAYLOAD_SHARE = 1448 / 1514  # Of a full Ethernet frame that carries TCP.
FORECAST = {SIGN_ADAMW: "a vote", FP16: forecast.DDP}  # Each contender's name in the forecast.
ONE_HOST = "one host, 2 ranks"


def time_steps(
    make: Callable[[], Any], turns: Mapping[int, int], only: Sequence[str] = ()
) -> list[Seconds]:
    """On every rank: that many turns of the contenders at each Mbit/s, or at 0 for no link."""
    contenders, found = make(), []
    steps = {name: contenders.steps[name] for name in only or contenders.steps}
    in_turns(steps, WARM_UP_TURNS)
    for mbit, count in turns.items():
        if mbit:
            set_links(mbit)
        found.append(in_turns(steps, count))
    require_equal_replicas(contenders.weights)
    return found


def medians(seconds: Seconds) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in seconds.items()}


def column(seconds: Seconds, ratios: Mapping[str, float]) -> dict[str, str]:
    """Each contender's median in ms, with the median distance from it, and then the ratios."""
    cells = {}
    for name, median in medians(seconds).items():
        cells[name] = f"{median * 1e3:.0f}"
        if len(seconds[name]) > 1:
            deviation = statistics.median(abs(time - median) for time in seconds[name])
            cells[name] += f" ± {deviation * 1e3:.0f}"
    return cells | {f"**{name}**": f"{ratio:.2f}" for name, ratio in ratios.items()}


def _link(hosts: int, mbit: int) -> str:
    rate = f"{mbit / 1000:g} Gbit/s" if mbit >= 1000 else f"{mbit} Mbit/s"
    return f"{hosts} hosts, {rate}" if mbit else ONE_HOST


def _ratios(own: dict[str, float]) -> dict[str, float]:
    best_ddp = min(seconds for name, seconds in own.items() if name.startswith("DDP"))
    return {
        "best DDP ÷ Signum": best_ddp / own[SIGNUM],
        "Signum ÷ no communication": own[SIGNUM] / own[ALONE],
        "SignAdamW ÷ no communication, AdamW": own[SIGN_ADAMW] / own[f"{ALONE}, AdamW"],
        "DDP fp32 ÷ averaging": own[FP32] / own[AVERAGING],
    }


def _print_forecasts(model: str, found: dict[tuple[int, int], Seconds]) -> None:
    """The model behind `python -m horosign.bench`, given each contender's step on one host."""
    local, parameters = medians(found[1, 0]), sum(map(math.prod, shapes_of(model)))

    def expected(name: str, ranks: int, mbit: int, ranks_a_core: float = 1) -> float:
        rate = mbit * 1e6 / 8 * PAYLOAD_SHARE
        job = forecast.Job(parameters, ranks_a_core * local[name], rate, 0, ranks, ranks)
        return next(own.seconds for own in forecast.recipes(job) if own.name == FORECAST[name])

    rows = []
    for hosts, mbit in list(found)[1:]:
        row, ranks_a_core = [_link(hosts, mbit)], max(1, hosts / len(os.sched_getaffinity(0)))
        for name in FORECAST:
            seconds = expected(name, hosts, mbit, ranks_a_core)
            row += [f"{seconds * 1e3:.0f}", f"{medians(found[hosts, mbit])[name] / seconds:.2f}"]
        rows.append(row)
    titles = (title for name in FORECAST for title in (f"{name}: model", "measured ÷ model"))
    print_table([model, *titles], rows)
    columns = {
        f"{ranks:,} ranks": {name: f"{expected(name, ranks, 1000) * 1e3:.0f}" for name in FORECAST}
        for ranks in (2, 8, 64, 1024)
    }
    print_columns(f"{model}, 1 Gbit/s, modelled", columns)


def ddp(model: str = "ResNet-50", brief: bool = False, resume: bool = False) -> None:
    jobs = TURNS[model]
    if sized(brief, quick=True):
        jobs = {1: jobs[1], 2: {1000: jobs[2][1000]}}
    if why_not := namespaces.unavailable():
        print(f"only one host is measured: several {why_not}")
        jobs = {1: jobs[1]}
    store = Store[str, Any](RESULTS / "step.jsonl", resume=resume)
    found: dict[tuple[int, int], Seconds] = {}  # By hosts and Mbit/s.
    for count, turns in jobs.items():
        print(f"timing {model} on {count} host(s)", flush=True)
        hosts = Hosts(count) if count > 1 else Hosts(slots=2)
        make = functools.partial(Contenders, model)
        links = store.ensure(f"{model}, {count}, {turns}", run, hosts, time_steps, make, turns)
        found |= {(count, mbit): seconds for mbit, seconds in zip(turns, links, strict=True)}
    columns = {_link(*link): column(own, _ratios(medians(own))) for link, own in found.items()}
    print_columns(f"{model}, ms a step", columns)
    _print_forecasts(model, found)

    of_two = {_link(*link): medians(own) for link, own in found.items() if link[0] <= 2}
    with picture(RESULTS / "step.png", (7.5, 4.2)) as axes:
        links = [link.replace(", ", "\n") for link in of_two]
        for name in of_two[ONE_HOST]:
            style = "o-" if name.startswith("horosign") else ":" if ALONE in name else "s--"
            axes.plot(links, [own[name] * 1e3 for own in of_two.values()], style, label=name)
        axes.set(title=f"{model}'s shapes", ylabel="ms a step", yscale="log")


def transports(model: str = "ResNet-50", mbit: tuple[int, ...] = (1000,), turns: int = 11) -> None:
    """A process has one transport, so each column is a job, and times gloo beside its own."""
    make, only = functools.partial(Contenders, model), (SIGNUM, AVERAGING, FP32)
    found = {
        name: run(Hosts(2, transport=name), time_steps, make, dict.fromkeys(mbit, turns), only)
        for name in TRANSPORTS
    }
    for place, rate in enumerate(mbit):
        columns, over_mpi = {}, medians(found[MPI][place])
        for name, links in found.items():
            own = medians(links[place])
            ratios = {
                "Signum ÷ Signum over MPI": own[SIGNUM] / over_mpi[SIGNUM],
                "averaging ÷ DDP fp32": own[AVERAGING] / own[FP32],
            }
            columns[name] = column(links[place], ratios)
        print_columns(f"{model}, {_link(2, rate)}, ms a step", columns)


def _print_beside(title: str, runs: Sequence[Mapping[str, float]], bases: dict[str, str]) -> None:
    """Each contender's step over all `runs`, and its ratio to the contender that is its base."""
    rows = []
    for name in runs[0]:
        ratios = [own[name] / own[bases[name]] for own in runs] if name in bases else []
        milliseconds = spread([own[name] * 1e3 for own in runs], 0)
        rows.append([name, milliseconds, spread(ratios, 2) if ratios else ""])
    print_table([title, "ms a step", f"÷ {ALONE}"], rows)


def votes(model: str = "ResNet-50", mbit: tuple[int, ...] = (1000,), runs: int = 3) -> None:
    """The votes beside torch's fused optimizers alone. Each run is a job of its own."""
    adamw = f"{ALONE}, AdamW"
    bases = {SIGNUM: ALONE, SIGN_ADAMW: adamw}
    make, turns = functools.partial(Contenders, model), dict.fromkeys(mbit, 31)
    jobs = range(sized(runs, quick=1))
    found = [run(Hosts(2), time_steps, make, turns, (ALONE, adamw, *bases)) for _ in jobs]
    for place, rate in enumerate(mbit):
        _print_beside(f"{model}, {_link(2, rate)}", [medians(own[place]) for own in found], bases)


def _time_rounds(recipes: Mapping[str, Recipe], turns: int) -> Seconds:
    """A turn is of whole rounds, with as much in flight at its start as at its end."""
    longest = max(recipe.size for recipe in recipes.values())
    steps = sized(longest * math.ceil(32 / longest), quick=1)
    untimed = 1 + max(recipe.delay for recipe in recipes.values())
    seconds: Seconds = {name: [] for name in recipes}
    with contextlib.ExitStack() as stack:
        trainings = {
            name: stack.enter_context(training.start(TRANSFORMER, own, turns * (untimed + steps)))
            for name, own in recipes.items()
        }
        for _ in range(turns):
            for name, own in trainings.items():
                hs.barrier()
                for _ in range(untimed):
                    own.step()
                seconds[name].append(seconds_of(own.step, steps))
                own.flush()
        for own in trainings.values():
            own.check()
    return seconds


def local(
    steps: int = 16,
    delays: tuple[int, ...] = (1, 2),
    link_mbit: float = 5.0,
    round_trip: float = 0.0,
    turns: int = 11,
) -> None:
    """A transformer's step under `Local`, between flushes. The range is over the turns."""
    recipes = {
        f"Local({steps}, delay={delay})": replace(ADAMW, way=LOCAL, size=steps, delay=delay)
        for delay in delays
    }
    bases, alone = dict.fromkeys(recipes, ALONE), {ALONE: replace(ADAMW, way=ALONE)}
    # A larger burst would let a good part of each ballot pass without delay.
    hosts = Hosts(2, mbit=link_mbit, burst="8kb", round_trip=round_trip)
    seconds = run(hosts, _time_rounds, alone | recipes, sized(turns, quick=1))
    by_turn = [dict(zip(seconds, own, strict=True)) for own in zip(*seconds.values(), strict=True)]
    _print_beside(f"Transformer with AdamW, 2 hosts, {link_mbit:g} Mbit/s", by_turn, bases)


PARTS = [ddp, transports, votes, local]
CHOICES = {"model": MODELS}
