"""The language model's held-out loss under each schedule.

Without an argument it searches for each contender's learning rate, on 4 ranks of this machine, and
repeats no run that build/schedules.jsonl holds. With `plot` it runs each once more, at its best
rate and over a slow link, and draws docs/images/schedules.svg.
"""

from __future__ import annotations

import copy
import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import common
import horosign as hs
import language_model
from harness import emit, print_table, require_equal_replicas, run_ranks
from support import namespaces

ROOT = Path(__file__).parent.parent
RESULTS, PLOT = ROOT / "build" / "schedules.jsonl", ROOT / "docs" / "images" / "schedules.svg"
RANKS, STEPS, BATCH_SIZE, SNAPSHOTS, MOST_RATES = 4, 400, 8, 10, 6
LINK, SLOW_RANK_SECONDS = "20mbit", 0.02

# For each: the optimizer, the schedule, and the synchronous contender to compare it with.
CONTENDERS: dict[str, tuple[str, hs.Delayed | hs.Async | None, str | None]] = {
    "Signum": ("signum", None, None),
    "Signum, Async": ("signum", hs.Async(), "Signum"),
    "Signum, Async, quorum of all": ("signum", hs.Async(quorum=RANKS), "Signum"),
    "Signum, Async, no local step": ("signum", hs.Async(local_update=False), "Signum"),
    "SignAdamW": ("signadamw", None, None),
    "SignAdamW, Delayed": ("signadamw", hs.Delayed(), "SignAdamW"),
    "SignAdamW, Delayed, no local step": ("signadamw", hs.Delayed(local_update=False), "SignAdamW"),
}
PLOTTED = ["Signum", "Signum, Async", "SignAdamW", "SignAdamW, Delayed"]


def train(name: str, lr: float, snapshots: int = 1, pause: float = 0, seed: int = 0) -> Any:
    """Train until STEPS verdicts have been applied. Returns pairs of seconds and held-out loss."""
    rule, schedule, _ = CONTENDERS[name]
    text, held_out = language_model.load()
    torch.manual_seed(seed)
    model = language_model.Transformer()
    optimizer = hs.DistributedOptimizer(
        common.OPTIMIZERS[rule](model.parameters(), lr=lr), schedule=schedule
    )
    factor = common.schedule(optimizer, STEPS).lr_lambdas[0]
    generator = torch.Generator().manual_seed(seed)
    taken: list[tuple[float, torch.nn.Module]] = []
    hs.barrier()
    began, step = time.perf_counter(), 0
    while step < STEPS:
        optimizer.param_groups[0]["lr"] = lr * factor(step)
        optimizer.zero_grad()
        batch = text[common.draw(len(text), BATCH_SIZE, generator)]
        language_model.loss_of(model, batch).backward()
        time.sleep(pause)
        optimizer.step()
        # Under Async, every rank's learning rate follows the job's count of verdicts.
        step = len(optimizer.recent_rounds()) if isinstance(schedule, hs.Async) else step + 1
        if (
            hs.rank() == 0
            and len(taken) + 1 < snapshots
            and step * snapshots >= STEPS * (len(taken) + 1)
        ):
            with optimizer.shared_weights():
                taken.append((time.perf_counter() - began, copy.deepcopy(model)))
    optimizer.flush()
    taken.append((time.perf_counter() - began, model))
    require_equal_replicas(model.parameters())
    curve = []
    for seconds, weights in hs.broadcast_object([(s, m.state_dict()) for s, m in taken]):
        model = language_model.Transformer()
        model.load_state_dict(weights)
        loss = common.mean_over(held_out, functools.partial(language_model.loss_of, model))
        curve.append((seconds, loss))
    return curve


def finished() -> dict[str, dict[float, float]]:
    """Each contender's losses, by learning rate."""
    losses: dict[str, dict[float, float]] = {name: {} for name in CONTENDERS}
    for name, lr, loss in map(
        json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else []
    ):
        losses.setdefault(name, {})[lr] = loss
    return losses


def best_rate(losses: dict[float, float]) -> float:
    return min(losses, key=losses.__getitem__)


def search() -> None:
    """Rates a factor of 2 apart, until the best has a worse one on each side."""
    everything = hs.broadcast_object(finished())
    for name, (rule, _, peer) in CONTENDERS.items():
        losses = everything[name]
        first = best_rate(everything[peer]) if peer else language_model.RATES[rule]
        while len(losses) < MOST_RATES:
            best = best_rate(losses) if losses else first
            if (
                lr := next((r for r in (best, best / 2, best * 2) if r not in losses), None)
            ) is None:
                break
            losses[lr] = train(name, lr)[-1][1]
            if hs.rank() == 0:
                RESULTS.parent.mkdir(exist_ok=True)
                with RESULTS.open("a") as file:
                    print(json.dumps([name, lr, losses[lr]]), file=file)
                print(f"{name}, lr {lr:g}: {losses[lr]:.4f}", file=sys.stderr, flush=True)


def report() -> None:
    losses, rows = finished(), []
    for name, (_, _, peer) in CONTENDERS.items():
        own = losses[name]
        least = min(own.values())
        above = f"{least / min(losses[peer].values()) - 1:+.1%}" if peer else ""
        tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(own.items()))
        rows.append([name, f"{least:.3f}", above, tried])
    print_table(["Contender", "Best loss", "Against synchronous", "Loss by learning rate"], rows)


def plot() -> None:
    from matplotlib.figure import Figure

    with namespaces.cluster(RANKS) as hosts:
        # With the usual burst, a whole ballot of this small model would pass without delay.
        subprocess.run(["sh", "-ec", hosts.shaping(LINK, burst="4kb")], check=True)
        curves = run_ranks(__file__, hosts, "plot")
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in zip(PLOTTED, curves, strict=True):
        rule, schedule, _ = CONTENDERS[name]
        color, line = "C0" if rule == "signadamw" else "C1", "-" if schedule else "--"
        axes.plot(*zip(*curve, strict=True), line, color=color, marker=".", label=name)
    axes.set(xlabel="seconds", ylabel="held-out loss (nats per byte)", xlim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
    ends = (
        [name, f"{c[-1][0]:.1f}", f"{c[-1][1]:.3f}"]
        for name, c in zip(PLOTTED, curves, strict=True)
    )
    print_table([f"{STEPS} steps at {LINK}/s", "Seconds", "Loss"], ends)


if __name__ == "__main__":
    if sys.argv[1:] == ["--rank"]:
        hs.init()
        search()
    elif sys.argv[1:] == ["--rank", "plot"]:
        hs.init()
        pause = SLOW_RANK_SECONDS * (hs.rank() == RANKS - 1)
        tried = hs.broadcast_object(finished())
        for contender in PLOTTED:
            emit(train(contender, best_rate(tried[contender]), SNAPSHOTS, pause))
    elif sys.argv[1:] != ["plot"]:
        run_ranks(__file__, RANKS)
        report()
    elif why_not := namespaces.unavailable():
        sys.exit(f"the plot {why_not}")
    elif not all(map(finished().get, PLOTTED)):
        sys.exit("the plot needs the best learning rates; run `make quality-schedules` first")
    else:
        plot()
