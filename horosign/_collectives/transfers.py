"""The public forms of the collectives that only move data: allgather, broadcast and alltoall."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from horosign._collectives import gradients, handles, requests
from horosign._collectives.requests import Gathered, Splits
from horosign._job.process_sets import ProcessSet, global_process_set


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Join every rank's `tensor` along dimension 0, in rank order. Row counts may differ."""
    return gradients.allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather` and return a handle."""
    pending = requests.allgather([tensor], name, process_set)
    return handles.issue(pending, lambda results: results[0].tensor)


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`allgather` of several tensors on one device, as one operation."""
    return gradients.allgather(list(tensors), name, process_set)


def grouped_allgather_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allgather` and return a handle."""
    pending = requests.allgather(list(tensors), name, process_set)
    return handles.issue(pending, lambda results: [result.tensor for result in results])


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the `tensor` of `root_rank`, a global rank. Shapes and dtypes must agree."""
    return gradients.broadcast(tensor, root_rank, name, process_set)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place."""
    requests.broadcast([tensor], root_rank, name, process_set, in_place=True, wake=False).wait()
    return tensor


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return a handle."""
    return handles.issue(requests.broadcast([tensor], root_rank, name, process_set), handles.only)


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """`broadcast_async` in place."""
    pending = requests.broadcast([tensor], root_rank, name, process_set, in_place=True)
    return handles.issue(pending, handles.only)


def _with_splits(result: Gathered, splits: Splits) -> tuple[torch.Tensor, torch.Tensor]:
    device = splits.device if isinstance(splits, torch.Tensor) else "cpu"
    return result.tensor, torch.tensor(result.rows, dtype=torch.int32, device=device)


def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Send `splits[i]` consecutive rows to member i, and join what arrives in rank order.

    Returns the result and the splits received; without `splits`, rows are shared out equally and
    the result is returned alone.
    """
    result = gradients.alltoall(tensor, splits, name, process_set)
    return result.tensor if splits is None else _with_splits(result, splits)


def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `alltoall` and return a handle, whose result always has the splits received."""
    pending = requests.alltoall(tensor, splits, name, process_set)
    return handles.issue(pending, lambda results: _with_splits(results[0], splits))
