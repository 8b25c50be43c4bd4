"""Lightning's `Trainer` as a site of a swarm. Its epochs are the run's, and its steps its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from horosign._frameworks import rates
from horosign._swarm.loader import Loader
from horosign._swarm.participant import Participant
from horosign._training.handle import SAME_BATCHES

# These say nothing of the run's length. Lightning takes 1,000 where the script has named none.
_OPEN_MAX_EPOCHS = (-1, 1, 1000)


NO_ESTIMATE = (
    "under hs.Swarm, trainer.estimated_stepping_batches is not known, since a site's share of the "
    "data depends on its speed; let a LambdaLR follow swarm.progress instead"
)


def require_supported(trainer: Any) -> None:
    """Before the site joins its run."""
    if isinstance(trainer.limit_train_batches, int) and not trainer.fast_dev_run:
        raise ValueError(
            "under hs.Swarm an epoch is that of the whole run, so limit_train_batches cannot "
            "shorten it; give swarm.loader a Subset, or stop this site with max_steps"
        )
    if any(isinstance(own, BatchSizeFinder | LearningRateFinder) for own in trainer.callbacks):
        raise ValueError(
            "the trial steps of Lightning's Tuner would count in the run of hs.Swarm; tune with a "
            "Trainer that has no swarm"
        )


class Epochs:
    """For one call of `fit()`. It stands in for the training loader."""

    def __init__(self, trainer: Any, swarm: Participant) -> None:
        self._trainer, self._swarm = trainer, swarm
        self._loader: Loader
        self._goes_on = True
        self._max_epochs = trainer.max_epochs
        if self._max_epochs == 1:  # Lightning would refuse a checkpoint from a later epoch.
            trainer.fit_loop.max_epochs = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def over(self, loader: object) -> Epochs:
        """Before the first batch, and after any checkpoint has been loaded."""
        if not isinstance(loader, Loader) or loader.swarm is not self._swarm:
            raise ValueError(SAME_BATCHES)
        if self._max_epochs not in (*_OPEN_MAX_EPOCHS, loader.plan.epochs):
            raise ValueError(
                f"the Trainer has max_epochs={self._max_epochs}, but the swarm's loader has "
                f"epochs={loader.plan.epochs}, which decides; pass the same to both"
            )
        self._loader, loop = loader, self._trainer.fit_loop
        self._max_epochs = loop.max_epochs = loader.plan.epochs
        # The run says where to go on, and a checkpoint's place in its epoch does not.
        loop._restarting = loop.epoch_loop.restarting = loop._loaded_from_state_dict = False
        self._wait()
        self.follow()
        rates.refresh(own.scheduler for own in self._trainer.lr_scheduler_configs)
        return self

    def __iter__(self) -> Iterator[Any]:
        # The run counts a batch as trained on at the next step, so none may be fetched ahead.
        self._trainer.fit_loop._data_fetcher.prefetch_batches = 0
        return iter(self._loader) if self._goes_on else iter(())

    @property
    def _epoch(self) -> int:
        epochs = int(self._loader.plan.epochs)
        return min(int(self._swarm.numbers.epoch), epochs - 1) if self._goes_on else epochs

    def _wait(self) -> None:
        """If the run is done, the model then holds its final weights."""
        self._goes_on = self._goes_on and self._loader.goes_on()
        if not self._goes_on:
            self._swarm.leave()

    def before_batch(self) -> None:
        """The last of an epoch is followed by a step, a validation and a checkpoint."""
        if self._epoch > self._trainer.current_epoch or not self._loader.has_more():
            self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def after_batch(self) -> None:
        if self._trainer.is_last_batch:
            self._wait()

    def follow(self) -> None:
        """Between two epochs."""
        trainer = self._trainer
        if not trainer.is_last_batch and self._swarm.numbers.progress == 1:
            self._wait()
        progress = trainer.fit_loop.epoch_progress
        for counts in (progress.current, progress.total):
            counts.ready = counts.started = counts.processed = counts.completed = self._epoch
        for config in trainer.lr_scheduler_configs:
            if config.interval == "epoch" and rates.counts_steps(config.scheduler):
                rates.advance(config.scheduler, self._epoch // config.frequency)
