"""Prepared loaders: flushing at their passes, and sharing out and gathering from a stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin, prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import IterableDataset

from horosign._collectives.transfers import allgather
from horosign._frameworks.data.stream import Stream
from horosign._frameworks.learner import Learner


class Hooks:
    """A loader's passes are the one sign that all ranks give of an evaluation, and of its end."""

    def __init__(self, learner: Learner, loader: Any, is_trainers: bool) -> None:
        """`Trainer` has better signs, unless a subclass evaluates in a loop of its own."""
        self._learner, self._loader, self._is_trainers = learner, loader, is_trainers
        self._evaluates_at: int | None = None  # The count of steps, in a pass that has flushed.
        loader.begin = self.begin
        # Before each batch, a loader calls one or both of these on every rank.
        for name in ("_update_state_dict", "_fetch_batches"):
            if hasattr(type(loader), name) and not is_trainers:
                setattr(loader, name, functools.partial(self.before_batch, name))

    def begin(self) -> None:
        learner, name = self._learner, "an evaluation"
        is_training = torch.is_grad_enabled() and any(model.training for model in learner.models)
        self._evaluates_at = None if is_training else learner.sync.steps()
        if not is_training:
            learner.sync.show_shared_weights()
        if not is_training and self._is_trainers:
            learner.sync.flush_if_outstanding(name)
        elif not is_training and learner.has_schedule:
            learner.sync.flush(name)
        if (stream := stream_of(self._loader)) is not None:
            stream.evaluates = stream.is_held_out or not is_training
        type(self._loader).begin(self._loader)

    def before_batch(self, method: str, *args: Any) -> Any:
        if self._evaluates_at != self._learner.sync.steps():
            self._learner.sync.before_forward()
        return getattr(type(self._loader), method)(self._loader, *args)


def needs_stream(accelerator: Any, loader: Any) -> bool:
    is_stream = not isinstance(loader, DataLoaderStateMixin) and isinstance(
        loader.dataset, IterableDataset
    )
    return is_stream and accelerator.num_processes > 1 and not accelerator.dispatch_batches


def prepare_stream(
    accelerator: Any, loader: Any, is_held_out: bool, device_placement: bool | None = None
) -> Any:
    """As Accelerate would for one process, since the stream gives each rank its own batches."""
    stream = Stream(loader, len(accelerator._dataloaders), accelerator.split_batches, is_held_out)
    if device_placement is None:
        device_placement = accelerator.device_placement
    prepared = prepare_data_loader(
        stream.loader(),
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=device_placement,
        rng_types=accelerator.rng_types.copy(),
        dispatch_batches=False,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    accelerator._dataloaders.append(prepared)
    return prepared


def stream_of(loader: Any) -> Stream | None:
    stream = getattr(loader, "dataset", None)
    return stream if isinstance(stream, Stream) else None


def _without_padding(rows: Any, samples: int, size: int, is_padded: bool) -> Any:
    """Rows go with samples if their number fits. Any other result is of the whole batch."""
    if not samples:
        return rows[:0]
    fits = len(rows) == size or (is_padded and len(rows) % size == 0)
    return rows[: len(rows) // size * samples] if fits else rows


def gather(loader: Any, data: Any, as_objects: bool, stock: Callable[[], Any]) -> Any:
    """`gather_for_metrics` while `loader` is the active one."""
    stream = stream_of(loader)
    if stream is None or not stream.recent:
        return stock()
    batches = stream.recent[-1 if loader.end_of_dataloader else 0]
    if batches.sizes() == {stream.size}:
        return stock()

    def own(rows: Any) -> Any:
        return _without_padding(rows, batches.own.samples, stream.size or 1, not stream.is_held_out)

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        return allgather(own(torch.atleast_1d(tensor.detach())))

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        as_objects = True
    return gather_object(own(list(data))) if as_objects else recursively_apply(gathered, data)
