"""How torch.distributed's object collectives write and read an object: as horosign's own do."""

from __future__ import annotations

from horosign._backend.group import Group
from horosign._collectives import packing
from horosign._errors import NotPlainError

# A message starts with one of these.
_CONTENT, _REFUSAL = b"c", b"r"


def dumps(group: Group, value: object) -> bytes:
    """A refusal travels in the object's place, so that no rank is left waiting for it."""
    rank = group.session().rank
    try:
        return _CONTENT + packing.pack(value)
    except NotPlainError as error:
        refusal = f"rank {rank} cannot send its object through torch.distributed: {error}"
        return _REFUSAL + refusal.encode(errors="replace")


def loads(group: Group, message: bytes) -> object:
    rank = group.session().rank
    if message.startswith(_REFUSAL):
        raise NotPlainError(message[1:].decode(errors="replace"))
    try:
        return packing.unpack(memoryview(message)[1:])
    except NotPlainError as error:
        raise NotPlainError(
            f"rank {rank} refuses an object that has come through torch.distributed: {error}"
        ) from error.__cause__
