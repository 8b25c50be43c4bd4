"""Accelerate's `Accelerator`, with horosign in the place of DDP."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import signal
import time
from collections.abc import Iterable, Mapping
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader

from horosign._errors import HorosignError
from horosign._frameworks import (
    accelerate_saves,
    accelerate_state,
    joining,
    private,
    streams,
)
from horosign._frameworks.points import Kind, Point
from horosign._frameworks.team import Team, take_options
from horosign._job import reports, session
from horosign._torch import setting
from horosign._training.handle import Handle, after_training_loss

__all__ = ["Accelerator"]

private.require("accelerate")
accelerate_state.install()

# By what asks for it: arguments of the constructor, and the variable of `accelerate launch`.
_RIVALS = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "tensor or context parallelism": (
        ("parallelism_config", "torch_tp_plugin"),
        "ACCELERATE_USE_PARALLELISM_CONFIG",
    ),
}


def _refuse_rivals(arguments: Mapping[str, object]) -> None:
    for rival, (names, variable) in _RIVALS.items():
        if any(map(arguments.get, names)) or os.getenv(variable, "").lower() == "true":
            raise ValueError(
                f"the framework's {rival} sends gradients itself, and in full, so horosign cannot "
                "work with it; turn it off, or use the stock class. To save memory, try a PEFT "
                "adapter, activation checkpointing, or accumulation with a smaller batch"
            )


def _await_all_ranks(call: str) -> None:
    """Scripts make such a call on the main process alone, which would then wait for ever."""
    job = session.current()
    pending = reports.post(job, job.everyone, session.Label(f"{call} on every rank"), None)
    deadline = time.monotonic() + job.settings.timeout_seconds
    while job.rank == 0 and not pending.poll():
        if time.monotonic() > deadline:
            raise HorosignError(
                f"rank 0 has called {call}, but others have not within "
                f"{job.settings.timeout_seconds:g} s (HOROSIGN_TIMEOUT_SECONDS). Each has state of "
                "its own, so call it outside `if accelerator.is_main_process`"
            )
        time.sleep(0.001)
    pending.wait()


class _Optimizer(AcceleratedOptimizer):
    def __getattr__(self, name: str) -> Any:
        """`flush()`, `metrics()` and the rest of the wrapper's interface."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def step_was_skipped(self) -> bool:
        """For schedulers, which a rank's own overflow must not put out of step with the others'."""
        return Handle(self.optimizer).all_skipped_last_step


class _Passes:
    """Watches a prepared loader. Its passes are the one sign of an evaluation that all ranks give,
    and of the return to training."""

    def __init__(self, team: Team, loader: Any, is_trainers: bool) -> None:
        """`Trainer` has better signs, unless a subclass evaluates in a loop of its own."""
        self._team, self._loader, self._is_trainers = team, loader, is_trainers
        self._evaluates_at: int | None = None  # The count of steps, in a pass that has flushed.
        loader.begin = self.begin
        # Before each batch, a loader calls one or both of these on every rank.
        for name in () if is_trainers else ("_update_state_dict", "_fetch_batches"):
            if hasattr(type(loader), name):
                setattr(loader, name, functools.partial(self.before_batch, name))

    def begin(self) -> None:
        team, name = self._team, "an evaluation"
        is_training = torch.is_grad_enabled() and any(model.training for model in team.models)
        self._evaluates_at = None if is_training else team.points.steps()
        if not is_training and self._is_trainers:
            team.points.flush_if_outstanding(name)
        elif not is_training and team.has_schedule:
            team.points.meet(Point(name, Kind.PASSING))
        if (stream := streams.stream_of(self._loader)) is not None:
            stream.evaluates = stream.is_held_out or not is_training
        type(self._loader).begin(self._loader)

    def before_batch(self, method: str, *args: Any) -> Any:
        points = self._team.points
        if self._evaluates_at != points.steps():
            points.repair()
        return getattr(type(self._loader), method)(self._loader, *args)


class Accelerator(accelerate.Accelerator):
    """In place of `accelerate.Accelerator`. It takes `DistributedOptimizer`'s keywords too.

    >>> accelerator = horosign.accelerate.Accelerator(schedule=hs.Local(16))
    >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    It calls `hs.init()`. `prepare` wraps optimizers, and broadcasts models instead of wrapping
    them in DDP. Every rank calls `save_state` and `load_state`. Raises `ValueError` for DeepSpeed
    and FSDP. docs/frameworks.md has the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = take_options(kwargs)
        _refuse_rivals(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        joining.join()
        super().__init__(*args, **kwargs)
        self._take_charge(options)

    def _take_charge(self, options: dict[str, Any]) -> None:
        joining.require_same_job("Accelerate", self.process_index, self.num_processes)
        self._team = Team(options)
        self._holds_out = False  # Whether a stream that is prepared now is one to evaluate on.
        self._gathers_alone = self._is_trainers = self._hears_sigterm = False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (thing for thing in args if isinstance(thing, torch.nn.Module)):
            self._team.add(model)  # Its names, for an optimizer that comes before it.
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            self._team.add(model)
            self._team.broadcast(model)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, _Optimizer):
            self._team.wrap(optimizer.optimizer)
        else:
            optimizer = self._team.wrap(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        prepared.__class__ = _Optimizer
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        for wrapper in self._team.optimizers:
            if getattr(scheduler, "optimizer", None) is Handle(wrapper).inner:
                scheduler.optimizer = wrapper
        return super().prepare_scheduler(scheduler)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if streams.takes(self, data_loader):
            prepared = streams.prepare(self, data_loader, self._holds_out, device_placement)
        else:
            prepared = super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        _Passes(self._team, prepared, self._is_trainers)
        return prepared

    def skip_first_batches(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().skip_first_batches(*args, **kwargs)
        if isinstance(loader, accelerate.data_loader.DataLoaderStateMixin):
            _Passes(self._team, loader, self._is_trainers)
        return loader

    def check_preemption(self) -> bool:
        """Whether any rank has had a SIGTERM. It says so once, on all ranks after the same step.

        >>> if accelerator.check_preemption():
        ...     accelerator.save_state("checkpoint")
        ...     break

        Every rank calls it after each `optimizer.step()`, on the main thread. From the first call
        on, SIGTERM no longer ends the process. Unlike `check_trigger()`, it makes no step wait.
        """
        if not self._hears_sigterm:
            team, earlier = self._team, signal.getsignal(signal.SIGTERM)

            def handle(number: int, frame: Any) -> None:
                team.points.stops.note(number)
                if callable(earlier):
                    earlier(number, frame)

            signal.signal(signal.SIGTERM, handle)
            self._hears_sigterm = True
        return bool(self.sync_gradients and self._team.points.signals())

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if kwargs.get("inputs") is None:
            after_training_loss()

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return self._team.no_sync()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        raise ValueError("every rank must take the same number of steps; keep even_batches=True")

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        if max_norm != math.inf:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        # Only the norm is wanted. torch would multiply by 1, and so spoil ballots that have left.
        self.unscale_gradients()
        norms = [p.grad.norm(norm_type).to(self.device) for p in parameters if p.grad is not None]
        return torch.stack(norms).norm(norm_type) if norms else torch.tensor(0.0)

    def _gathering_alone(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, this rank's metrics and single numbers stand in for every rank's."""
        return setting(self, "_gathers_alone", not self._team.is_dense)

    def _as_if_gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.atleast_1d(tensor.detach())] * self.num_processes)

    def gather(self, tensor: Any) -> Any:
        if self._gathers_alone and isinstance(tensor, torch.Tensor) and not tensor.dim():
            return self._as_if_gathered(tensor)
        return super().gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._gathers_alone and not use_gather_object:
            with contextlib.suppress(TypeError):  # Anything but tensors is gathered after all.
                return recursively_apply(self._as_if_gathered, input_data, error_on_other_type=True)
        stock = functools.partial(super().gather_for_metrics, input_data, use_gather_object)
        loader = self.gradient_state.active_dataloader
        return streams.gather(loader, input_data, use_gather_object, stock)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        metrics = self._team.metrics() if self.is_main_process and self.trackers else {}
        super().log({**values, **metrics}, *args, **kwargs)

    def wait_for_everyone(self) -> None:
        self._team.points.settle(Point("wait_for_everyone()", is_strict=False))
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._team.points.settle(Point("end_training()", is_strict=False))
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._team.points.flush_if_outstanding("free_memory()")
        self._team.clear()
        return super().free_memory(*objects)

    def get_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._team.points.flush_if_outstanding("a save of the model")
        return super().get_state_dict(*args, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._team.points.flush_if_outstanding("save_state()")
        _await_all_ranks("save_state()")
        self._team.points.settle(Point("save_state()"))
        stock = super().save_state
        return accelerate_saves.save(self, output_dir, lambda own: stock(own, *args, **kwargs))

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any
    ) -> None:
        self._team.points.settle(Point("load_state()", is_strict=False))
        stock = functools.partial(super().load_state, load_kwargs=load_kwargs, **kwargs)
        accelerate_saves.load(self, input_dir, load_kwargs, stock)
        self._team.points.loaded()
