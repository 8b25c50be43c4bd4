"""Sending Python objects: a user's by the rule of packing.py, and horosign's own as plain data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from horosign._collectives import packing, plain, requests
from horosign._errors import HorosignError, NotPlainError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import CPU, Label, Name, scoped

# A message ends in one of these. An empty one says that its rank has raised another error.
_CONTENT, _REFUSAL = b"c", b"r"


def _as_tensor(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _message(packed: Callable[[], bytes]) -> bytes:
    try:
        return packed() + _CONTENT
    except NotPlainError as error:
        return str(error).encode(errors="replace") + _REFUSAL


def _content(message: torch.Tensor, rank: int, call: str) -> memoryview:
    if not message.numel():
        raise HorosignError(f"rank {rank} could not pickle its object for {call}; see its error")
    view = message.numpy().data
    if view[-1:] == _REFUSAL:
        cause = str(view[:-1], "utf-8", "replace")
        raise NotPlainError(f"rank {rank} cannot send its object for {call}: {cause}")
    return view[:-1]


def _opened(read: Callable[[Any], Any], content: memoryview, rank: int, call: str) -> Any:
    try:
        return read(content)
    except NotPlainError as error:
        raise NotPlainError(
            f"rank {resolve(global_process_set)[0].rank} refuses what rank {rank} has sent for "
            f"{call}: {error}"
        ) from error.__cause__


def _broadcast(
    packed: Callable[[], bytes], root_rank: int, name: Name, process_set: ProcessSet
) -> memoryview:
    """What `packed` returns on the root. If it raises there, so does this, everywhere."""

    def from_root(tensor: torch.Tensor) -> torch.Tensor:
        requests.broadcast([tensor], root_rank, name, process_set, in_place=True, wake=False).wait()
        return tensor

    is_root = resolve(process_set)[0].rank == root_rank
    data = b""
    try:
        if is_root:
            data = _message(packed)
    finally:
        length = int(from_root(torch.tensor(len(data), device=CPU)))
    buffer = _as_tensor(data) if is_root else torch.empty(length, dtype=torch.uint8, device=CPU)
    return _content(from_root(buffer) if length else buffer, root_rank, "a broadcast")


def _allgather(
    packed: Callable[[], bytes],
    read: Callable[[Any], Any],
    call: str,
    name: Name,
    process_set: ProcessSet,
) -> list[Any]:
    ranks, data = resolve(process_set)[1].ranks, b""
    try:
        data = _message(packed)
    finally:
        ((joined, lengths),) = requests.allgather(
            [_as_tensor(data)], name, process_set, wake=False
        ).wait()
    contents = {r: _content(m, r, call) for r, m in zip(ranks, joined.split(lengths), strict=True)}
    return [_opened(read, content, rank, call) for rank, content in contents.items()]


def broadcast_plain(
    value: Any, label: str, root_rank: int = 0, among: ProcessSet = global_process_set
) -> Any:
    """The root's `value`, for horosign's own use. It is plain data in every job."""
    content = _broadcast(lambda: plain.dumps(value), root_rank, Label(label), among)
    is_root = resolve(among)[0].rank == root_rank
    return value if is_root else _opened(plain.loads, content, root_rank, label)


def allgather_plain(value: Any, label: str, among: ProcessSet = global_process_set) -> list[Any]:
    """Every rank's `value`, for horosign's own use. It is plain data in every job."""
    return _allgather(lambda: plain.dumps(value), plain.loads, label, Label(label), among)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the `obj` of `root_rank`, which may be anything that cloudpickle can carry.

    Between hosts over ZeroMQ with no HOROSIGN_SECRET, it must be plain data and tensors. If it is
    not, every member raises the same `ValueError`, and the job stays usable.
    """
    call = "broadcast_object"
    content = _broadcast(lambda: packing.pack(obj), root_rank, scoped(call, name), process_set)
    is_root = resolve(process_set)[0].rank == root_rank
    return obj if is_root else _opened(packing.unpack, content, root_rank, call)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's `obj`, in rank order. It takes what `broadcast_object` takes."""
    call = "allgather_object"
    own_name = scoped(call, name)
    return _allgather(lambda: packing.pack(obj), packing.unpack, call, own_name, process_set)
