"""Reducing sparse tensors by gathering their entries."""

from __future__ import annotations

from collections.abc import Callable

import torch

from horosign._collectives import requests
from horosign._collectives.options import OP_NAMES, Average, Sum, resolve_op
from horosign._process_sets import ProcessSet, global_process_set, resolve
from horosign._session import Name


def start(
    tensor: torch.Tensor, name: Name, op: int, process_set: ProcessSet
) -> Callable[[], torch.Tensor]:
    size = resolve(process_set)[1].size
    if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
        raise ValueError(f"sparse allreduce {name!r} needs a COO tensor; use to_sparse_coo()")
    if op not in (Average, Sum):
        raise ValueError(f"sparse allreduce {name!r} has op={OP_NAMES[op]}; use Sum or Average")
    own = tensor.detach().coalesce()
    # The last has no rows. It makes ranks whose shapes differ fail like any other mismatch.
    parts = [own.indices().t(), own.values(), own.values().new_empty(0, *own.shape)]
    pending = requests.allgather(parts, name, process_set)

    def wait() -> torch.Tensor:
        indices, values, _ = (gathered.tensor for gathered in pending.wait())
        total = torch.sparse_coo_tensor(
            indices.t(), values, own.shape, check_invariants=False
        ).coalesce()
        if op == Average:
            total.values().div_(size, rounding_mode=None if total.is_floating_point() else "trunc")
        return total

    return wait


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start to sum or average a sparse COO tensor. Call what is returned to wait for the result."""
    return start(tensor, name, resolve_op(op), process_set)
