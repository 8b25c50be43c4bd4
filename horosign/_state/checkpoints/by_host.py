"""Each host's part to and from its own disk. Only names and checksums pass between hosts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from horosign import _log
from horosign._collectives.objects import allgather_plain
from horosign._job.hosts import Subset, subset
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share
from horosign._state.checkpoints import claims, copying, file, folder, numbering, sharded
from horosign._state.checkpoints.call import Call, digests, dump, plain_tensors, restore, storable
from horosign._state.checkpoints.file import Part
from horosign._state.trees import map_leaves

# By the name of a save: the number of hosts that made it, and those whose parts are in sight.
Sight = Mapping[str, tuple[int, list[int]]]


def _among_mates(call: Call, content: object) -> list[Any]:
    mates = subset(global_process_set, Subset.HOST)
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
        is_there = call.rank == 0 and folder.is_checkpoint(call.path)
    return bool(call.from_root(is_there))


def _make_room(call: Call, path: Path) -> None:
    """Remove what killed saves have left. What a load would take stays, and a part on each disk."""
    with call.together():
        file.make_room(path)
        # In this order, or a save that another job finishes meanwhile would count as a leftover.
        idle = folder.idle_saves(path)
        try:
            own = sight(path)
        except (OSError, ValueError):  # A damaged save goes once the new one is whole.
            idle, own = {n: save for n, save in idle.items() if not folder.whole_parts(save)}, {}
    sights = allgather_plain(own, call.label)
    kept = {newest(sights)} if any(sights) else set()
    if own and not kept & own.keys():
        kept.add(newest([own]))
    with call.together():
        if call.hosts.place == 0:
            folder.remove(path, idle.keys() - kept)


def save(call: Call, own: Part) -> None:
    hosts = call.hosts
    with call.together():
        path = call.path.resolve()
        known = folder.numbers_at(path)
    name = call.from_root(folder.name_for(numbering.following(call.label, known)))
    _make_room(call, path)
    with contextlib.ExitStack() as claimed:
        with call.together():
            own, shards = sharded.set_aside(own)
            _require_storable(own)
            (home := folder.for_writing(path)).mkdir(exist_ok=True)
            claimed.enter_context(claims.claim(home / name))
        try:
            _write(call, own, shards, folder.part_of(home / name, hosts.position))
        except (OSError, ValueError):  # All ranks raise it, so no other counts on this save.
            folder.remove(path, [name])
            raise
        # Until here a kill leaves the last save whole on every host.
        with call.together():
            if hosts.place == 0:
                folder.keep_only(path, name)
    if any(_among_all(call, home != path).values()):
        for first, *_ in hosts.ranks:  # In turn, as they may share a disk.
            with call.together():
                if call.rank == first:
                    folder.take_name(path)


def _write(call: Call, own: Part, shards: sharded.Tensors, part: Path) -> None:
    hosts = call.hosts
    with call.together():
        held = digests(own) if len(hosts.own_ranks) > 1 else set()
    firsts = _among_mates(call, None if hosts.place else sorted(held))[0]
    same = {place for place, _ in held & set(map(tuple, firsts))} if hosts.place else set()
    with call.together():
        part.mkdir(parents=True, exist_ok=True)
        own = map_leaves(own, lambda place, leaf: None if place in same else leaf)
        file.write_whole(part / f"rank-{hosts.place}.pt", {**own, "as_first": sorted(same)})
    with call.together():
        sharded.save(shards, part)
    with call.together():
        files = folder.files_in(part)
        if missing := {f"rank-{place}.pt" for place in range(len(hosts.own_ranks))} - set(files):
            raise ValueError(f"'{part}' lacks {min(missing)}; give a host's ranks the same path")
        mine = files[hosts.place :: len(hosts.own_ranks)]
        checksums = {name: folder.checksum(part / name) for name in mine}
    checksums = {name: n for own in _among_mates(call, checksums) for name, n in own.items()}
    with call.together():
        if hosts.place == 0:
            folder.seal(part, call.kinds, hosts.sizes, checksums)


class Found(NamedTuple):
    save: str
    sights: list[list[int]]  # For each rank, the parts of it that the rank sees.


def sight(path: Path) -> Sight:
    found = {}
    for name, save in folder.saves(path).items():
        if parts := folder.whole_parts(save):
            sizes = folder.manifest(folder.part_of(save, parts[0]))["ranks_by_host"]
            found[name] = len(sizes), parts
    return found


def is_whole(save: str, sights: list[Sight]) -> bool:
    seen = [sight[save] for sight in sights if save in sight]
    return len({part for _, parts in seen for part in parts}) == seen[0][0]


def newest(sights: list[Sight]) -> str:
    """The last save that is whole on all disks together, or else the last.

    A save that all hosts have finished removes the earlier ones. So an earlier one counts only
    where it lies beside the last; elsewhere it is from before that host was left out.
    """

    def last(saves: set[str]) -> str:
        return max(sorted(saves), key=folder.number_of)

    latest = last({save for sight in sights for save in sight})
    beside = {save for sight in sights if latest in sight for save in sight}
    return last({save for save in beside if is_whole(save, sights)} or {latest})


def found(save: str, sights: list[Sight]) -> Found:
    return Found(save, [sight[save][1] if save in sight else [] for sight in sights])


def _fetch(call: Call, save: str, part: int, source: int, target: int) -> None:
    """Unless the target sees it by now, on a disk that it shares with another such rank."""
    with call.together():
        path = call.path.resolve()
        home = folder.saves(path).get(save, folder.for_writing(path) / save)
        here, lacks = folder.part_of(home, part), part not in folder.whole_parts(home)
        names = folder.files_in(here) if call.rank == source else []
    if not _among_all(call, lacks)[target]:
        return
    hosts = call.session.hosts
    _log.say(f"{hosts[target]} lacks the checkpoint, so {hosts[source]} sends its part")
    with contextlib.ExitStack() as claimed:
        with call.together():
            if call.rank == target:
                folder.remove(path, folder.idle_saves(path).keys() - sight(path).keys())
                claims.sweep(here)
                home.parent.mkdir(parents=True, exist_ok=True)
                claimed.enter_context(claims.claim(home))
        copying.copy(call.label, call.together, here, names, source, target)


def _share_out(call: Call, found: Found) -> list[int]:
    """The part that each host loads: its own, or any that it has, or a copy of another host's."""
    hosts = call.hosts.ranks
    sights = [sorted({part for rank in mates for part in found.sights[rank]}) for mates in hosts]
    parts = [
        host if host in sight else sight[host % len(sight)] if sight else -1
        for host, sight in enumerate(sights)
    ]
    donors = [host for host, part in enumerate(parts) if part >= 0]
    for host, mates in enumerate(hosts):
        donor = host if sights[host] else donors[host % len(donors)]
        part = parts[host] = parts[donor]
        source = next(rank for rank in hosts[donor] if part in found.sights[rank])
        for target in (rank for rank in mates if part not in found.sights[rank]):
            _fetch(call, found.save, part, source, target)
    return parts


class Loaded(NamedTuple):
    part: Path
    ranks: int  # That saved it.
    names: list[str]
    is_resized: bool

    def read(self, place: int) -> Part:
        """What one of them saved. Its tensors are mapped rather than read."""
        first, own = (folder.read(self.part / f"rank-{n}.pt") for n in (0, place))
        same, firsts = set(own.pop("as_first")), plain_tensors(first)
        whole: Part = map_leaves(own, lambda at, leaf: firsts[at] if at in same else leaf)
        return whole | {"state": {name: whole["state"][name] for name in self.names}}


def load(call: Call, found: Found) -> Loaded:
    hosts, parts = call.hosts, _share_out(call, found)
    with call.together():
        save = folder.saves(call.path.resolve())[found.save]
        part = folder.part_of(save, parts[hosts.position])
        manifest = folder.manifest(part)
        names = call.choose(manifest["kinds"])
        folder.check(
            part, sorted(manifest["checksums"].items())[hosts.place :: len(hosts.own_ranks)]
        )
    sizes, is_in_place = manifest["ranks_by_host"], parts == list(range(len(parts)))
    if sizes == hosts.sizes and not is_in_place:
        _log.warn(
            f"not every host has its own part of '{call.path}', so the run goes on from the saved "
            "weights, but not with the bits of an unbroken one; start the hosts in their old order"
        )
    is_resized = sizes != hosts.sizes or not is_in_place
    return Loaded(part, sizes[parts[hosts.position]], names, is_resized)
