"""A strategy for Lightning's `Trainer`, with horosign in the place of DDP."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping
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
from horosign._frameworks import private, startup
from horosign._frameworks.data import uneven
from horosign._frameworks.learner import Learner, take_options
from horosign._frameworks.lightning import evaluation, loops, saves, swarm
from horosign._frameworks.lightning.logs import StepLogs, mean_now
from horosign._job import lifecycle
from horosign._job.reports import digest
from horosign._torch import setting
from horosign._training.handle import Async, Handle, Local, after_training_loss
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


def _is_under_mpi() -> bool:
    return _launched.innermost(False) == "mpi" and _launched.announced()[0] > 1


@functools.wraps(_detect_stock_mpi := MPIEnvironment.detect)
def _detect_mpi() -> bool:
    return _is_under_mpi() and _detect_stock_mpi()


# Lightning starts MPI to ask this wherever mpi4py is installed, as it is with horosign. That fails
# with no MPI library, and confuses the processes that it then starts. No setting turns it off.
MPIEnvironment.detect = staticmethod(_detect_mpi)


class _Launched(TorchElasticEnvironment):
    """The launcher's word on the ranks counts, whatever `devices` and `num_nodes` say."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


class _FirstCallback(Callback):
    """A strategy's own hooks run only after the user's callbacks."""

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        trainer.strategy._step_logs.after_batch(trainer, trainer.strategy._may_be_uneven)
        trainer.strategy._log_metrics(trainer, least_steps=trainer.log_every_n_steps)
        if trainer.strategy._epochs:
            trainer.strategy._epochs.after_batch()

    def on_train_epoch_start(self, trainer: Any, _: object) -> None:
        averagers = (own for own in trainer.callbacks if isinstance(own, StochasticWeightAveraging))
        is_due = any(own.swa_start <= trainer.current_epoch <= own.swa_end + 1 for own in averagers)
        if is_due and trainer.strategy._learner.has_schedule:
            trainer.strategy._learner.sync.synchronize("an update of the average of the weights")

    def on_train_epoch_end(self, trainer: Any, _: object) -> None:
        if trainer.strategy._may_be_uneven:  # Before any hook waits for a rank that still steps.
            trainer.strategy._learner.sync.synchronize("the end of an epoch")
            trainer.strategy._step_logs.catch_up()
            evaluation.end_uneven_epoch(trainer)

    def on_validation_start(self, trainer: Any, _: object) -> None:
        trainer.strategy._learner.sync.synchronize("an evaluation")

    def on_train_end(self, trainer: Any, _: object) -> None:
        trainer.strategy._learner.sync.leave_swarms()
        trainer.strategy._learner.sync.synchronize("the end of training")
        loops.act_on_signals(trainer)
        trainer.strategy._synchronize_averages()
        trainer.strategy._log_metrics(trainer, least_steps=1)


class HorosignStrategy(DDPStrategy):
    """In place of `strategy="ddp"`. It takes `DistributedOptimizer`'s keywords.

    >>> trainer = lightning.Trainer(strategy=HorosignStrategy(schedule=hs.Local(16)))

    It calls `hs.init()`, wraps the optimizers of `configure_optimizers`, and broadcasts the module
    instead of wrapping it in DDP. Once this module is imported, `strategy="horosign"` works too.
    Under `hs.Swarm`, the training loader is a `swarm.loader`.
    docs/reference/frameworks.md has the rest.
    """

    strategy_name = "horosign"

    def __init__(self, **kwargs: Any) -> None:
        self._learner = Learner(take_options(kwargs))
        if unknown := sorted(kwargs.keys() - _KEPT_KEYWORDS):
            raise TypeError(
                f"HorosignStrategy takes no {', '.join(unknown)}. It accepts the keywords of "
                "DistributedOptimizer, not those of DDP, and finds unused parameters by itself"
            )
        # Lightning's own launcher sets no RANK, and has yet to start the other ranks.
        if _is_under_mpi() or ("RANK" in os.environ and _launched.announced()[0] > 1):
            startup.find_job()
            kwargs.setdefault("cluster_environment", _Launched())
        super().__init__(**kwargs | {"process_group_backend": "horosign"})
        self._saves = saves.Saves(self)
        self._step_logged = 0
        self._step_logs = StepLogs(self._learner)
        self._may_be_uneven = False  # Whether ranks may end an epoch at different steps.
        self._epochs: swarm.Epochs | None = None  # Under a swarm.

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
        with startup.replacing_backend("Lightning", lifecycle.init):
            super().setup_distributed()
        lifecycle.init()
        startup.require_same_job("Lightning", self.global_rank, self.world_size)
        saves.take_charge(self.lightning_module.trainer)

    def setup(self, trainer: Any) -> None:
        others = [own for own in trainer.callbacks if not isinstance(own, _FirstCallback)]
        trainer.callbacks = [_FirstCallback(), *others]
        loops.take_charge(trainer)
        if trainer.state.fn == "fit":
            self._learner.clear()
            self._step_logs = StepLogs(self._learner)
            self._learner.sync.is_idle = True
            if self._learner.swarm is not None:
                swarm.require_supported(trainer)
            self._epochs = None
            super().setup(trainer)
            if (site := self._learner.swarm) is not None:
                self._epochs = swarm.Epochs(trainer, site)
        else:  # DDP's would broadcast every weight.
            Strategy.setup(self, trainer)

    def _setup_model(self, model: torch.nn.Module) -> torch.nn.Module:
        self._learner.add(model)
        self._learner.broadcast(model)
        return model

    def configure_ddp(self) -> None:
        self._setup_model(self.model)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        learner, plain = self._learner, list(self.optimizers)  # type: ignore[has-type]
        learner.clips = bool(trainer.gradient_clip_val)
        learner.optimizers.clear()
        # One without groups is Lightning's stand-in for none.
        self.optimizers = [learner.wrap(own) if own.param_groups else own for own in plain]
        # Lightning would neither unscale nor clip, so only the scaler hears of this.
        if isinstance(self.precision_plugin, MixedPrecision):
            for own in learner.optimizers:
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
        self._learner.sync.is_idle = False
        trainer = self.lightning_module.trainer
        lengths = set(allgather_plain(trainer.num_training_batches, "the length of an epoch"))
        # With max_steps, ranks take the same steps however their epochs fall.
        counts_epochs = self._learner.has_schedule and trainer.max_steps == -1
        self._may_be_uneven = counts_epochs and (len(lengths) > 1 or math.inf in lengths)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._learner.sync.before_forward()
        if self._epochs:
            self._epochs.before_batch()

    def on_train_end(self) -> None:
        self._saves.follow_removals()
        # A callback may have put in averages of its rank's own.
        self._learner.sync.synchronize("the end of fit()", is_strict=False)
        self._learner.broadcast(self.model)

    def teardown(self) -> None:
        self._learner.sync.is_idle = True  # The model leaves its device.
        super().teardown()

    def _synchronize_averages(self) -> None:
        """Give all ranks the average of the weights that a validation would have seen."""
        if not self._learner.has_schedule:
            return
        module = self.lightning_module
        for callback in module.trainer.callbacks:
            if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                own = digest(checksums(callback._average_model.parameters()))
                if len(set(allgather_plain(own, "the average of the weights"))) > 1:
                    for _ in ("in", "back"):
                        callback._swap_models(module)
                        self._learner.sync.synchronize("a swap for the average of the weights")

    def _may_stop_early(self) -> bool:
        """Whether the schedules let a rank that has run out of data simply stop."""
        if self.lightning_module.trainer.max_steps != -1:
            return False
        if not self._learner.optimizers:
            return isinstance(self._learner.options.get("schedule"), Local | Async)
        return all(Handle(own).allows_unequal_steps for own in self._learner.optimizers)

    def process_dataloader(self, dataloader: object) -> object:
        if self._learner.swarm is not None and self.lightning_module.trainer.training:
            if self._epochs is None:  # configure_optimizers has asked for the loader.
                raise ValueError(swarm.NO_ESTIMATE)
            return self._epochs.over(dataloader)
        trainer = self.lightning_module.trainer
        if not trainer.training or self.world_size == 1 or self._may_stop_early():
            return dataloader
        length = uneven.length_of(dataloader)
        is_stream = isinstance(getattr(dataloader, "dataset", dataloader), IterableDataset)
        lengths = set(allgather_plain(None if is_stream else length, "the length of a loader"))
        # With max_steps, an epoch of a known length may end at a step of the rank's own.
        if None in lengths or (len(lengths) > 1 and trainer.max_steps == -1):
            return uneven.EvenLoader.of(dataloader)
        return dataloader

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        after_training_loss()

    def block_backward_sync(self) -> Any:
        return self._learner.no_sync()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """For a step's number, Lightning would wait for all ranks and ignore their batch sizes."""
        module, logs, stock = self.lightning_module, self._step_logs, super().reduce
        if logs.updating is not None and group is None and loops.is_evaluating(module):
            return evaluation.reduce_step(tensor, *logs.updating, reduce_op)
        if (late := logs.reduce(module, tensor, reduce_op)) is not None:
            return late
        if reduce_op != "mean" or not isinstance(tensor, torch.Tensor):
            return stock(tensor, group, reduce_op)
        if logs.updating is not None:
            return mean_now(tensor, logs.updating[1], lambda own: stock(own, group, "sum"))
        # An epoch's mean is divided by the mean of the ranks' counts, which must not be rounded.
        return stock(tensor.float() if tensor.dtype is torch.int64 else tensor, group, reduce_op)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        is_of_all = group in (None, torch.distributed.group.WORLD)
        stock = functools.partial(super().all_gather, tensor, group, sync_grads)
        is_evaluating = is_of_all and loops.is_evaluating(self.lightning_module)
        return evaluation.gather(tensor, stock) if is_evaluating else stock()

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        scaler = getattr(self.precision_plugin, "scaler", None)
        if scaler is None or optimizer not in self._learner.optimizers:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def step(*args: Any, stock: Callable[..., Any] = scaler.step, **kwargs: Any) -> Any:
            with setting(optimizer, "_step_supports_amp_scaling"):
                return stock(*args, **kwargs)

        with setting(scaler, "step", step):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _log_metrics(self, trainer: Any, least_steps: int) -> None:
        if least_steps and trainer.global_step - self._step_logged >= least_steps:
            self._step_logged = trainer.global_step
            if self.is_global_zero and trainer.loggers and (metrics := self._learner.metrics()):
                for logger in trainer.loggers:
                    logger.log_metrics(metrics, step=trainer.global_step - 1)

    def lightning_module_state_dict(self) -> Any:
        self._learner.sync.synchronize("a checkpoint")
        self._synchronize_averages()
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


StrategyRegistry.register(
    "horosign", HorosignStrategy, "horosign in the place of DDP", override=True
)
