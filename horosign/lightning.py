"""A strategy for Lightning's `Trainer`, with horosign in the place of DDP."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import MPIEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from torch.utils.data import IterableDataset

from horosign._collectives.checksums import checksums
from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import MismatchError
from horosign._frameworks import (
    ends,
    joining,
    lightning_loops,
    lightning_saves,
    private,
    step_numbers,
)
from horosign._frameworks.points import Point
from horosign._frameworks.team import Team, take_options
from horosign._job import lifecycle
from horosign._job.reports import digest
from horosign._torch import setting
from horosign._training.handle import after_training_loss
from horosignrun import _launched

__all__ = ["HorosignStrategy"]

private.require("lightning")

_KEPT_KEYWORDS = {
    "accelerator",
    "checkpoint_io",
    "cluster_environment",
    "parallel_devices",
    "precision_plugin",
    "process_group_backend",
    "timeout",
}
_PROGRESS = ("epoch", "global_step", "loops", "lr_schedulers")  # Keys of a checkpoint.
_LOGGING = "lightning.pytorch.trainer.connectors.logger_connector.result"


def _is_under_mpi() -> bool:
    return _launched.innermost(False) == "mpi" and _launched.announced()[0] > 1


# Lightning starts MPI to ask this wherever mpi4py is installed, as horosign has it be. That fails
# with no MPI library, and confuses the processes that Lightning then starts.
MPIEnvironment.detect = staticmethod(
    lambda detect=MPIEnvironment.detect: _is_under_mpi() and detect()
)


class _Launched(TorchElasticEnvironment):
    """The launcher's word on the ranks counts, whatever `devices` and `num_nodes` say."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


class _Steward(Callback):
    """The first callback. A strategy's own hooks run only after the user's."""

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        trainer.strategy._numbers.after_batch(trainer, trainer.strategy._may_be_uneven)
        trainer.strategy._log_metrics(trainer, least_steps=trainer.log_every_n_steps)

    def on_train_epoch_start(self, trainer: Any, _: object) -> None:
        averagers = (own for own in trainer.callbacks if isinstance(own, StochasticWeightAveraging))
        is_due = any(own.swa_start <= trainer.current_epoch <= own.swa_end + 1 for own in averagers)
        if is_due and trainer.strategy._team.has_schedule:
            trainer.strategy._settle("an update of the average of the weights")

    def on_train_epoch_end(self, trainer: Any, _: object) -> None:
        if trainer.strategy._may_be_uneven:  # Before any hook waits for a rank that still steps.
            trainer.strategy._settle("the end of an epoch")
            trainer.strategy._numbers.catch_up()

    def on_validation_start(self, trainer: Any, _: object) -> None:
        trainer.strategy._settle("an evaluation")

    def on_train_end(self, trainer: Any, _: object) -> None:
        trainer.strategy._settle("the end of training")
        lightning_loops.act_on_signals(trainer)
        trainer.strategy._settle_averages()
        trainer.strategy._log_metrics(trainer, least_steps=1)


class HorosignStrategy(DDPStrategy):
    """In place of `strategy="ddp"`. It takes `DistributedOptimizer`'s keywords.

    >>> trainer = lightning.Trainer(strategy=HorosignStrategy(schedule=hs.Local(16)))

    It calls `hs.init()`, wraps the optimizers of `configure_optimizers`, and broadcasts the module
    instead of wrapping it in DDP. Once this module is imported, `strategy="horosign"` works too.
    docs/frameworks.md has the rest.
    """

    strategy_name = "horosign"

    def __init__(self, **kwargs: Any) -> None:
        self._team = Team(take_options(kwargs))
        if unknown := sorted(kwargs.keys() - _KEPT_KEYWORDS):
            raise TypeError(
                f"HorosignStrategy takes no {', '.join(unknown)}. It has DistributedOptimizer's "
                "keywords and does without DDP's, since it finds unused parameters by itself"
            )
        # Lightning's own launcher sets no RANK, and has yet to start the other ranks.
        if _is_under_mpi() or ("RANK" in os.environ and _launched.announced()[0] > 1):
            joining.find_job()
            kwargs.setdefault("cluster_environment", _Launched())
        super().__init__(**kwargs | {"process_group_backend": "horosign"})
        self._saves = lightning_saves.Saves(self)
        self._step_logged = 0
        self._numbers = step_numbers.StepNumbers(self._team)
        self._may_be_uneven = False  # Whether ranks may end an epoch at different steps.

    @property
    def root_device(self) -> torch.device:
        devices: list[torch.device] = self.parallel_devices
        if devices[0].type != "cpu" and self.local_rank >= len(devices):
            raise ValueError(
                f"rank {self.global_rank} is number {self.local_rank} on its host, but the Trainer "
                f"has only {len(devices)} device(s); raise `devices`, or start fewer ranks there"
            )
        return devices[int(self.local_rank) % len(devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_distributed(self) -> None:
        with joining.replacing_backend("Lightning", lifecycle.init):
            super().setup_distributed()
        lifecycle.init()
        joining.require_same_job("Lightning", self.global_rank, self.world_size)
        lightning_saves.take_charge(self.lightning_module.trainer)

    def setup(self, trainer: Any) -> None:
        others = [callback for callback in trainer.callbacks if not isinstance(callback, _Steward)]
        trainer.callbacks = [_Steward(), *others]
        lightning_loops.take_charge(trainer)
        if trainer.state.fn == "fit":
            self._team.clear()
            self._numbers = step_numbers.StepNumbers(self._team)
            self._team.points.is_idle = True
            super().setup(trainer)
        else:  # DDP's would broadcast every weight.
            Strategy.setup(self, trainer)

    def _setup_model(self, model: torch.nn.Module) -> torch.nn.Module:
        self._team.add(model)
        self._team.broadcast(model)
        return model

    def configure_ddp(self) -> None:
        self._setup_model(self.model)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        team, plain = self._team, list(self.optimizers)  # type: ignore[has-type]
        team.clips = bool(trainer.gradient_clip_val)
        team.optimizers.clear()
        # One without groups is Lightning's stand-in for none.
        self.optimizers = [team.wrap(own) if own.param_groups else own for own in plain]
        # Lightning would neither unscale nor clip, so only the scaler hears of this.
        for own in team.optimizers if isinstance(self.precision_plugin, MixedPrecision) else ():
            own._step_supports_amp_scaling = False
        for config in self.lr_scheduler_configs:
            config.scheduler.optimizer = self.optimizers[plain.index(config.scheduler.optimizer)]

    def on_train_start(self) -> None:
        self._step_logged = self.lightning_module.global_step
        if len(set(steps := allgather_plain(self._step_logged, "the first step"))) > 1:
            raise MismatchError(
                f"the ranks would start from the steps {steps}; give ckpt_path a checkpoint that "
                "every host has"
            )
        trainer, self._team.points.is_idle = self.lightning_module.trainer, False
        lengths = set(allgather_plain(trainer.num_training_batches, "the length of an epoch"))
        # With max_steps, ranks take the same steps however their epochs fall.
        counts_epochs = self._team.has_schedule and trainer.max_steps == -1
        self._may_be_uneven = counts_epochs and (len(lengths) > 1 or math.inf in lengths)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._team.points.repair()

    def on_train_end(self) -> None:
        self._saves.follow_removals()
        # A callback may have put in averages of its rank's own.
        self._team.points.settle(Point("the end of fit()", is_strict=False))
        self._team.broadcast(self.model)

    def teardown(self) -> None:
        self._team.points.is_idle = True  # The model leaves its device.
        super().teardown()

    def _settle(self, name: str) -> None:
        self._team.points.settle(Point(name))

    def _settle_averages(self) -> None:
        """Give all ranks the average of the weights that a validation would have seen."""
        module = self.lightning_module
        for callback in module.trainer.callbacks if self._team.has_schedule else ():
            if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                own = digest(checksums(callback._average_model.parameters()))
                for _ in range(
                    2 if len(set(allgather_plain(own, "the end of an epoch"))) > 1 else 0
                ):
                    callback._swap_models(module)
                    self._settle("a swap for the average of the weights")

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self.lightning_module.trainer
        is_stream = isinstance(getattr(dataloader, "dataset", None), IterableDataset)
        may_be_uneven = trainer.max_steps == -1 and ends.steps_may_differ(self._team)
        evens = is_stream and trainer.training and self.world_size > 1 and not may_be_uneven
        return ends.Evened.of(dataloader) if evens else dataloader

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        after_training_loss()

    def block_backward_sync(self) -> Any:
        return self._team.no_sync()

    def _logs_alone(self, caller: FrameType) -> bool:
        """Whether this is `self.log(sync_dist=True)` for a training step, and decides nothing."""
        if (caller.f_globals["__name__"], caller.f_code.co_name) != (_LOGGING, "update"):
            return False
        trainer, name = self.lightning_module.trainer, caller.f_locals["self"].meta.name
        watchers = (*trainer.callbacks, *self.lr_scheduler_configs)
        is_watched = any(
            getattr(own, "monitor", None) in (name, f"{name}_step") for own in watchers
        )
        return trainer.training and not is_watched and not self._team.is_dense

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        caller = sys._getframe(1)
        # Lightning would have each step wait for all ranks.
        if reduce_op in step_numbers.OPS and self._logs_alone(caller):
            name, weight = caller.f_locals["self"].meta.name, caller.f_locals["batch_size"]
            return self._numbers.note(name, tensor, weight, reduce_op)
        return super().reduce(tensor, group, reduce_op)

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        scaler = getattr(self.precision_plugin, "scaler", None)
        if scaler is None or optimizer not in self._team.optimizers:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def step(*args: Any, stock: Callable[..., Any] = scaler.step, **kwargs: Any) -> Any:
            with setting(optimizer, "_step_supports_amp_scaling"):
                return stock(*args, **kwargs)

        with setting(scaler, "step", step):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _log_metrics(self, trainer: Any, least_steps: int) -> None:
        if least_steps and trainer.global_step - self._step_logged >= least_steps:
            self._step_logged = trainer.global_step
            metrics = self._team.metrics() if self.is_global_zero and trainer.loggers else {}
            for logger in trainer.loggers if metrics else ():
                logger.log_metrics(metrics, step=trainer.global_step - 1)

    def lightning_module_state_dict(self) -> Any:
        self._settle("a checkpoint")
        self._settle_averages()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if len(set(allgather_plain(checkpoint.get("global_step"), "a checkpoint's step"))) > 1:
            # After epochs of unequal lengths. All hosts must resume from one step.
            progress = {key: checkpoint[key] for key in _PROGRESS if key in checkpoint}
            checkpoint |= broadcast_plain(progress, "a checkpoint's progress")
        self._saves.save(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._saves.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        return self._saves.load(checkpoint_path, weights_only, super().load_checkpoint)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._saves.restore(checkpoint, super().load_optimizer_state_dict)
        self._team.points.loaded()


StrategyRegistry.register(
    "horosign", HorosignStrategy, "horosign in the place of DDP", override=True
)
