"""What the schedules hide, which is a slow link or a slow rank, and what they cost in loss.

In the timed steps, forward and backward are a sleep, so that a few cores can stand for many hosts.
All that the optimizers do is real. The search repeats no run that build/schedules.jsonl holds.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import horosign as hs
import language_model
from benchmarks import ROOT, sized
from benchmarks.clock import Conditions, on_the_clock
from benchmarks.harness import Hosts, require_equal_replicas, run
from benchmarks.recipes import SCHEDULES, VOTE
from benchmarks.report import IMAGES, Row, compare_runs, print_table
from benchmarks.runs import Runs, Trial, trial_of
from benchmarks.tasks import UNFLUSHED

Rule = Callable[..., torch.optim.Optimizer]

TURNS = sized(5, quick=1)
TENSORS, UNTIMED_STEPS, TIMED_STEPS = 16, 2, 6

MBIT = 20
# Each with a model whose exchange takes about 0.1 s there.
OVER_THE_LINK: dict[str, tuple[Rule, int]] = {
    "Signum": (hs.optim.Signum, 1 << 21),
    "SignAdamW": (hs.optim.SignAdamW, 1 << 21),
    "SGD, averaged": (partial(torch.optim.SGD, momentum=0.9), 1 << 16),
}
RANKS, FAST_SECONDS, SLOWDOWN, PARAMETERS = 4, 0.04, 5, 1 << 20
PLOTTED = ["Signum", "Signum, Async", "SignAdamW", "SignAdamW, Delayed"]
STORED = ROOT / "build" / "schedules.jsonl"


class Trainer:
    def __init__(self, rule: Rule, numel: int, **options: Any) -> None:
        """Without `options`, the optimizer is not wrapped, and sends nothing."""
        self.weights = [torch.zeros(numel // TENSORS, requires_grad=True) for _ in range(TENSORS)]
        torch.manual_seed(hs.rank())
        self.gradients = [torch.randn_like(weight) for weight in self.weights]
        self.optimizer: Any = rule(self.weights, lr=1e-3)
        self.is_wrapped = bool(options)
        if options:
            self.optimizer = hs.DistributedOptimizer(self.optimizer, **options)

    def seconds_a_step(self, compute: float, steps: int = TIMED_STEPS) -> float:
        """This rank's, in the steady state: neither filling the pipeline nor the flush counts."""
        hs.barrier()
        for step in range(UNTIMED_STEPS + steps):
            if step == UNTIMED_STEPS:
                began = time.perf_counter()
            time.sleep(compute)
            for weight, gradient in zip(self.weights, self.gradients, strict=True):
                weight.grad = gradient
            self.optimizer.step()
        seconds = (time.perf_counter() - began) / steps
        if self.is_wrapped:
            self.optimizer.flush()
            require_equal_replicas(self.weights)
        return seconds


def _medians(contenders: Sequence[Callable[[], float]], ranks: int) -> list[float]:
    """Of each turn's slowest among the first `ranks` ranks."""
    turns = [[max(hs.allgather_object(own())[:ranks]) for own in contenders] for _ in range(TURNS)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def _milliseconds(*seconds: float) -> list[str]:
    return [f"{1e3 * each:.0f} ms" for each in seconds]


def _slow_link(name: str) -> Row:
    trainer = partial(Trainer, *OVER_THE_LINK[name])
    trainers = trainer(), trainer(overlap=False), trainer(schedule=hs.Delayed())
    # Compute is set to what the exchange adds to a step.
    alone, synchronous = (own.seconds_a_step(0) for own in trainers[:2])
    exchange = max(hs.broadcast_object(synchronous - alone), 0)
    turns = [partial(own.seconds_a_step, exchange) for own in trainers]
    alone, synchronous, delayed = _medians(turns, hs.size())
    ratios = f"{synchronous / delayed:.2f}x", f"{delayed / alone - 1:+.1%}"
    return *_milliseconds(exchange, alone, synchronous, delayed), *ratios


def slow_link() -> None:
    # A larger burst would let a good part of each ballot pass without delay.
    hosts = Hosts(2, mbit=MBIT, burst="8kb")
    rows = [
        [name, f"{n:,}", *run(hosts, _slow_link, name)] for name, (_, n) in OVER_THE_LINK.items()
    ]
    header = [f"2 hosts, {MBIT} Mbit/s", "Parameters", "Exchange = compute", "No communication"]
    header += ["Synchronous", "Delayed", "Delayed's speed-up", "Delayed over no communication"]
    print_table(header, rows)


def _slow_rank(ratio: float) -> Row:
    is_slow, slow_steps = hs.rank() == RANKS - 1, UNTIMED_STEPS + TIMED_STEPS
    compute = FAST_SECONDS * (SLOWDOWN if is_slow else 1)
    # As many steps as keep every rank at work for equally long.
    steps = slow_steps * (1 if is_slow else SLOWDOWN) - UNTIMED_STEPS
    trainer = partial(Trainer, hs.optim.Signum, PARAMETERS)
    turns = [
        partial(trainer(schedule=None).seconds_a_step, compute),
        partial(trainer(schedule=hs.Async(ratio)).seconds_a_step, compute, steps),
    ]
    synchronous, fast = _medians(turns, RANKS - 1)
    discards = f"{hs.comm_stats().discards_by_rank[RANKS - 1]} of {TURNS * slow_steps}"
    return (
        f"Async({ratio})",
        *_milliseconds(synchronous, fast),
        f"{synchronous / fast:.2f}x",
        discards,
    )


def slow_rank() -> None:
    title = f"Signum, {RANKS} ranks, one {SLOWDOWN} times slower"
    header = [title, "Synchronous", "Fast ranks", "Their speed-up", "Slow rank's ballots discarded"]
    print_table(header, (run(Hosts(slots=RANKS), _slow_rank, ratio) for ratio in (1.5, 8)))


def _searches(runs: Runs) -> dict[str, list[Trial]]:
    """A schedule's search starts from the best rate of its optimizer without one."""
    rates, tried = dict(language_model.RATES), {}
    for name, recipe in SCHEDULES.items():
        tried[name] = runs.search(trial_of(UNFLUSHED, replace(recipe, lr=rates[recipe.optimizer])))
        if recipe.way == VOTE:
            rates[recipe.optimizer] = tried[name][0].recipe.lr
    return tried


def loss() -> None:
    runs, rows = Runs(STORED), []
    for name, tried in _searches(runs).items():
        least = runs[tried[0]].loss
        if SCHEDULES[name].way == VOTE:
            synchronous = least
        rows.append([name, f"{least:.3f}", f"{least / synchronous - 1:+.1%}", runs.describe(tried)])
    print_table(["Contender", "Best loss", "Against synchronous", "Loss by learning rate"], rows)


def plot() -> None:
    # With the usual burst, a whole ballot of this small model would pass without delay.
    hosts = Hosts(sized(RANKS, quick=2), mbit=MBIT, burst="4kb")
    searches, pauses = _searches(Runs(STORED)), {hosts.count - 1: 0.02}
    given = Conditions(pauses=pauses)
    curves = {name: on_the_clock(searches[name][0], hosts, given).curve for name in PLOTTED}
    compare_runs(f"{UNFLUSHED.steps} steps at {MBIT} Mbit/s", IMAGES / "schedules.svg", curves)


PARTS = [slow_link, slow_rank, loss, plot]
