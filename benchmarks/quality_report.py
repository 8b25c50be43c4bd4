"""Put the results of `make quality` or `make bad-voters` into docs/optimizers.md and its plots."""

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
from quality_runs import BAD_VOTERS, FASHION_MNIST, LANGUAGE_MODEL, SEARCH_RANKS, SEEDS, Run, Task

PAGE = Path(__file__).parent.parent / "docs" / "optimizers.md"
TASKS = (LANGUAGE_MODEL, FASHION_MNIST)
# Each optimizer's name, colour and line.
LOOKS = {
    "adamw": ("AdamW, dense", "#000000", "--"),
    "sgd": ("SGD, dense", "#999999", "--"),
    "signadamw": ("SignAdamW", "#d55e00", "-"),
    "signum": ("Signum", "#0072b2", "-"),
    "lion": ("Lion", "#009e73", "-"),
    "signsgd": ("SignSGD", "#cc79a7", "-"),
}


def put_table(name: str, rows: list[list[str]]) -> None:
    """Replace what stands between the page's two marks for `name`."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    table, start, end = "\n".join(lines), f"<!-- {name} -->", f"<!-- end of {name} -->"
    page = PAGE.read_text(encoding="utf-8")
    before, after = page[: page.index(start)], page[page.index(end) :]
    PAGE.write_text(f"{before}{start}\n{table}\n{after}", encoding="utf-8")
    print(f"{name}\n{table}\n")


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    (PAGE.parent / "images").mkdir(exist_ok=True)
    figure.savefig(PAGE.parent / "images" / name, dpi=100)


def draw(axes: Axes, optimizer: str, x: Any, y: Any) -> None:
    label, colour, line = LOOKS[optimizer]
    axes.plot(x, y, line, color=colour, label=label, marker=".")


def at_best_rate(runs: list[Run], task: Task, name: str, ranks: int = SEARCH_RANKS) -> list[Run]:
    lr = quality_runs.searched(runs, task, name)[0].lr
    return quality_runs.select(runs, task=task, optimizer=name, ranks=ranks, lr=lr)


def results(runs: list[Run], task: Task) -> list[list[str]]:
    rows = [["Optimizer", "Rate", "2 ranks", "4 ranks (range)", "8 ranks", "Against AdamW"]]
    rows[0] += ["Accuracy"] * (task == FASHION_MNIST) + ["MB sent at 2, 4, 8 ranks"]
    dense = mean(run.loss for run in at_best_rate(runs, task, "adamw"))
    for name, (label, _, _) in LOOKS.items():
        two, four, eight = (at_best_rate(runs, task, name, ranks) for ranks in (2, 4, 8))
        if len(four) < len(SEEDS):  # An interrupted study may not have the best rate yet.
            rows.append([label, *["not run"] * (len(rows[0]) - 1)])
            continue
        losses = [run.loss for run in four]
        row = [label, f"{four[0].lr:g}", f"{two[0].loss:.3f}" if two else "not run"]
        row += [f"{mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"]
        row += [f"{eight[0].loss:.3f}" if eight else "not run"]
        row += ["" if name == "adamw" else f"{mean(losses) / dense - 1:+.1%}"]
        if task == FASHION_MNIST:
            row += [f"{mean(run.accuracy or math.nan for run in four):.1%}"]
        sent = (
            f"{size[0].bytes_sent[-1] / 1e6:.1f}" if size else "-" for size in (two, four, eight)
        )
        row += [", ".join(sent)]
        rows.append(row)
    return rows


def searches(runs: list[Run]) -> list[list[str]]:
    rows = [["Optimizer", *(task.name for task in TASKS)]]
    for name, (label, _, _) in LOOKS.items():
        rows.append([label])
        for task in TASKS:
            best, *_ = found = quality_runs.searched(runs, task, name)
            cells = (
                ("**{:g}: {:.3f}**" if run is best else "{:g}: {:.3f}").format(run.lr, run.loss)
                for run in sorted(found, key=lambda run: run.lr)
            )
            rows[-1].append(", ".join(cells).replace("inf", "diverged"))
    return rows


def report_quality() -> None:
    runs = quality_runs.read()
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    for task, (by_steps, by_bytes) in zip(TASKS, figure.subplots(2, 2, sharey="row"), strict=True):
        put_table(task.name, results(runs, task))
        for name in LOOKS:
            seeds = at_best_rate(runs, task, name)
            if len(seeds) < len(SEEDS):
                continue
            losses = np.mean([run.losses for run in seeds], axis=0)
            draw(by_steps, name, seeds[0].steps, losses)
            draw(by_bytes, name, np.array(seeds[0].bytes_sent) / 1e6, losses)
        by_steps.set(title=f"{task.name}, by steps", xlabel="steps", ylabel="held-out loss (nats)")
        by_bytes.set(title=f"{task.name}, by bytes", xlabel="MB sent by a rank", xscale="log")
    figure.legend(*by_steps.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    put_table("Searches", searches(runs))
    save(figure, "quality.png")


def report_bad_voters() -> None:
    runs = {(run["case"], run["optimizer"]): run for run in json.loads(BAD_VOTERS.read_text())}
    cases = list(dict.fromkeys(case for case, _ in runs))
    rows = [["Bad ranks of 7", *cases]]
    for name in dict.fromkeys(name for _, name in runs):
        found = [runs.get((case, name)) for case in cases]
        rows += [
            [LOOKS[name][0], *(f"{run['accuracies'][-1]:.1%}" if run else "" for run in found)]
        ]
    put_table("Bad voters", rows)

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
    reports = {"quality": report_quality, "bad-voters": report_bad_voters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=reports)
    reports[parser.parse_args().study]()
