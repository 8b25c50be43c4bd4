"""The tables, cost model and plot of `step.py`. Run alone, it redraws the last results."""

from __future__ import annotations

import json
import math
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from harness import RESULTS, print_table
from workloads import MODELS

PAYLOAD_SHARE = 1448 / 1514  # Of a full Ethernet frame that carries TCP.
SEQUENCER_SECONDS = 0.73e-3  # For each rank in a step, by `overheads.py sequencer` at 64 ranks.
SIGNUM, AVERAGING, ALONE = "horosign Signum", "horosign averaging", "no communication"


class Row(NamedTuple):
    model: str
    mbit: int
    ranks: int
    seconds: dict[str, list[float]]
    signum_apply: float

    @property
    def link(self) -> str:
        if not self.mbit:
            return f"one host, {self.ranks} ranks"
        rate = f"{self.mbit // 1000} Gbit/s" if self.mbit >= 1000 else f"{self.mbit} Mbit/s"
        return f"{self.ranks} hosts, {rate}"

    @property
    def ranks_a_core(self) -> float:
        return max(1, self.ranks / len(os.sched_getaffinity(0)))

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def cell(self, name: str) -> str:
        """The median and the median distance from it."""
        median, times = self.median(name), self.seconds[name]
        spread = statistics.median(abs(time - median) for time in times)
        return f"{median * 1e3:.0f}" + (f" ± {spread * 1e3:.0f}" if len(times) > 1 else "")


def wire_seconds(model: str, ranks: int, mbit: int, *, votes: bool) -> float:
    if votes:
        bits = min(ranks - 1, (3 - ranks % 2) * (ranks - 1) / ranks)
    else:
        bits = 64 * (ranks - 1) / ranks
    return bits * sum(map(math.prod, MODELS[model]())) / (mbit * 1e6 * PAYLOAD_SHARE)


def modelled(local: Row, ranks: int, mbit: int, name: str, ranks_a_core: float = 1) -> float:
    """The longer of the step on one host, and the exchange followed by the weights' update."""
    wire = wire_seconds(local.model, ranks, mbit, votes=name == SIGNUM)
    exchange = max(wire, ranks * SEQUENCER_SECONDS)
    return max(ranks_a_core * local.median(name), exchange + ranks_a_core * local.signum_apply)


def _print_model(rows: Sequence[Row]) -> None:
    local = {row.model: row for row in rows if not row.mbit}
    print_table(
        [
            "model, link",
            "Signum: model",
            "measured ÷ model",
            "averaging: model",
            "measured ÷ model",
        ],
        (
            [f"{row.model}, {row.link}"]
            + [
                cell
                for name in (SIGNUM, AVERAGING)
                for model in [
                    modelled(local[row.model], row.ranks, row.mbit, name, row.ranks_a_core)
                ]
                for cell in (f"{model * 1e3:.0f}", f"{row.median(name) / model:.2f}")
            ]
            for row in rows
            if row.mbit
        ),
    )
    sizes, first = (2, 8, 64, 1024), next(iter(local.values()))
    print_table(
        [f"{first.model}, 1 Gbit/s, modelled", *(f"{size:,} ranks" for size in sizes)],
        (
            [name, *(f"{modelled(first, size, 1000, name) * 1e3:.0f}" for size in sizes)]
            for name in (SIGNUM, AVERAGING)
        ),
    )


def _plot(rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(row.model for row in rows))
    figure = Figure(figsize=(5.5 * len(models) + 2, 4.2), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        own = [row for row in rows if row.model == model and row.ranks == 2]
        links = [row.link.replace(", ", "\n") for row in own]
        for name in own[0].seconds:
            style = "o-" if name.startswith("horosign") else ":" if ALONE in name else "s--"
            axes.plot(links, [row.median(name) * 1e3 for row in own], style, label=name)
        axes.set(title=f"{model}'s shapes", ylabel="ms a step", yscale="log")
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(RESULTS / "step.png", dpi=90)


def report(rows: Sequence[Row]) -> None:
    for model in dict.fromkeys(row.model for row in rows):
        own = [row for row in rows if row.model == model]
        ratios = {
            "**best DDP ÷ Signum**": [
                min(row.median(name) for name in row.seconds if name.startswith("DDP"))
                / row.median(SIGNUM)
                for row in own
            ],
            "**Signum ÷ no communication**": [r.median(SIGNUM) / r.median(ALONE) for r in own],
            "**SignAdamW ÷ no communication, AdamW**": [
                row.median("horosign SignAdamW") / row.median(f"{ALONE}, AdamW") for row in own
            ],
            "**DDP fp32 ÷ averaging**": [r.median("DDP fp32") / r.median(AVERAGING) for r in own],
        }
        print_table(
            [f"{model}, ms a step", *(row.link for row in own)],
            [[name, *(row.cell(name) for row in own)] for name in own[0].seconds]
            + [[name, *(f"{ratio:.2f}" for ratio in values)] for name, values in ratios.items()],
        )
    _print_model(rows)
    _plot(rows)
    print(f"\nThe plot is {RESULTS / 'step.png'}")


if __name__ == "__main__":
    report([Row(*row) for row in json.loads((RESULTS / "step.json").read_text())])
