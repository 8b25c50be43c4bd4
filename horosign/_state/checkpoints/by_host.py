"""Each host's part to and from its own disk. Only names and checksums pass between hosts."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import torch

from horosign import _log
from horosign._job.hosts import Subset, subset
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share
from horosign._state.checkpoints import (
    copying,
    file,
    folder,
    numbering,
    parts,
    resuming,
    search,
    sharded,
    temporary,
)
from horosign._state.checkpoints.call import CheckpointCall
from horosign._state.checkpoints.parts import Loaded, Part
from horosign._state.trees import map_leaves


def _share_in_host(call: CheckpointCall, content: object) -> list[Any]:
    host = subset(global_process_set, Subset.HOST)
    return [said.content for said in share(*resolve(host), call.label, content)]


def _make_room(call: CheckpointCall, path: Path) -> None:
    """Remove what killed saves have left. What a load would take stays, and a part on each disk."""
    with call.together():
        file.make_room(path)
        # In this order, or a save that another job finishes meanwhile would count as a leftover.
        idle = folder.idle_saves(path)
        try:
            own = folder.listing(path)
        except (OSError, ValueError):  # A damaged save goes once the new one is whole.
            own = {}
            idle = {name: save for name, save in idle.items() if not folder.whole_parts(save)}
    listings = call.allgather(own)
    kept = {search.newest(listings)} if any(listings) else set()
    if own and not kept & own.keys():
        kept.add(search.newest([own]))
    with call.together():
        if call.hosts.place == 0:
            folder.remove(path, idle.keys() - kept)


def save(call: CheckpointCall, own: Part) -> None:
    hosts = call.hosts
    with call.together():
        path = call.path.resolve()
        known = folder.numbers_at(path)
    name = call.broadcast(folder.name_for(numbering.following(call, known)))
    _make_room(call, path)
    with contextlib.ExitStack() as locks:
        with call.together():
            own, shards = sharded.set_aside(own)
            for keyword, state in parts.without(own, parts.plain_tensors(own))["state"].items():
                with parts.storable(keyword):
                    parts.restore(parts.dump(state))
            (home := folder.for_writing(path)).mkdir(exist_ok=True)
            locks.enter_context(temporary.create(home / name))
        try:
            _write(call, own, shards, folder.part_of(home / name, hosts.position))
        except (OSError, ValueError):  # All ranks raise it, so no other counts on this save.
            folder.remove(path, [name])
            raise
        # Until here a kill leaves the last save whole on every host.
        with call.together():
            if hosts.place == 0:
                folder.keep_only(path, name)
    if any(call.allgather(home != path)):
        for leader, *_ in hosts.ranks:  # One after another, as they may share a disk.
            with call.together():
                if call.rank == leader:
                    folder.take_name(path)


def _write(call: CheckpointCall, own: Part, shards: sharded.Tensors, part: Path) -> None:
    place, ranks = call.hosts.place, len(call.hosts.own_ranks)
    with call.together():
        held = parts.digests(own) if ranks > 1 else set()
    leaders = _share_in_host(call, None if place else sorted(held))[0]
    same = {at for at, _ in held & set(map(tuple, leaders))} if place else set()
    with call.together():
        part.mkdir(parents=True, exist_ok=True)
        file.write_whole(part / f"rank-{place}.pt", parts.without(own, same))
    with call.together():
        sharded.save(shards, part)
    with call.together():
        files = folder.files_in(part)
        if missing := {f"rank-{n}.pt" for n in range(ranks)} - set(files):
            raise ValueError(
                f"'{part}' lacks {min(missing)}; pass the same path on all ranks of a host"
            )
        checksums = {name: folder.checksum(part / name) for name in files[place::ranks]}
    checksums = {name: n for own in _share_in_host(call, checksums) for name, n in own.items()}
    with call.together():
        if place == 0:
            folder.seal(part, call.kinds, call.hosts.sizes, checksums)


def _fetch(call: CheckpointCall, save: str, part: int, source: int, target: int) -> None:
    """Unless the target sees it by now, on a disk that it shares with another such rank."""
    with call.together():
        path = call.path.resolve()
        home = folder.saves(path).get(save, folder.for_writing(path) / save)
        here, lacks = folder.part_of(home, part), part not in folder.whole_parts(home)
        names = folder.files_in(here) if call.rank == source else []
    if not call.broadcast(lacks, target):
        return
    hosts = call.session.hosts
    _log.say(f"{hosts[target]} lacks the checkpoint, so {hosts[source]} sends its part")
    with contextlib.ExitStack() as locks:
        with call.together():
            if call.rank == target:
                folder.remove(path, folder.idle_saves(path).keys() - folder.listing(path).keys())
                temporary.sweep(here)
                home.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(temporary.create(home))
        copying.copy(call, here, names, source, target)


def _share_out(call: CheckpointCall, found: search.Found) -> int:
    """The part that this host loads: its own, or any that it has, or a copy of another host's."""
    hosts, chosen = call.hosts.ranks, []
    visible = [sorted({part for rank in ranks for part in found.parts[rank]}) for ranks in hosts]
    for host, ranks in enumerate(hosts):
        donor = resuming.source_for(host, [other for other, own in enumerate(visible) if own])
        chosen.append(part := resuming.source_for(donor, visible[donor]))
        source = next(rank for rank in hosts[donor] if part in found.parts[rank])
        for target in ranks:
            if part not in found.parts[target]:
                _fetch(call, found.save, part, source, target)
    return chosen[call.hosts.position]


def load(call: CheckpointCall, found: search.Found) -> Loaded:
    hosts, chosen = call.hosts, _share_out(call, found)
    with call.together():
        part = folder.part_of(folder.saves(call.path.resolve())[found.save], chosen)
        manifest = folder.manifest(part)
        names = call.choose(manifest["kinds"])
        checksums = sorted(manifest["checksums"].items())
        folder.check(part, checksums[hosts.place :: len(hosts.own_ranks)])
    with call.together():
        sizes = manifest["ranks_by_host"]
        saved = [file.mapped(part / f"rank-{place}.pt") for place in range(sizes[chosen])]
        of_host = [parts.completed(own, saved[0]) for own in saved]
        own = of_host[resuming.source_for(hosts.place, range(len(of_host)))]
        own = own | {"state": {name: own["state"][name] for name in names}}
        own = map_leaves(own, lambda _, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf)
    is_resized = resuming.is_resized(
        call, call.path, same_shape=sizes == hosts.sizes, own_part=chosen == hosts.position
    )
    return Loaded(own, is_resized, part, of_host)
