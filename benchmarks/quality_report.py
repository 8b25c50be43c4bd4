"""Put the results of a study of make/quality.mk into the docs' tables and plots."""

import argparse
import json
import math
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import quality_runs
from quality_runs import (
    BAD_VOTERS,
    DENSE_ADAMW,
    DENSE_MUON,
    FASHION_MNIST,
    LANGUAGE_MODEL,
    RECIPES,
    RULES,
    SEARCH_RANKS,
    TRANSFORMER,
    Contender,
    Run,
    Task,
    Tuning,
)

DOCS = Path(__file__).parent.parent / "docs"
# Each optimizer's name, colour and line.
LOOKS = {
    "adamw": ("AdamW", "#000000", "--"),
    "sgd": ("SGD", "#999999", "--"),
    "muon": ("Muon", "#0072b2", "--"),
    "signmuon": ("SignMuon", "#009e73", "-"),
    "signadamw": ("SignAdamW", "#d55e00", "-"),
    "signum": ("Signum", "#0072b2", "-"),
    "lion": ("Lion", "#009e73", "-"),
    "signsgd": ("SignSGD", "#cc79a7", "-"),
}


def label(contender: Contender) -> str:
    name, _, line = LOOKS[contender.optimizer]
    if not contender.local:
        return name + ", dense" * (line == "--")
    outer = f", {contender.outer_lr:g}, {contender.outer_momentum:g}"
    given = outer * bool(contender.outer_momentum) + ", bits=32" * (contender.bits == 32)
    return f"{name}, Local({contender.local}{given})" + ", sharded" * (contender.exchange != "auto")


def put_table(page: str, name: str, rows: list[list[str]]) -> None:
    """Replace what stands between the page's two marks for `name`."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    table, start, end = "\n".join(lines), f"<!-- {name} -->", f"<!-- end of {name} -->"
    text = (DOCS / page).read_text(encoding="utf-8")
    before, after = text[: text.index(start)], text[text.index(end) :]
    (DOCS / page).write_text(f"{before}{start}\n{table}\n{after}", encoding="utf-8")
    print(f"{name}\n{table}\n")


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / name, dpi=100)


def draw(axes: Axes, optimizer: str, x: Any, y: Any) -> None:
    _, colour, line = LOOKS[optimizer]
    axes.plot(x, y, line, color=colour, label=label(Contender(optimizer)), marker=".")


def tuned(
    runs: list[Run], task: Task, contender: Contender, ranks: int = SEARCH_RANKS
) -> list[Run]:
    """Each seed's run with the best tuning, the search's seed first."""
    best = quality_runs.searched(runs, task, contender)[0].tuning
    found = quality_runs.select(runs, task=task, contender=contender, ranks=ranks, tuning=best)
    return sorted(found, key=lambda run: run.seed)


def loss(seeds: list[Run]) -> float:
    return mean(run.loss for run in seeds)


def with_range(seeds: list[Run]) -> str:
    least, *others = sorted(run.loss for run in seeds)
    spread = f"{least:.3f} to {others[-1]:.3f}" if others else "one seed"
    return f"{loss(seeds):.3f} ({spread})"


def against(seeds: list[Run], peer: list[Run]) -> str:
    """Over the seeds that both have."""
    return "" if seeds == peer else f"{loss(seeds) / loss(peer[: len(seeds)]) - 1:+.1%}"


def share(run: Run) -> str:
    saving = run.fp32_bytes / run.bytes_sent[-1]
    return "1" if round(saving) == 1 else f"1/{saving:,.0f}"


def search(runs: list[Run], task: Task, contender: Contender) -> str:
    found = quality_runs.searched(runs, task, contender)
    best = found[0].tuning

    def cell(run: Run) -> str:
        own: Tuning = run.tuning
        text = f"{own.lr:g}" + f" with a warm-up of {own.warm_up:g}" * (own.warm_up != best.warm_up)
        text += (" clipped" if own.clip else " unclipped") * (own.clip != best.clip)
        text += f": {run.loss:.3f}".replace("inf", "diverged")
        return f"**{text}**" if own == best else text

    return ", ".join(map(cell, sorted(found, key=lambda run: run.tuning.lr)))


def plot_recipes(by_contender: dict[Contender, list[Run]]) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    for (contender, seeds), marker in zip(by_contender.items(), "osD^vP*X<>hp", strict=False):
        losses, colour = [run.loss for run in seeds], LOOKS[contender.optimizer][1]
        megabytes = seeds[0].bytes_sent[-1] / 1e6
        axes.vlines(megabytes, min(losses), max(losses), colour, linewidth=1)
        axes.plot(megabytes, loss(seeds), marker, color=colour, label=label(contender), ms=8)
    axes.axhline(loss(by_contender[DENSE_ADAMW]), color="#000000", linestyle="--", linewidth=1)
    axes.set(xlabel="MB sent by a rank in the whole run", xscale="log")
    axes.set_ylabel("held-out loss (nats per byte)")
    figure.legend(loc="outside right upper", frameon=False)
    save(figure, "recipes.png")


def report_recipes() -> None:
    runs = quality_runs.read()
    best = {entrant.contender: tuned(runs, TRANSFORMER, entrant.contender) for entrant in RECIPES}
    rows = [["Contender", "Held-out loss (range)", "Against AdamW", "Against Muon", "Bytes"]]
    for contender, seeds in best.items():
        peers = (against(seeds, best[peer]) for peer in (DENSE_ADAMW, DENSE_MUON))
        rows.append([label(contender), with_range(seeds), *peers, share(seeds[0])])
    put_table("quality.md", "Recipes", rows)

    sizes = sorted({SEARCH_RANKS}.union(*(entrant.other_ranks for entrant in RECIPES)))
    rows = [["Contender", *(f"{ranks} ranks" for ranks in sizes)]]
    for contender in (entrant.contender for entrant in RECIPES if entrant.other_ranks):
        firsts = (tuned(runs, TRANSFORMER, contender, ranks)[0] for ranks in sizes)
        cells = (
            f"{run.loss:.3f} ({against([run], best[DENSE_ADAMW])}), {share(run)}" for run in firsts
        )
        rows.append([label(contender), *cells])
    put_table("quality.md", "Ranks", rows)

    rows = [[label(contender), search(runs, TRANSFORMER, contender)] for contender in best]
    put_table("quality.md", "Tunings", [["Contender", "Rate: loss"], *rows])
    plot_recipes(best)


def results_of_rules(runs: list[Run], task: Task) -> list[list[str]]:
    rows = [["Optimizer", "Rate", "2 ranks", "4 ranks (range)", "8 ranks", "Against AdamW"]]
    rows[0] += ["Accuracy"] * (task == FASHION_MNIST) + ["MB sent at 2, 4, 8 ranks"]
    for rule in RULES:
        (two,), four, (eight,) = (tuned(runs, task, rule, ranks) for ranks in (2, 4, 8))
        row = [label(rule), f"{two.tuning.lr:g}", f"{two.loss:.3f}", with_range(four)]
        row += [f"{eight.loss:.3f}", against(four, tuned(runs, task, DENSE_ADAMW))]
        if task == FASHION_MNIST:
            row += [f"{mean(run.accuracy or math.nan for run in four):.1%}"]
        row += [", ".join(f"{run.bytes_sent[-1] / 1e6:.1f}" for run in (two, four[0], eight))]
        rows.append(row)
    return rows


def report_rules() -> None:
    runs, tasks = quality_runs.read(), (LANGUAGE_MODEL, FASHION_MNIST)
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    for task, (by_steps, by_bytes) in zip(tasks, figure.subplots(2, 2, sharey="row"), strict=True):
        put_table("quality.md", task.name, results_of_rules(runs, task))
        for rule in RULES:
            seeds = tuned(runs, task, rule)
            losses = np.mean([run.losses for run in seeds], axis=0)
            draw(by_steps, rule.optimizer, seeds[0].steps, losses)
            draw(by_bytes, rule.optimizer, np.array(seeds[0].bytes_sent) / 1e6, losses)
        by_steps.set(title=f"{task.name}, by steps", xlabel="steps", ylabel="held-out loss (nats)")
        by_bytes.set(title=f"{task.name}, by bytes", xlabel="MB sent by a rank", xscale="log")
    figure.legend(*by_steps.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    rows = [[label(rule), *(search(runs, task, rule) for task in tasks)] for rule in RULES]
    put_table("quality.md", "Searches", [["Optimizer", *(task.name for task in tasks)], *rows])
    save(figure, "quality.png")


def report_bad_voters() -> None:
    runs = {(run["case"], run["optimizer"]): run for run in json.loads(BAD_VOTERS.read_text())}
    cases = list(dict.fromkeys(case for case, _ in runs))
    rows = [["Bad ranks of 7", *cases]]
    for name in dict.fromkeys(name for _, name in runs):
        found = [runs.get((case, name)) for case in cases]
        rows += [
            [
                label(Contender(name)),
                *(f"{run['accuracies'][-1]:.1%}" if run else "" for run in found),
            ]
        ]
    put_table("optimizers.md", "Bad voters", rows)

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for case, axes in zip(cases, figure.subplots(1, len(cases), sharey=True), strict=True):
        for name in ("sgd", "signadamw", "signum"):
            run = runs[case, name]
            draw(axes, name, run["steps"], 100 * np.array(run["accuracies"]))
        axes.set(title="no bad rank" if case == "none" else case, xlabel="steps", ylim=(0, 100))
    figure.axes[0].set_ylabel("test accuracy (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    save(figure, "bad_voters.png")


if __name__ == "__main__":
    reports = {"recipes": report_recipes, "rules": report_rules, "bad-voters": report_bad_voters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=reports)
    reports[parser.parse_args().study]()
