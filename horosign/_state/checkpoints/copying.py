"""Files from one rank's disk to another's, a chunk at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path, PurePath

import torch

from horosign._collectives import requests
from horosign._job.process_sets import global_process_set
from horosign._job.session import CPU, Label
from horosign._state.checkpoints import file, temporary
from horosign._state.together import Call


def hand_over(call: Call, data: bytes, source: int, target: int) -> bytes | memoryview:
    """Returns the source's `data` on the target. No other rank receives any of it."""
    if source == target:
        return data
    splits = [0] * call.members.size
    tensor = torch.empty(0, dtype=torch.uint8, device=CPU)
    if call.rank == source and data:
        splits[target] = len(data)
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    pending = requests.alltoall(tensor, splits, Label(call.label), global_process_set, wake=False)
    received: memoryview = pending.wait()[0].tensor.numpy().data
    return received


def inside(folder: Path, name: str) -> Path:
    """For a `name` that a peer or a file has given."""
    if (given := PurePath(name)).is_absolute() or ".." in given.parts or not given.parts:
        raise ValueError(
            f"it names the file '{name}', which is not in '{folder}', so it seems to have been "
            "edited; use an unmodified copy of the checkpoint"
        )
    return folder / name


def copy(call: Call, folder: Path, names: Sequence[str], source: int, target: int) -> None:
    """The source's `names` in its `folder`, in their order, into the target's `folder`.

    Every rank calls it. A file gets its name once it is whole.
    """
    rank, sizes = call.rank, {}
    with call.together():
        if rank == source:
            sizes = {name: inside(folder, name).stat().st_size for name in names}
    for name, size in call.broadcast(sizes, source).items():
        with contextlib.ExitStack() as stack:
            with call.together():
                path = inside(folder, name)
                if rank == source:
                    original = stack.enter_context(path.open("rb"))
                elif rank == target:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    growing = stack.enter_context(temporary.create(path))
            for _ in range(0, size, file.CHUNK_BYTES):
                with call.together():
                    chunk = original.read(file.CHUNK_BYTES) if rank == source else b""
                received = hand_over(call, chunk, source, target)
                with call.together():
                    if rank == target:
                        growing.write(received)
                        growing.flush()
            with call.together():
                if rank == target:
                    os.fsync(growing.fileno())
                    os.replace(growing.name, path)
                    file.sync(path.parent)
