"""What Lightning's loops and signal handlers must do differently, where a strategy has no hook.

Each replacement is a `partial` of a function here, so that a trainer can still be pickled.
"""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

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


def _do_nothing() -> None:
    pass


def _prepare_loader(connector: Any, loader: object, *args: Any, **kwargs: Any) -> object:
    if isinstance(loader, Loader):
        return loader
    return type(connector)._prepare_dataloader(connector, loader, *args, **kwargs)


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
    with setting(logs, "updating", (results[key].meta.name, batch_size)):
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
