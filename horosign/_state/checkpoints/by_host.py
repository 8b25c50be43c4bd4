"""Each host's part to and from its own disk. Only names and checksums pass between hosts."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from horosign import _log
from horosign._collectives.objects import allgather_object
from horosign._job.hosts import Circle, circle
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share
from horosign._state.checkpoints import file, folder, sharded
from horosign._state.checkpoints.call import Call, digests, dump, plain_tensors, restore, storable
from horosign._state.checkpoints.file import Part
from horosign._state.trees import map_leaves

# By the name of a save: the number of hosts that made it, and those whose parts are in sight.
Sight = Mapping[str, tuple[int, list[int]]]


def _among_mates(call: Call, content: object) -> list[Any]:
    mates = circle(global_process_set, Circle.MATES)
    return [said.content for said in share(*resolve(mates), call.label, content)]


def _among_all(call: Call, content: object) -> dict[int, Any]:
    reports = share(call.session, call.session.everyone, call.label, content)
    return {rank: said.content for said in reports for rank in said.ranks}


def _require_storable(own: Part) -> None:
    tensors = plain_tensors(own)
    bare = map_leaves(own, lambda place, leaf: None if place in tensors else leaf)
    for name, state in bare["state"].items():
        with storable(name):
            restore(dump(state))


def is_folder(call: Call) -> bool:
    """Whether the path holds such a checkpoint on rank 0, which no file can then replace."""
    with call.together():
        is_there = call.rank == 0 and os.path.isdir(call.path) and bool(folder.saves(call.path))
    return bool(call.from_root(is_there))


def save(call: Call, own: Part) -> None:
    hosts = call.hosts
    with call.together():
        path = call.path.resolve()
        known = sorted(folder.saves(path))
        own, shards = sharded.set_aside(own)
        _require_storable(own)
        held = digests(own) if len(hosts.mates) > 1 else set()
    name = call.from_root(folder.name_after(set().union(*_among_all(call, known).values())))
    firsts = _among_mates(call, None if hosts.place else sorted(held))[0]
    same = {place for place, _ in held & set(map(tuple, firsts))} if hosts.place else set()
    with call.together():
        folder.for_writing(path).mkdir(exist_ok=True)
        (part := folder.part_of(folder.for_writing(path) / name, hosts.position)).mkdir(
            parents=True, exist_ok=True
        )
        own = map_leaves(own, lambda place, leaf: None if place in same else leaf)
        file.write_whole(part / f"rank-{hosts.place}.pt", {**own, "as_first": sorted(same)})
    with call.together():
        sharded.save(shards, part)
    with call.together():
        files = folder.files_in(part)
        if missing := {f"rank-{place}.pt" for place in range(len(hosts.mates))} - set(files):
            raise ValueError(f"'{part}' lacks {min(missing)}; give a host's ranks the same path")
        mine = files[hosts.place :: len(hosts.mates)]
        checksums = {name: folder.checksum(part / name) for name in mine}
    checksums = {name: n for own in _among_mates(call, checksums) for name, n in own.items()}
    with call.together():
        if hosts.place == 0:
            folder.seal(part, call.kinds, hosts.sizes, checksums)
    # Until here a kill leaves the last save whole on every host.
    with call.together():
        if hosts.place == 0:
            folder.keep_only(path, name)
    if any(_among_all(call, folder.for_writing(path) != path).values()):
        for first, *_ in hosts.ranks:  # In turn, as they may share a disk.
            with call.together():
                if call.rank == first:
                    folder.take_name(path)


class Found(NamedTuple):
    save: str
    sights: list[list[int]]  # For each host of this job, the parts of it that the host has.


def _sight(path: Path) -> Sight:
    found = {}
    for name, save in folder.saves(path).items():
        if parts := folder.whole_parts(save):
            sizes = folder.manifest(folder.part_of(save, parts[0]))["ranks_by_host"]
            found[name] = len(sizes), parts
    return found


def newest(sights: list[Sight]) -> str:
    """The last save that is whole on all disks together, or else the last.

    A save that all hosts have finished removes the earlier ones. So an earlier one counts only
    where it lies beside the last; elsewhere it is from before that host was left out.
    """

    def is_whole(save: str) -> bool:
        seen = [sight[save] for sight in sights if save in sight]
        return len({part for _, parts in seen for part in parts}) == seen[0][0]

    def last(saves: set[str]) -> str:
        return max(sorted(saves), key=folder.number_of)

    latest = last({save for sight in sights for save in sight})
    beside = {save for sight in sights if latest in sight for save in sight}
    return last(set(filter(is_whole, beside)) or {latest})


def find(call: Call) -> Found | None:
    """None unless a checkpoint of hosts is what the path stands for."""
    if call.from_root(os.path.isfile(call.path)):
        return None
    with call.together():
        path = Path(os.path.realpath(call.path))
        own = _sight(path) if call.hosts.place == 0 else None
    said = _among_all(call, own)
    sights = [said[first] for first, *_ in call.hosts.ranks]
    with call.together():
        if call.rank == 0 and not any(sights) and folder.saves(path):
            raise OSError(errno.ENOENT, "no host has finished saving it")
    if not any(sights):
        return None
    save = newest(sights)
    return Found(save, [sight[save][1] if save in sight else [] for sight in sights])


def _copy(call: Call, save: str, part: int, source: int, target: int) -> None:
    """From one rank's disk to another's, a chunk at a time."""
    path, sizes = call.path.resolve(), {}
    with call.together():
        if call.rank == source:
            here = folder.part_of(folder.saves(path)[save], part)
            sizes = {name: (here / name).stat().st_size for name in folder.files_in(here)}
        elif call.rank == target:
            here = folder.part_of(
                folder.saves(path).get(save, folder.for_writing(path) / save), part
            )
            here.mkdir(parents=True, exist_ok=True)
    for name, size in allgather_object(sizes)[source].items():
        for first in range(0, size + 1, folder.CHUNK_BYTES):
            data = b""
            with call.together():
                if call.rank == source:
                    with (here / name).open("rb") as opened:
                        opened.seek(first)
                        data = opened.read(folder.CHUNK_BYTES)
            data = call.hand_over(data, source, target)
            with call.together():
                if call.rank == target:
                    with (here / "partial").open("ab" if first else "wb") as opened:
                        opened.write(data)
                        opened.flush()
                        os.fsync(opened.fileno())
                    if first + folder.CHUNK_BYTES > size:
                        (here / "partial").replace(here / name)


def _share_out(call: Call, found: Found) -> list[int]:
    """The part that each host loads: its own, or any that it has, or a copy of another host's."""
    hosts, sights = call.hosts, found.sights
    parts = [
        host if host in sight else sight[host % len(sight)] if sight else -1
        for host, sight in enumerate(sights)
    ]
    donors = [host for host, part in enumerate(parts) if part >= 0]
    for host in (host for host, sight in enumerate(sights) if not sight):
        donor = donors[host % len(donors)]
        parts[host] = parts[donor]
        _log.say(
            f"{hosts.names[host]} lacks the checkpoint, so {hosts.names[donor]} sends its part"
        )
        _copy(call, found.save, parts[host], hosts.ranks[donor][0], hosts.ranks[host][0])
    return parts


class Loaded(NamedTuple):
    part: Path
    ranks: int  # That saved it.
    names: list[str]
    is_resized: bool

    def read(self, place: int) -> Part:
        """What one of them saved. Its tensors are mapped rather than read."""
        first, own = (
            torch.load(self.part / f"rank-{n}.pt", "cpu", weights_only=True, mmap=True)
            for n in (0, place)
        )
        same, firsts = set(own.pop("as_first")), plain_tensors(first)
        whole: Part = map_leaves(own, lambda at, leaf: firsts[at] if at in same else leaf)
        return whole | {"state": {name: whole["state"][name] for name in self.names}}


def load(call: Call, found: Found) -> Loaded:
    hosts, parts = call.hosts, _share_out(call, found)
    with call.together():
        saves = folder.saves(call.path.resolve())
        if found.save not in saves:
            raise ValueError("the first rank of its host sees another; give them the same path")
        part = folder.part_of(saves[found.save], parts[hosts.position])
        manifest = folder.manifest(part)
        names = call.choose(manifest["kinds"])
        folder.check(part, sorted(manifest["checksums"].items())[hosts.place :: len(hosts.mates)])
    sizes, is_in_place = manifest["ranks_by_host"], parts == list(range(len(parts)))
    if sizes == hosts.sizes and not is_in_place:
        _log.warn(
            f"not every host has its own part of '{call.path}', so the run goes on from the saved "
            "weights, but not with the bits of an unbroken one; start the hosts in their old order"
        )
    is_resized = sizes != hosts.sizes or not is_in_place
    return Loaded(part, sizes[parts[hosts.position]], names, is_resized)
