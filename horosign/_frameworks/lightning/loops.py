"""What Lightning's loops and signal handlers must do differently, where a strategy has no hook.

Each replacement is a `partial` or a method, so that a trainer can still be pickled.
"""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from horosign._frameworks.lightning import evaluation
from horosign._swarm.loader import Loader
from horosign._torch import setting


def take_charge(trainer: Any) -> None:
    fit, epoch, signals = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer._signal_connector
    # Before each batch, all ranks would wait to hear whether rank 0 has had a SIGTERM.
    epoch._broadcast_sigterm_tensor = _do_nothing
    # Lightning's own handlers start collectives wherever the signal has found a rank.
    signals._sigterm_notifier_fn = partial(_on_sigterm, trainer)
    signals._slurm_sigusr_handler_fn = partial(_on_requeue, trainer)
    # A strategy's `reduce` is not told which number it gets, or for what batch.
    epoch._results.update_metrics = partial(_update_metric, epoch)
    epoch.on_advance_end = partial(_end_batch, epoch)
    fit.on_advance_end = partial(_end_epoch, fit)
    # A swarm's loader gives each rank its own batches, and needs no DistributedSampler.
    trainer._data_connector._prepare_dataloader = partial(_prepare_loader, trainer._data_connector)
    for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.on_run_start = partial(_start_evaluation, loop)
    if trainer.world_size == 1:
        return
    # Lightning would pad an evaluation, and reduce its logs only on ranks that had a batch.
    trainer._data_connector._resolve_sampler = partial(_resolve_sampler, trainer._data_connector)
    for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        loaders = evaluation.Loaders(loop)
        loop.on_run_start = partial(loaders.start, loop.on_run_start)
        loop._evaluation_step, loop.on_run_end = loaders.step, loaders.end
        loop._store_dataloader_outputs = _do_nothing
        loop._results.update_metrics = partial(_update_metric, loop)


def is_evaluating(module: Any) -> bool:
    """On several ranks."""
    trainer = getattr(module, "_trainer", None)
    return bool(
        trainer and trainer.world_size > 1 and (trainer.evaluating or trainer.sanity_checking)
    )


def _do_nothing() -> None:
    pass


def _prepare_loader(connector: Any, loader: object, shuffle: bool, mode: Any) -> object:
    if isinstance(loader, Loader):
        return loader
    loader = type(connector)._prepare_dataloader(connector, loader, shuffle, mode)
    is_shared = mode.evaluating and connector.trainer.world_size > 1
    return evaluation.whole(loader) if is_shared else loader


def _resolve_sampler(connector: Any, loader: Any, shuffle: bool, mode: Any) -> object:
    sampler = type(connector)._resolve_sampler(connector, loader, shuffle, mode)
    if mode.evaluating and sampler is not loader.sampler:
        evaluation.remove_padding(sampler)
    return sampler


def _on_sigterm(trainer: Any, number: int, _frame: object) -> None:
    if trainer.state.fn == "fit":
        trainer.strategy._learner.note_signal(number)
    elif not trainer.received_sigterm:
        trainer._signal_connector.received_sigterm = True
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)


def _on_requeue(trainer: Any, number: int, _frame: object) -> None:
    if trainer.state.fn == "fit":
        trainer.strategy._learner.note_signal(number)
    else:
        _requeue(trainer, number)


def _requeue(trainer: Any, number: int) -> None:
    signals = trainer._signal_connector
    type(signals)._slurm_sigusr_handler_fn(signals, number, None)


def act_on_signals(trainer: Any) -> None:
    """As Lightning would, but on all ranks at one step. Every rank calls it after each step."""
    heard = trainer.strategy._learner.sync.signals()
    for number in heard - {signal.SIGTERM}:
        _requeue(trainer, number)
    if signal.SIGTERM in heard:
        trainer._signal_connector.received_sigterm = True
        raise SIGTERMException


def _update_metric(loop: Any, key: str, value: Any, batch_size: int) -> None:
    results, logs = loop._results, loop.trainer.strategy._step_logs
    meta = results[key].meta
    if meta.on_epoch and meta.sync.should and meta.is_mean_reduction and results[key].is_tensor:
        # The mean of no tokens is a NaN, which even a weight of 0 would keep in the epoch's sum.
        value = value.where(torch.ones_like(value) * batch_size != 0, value.nan_to_num())
    with setting(logs, "updating", (meta.name, batch_size)):
        type(results).update_metrics(results, key, value, batch_size)


def _end_batch(loop: Any, *args: Any) -> None:
    type(loop).on_advance_end(loop, *args)
    # After an epoch's last batch, its end is near and makes the better checkpoint.
    if not (loop._should_accumulate() or loop.batch_progress.is_last_batch):
        act_on_signals(loop.trainer)


def _end_epoch(loop: Any) -> None:
    type(loop).on_advance_end(loop)
    if epochs := loop.trainer.strategy._epochs:
        epochs.follow()
    act_on_signals(loop.trainer)


def _start_evaluation(loop: Any) -> None:
    """Hooks have now made their swaps. A rank may have no first batch at which to wait."""
    type(loop).on_run_start(loop)
    if (learner := loop.trainer.strategy._learner).has_schedule:
        learner.sync.synchronize("the first batch of an evaluation")
