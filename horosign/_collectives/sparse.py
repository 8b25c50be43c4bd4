"""Reducing sparse tensors by gathering their entries."""

from __future__ import annotations

from collections.abc import Callable

import torch

from horosign import _torch
from horosign._collectives import requests
from horosign._collectives.options import OP_NAMES, Average, Sum, resolve_op
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import Label, Name, scoped

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _divided(values: torch.Tensor, size: int) -> torch.Tensor:
    if values.is_floating_point():
        return _torch.divided(values, size)
    return values.long().div(size, rounding_mode="trunc")  # `size` need not fit their dtype.


def start(
    tensor: torch.Tensor, name: Name, op: int, process_set: ProcessSet
) -> Callable[[], torch.Tensor]:
    session, members = resolve(process_set)
    label = name.text if isinstance(name, Label) else f"sparse allreduce {name!r}"
    call = f"rank {session.rank}: {label}"
    if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
        raise ValueError(f"{call} needs a COO tensor; use to_sparse_coo()")
    if op not in (Average, Sum):
        raise ValueError(f"{call} has op={OP_NAMES[op]}; use Sum or Average")
    if not tensor.is_floating_point() and tensor.dtype not in _INTEGERS:
        raise ValueError(f"{call} does not support {tensor.dtype}; convert it to a real number")
    own = tensor.detach().coalesce()
    # The last has no rows. It makes ranks whose shapes differ fail like any other mismatch.
    parts = [own.indices().t(), own.values(), own.values().new_empty(0, *own.shape)]
    pending = requests.allgather(parts, name, process_set, for_op=op)

    def wait() -> torch.Tensor:
        indices, values, _ = (gathered.tensor for gathered in pending.wait())
        total = torch.sparse_coo_tensor(
            indices.t(), values, own.shape, check_invariants=False
        ).coalesce()
        if op == Average:
            total.values().copy_(_divided(total.values(), members.size))
        return total

    return wait


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start to sum or average a sparse COO tensor. Call what is returned to wait for the result."""
    return start(tensor, scoped("sparse allreduce", name), resolve_op(op), process_set)
