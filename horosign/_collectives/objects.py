"""Sending Python objects: a user's by the rule of packing.py, and horosign's own as plain data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from horosign._collectives import packing, plain, requests
from horosign._errors import HorosignError, NotPlainError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.session import CPU, Label, Name, current, scoped

# A message ends in one of these. An empty one says that its rank has raised another error.
_CONTENT, _REFUSAL = b"c", b"r"


class Codec(NamedTuple):
    """How the objects of a `call`, which errors name, become messages and back."""

    call: str
    dumps: Callable[[Any], bytes] = packing.pack
    loads: Callable[[Any], Any] = packing.unpack

    def message(self, value: object) -> torch.Tensor:
        """A refusal travels in the object's place, so that no rank is left waiting for it."""
        try:
            data = self.dumps(value) + _CONTENT
        except NotPlainError as error:
            refusal = f"rank {current().rank} cannot send its object for {self.call}: {error}"
            data = refusal.encode(errors="replace") + _REFUSAL
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def check(self, message: torch.Tensor, sender: str) -> None:
        """Raise if its sender could not put the object into it."""
        if not message.numel():
            raise HorosignError(
                f"{sender} could not pickle its object for {self.call}; see its error"
            )
        view = message.numpy().data
        if view[-1:] == _REFUSAL:
            raise NotPlainError(str(view[:-1], "utf-8", "replace"))

    def read(self, message: torch.Tensor, sender: str) -> Any:
        """The object in a message that has passed `check`."""
        try:
            return self.loads(message.numpy().data[:-1])
        except NotPlainError as error:
            raise NotPlainError(
                f"rank {current().rank} refuses what {sender} has sent for {self.call}: {error}"
            ) from error.__cause__


def _empty(length: int = 0) -> torch.Tensor:
    return torch.empty(length, dtype=torch.uint8, device=CPU)


def _broadcast(
    value: Any, codec: Codec, root_rank: int, name: Name, process_set: ProcessSet
) -> Any:
    """If the root cannot send its `value`, every member raises."""

    def from_root(tensor: torch.Tensor) -> torch.Tensor:
        requests.broadcast([tensor], root_rank, name, process_set, in_place=True, wake=False).wait()
        return tensor

    is_root = resolve(process_set)[0].rank == root_rank
    message = _empty()
    try:
        if is_root:
            message = codec.message(value)
    finally:
        length = int(from_root(torch.tensor(len(message), device=CPU)))
    if length:
        message = from_root(message if is_root else _empty(length))
    codec.check(message, f"rank {root_rank}")
    return value if is_root else codec.read(message, f"rank {root_rank}")


def _allgather(value: Any, codec: Codec, name: Name, process_set: ProcessSet) -> list[Any]:
    senders = [f"rank {rank}" for rank in resolve(process_set)[1].ranks]
    own = _empty()
    try:
        own = codec.message(value)
    finally:
        ((joined, lengths),) = requests.allgather([own], name, process_set, wake=False).wait()
    messages = joined.split(lengths)
    for message, sender in zip(messages, senders, strict=True):
        codec.check(message, sender)
    return list(map(codec.read, messages, senders))


def broadcast_plain(
    value: Any, label: str, root_rank: int = 0, among: ProcessSet = global_process_set
) -> Any:
    """The root's `value`, for horosign's own use. It is plain data in every job."""
    return _broadcast(value, Codec(label, plain.dumps, plain.loads), root_rank, Label(label), among)


def allgather_plain(value: Any, label: str, among: ProcessSet = global_process_set) -> list[Any]:
    """Every rank's `value`, for horosign's own use. It is plain data in every job."""
    return _allgather(value, Codec(label, plain.dumps, plain.loads), Label(label), among)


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
    return _broadcast(obj, Codec(call), root_rank, scoped(call, name), process_set)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's `obj`, in rank order. It takes what `broadcast_object` takes."""
    call = "allgather_object"
    return _allgather(obj, Codec(call), scoped(call, name), process_set)
