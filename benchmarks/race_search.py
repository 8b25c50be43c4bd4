"""Each racer's fewest steps to the loss at which dense AdamW ends."""

import math
from dataclasses import replace
from typing import Any

from benchmarks import ROOT
from benchmarks.recipes import DDP_ADAMW, Racer, Recipe
from benchmarks.runs import Runs, Trial
from benchmarks.search import descend
from benchmarks.tasks import TRANSFORMER

SLOPE = 0.15  # The loss falls by about this much when a run is e times as long.
NEAR = 0.08  # A run has settled its recipe if it was within this share of the steps needed.
MOST_STEPS, MOST_LENGTHS = 2400, 8


def trial_of_about(steps: float, recipe: Recipe, hosts: int) -> Trial:
    periods = round(min(steps, MOST_STEPS) / recipe.period)
    return Trial(TRANSFORMER.name, recipe, periods * recipe.period, hosts)


class RaceRuns(Runs):
    def __init__(self) -> None:
        super().__init__(ROOT / "benchmarks" / "race_runs.jsonl")
        self.target = self[trial_of_about(TRANSFORMER.steps, DDP_ADAMW, 2)].loss

    def needed(self, trial: Trial) -> float:
        """The steps that its recipe needs, by the slope."""
        return trial.steps * math.exp(min((self[trial].loss - self.target) / SLOPE, 10))

    def is_settled(self, trial: Trial) -> bool:
        return abs(self.needed(trial) / trial.steps - 1) <= NEAR

    def nearest(self, recipe: Recipe, hosts: int, steps: float) -> Trial:
        """Its stored run that ended nearest to the target, or else a new one of `steps`."""
        own = (trial for trial in self.results if (trial.recipe, trial.hosts) == (recipe, hosts))
        new = trial_of_about(steps, recipe, hosts)
        return min(own, key=lambda trial: abs(self[trial].loss - self.target), default=new)

    def best(self, hosts: int) -> list[Trial]:
        """For each contender, size and delay, its settled run that needs the fewest steps."""
        kinds: dict[object, list[Trial]] = {}
        for trial in self.results:
            recipe = trial.recipe
            if trial == self.nearest(recipe, hosts, trial.steps) and self.is_settled(trial):
                kinds.setdefault((recipe.contender, recipe.size, recipe.delay), []).append(trial)
        return [min(own, key=self.needed) for own in kinds.values()]

    def _changed(self, trial: Trial, **changes: Any) -> Trial:
        return self.nearest(replace(trial.recipe, **changes), trial.hosts, self.needed(trial))

    def _settled(self, recipe: Recipe, hosts: int, steps: float) -> Trial:
        trial = self.nearest(recipe, hosts, steps)
        for _ in range(MOST_LENGTHS):
            if self.is_settled(trial) or trial.steps >= MOST_STEPS * (1 - NEAR):
                return trial
            trial = trial_of_about(self.needed(trial), recipe, hosts)
        raise RuntimeError(f"no length of run settles {recipe}; raise NEAR, or correct SLOPE")

    def tune(self, racer: Racer) -> None:
        """On two hosts. Four take the tuning that two have found for the nearest size."""

        def other_rates(trial: Trial) -> list[Trial]:
            return [self._changed(trial, lr=trial.recipe.lr * factor) for factor in (2, 0.5)]

        best, *_ = descend(self.nearest(racer.start, 2, racer.steps), other_rates, self.needed)
        for change in racer.changes:
            best = min(best, self._changed(best, **change), key=self.needed)
        best = self._settled(best.recipe, 2, best.steps)
        # The factors are guesses at how many more steps a longer round or more hosts need.
        for size in racer.sizes:
            steps = self.needed(best) * (size / best.recipe.size) ** 0.08
            self._settled(replace(best.recipe, size=size), 2, steps)
        own = [trial for trial in self.best(2) if trial.recipe.contender == best.recipe.contender]
        for size in racer.sizes_on_four:
            near = min(own, key=lambda trial: abs(trial.recipe.size - size), default=best)
            steps = self.needed(near) * (1 + size**0.5 / 30)
            self._settled(replace(near.recipe, size=size), 4, steps)
