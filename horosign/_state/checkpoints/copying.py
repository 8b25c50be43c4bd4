"""Files from one rank's disk to another's, a chunk at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath

import torch

from horosign._collectives import requests
from horosign._collectives.objects import broadcast_plain
from horosign._job import session as _session
from horosign._job.process_sets import global_process_set
from horosign._job.session import CPU, Label
from horosign._state.checkpoints import claims, file

Together = Callable[[], contextlib.AbstractContextManager[None]]


def hand_over(label: str, data: bytes, source: int, target: int) -> bytes | memoryview:
    """Returns the source's `data` on the target. No other rank receives any of it."""
    if source == target:
        return data
    session = _session.current()
    splits = [0] * session.everyone.size
    tensor = torch.empty(0, dtype=torch.uint8, device=CPU)
    if session.rank == source and data:
        splits[target] = len(data)
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    pending = requests.alltoall(tensor, splits, Label(label), global_process_set, wake=False)
    received: memoryview = pending.wait()[0].tensor.numpy().data
    return received


def inside(folder: Path, name: str) -> Path:
    """For a `name` that a peer or a file has given."""
    if (given := PurePath(name)).is_absolute() or ".." in given.parts or not given.parts:
        raise ValueError(
            f"it names the file '{name}', which is not in '{folder}'; use the original"
        )
    return folder / name


def copy(
    label: str, together: Together, folder: Path, names: Sequence[str], source: int, target: int
) -> None:
    """The source's `names` in its `folder`, in their order, into the target's `folder`.

    Every rank calls it. A file gets its name once it is whole.
    """
    rank, sizes = _session.current().rank, {}
    with together():
        if rank == source:
            sizes = {name: inside(folder, name).stat().st_size for name in names}
    for name, size in broadcast_plain(sizes, label, source).items():
        with contextlib.ExitStack() as stack:
            with together():
                path = inside(folder, name)
                if rank == source:
                    original = stack.enter_context(path.open("rb"))
                elif rank == target:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    growing = stack.enter_context(claims.claim(path))
            for _ in range(0, size, file.CHUNK_BYTES):
                with together():
                    chunk = original.read(file.CHUNK_BYTES) if rank == source else b""
                received = hand_over(label, chunk, source, target)
                with together():
                    if rank == target:
                        growing.write(received)
                        growing.flush()
            with together():
                if rank == target:
                    os.fsync(growing.fileno())
                    os.replace(growing.name, path)
                    file.sync(path.parent)
