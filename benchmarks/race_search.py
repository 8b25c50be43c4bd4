"""Each racer's fewest steps to the loss of a race. These runs measure no time."""

import math
from dataclasses import replace
from typing import Any

from benchmarks import QUICK, ROOT
from benchmarks.recipes import Racer, Recipe
from benchmarks.runs import Runs, Trial
from benchmarks.search import descend

PATH = ROOT / "benchmarks" / "race_runs.jsonl"
NEAR = 0.08  # A run has settled its recipe if it was within this share of the steps needed.
MOST_STEPS, MOST_LENGTHS = 4800, 8


class RaceRuns(Runs):
    def __init__(self, reference: Trial, slope: float) -> None:
        """The `reference` sets the loss to reach. It falls by `slope` in a run e times as long."""
        super().__init__(PATH)
        self._reference, self._slope, self.target = reference, slope, self[reference].loss

    def trial(self, recipe: Recipe, steps: float) -> Trial:
        """Of about that many steps."""
        periods = round(min(steps, MOST_STEPS) / recipe.period)
        hosts = len(recipe.windows) or self._reference.hosts
        return Trial(self._reference.task, recipe, periods * recipe.period, hosts)

    def stretch(self, loss: float) -> float:
        """How many times as long a run that ended at `loss` should have been, by the slope."""
        return math.exp(min((loss - self.target) / self._slope, 10))

    def is_near(self, loss: float) -> bool:
        return QUICK or abs(self.stretch(loss) - 1) <= NEAR

    def needed(self, trial: Trial) -> float:
        return trial.steps * self.stretch(self[trial].loss)

    def nearest(self, recipe: Recipe, steps: float) -> Trial:
        """Its stored run that ended nearest to the target, or else a new one of `steps`."""
        new = self.trial(recipe, steps)
        own = (trial for trial in self.results if replace(trial, steps=new.steps) == new)
        return min(own, key=lambda trial: abs(self[trial].loss - self.target), default=new)

    def best(self, contender: str) -> dict[Recipe, float]:
        """For each size, delay and set of machines, its best settled recipe with the steps."""
        kinds: dict[object, list[Trial]] = {}
        for trial, outcome in self.results.items():
            recipe = trial.recipe
            is_own = recipe.contender == contender and trial == self.nearest(recipe, trial.steps)
            if is_own and self.is_near(outcome.loss):
                kinds.setdefault((recipe.size, recipe.delay, recipe.windows), []).append(trial)
        if not kinds:
            raise RuntimeError(f"{PATH} has no run of {contender} near the loss; run `search`")
        trials = (min(own, key=self.needed) for own in kinds.values())
        return {trial.recipe: self.needed(trial) for trial in trials}

    def _changed(self, trial: Trial, **changes: Any) -> Trial:
        return self.nearest(replace(trial.recipe, **changes), self.needed(trial))

    def settled(self, recipe: Recipe, steps: float) -> Trial:
        trial = self.nearest(recipe, steps)
        for _ in range(MOST_LENGTHS):
            if self.is_near(self[trial].loss) or trial.steps >= MOST_STEPS * (1 - NEAR):
                return trial
            trial = self.trial(recipe, self.needed(trial))
        raise RuntimeError(f"no length of run settles {recipe}; raise NEAR, or correct the slope")

    def tune(self, racer: Racer) -> None:
        def other_rates(trial: Trial) -> list[Trial]:
            return [self._changed(trial, lr=other.lr) for other in racer.rates(trial.recipe)]

        best, *_ = descend(self.nearest(racer.start, racer.steps), other_rates, self.needed)
        for change in racer.changes:
            best = min(best, self._changed(best, **change), key=self.needed)
        best, *_ = descend(best, other_rates, self.needed)  # A change may have moved the best rate.
        best = self.settled(best.recipe, best.steps)
        for variant in racer.variants:
            self.settled(replace(best.recipe, **variant), self.needed(best))
