"""A user's objects as bytes: pickles where the ranks can trust each other, and else plain data."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from horosign._collectives import plain
from horosign._errors import NotPlainError
from horosign._job import session as _session
from horosign._job.settings import SECRET

_PLAIN, _PICKLE = b"d", b"p"
_RULE = (
    "between hosts with no secret, ranks accept only plain data and tensors from each other, since "
    f"unpickling can run code; set {SECRET} to the same long random string on all hosts, or allow "
    "the class on every rank with torch.serialization.add_safe_globals"
)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, aside: plain.Aside) -> None:
        super().__init__(file)
        self._aside = aside

    def persistent_id(self, obj: object) -> int | None:
        return self._aside(obj) if isinstance(obj, torch.Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview, aside: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._aside = aside

    def persistent_load(self, pid: int) -> torch.Tensor:
        return self._aside[pid]


def trusts_peers() -> bool:
    return _session.current().group.trusts_peers


def pack_plain(value: object, aside: plain.Aside | None = None) -> bytes:
    try:
        return _PLAIN + plain.dumps(value, aside)
    except NotPlainError as error:
        raise NotPlainError(f"{error}, and {_RULE}") from error.__cause__


def pack(value: object, aside: plain.Aside | None = None) -> bytes:
    """Raises `NotPlainError` for a value that the other ranks would not accept."""
    if not trusts_peers():
        return pack_plain(value, aside)
    file = io.BytesIO()
    file.write(_PICKLE)
    (cloudpickle.Pickler(file) if aside is None else _Pickler(file, aside)).dump(value)
    return file.getvalue()


def unpack(data: Any, aside: Sequence[torch.Tensor] = ()) -> Any:
    """This rank's own knowledge of the job decides whether it reads a pickle, never the sender."""
    view = memoryview(data)
    if view[:1] == _PICKLE and trusts_peers():
        return _Unpickler(view[1:], aside).load()
    try:
        return plain.loads(view[1:], aside)
    except NotPlainError as error:
        if trusts_peers():
            raise
        raise NotPlainError(f"{error}, and {_RULE}") from error.__cause__
