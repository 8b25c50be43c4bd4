"""Sending Python objects. Those that arrive are unpickled, so the ranks must trust each other."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from horosign._collectives import requests
from horosign._errors import HorosignError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import CPU, Name, scoped


def _as_tensor(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpicklable(rank: int, call: str) -> HorosignError:
    return HorosignError(f"rank {rank} could not pickle its object for {call}; see its error")


def broadcast_pickle(
    pickled: Callable[[], bytes], root_rank: int, name: Name, process_set: ProcessSet
) -> bytes:
    """What `pickled` returns on the root. If it raises there, so does this, everywhere."""

    def from_root(tensor: torch.Tensor) -> torch.Tensor:
        requests.broadcast([tensor], root_rank, name, process_set, in_place=True, wake=False).wait()
        return tensor

    is_root = resolve(process_set)[0].rank == root_rank
    data = b""  # No pickle is empty, so this tells the others of a failure.
    try:
        if is_root:
            data = pickled()
    finally:
        length = int(from_root(torch.tensor(len(data), device=CPU)))
    if not length:
        raise _unpicklable(root_rank, "a broadcast")
    buffer = _as_tensor(data) if is_root else torch.empty(length, dtype=torch.uint8, device=CPU)
    return from_root(buffer).numpy().tobytes()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the `obj` of `root_rank`, which may be anything that cloudpickle can carry."""
    data = broadcast_pickle(
        lambda: cloudpickle.dumps(obj), root_rank, scoped("broadcast_object", name), process_set
    )
    return obj if resolve(process_set)[0].rank == root_rank else pickle.loads(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's `obj`, in rank order."""
    ranks, own_name = resolve(process_set)[1].ranks, scoped("allgather_object", name)
    data = b""
    try:
        data = cloudpickle.dumps(obj)
    finally:
        ((joined, lengths),) = requests.allgather(
            [_as_tensor(data)], own_name, process_set, wake=False
        ).wait()
    if 0 in lengths:
        raise _unpicklable(ranks[lengths.index(0)], "allgather_object")
    return [pickle.loads(part.numpy()) for part in joined.split(lengths)]
