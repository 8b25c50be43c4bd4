"""Every rank's part to one file on rank 0's disk, and back from the rank that has it."""

from typing import Any

from horosign._collectives import plain
from horosign._state.checkpoints import file, folder, numbering, parts
from horosign._state.checkpoints.call import CheckpointCall
from horosign._state.checkpoints.copying import hand_over
from horosign._state.checkpoints.parts import Loaded, Part
from horosign._state.checkpoints.resuming import source_for


def _pack(part: Part) -> bytes:
    """Each keyword goes on its own, so that one which cannot be stored can be named."""
    states = {}
    for name, state in part.pop("state").items():
        with parts.storable(name):
            states[name] = parts.dump(state)
    return plain.dumps((states, parts.dump(part)))


def _unpack(data: Any) -> Part:
    states, rest = plain.loads(data)
    for name in states:
        with parts.storable(name):
            states[name] = parts.restore(states[name])
    return {"state": states, **parts.restore(rest)}


def save(call: CheckpointCall, own: Part) -> None:
    with call.together():
        held = parts.digests(own) if call.members.size > 1 else set()
        known = folder.numbers_at(call.path)
    number = numbering.following(call, known)
    same = {place for place, _ in held & call.broadcast(held)}
    with call.together():
        data = _pack(parts.without(own, same if call.rank else ()))
    received = [hand_over(call, data, rank, 0) for rank in call.members.ranks]
    del data
    with call.together():
        if call.rank == 0:
            every = [parts.completed(_unpack(received.pop(0)), {})]
            while received:
                every.append(parts.completed(_unpack(received.pop(0)), every[0]))
            # A folder of hosts may have been growing beside the file when a job was killed.
            left = folder.idle_saves(path := call.path.resolve())
            folder.remove(path, [name for name in left if not folder.whole_parts(left[name])])
            file.write(path, number, call.kinds, every)
            folder.remove(path, left)


def load(call: CheckpointCall, holder: int) -> Loaded:
    every: list[Part] = []
    with call.together():
        if call.rank == holder:
            kinds, every = file.read(call.path)
            names = call.choose(kinds)
    savers = range(call.broadcast(len(every), holder))
    for host, ranks in enumerate(call.hosts.ranks):
        for rank in ranks:
            data = b""
            with call.together():
                if call.rank == holder:
                    part, hosts = every[source_for(rank, savers)], every[source_for(host, savers)]
                    # Where hosts vote, the ranks of one must have the same state.
                    state = {n: (hosts if n in call.by_host else part)["state"][n] for n in names}
                    data = parts.dump({**part, "state": state})
            handed = hand_over(call, data, holder, rank)
            if rank == call.rank:
                received = handed
    del data, handed, every
    with call.together():
        own = parts.restore(received)
    return Loaded(own, is_resized=len(savers) != call.members.size)
