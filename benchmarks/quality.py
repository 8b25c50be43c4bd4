"""The held-out loss that each recipe and sign rule reaches.

Runs that build/quality.jsonl holds are not repeated; delete it to start afresh.
"""

from dataclasses import replace
from statistics import mean
from typing import Any

import numpy as np

import fashion_mnist
import language_model
from benchmarks import ROOT
from benchmarks.recipes import DENSE, LOCAL, QUALITY, RULES, Entrant, Recipe, synchronous
from benchmarks.report import IMAGES, MARKERS, picture, put_table
from benchmarks.runs import Outcome, Runs, trial_of
from benchmarks.tasks import FASHION_MNIST, LANGUAGE_MODEL, TRANSFORMER, Task

STORED = ROOT / "build" / "quality.jsonl"
# Each optimizer's name and colour.
LOOKS = {
    "adamw": ("AdamW", "#000000"),
    "sgd": ("SGD", "#999999"),
    "muon": ("Muon", "#0072b2"),
    "signmuon": ("SignMuon", "#009e73"),
    "signadamw": ("SignAdamW", "#d55e00"),
    "signum": ("Signum", "#0072b2"),
    "lion": ("Lion", "#009e73"),
    "signsgd": ("SignSGD", "#cc79a7"),
}


def label(recipe: Recipe) -> str:
    name, _ = LOOKS[recipe.optimizer]
    if recipe.way != LOCAL:
        return f"{name}, dense" if recipe.way == DENSE else name
    arguments = [str(recipe.size)]
    if recipe.outer[1]:
        arguments += [f"{value:g}" for value in recipe.outer]
    if recipe.bits != 1:
        arguments.append(f"bits={recipe.bits}")
    text = f"{name}, Local({', '.join(arguments)})"
    return text if recipe.exchange == "auto" else f"{text}, {recipe.exchange}"


def draw(axes: Any, recipe: Recipe, x: Any, y: Any) -> None:
    line = ".--" if recipe.way == DENSE else ".-"
    axes.plot(x, y, line, color=LOOKS[recipe.optimizer][1], label=label(recipe))


def share_of_bytes(outcome: Outcome) -> str:
    saving = outcome.fp32_bytes / outcome.bytes_sent[-1]
    return "1" if round(saving) == 1 else f"1/{saving:,.0f}"


class Tuned:
    """An entrant after its search, with a run of the best recipe for each seed."""

    def __init__(self, runs: Runs, task: Task, entrant: Entrant) -> None:
        tried = runs.search(trial_of(task, entrant.start), entrant.neighbours)
        self._runs, self._best = runs, tried[0]
        self.recipe, self.search = self._best.recipe, runs.describe(tried)
        self.label = label(self.recipe)
        self.seeds = [runs[replace(self._best, seed=seed)] for seed in entrant.seeds]
        self.losses = [outcome.loss for outcome in self.seeds]

    def on(self, ranks: int) -> Outcome:
        """With the search's seed."""
        return self._runs[replace(self._best, slots=ranks)]

    def with_range(self) -> str:
        least, *others = sorted(self.losses)
        spread = f"{least:.3f} to {others[-1]:.3f}" if others else "one seed"
        return f"{mean(self.losses):.3f} ({spread})"

    def against(self, peer: "Tuned") -> str:
        """Over the seeds that both have."""
        theirs = peer.losses[: len(self.losses)]
        return "" if self is peer else f"{mean(self.losses) / mean(theirs) - 1:+.1%}"


def recipes() -> None:
    runs, sizes = Runs(STORED), (2, 4, 8, 16)
    field = [Tuned(runs, TRANSFORMER, entrant) for entrant in QUALITY]
    adamw, muon, *_ = field

    def cell(outcome: Outcome) -> str:
        above = outcome.loss / adamw.losses[0] - 1
        return f"{outcome.loss:.3f} ({above:+.1%}), {share_of_bytes(outcome)}"

    header = ["Contender", "Held-out loss (range)", "Against AdamW", "Against Muon", "Bytes"]
    rows, by_ranks = [], []
    for own, entrant in zip(field, QUALITY, strict=True):
        peers = own.against(adamw), own.against(muon)
        rows.append([own.label, own.with_range(), *peers, share_of_bytes(own.seeds[0])])
        if entrant.on_other_ranks:
            by_ranks.append([own.label, *(cell(own.on(ranks)) for ranks in sizes)])
    put_table("Recipes", header, rows)
    put_table("Ranks", ["Contender", *(f"{ranks} ranks" for ranks in sizes)], by_ranks)
    put_table("Tunings", ["Contender", "Rate: loss"], ([c.label, c.search] for c in field))

    with picture(IMAGES / "recipes.png", (10, 4.5)) as axes:
        for own, marker in zip(field, MARKERS, strict=False):
            megabytes, colour = own.seeds[0].bytes_sent[-1] / 1e6, LOOKS[own.recipe.optimizer][1]
            axes.vlines(megabytes, min(own.losses), max(own.losses), colour, linewidth=1)
            axes.plot(megabytes, mean(own.losses), marker, color=colour, label=own.label, ms=8)
        axes.axhline(mean(adamw.losses), color="#000000", linestyle="--", linewidth=1)
        axes.set(xlabel="MB sent by a rank in the whole run", xscale="log")
        axes.set_ylabel("held-out loss (nats per byte)")


def _row_of_rule(own: Tuned, adamw: Tuned) -> dict[str, str]:
    two, four, eight = map(own.on, (2, 4, 8))
    row = {
        "Optimizer": own.label,
        "Rate": f"{own.recipe.lr:g}",
        "2 ranks": f"{two.loss:.3f}",
        "4 ranks (range)": own.with_range(),
        "8 ranks": f"{eight.loss:.3f}",
        "Against AdamW": own.against(adamw),
    }
    if four.accuracy is not None:
        row["Accuracy"] = f"{mean(outcome.accuracy or 0 for outcome in own.seeds):.1%}"
    megabytes = (f"{outcome.bytes_sent[-1] / 1e6:.1f}" for outcome in (two, four, eight))
    return row | {"MB sent at 2, 4, 8 ranks": ", ".join(megabytes)}


def rules() -> None:
    runs, searches = Runs(STORED), dict[str, list[str]]()
    starts = {LANGUAGE_MODEL: language_model.RATES, FASHION_MNIST: fashion_mnist.RATES}
    with picture(IMAGES / "quality.png", (11, 7.5), 2, 2, sharey="row") as grid:
        for (task, rates), (by_steps, by_bytes) in zip(starts.items(), grid, strict=True):
            field = [Tuned(runs, task, Entrant(synchronous(rule, rates[rule]))) for rule in RULES]
            rows = [_row_of_rule(own, field[0]) for own in field]
            put_table(task.name, list(rows[0]), (list(row.values()) for row in rows))
            for own in field:
                searches.setdefault(own.label, [own.label]).append(own.search)
                losses = np.mean([outcome.losses for outcome in own.seeds], axis=0)
                draw(by_steps, own.recipe, own.seeds[0].steps, losses)
                draw(by_bytes, own.recipe, np.array(own.seeds[0].bytes_sent) / 1e6, losses)
            by_steps.set(title=f"{task.name}, by steps", xlabel="steps")
            by_steps.set_ylabel("held-out loss (nats)")
            by_bytes.set(title=f"{task.name}, by bytes", xlabel="MB sent by a rank", xscale="log")
    put_table("Searches", ["Optimizer", *(task.name for task in starts)], searches.values())


PARTS = [recipes, rules]
