"""Accelerate's `Accelerator`, with horosign in the place of DDP."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import signal
from collections.abc import Iterable
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader

from horosign._frameworks import private, startup
from horosign._frameworks.accelerate import loaders, saves
from horosign._frameworks.accelerate.startup import install, require_supported
from horosign._frameworks.accelerate.swarm import PreparedLoader
from horosign._frameworks.learner import Learner, take_options
from horosign._swarm.loader import Loader
from horosign._torch import setting
from horosign._training.handle import Handle, after_training_loss

__all__ = ["Accelerator"]

private.require("accelerate")
install()


class _Optimizer(AcceleratedOptimizer):
    _is_accelerate_prepared = True

    def __getattr__(self, name: str) -> Any:
        """`flush()`, `metrics()` and the rest of the wrapper's interface."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def step_was_skipped(self) -> bool:
        """For schedulers, which a rank's own overflow must not put out of step with the others'."""
        return Handle(self.optimizer).all_skipped_last_step


class Accelerator(accelerate.Accelerator):
    """In place of `accelerate.Accelerator`. It takes `DistributedOptimizer`'s keywords too.

    >>> accelerator = horosign.accelerate.Accelerator(schedule=hs.Local(16))
    >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    It calls `hs.init()`. `prepare` wraps optimizers, and broadcasts models instead of wrapping
    them in DDP. Under `hs.Swarm`, the training loader is a `swarm.loader`. Every rank calls
    `save_state` and `load_state`. Raises `ValueError` for DeepSpeed and FSDP.
    docs/reference/frameworks.md has the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = take_options(kwargs)
        require_supported(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        startup.join()
        super().__init__(*args, **kwargs)
        self._take_charge(options)

    @classmethod
    def _in_place_of(cls, stock: accelerate.Accelerator, options: dict[str, Any]) -> Accelerator:
        """A copy of the one that a `Trainer` has made, and that its subclass may have changed."""
        own: Accelerator = cls.__new__(cls)
        own.__dict__ = dict(vars(stock))
        own._take_charge(options)
        own._is_trainers = True
        return own

    def _take_charge(self, options: dict[str, Any]) -> None:
        startup.require_same_job("Accelerate", self.process_index, self.num_processes)
        self._learner = Learner(options)
        self._holds_out = False  # Whether a stream that is prepared now is one to evaluate on.
        self._prepares_loaders = True
        self._gathers_alone = self._is_trainers = self._hears_sigterm = False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (thing for thing in args if isinstance(thing, torch.nn.Module)):
            self._learner.add(model)  # Its names, for an optimizer that comes before it.
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            self._learner.add(model)
            self._learner.broadcast(model)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, _Optimizer):
            self._learner.wrap(optimizer.optimizer)
            return super().prepare_optimizer(optimizer, device_placement)
        stock = super().prepare_optimizer(self._learner.wrap(optimizer), device_placement)
        self._optimizers[-1] = _Optimizer(stock.optimizer, False, stock.scaler)
        return self._optimizers[-1]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        for wrapper in self._learner.optimizers:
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
        if isinstance(data_loader, PreparedLoader) or not self._prepares_loaders:
            return data_loader
        if isinstance(data_loader, Loader):
            return PreparedLoader(self, data_loader, device_placement)
        if loaders.needs_stream(self, data_loader):
            prepared = loaders.prepare_stream(self, data_loader, self._holds_out, device_placement)
        else:
            prepared = super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        loaders.Hooks(self._learner, prepared, self._is_trainers)
        return prepared

    def skip_first_batches(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, PreparedLoader):  # It has only the batches that are not done.
            return dataloader
        loader = super().skip_first_batches(dataloader, *args, **kwargs)
        if isinstance(loader, accelerate.data_loader.DataLoaderStateMixin):
            loaders.Hooks(self._learner, loader, self._is_trainers)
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
            learner, earlier = self._learner, signal.getsignal(signal.SIGTERM)

            def handle(number: int, frame: Any) -> None:
                learner.note_signal(number)
                if callable(earlier):
                    earlier(number, frame)

            signal.signal(signal.SIGTERM, handle)
            self._hears_sigterm = True
        return bool(self.sync_gradients and self._learner.sync.signals())

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if kwargs.get("inputs") is None:
            after_training_loss()

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return self._learner.no_sync()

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
        return setting(self, "_gathers_alone", not self._learner.is_dense)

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
        return loaders.gather(loader, input_data, use_gather_object, stock)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        metrics = self._learner.metrics() if self.is_main_process and self.trackers else {}
        super().log({**values, **metrics}, *args, **kwargs)

    def wait_for_everyone(self) -> None:
        self._learner.sync.synchronize("wait_for_everyone()", is_strict=False)
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._learner.sync.leave_swarms()
        self._learner.sync.synchronize("end_training()", is_strict=False)
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._learner.sync.flush_if_outstanding("free_memory()")
        self._learner.clear()
        return super().free_memory(*objects)

    def get_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._learner.sync.flush_if_outstanding("a save of the model")
        return super().get_state_dict(*args, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._learner.sync.flush_if_outstanding("save_state()")
        saves.await_all_ranks()
        self._learner.sync.synchronize("save_state()")
        stock = super().save_state
        return saves.save(self, output_dir, lambda own: stock(own, *args, **kwargs))

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any
    ) -> None:
        self._learner.sync.synchronize("load_state()", is_strict=False)
        stock = functools.partial(super().load_state, load_kwargs=load_kwargs, **kwargs)
        saves.load(self, input_dir, load_kwargs, stock)
