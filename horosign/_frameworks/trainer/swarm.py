"""`Trainer` as a site of a swarm: its data, steps, epochs and learning rate are the run's."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers import DefaultFlowCallback

from horosign._frameworks import rates
from horosign._frameworks.private import overriding
from horosign._swarm.loader import Loader
from horosign._swarm.participant import Participant
from horosign._torch import setting

_KEPT_KEYWORDS = (
    "batch_size",
    "collate_fn",
    "drop_last",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "worker_init_fn",
)
_ENDLESS = sys.maxsize


def _shared_out(trainer: Any, swarm: Participant, stock: Callable[[], Any]) -> Loader:
    """A swarm's loader with the data set and the options of the one that the trainer makes."""
    with setting(trainer.accelerator, "_prepares_loaders", False):
        plain, args = stock(), trainer.args
    if isinstance(plain, Loader):
        return plain
    if not isinstance(plain, DataLoader):
        raise ValueError(f"hs.Swarm cannot share out a {type(plain).__name__}; return a DataLoader")
    is_stream = isinstance(plain.dataset, IterableDataset)
    is_shuffled = type(plain.sampler) is RandomSampler and not plain.sampler.replacement
    if not (plain.batch_size and (is_stream or is_shuffled)):
        chooser = plain.sampler if plain.batch_size else plain.batch_sampler
        raise ValueError(
            f"hs.Swarm shuffles the data and shares it out among the sites, so it cannot keep the "
            f"order of this trainer's {type(chooser).__name__}; leave train_sampling_strategy at "
            "'random', or use hs.Local with a trainer that needs its own order"
        )
    if is_stream and args.max_steps < 1:
        raise ValueError("set max_steps, since the length of a stream is not known")
    keywords = {key: getattr(plain, key) for key in _KEPT_KEYWORDS}
    plan = args.num_train_epochs, max(args.max_steps, 0), args.gradient_accumulation_steps
    return Loader(swarm, plain.dataset, keywords, *plan)


class Flow(DefaultFlowCallback):  # type: ignore[misc]
    """For one call of `train()`. It stands in for the callback that decides when to log and stop.

    `global_step` is the run's. It counts steps of the first site's size, so after one step here it
    may have moved on by several, or by none.
    """

    def __init__(self, trainer: Any, swarm: Participant) -> None:
        self._trainer, self._swarm = trainer, swarm
        self._loader: Loader
        self._steps = 0  # Of the whole run.
        # A scheduler that the script has made expects this site's own steps, had it been alone.
        self._has_own_scheduler = not (
            trainer.lr_scheduler is None or trainer._created_lr_scheduler
        )
        self._scheduled_steps = 0
        self._step = self._epoch = 0  # Those that have been acted on.
        self._has_ended_epoch = self._is_cut_short = False
        self._held = contextlib.ExitStack()

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        stock = [own for own in handler.callbacks if type(own) is DefaultFlowCallback]
        handler.callbacks = [self, *(own for own in handler.callbacks if own not in stock)]
        ours: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._get_loader,
            "set_initial_training_values": self._lengths,
            "_init_training_state": self._init_state,
            "_load_optimizer_and_scheduler": self._load,
            "get_batch_samples": self._get_batches,
        }
        methods = {key: functools.partial(own, getattr(trainer, key)) for key, own in ours.items()}
        try:
            with overriding(trainer, **methods), self._held:
                yield
        finally:
            handler.callbacks = [*stock, *(own for own in handler.callbacks if own is not self)]

    # In place of the trainer's methods

    def _get_loader(self, stock: Callable[[], Any]) -> Loader:
        self._loader = _shared_out(self._trainer, self._swarm, stock)
        self._loader.declare()
        return self._loader

    def _lengths(self, _stock: object, args: Any, loader: Loader) -> tuple[float, ...]:
        """The stock loops would run for ever. This callback ends them."""
        plan, batch = loader.plan, self._trainer.get_total_train_batch_size(args)
        self._steps = plan.steps or math.ceil(plan.places / loader.step_samples)
        is_own = self._has_own_scheduler and not plan.steps
        self._scheduled_steps = math.ceil(plan.places / batch) if is_own else self._steps
        samples = self._steps * loader.step_samples
        return _ENDLESS, _ENDLESS, plan.length, samples, batch, _ENDLESS, self._steps

    def _init_state(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Gives the epoch to begin with, and the batches to skip."""
        stock(*args, **kwargs)
        state, plan, goes_on = self._trainer.state, self._loader.plan, self._goes_on()
        state.num_train_epochs = math.ceil(
            plan.epochs or self._steps * self._loader.step_samples / plan.length
        )
        state.compute_steps(self._trainer.args, self._steps)
        state.epoch = self._swarm.numbers.epoch
        state.global_step = self._step = self._position(goes_on)
        self._epoch = int(state.epoch)
        return (0 if goes_on else _ENDLESS), 0

    def _load(self, stock: Callable[[str | None], None], checkpoint: str | None) -> None:
        """It gives back the optimizer's state. The rate is still the script's and the run's."""
        optimizer, scheduler = self._trainer.optimizer, self._trainer.lr_scheduler
        if checkpoint is None or not rates.counts_steps(scheduler):
            return stock(checkpoint)
        schedule = copy.deepcopy(scheduler.state_dict())
        options = [dict(group) for group in optimizer.param_groups]
        stock(checkpoint)
        scheduler.load_state_dict(schedule)
        for group, own in zip(optimizer.param_groups, options, strict=True):
            group.update((key, own[key]) for key in ("lr", "initial_lr") if key in own)

    def _get_batches(self, stock: Any, batches: Iterator[Any], count: int, *args: Any) -> Any:
        """Those of one step, which are fewer when this site's data runs out."""
        trainer, found = self._trainer, list[Any]()
        trainer._switch_optimizer("train")
        if not self._goes_on():  # The last of its work has been taken from it.
            self._follow(trainer.control, goes_on=False)
        while len(found) < count and self._loader.has_more():
            found.append(next(batches))
        self._is_cut_short = len(found) < count
        self._set_rate()  # The run has gone on during any evaluation, save or wait.
        return stock(iter(found), len(found), *args)

    # Following the run

    def _goes_on(self) -> bool:
        """If not, the model now holds the run's final weights."""
        if self._swarm.has_left and self._swarm.numbers.progress == 1:
            return False
        if not (goes_on := self._loader.goes_on()):
            self._swarm.leave()
        return goes_on

    def _position(self, goes_on: bool) -> int:
        reached = int(self._swarm.numbers.progress * self._steps + 1e-6)
        return min(reached, self._steps - 1) if goes_on else self._steps

    def _follow(self, control: Any, goes_on: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        state.epoch, position = self._swarm.numbers.epoch, self._position(goes_on)
        for state.global_step in range(self._step + 1, position + 1):
            super().on_step_end(trainer.args, state, control)
        state.global_step = self._step = max(position, self._step)
        self._set_rate()
        self._has_ended_epoch |= not goes_on or int(state.epoch) > self._epoch
        # The stock loop counts the batches of an epoch to know where a step ends.
        control.should_epoch_stop |= self._has_ended_epoch or self._is_cut_short
        control.should_training_stop |= not goes_on

    def _set_rate(self) -> None:
        scheduler = self._trainer.lr_scheduler
        if rates.counts_steps(scheduler):
            step = max(self._step, self._position(goes_on=True))
            rates.advance(scheduler, step * self._scheduled_steps // self._steps)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._set_rate()

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        """The stock loop is about to move the rate by one step, whatever the run has done."""
        if rates.counts_steps(scheduler := self._trainer.lr_scheduler):
            self._held.enter_context(overriding(scheduler, step=lambda: None))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> Any:
        self._held.close()
        self._follow(control, self._goes_on())
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: object) -> Any:
        if self._has_ended_epoch or control.should_training_stop:
            self._has_ended_epoch, self._epoch = False, int(state.epoch)
            super().on_epoch_end(args, state, control)
        return control
