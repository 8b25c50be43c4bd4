"""Whole runs, each a job of its own: to learn the loss that one reaches."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import fashion_mnist
import horosign as hs
from benchmarks import QUICK, training
from benchmarks.harness import Hosts, run
from benchmarks.recipes import LOCAL, SCHEDULES, Recipe, other_rates, synchronous
from benchmarks.search import descend
from benchmarks.store import Store
from benchmarks.tasks import FASHION_MNIST, TASKS, UNFLUSHED, Task

SEARCH_RANKS = 4
_STUDY_KEYS = "task", "contender", "tuning", "ranks", "seed"


@dataclass(frozen=True)
class Trial:
    """All that decides the loss of a run."""

    task: str
    recipe: Recipe
    steps: int
    hosts: int = 1
    slots: int = 1
    seed: int = 0

    def smallest(self) -> "Trial":
        """For the quick form. All that a search would try come to the same run."""
        recipe = replace(self.recipe, lr=1e-3, warm_up=0.1, clip=None)
        recipe = replace(recipe, windows=recipe.windows[:2])
        return Trial(self.task, recipe, 16, min(self.hosts, 2), min(self.slots, 2))


def trial_of(task: Task, recipe: Recipe, hosts: int = 1, slots: int = SEARCH_RANKS) -> Trial:
    return Trial(task.name, recipe, task.steps, hosts, slots)


@dataclass
class Outcome:
    # The three lists have one entry for each evaluation.
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    bytes_sent: list[float] = field(default_factory=list)  # A rank's mean, control included.
    fp32_bytes: float = 0  # What averaging needs for the gradients alone.
    accuracy: float | None = None

    @property
    def loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


def _train(trial: Trial) -> Outcome:
    task, outcome, sent = TASKS[trial.task], Outcome(), 0
    with training.start(task, trial.recipe, trial.steps, trial.seed) as own:
        for evaluation in range(1, task.evaluations + 1):
            end, before = trial.steps * evaluation // task.evaluations, hs.comm_stats()
            try:
                while own.done < end:
                    own.step()
                own.flush()
            except hs.NonFiniteError:
                return Outcome([end], [math.inf], [math.nan])
            stats = hs.comm_stats() - before
            own.check()
            sent += stats.bytes_sent
            outcome.fp32_bytes += stats.fp32_allreduce_bytes
            outcome.steps.append(end)
            outcome.losses.append(task.held_out_loss(own.model))
            outcome.bytes_sent.append(sum(hs.allgather_object(sent)) / hs.size())
    if task is FASHION_MNIST:
        outcome.accuracy = fashion_mnist.accuracy(own.model, task.load()[1])
    return outcome


@functools.cache
def measure(trial: Trial) -> Outcome:
    if QUICK and trial != trial.smallest():
        return measure(trial.smallest())
    outcome = run(Hosts(trial.hosts, trial.slots), _train, trial)
    print(f"{trial}: {outcome.loss:.4f}", flush=True)
    return outcome


def _recipe(fields: Any) -> Recipe:
    recipe = Recipe(**fields)
    return replace(recipe, outer=tuple(fields["outer"]), windows=tuple(recipe.windows))


def _parse(line: Any) -> tuple[Trial, Outcome]:
    match line:
        case [trial, outcome]:
            return Trial(**trial | {"recipe": _recipe(trial["recipe"])}), Outcome(**outcome)
        # The rest are the earlier formats of the quality studies and the schedules.
        case {"contender": _}:
            task, own, tuning, ranks, seed = map(line.pop, _STUDY_KEYS)
            size, outer = own.pop("local"), (own.pop("outer_lr"), own.pop("outer_momentum"))
            way = LOCAL if size else synchronous(own["optimizer"], tuning["lr"]).way
            recipe = Recipe(way, size=size, outer=outer, **own, **tuning)
            return Trial(task["name"], recipe, task["steps"], 1, ranks, seed), Outcome(**line)
        case [name, lr, loss]:
            return trial_of(UNFLUSHED, replace(SCHEDULES[name], lr=lr)), Outcome(losses=[loss])
    raise ValueError(f"{line} is no stored run; remove that line")


class Runs(Store[Trial, Outcome]):
    """`runs[trial]` is its outcome. It is trained only if the file lacks it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _parse)

    def __getitem__(self, trial: Trial) -> Outcome:
        return self.ensure(trial, measure, trial)

    def search(
        self, start: Trial, neighbours: Callable[[Recipe], list[Recipe]] = other_rates
    ) -> list[Trial]:
        """For the least loss. Returns all that it tried, the best first."""

        def around(trial: Trial) -> list[Trial]:
            return [replace(trial, recipe=other) for other in neighbours(trial.recipe)]

        return descend(start, around, lambda trial: self[trial].loss)

    def describe(self, tried: list[Trial]) -> str:
        """A search's rates with their losses, for a table."""
        best, cells = tried[0].recipe, []
        for trial in sorted(tried, key=lambda trial: trial.recipe.lr):
            recipe, loss = trial.recipe, self[trial].loss
            text = f"{recipe.lr:g}"
            if recipe.warm_up != best.warm_up:
                text += f" with a warm-up of {recipe.warm_up:g}"
            if recipe.clip != best.clip:
                text += " clipped" if recipe.clip else " unclipped"
            text += f": {loss:.3f}" if math.isfinite(loss) else ": diverged"
            cells.append(f"**{text}**" if recipe == best else text)
        return ", ".join(cells)
