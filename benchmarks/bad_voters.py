"""Accuracy on Fashion-MNIST with ranks that corrupt their gradients."""

import warnings
from dataclasses import replace
from typing import Any

import byzantine
import fashion_mnist
import horosign as hs
from benchmarks import RESULTS, sized, training
from benchmarks.harness import Hosts, run
from benchmarks.quality import draw, label
from benchmarks.recipes import VOTE, Recipe, synchronous
from benchmarks.report import IMAGES, picture, put_table
from benchmarks.store import Store
from benchmarks.tasks import FASHION_MNIST

RANKS, STEPS, STEPS_A_POINT = sized((7, 600, 50), quick=(3, 50, 50))
TASK = replace(FASHION_MNIST, batch_size=64 * RANKS)
IN_EVERY_CASE = [
    synchronous("signum", 2e-3),
    synchronous("signadamw", 4e-3),
    synchronous("sgd", 0.1),
]
OTHERS = [synchronous("lion", 1e-3), synchronous("signsgd", 2e-3)]
CASES = {
    "none": [],
    "3 invert": ["invert"] * 3,
    "1 inverts and scales": ["invert-and-scale"],
    "3 randomise": ["randomise"] * 3,
    "1 sticks": ["stick"],
}


def _train(recipe: Recipe, case: str) -> dict[str, Any]:
    own, test = training.start(TASK, recipe, STEPS), TASK.load()[1]
    byzantine.corrupt(own.model, CASES[case])
    steps, accuracies, agreement = [0], [fashion_mnist.accuracy(own.model, test)], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            while own.done < STEPS:
                own.step()
                if own.done % STEPS_A_POINT == 0:
                    steps.append(own.done)
                    accuracies.append(fashion_mnist.accuracy(own.model, test))
                    if recipe.way == VOTE:
                        agreement.append(own.optimizer.agreement())
        except hs.NonFiniteError:
            steps.append(STEPS)
            accuracies.append(fashion_mnist.accuracy(own.model, test))
    said = "".join(str(warning.message) for warning in caught)
    named = [rank for rank in range(hs.size()) if f"rank {rank} agreed" in said]
    return {"steps": steps, "accuracies": accuracies, "agreement": agreement, "named": named}


def _train_each(recipe: Recipe) -> dict[str, Any]:
    cases = CASES if recipe in IN_EVERY_CASE else ["3 invert"]
    return {case: _train(recipe, case) for case in cases}


def accuracy(resume: bool = False) -> None:
    store, rows = Store[str, Any](RESULTS / "bad_voters.jsonl", resume=resume), []
    for recipe in IN_EVERY_CASE + OTHERS:
        found = store.ensure(recipe.optimizer, run, Hosts(slots=RANKS), _train_each, recipe)
        cells = dict.fromkeys(CASES, "")
        for case, own in found.items():
            print(f"{label(recipe)}, {case}: warnings name the ranks {own['named']}")
            cells[case] = f"{own['accuracies'][-1]:.1%}"
        rows.append([label(recipe), *cells.values()])
    put_table("Bad voters", [f"Bad ranks of {RANKS}", *CASES], rows)

    with picture(IMAGES / "bad_voters.png", (13, 3.4), 1, len(CASES), sharey=True) as grid:
        for case, axes in zip(CASES, grid, strict=True):
            for recipe in reversed(IN_EVERY_CASE):
                own = store.results[recipe.optimizer][case]
                draw(axes, recipe, own["steps"], [100 * share for share in own["accuracies"]])
            axes.set(title="no bad rank" if case == "none" else case, xlabel="steps", ylim=(0, 100))
        grid[0].set_ylabel("test accuracy (%)")


PARTS = [accuracy]
