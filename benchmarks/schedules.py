"""What the schedules hide: Delayed a slow link, and Async a slow rank.

Forward and backward are a sleep, so that a few cores can stand for many hosts. All that the
optimizers do is real. Contenders take turns, and each figure is the median of the turns.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import horosign as hs
from harness import emit, print_table, require_equal_replicas, run_ranks
from support import namespaces

Rule = Callable[..., torch.optim.Optimizer]

TURNS = 1 if "--quick" in sys.argv else 5
TENSORS, UNTIMED_STEPS, TIMED_STEPS = 16, 2, 6

LINK = "20mbit"
# Each with a model whose exchange takes about 0.1 s there.
OVER_THE_LINK: dict[str, tuple[Rule, int]] = {
    "Signum": (hs.optim.Signum, 1 << 21),
    "SignAdamW": (hs.optim.SignAdamW, 1 << 21),
    "SGD, averaged": (partial(torch.optim.SGD, momentum=0.9), 1 << 16),
}
RANKS, FAST_SECONDS, SLOWDOWN, PARAMETERS = 4, 0.04, 5, 1 << 20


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


def medians(contenders: dict[str, Callable[[], float]], ranks: int) -> dict[str, float]:
    """Of each turn's slowest among the first `ranks` ranks."""
    turns = [
        [max(hs.allgather_object(run())[:ranks]) for run in contenders.values()]
        for _ in range(TURNS)
    ]
    return dict(zip(contenders, map(statistics.median, zip(*turns, strict=True)), strict=True))


def milliseconds(*seconds: float) -> list[str]:
    return [f"{1e3 * each:.0f} ms" for each in seconds]


def slow_link() -> None:
    for name, (rule, numel) in OVER_THE_LINK.items():
        trainers = {
            "alone": Trainer(rule, numel),
            "synchronous": Trainer(rule, numel, overlap=False),
            "delayed": Trainer(rule, numel, schedule=hs.Delayed()),
        }
        # Compute is set to what the exchange adds to a step.
        alone, synchronous = (trainers[key].seconds_a_step(0) for key in ("alone", "synchronous"))
        exchange = max(hs.broadcast_object(synchronous - alone), 0)
        runs = {key: partial(each.seconds_a_step, exchange) for key, each in trainers.items()}
        alone, synchronous, delayed = medians({**runs}, hs.size()).values()
        ratios = f"{synchronous / delayed:.2f}x", f"{delayed / alone - 1:+.1%}"
        emit([name, f"{numel:,}", *milliseconds(exchange, alone, synchronous, delayed), *ratios])


def slow_rank() -> None:
    is_slow = hs.rank() == RANKS - 1
    compute = FAST_SECONDS * (SLOWDOWN if is_slow else 1)
    # As many steps as keep every rank at work for equally long.
    steps = (UNTIMED_STEPS + TIMED_STEPS) * (1 if is_slow else SLOWDOWN) - UNTIMED_STEPS
    for ratio in (1.5, 8):
        trainers = [
            Trainer(hs.optim.Signum, PARAMETERS, schedule=schedule)
            for schedule in (None, hs.Async(ratio))
        ]
        before = hs.comm_stats()
        synchronous, asynchronous = medians(
            {
                "synchronous": partial(trainers[0].seconds_a_step, compute),
                "asynchronous": partial(trainers[1].seconds_a_step, compute, steps),
            },
            RANKS - 1,
        ).values()
        discards = (hs.comm_stats() - before).discards_by_rank[RANKS - 1]
        emit(
            [
                f"Async({ratio})",
                *milliseconds(synchronous, asynchronous),
                f"{synchronous / asynchronous:.2f}x",
                f"{discards} of {TURNS * (UNTIMED_STEPS + TIMED_STEPS)}",
            ]
        )


def main() -> None:
    if why_not := namespaces.unavailable():
        print(f"the slow link is left out: it {why_not}")
    else:
        with namespaces.cluster(2) as hosts:
            # A larger burst would let a good part of each ballot pass without delay.
            subprocess.run(["sh", "-ec", hosts.shaping(LINK, burst="8kb")], check=True)
            rows = run_ranks(__file__, hosts, "link", *sys.argv[1:])
        steps = ["No communication", "Synchronous", "Delayed"]
        ratios = ["Delayed's speed-up", "Delayed over no communication"]
        print_table(
            [f"2 hosts, {LINK}/s", "Parameters", "Exchange = compute", *steps, *ratios], rows
        )
    title = f"Signum, {RANKS} ranks, one {SLOWDOWN} times slower"
    header = [title, "Synchronous", "Fast ranks", "Their speed-up", "Slow rank's ballots discarded"]
    print_table(header, run_ranks(__file__, RANKS, "ranks", *sys.argv[1:]))


if __name__ == "__main__":
    if "--rank" in sys.argv:
        warnings.filterwarnings("ignore", "horosign")
        hs.init()
        (slow_link if "link" in sys.argv else slow_rank)()
    else:
        main()
