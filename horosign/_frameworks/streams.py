"""A stream's loader under Accelerate: preparing it, and gathering without its padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin, prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import IterableDataset

from horosign._collectives.transfers import allgather
from horosign._frameworks.streaming import Stream


def takes(accelerator: Any, loader: Any) -> bool:
    is_stream = not isinstance(loader, DataLoaderStateMixin) and isinstance(
        loader.dataset, IterableDataset
    )
    return is_stream and accelerator.num_processes > 1 and not accelerator.dispatch_batches


def prepare(
    accelerator: Any, loader: Any, is_held_out: bool, device_placement: bool | None = None
) -> Any:
    """As Accelerate would for one process, since the stream gives each rank its own batches."""
    stream = Stream(loader, len(accelerator._dataloaders), accelerator.split_batches, is_held_out)
    prepared = prepare_data_loader(
        stream.loader(),
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement
        if device_placement is None
        else device_placement,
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
    if stream is None or not stream.turns:
        return stock()
    turn = stream.turns[-1 if loader.end_of_dataloader else 0]
    if turn.samples() == {stream.size}:
        return stock()

    def own(rows: Any) -> Any:
        return _without_padding(rows, turn.own.samples, stream.size or 1, not stream.is_held_out)

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        return allgather(own(torch.atleast_1d(tensor.detach())))

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        as_objects = True
    return gather_object(own(list(data))) if as_objects else recursively_apply(gathered, data)
