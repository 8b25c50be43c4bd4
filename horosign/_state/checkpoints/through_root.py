"""Every rank's part to one file on rank 0's disk, and back from the rank that has it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from horosign._collectives import plain
from horosign._collectives.objects import broadcast_plain
from horosign._state.checkpoints import file, folder, numbering
from horosign._state.checkpoints.call import Call, digests, dump, plain_tensors, restore, storable
from horosign._state.checkpoints.copying import hand_over
from horosign._state.checkpoints.file import Part
from horosign._state.trees import map_leaves


def _pack(part: Part, same_as_root: set[str]) -> bytes:
    """Each keyword goes on its own, so that one which cannot be stored can be named."""
    part = map_leaves(part, lambda place, leaf: None if place in same_as_root else leaf)
    states = {}
    for name, state in part.pop("state").items():
        with storable(name):
            states[name] = dump(state)
    return plain.dumps((states, dump(part), same_as_root))


def _unpack(data: Any, roots: Mapping[str, torch.Tensor]) -> Part:
    states, rest, same_as_root = plain.loads(data)
    for name in states:
        with storable(name):
            states[name] = restore(states[name])
    part: Part = map_leaves(
        {"state": states, **restore(rest)},
        lambda place, leaf: roots[place] if place in same_as_root else leaf,
    )
    return part


def save(call: Call, own: Part) -> None:
    with call.together():
        held = digests(own) if call.size > 1 else set()
        known = folder.numbers_at(call.path)
    number = numbering.following(call.label, known)
    same = {place for place, _ in held & call.from_root(held)}
    with call.together():
        data = _pack(own, same if call.rank else set())
    received = [hand_over(call.label, data, rank, 0) for rank in range(call.size)]
    del data
    with call.together():
        if call.rank == 0:
            parts = [_unpack(received.pop(0), {})]
            roots = plain_tensors(parts[0])
            while received:
                parts.append(_unpack(received.pop(0), roots))
            # A folder of hosts may have been growing beside the file when a job was killed.
            left = folder.idle_saves(path := call.path.resolve())
            folder.remove(path, [name for name in left if not folder.whole_parts(left[name])])
            file.write(path, number, call.kinds, parts)
            folder.remove(path, left)


def load(call: Call, holder: int, by_host: Collection[str]) -> tuple[Part, bool]:
    """This rank's part, and whether the job has another size.

    The ranks of a host must have the same state of the keywords `by_host`.
    """
    parts: list[Part] = []
    with call.together():
        if call.rank == holder:
            saved, parts = file.read(call.path)
            names = call.choose(saved)
    is_resized = broadcast_plain(len(parts), call.label, holder) != call.size
    for host, mates in enumerate(call.hosts.ranks):
        for rank in mates:
            data = b""
            with call.together():
                if call.rank == holder:
                    part, hosts = parts[rank % len(parts)], parts[host % len(parts)]
                    state = {n: (hosts if n in by_host else part)["state"][n] for n in names}
                    data = dump({**part, "state": state})
            handed = hand_over(call.label, data, holder, rank)
            if rank == call.rank:
                received = handed
    del data, handed, parts
    with call.together():
        own: Part = restore(received)
    return own, is_resized
