"""Giving every rank the newest whole checkpoint that any rank has, and removing the oldest."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from horosign import _log
from horosign._frameworks.saves import disk, staging
from horosign._state.checkpoints import copying, numbering


class _Copy(NamedTuple):
    """A checkpoint on one disk. Of two, the greater is the one to resume from."""

    is_finished: bool
    has_lost_none: bool
    number: int
    has_all_ranks: bool
    state_files: int


def _look_at(own: disk.Checkpoint) -> tuple[bool, bool, int, bool, int]:
    """The fields of a `_Copy`, as plain data."""
    number, files = own.claimed_number(), len(own.state_names())
    return own.is_finished(), not own.lost(), number, own.has_all_ranks(), files


def _offer(checkpoint: disk.Checkpoint) -> tuple[list[str], list[str], list[str]]:
    """All its names, those of single ranks, and its `state_names`."""
    of_ranks = [path.name for path in checkpoint.replaced_files()]
    return checkpoint.names(), of_ranks, checkpoint.state_names()


def _gaps(
    checkpoint: disk.Checkpoint, newest: int, offer: tuple[list[str], list[str], list[str]]
) -> list[str] | None:
    """Which of the offered files complete this copy, or None if all must replace it."""
    own, (names, of_ranks, of_state) = _Copy(*_look_at(checkpoint)), offer
    needed = of_state if own.is_finished and own.has_lost_none else names
    gaps = [n for n in needed if n not in of_ranks and not disk.is_complete(checkpoint.folder / n)]
    if not checkpoint.rank_files():
        # It may be the newer, so it is never replaced. The ranks' files know their own weights.
        added = [n for n in of_ranks if newest and not (checkpoint.folder / n).exists()]
        return gaps + added if own.is_finished else None
    # Rank 0's optimizer state is in the framework's files on its own disk, and nowhere else.
    has_lost_state = 0 in checkpoint.rank_files() and any(
        re.fullmatch(checkpoint.of_optimizers, name) for name in gaps
    )
    return gaps if own.number == newest and own.has_all_ranks and not has_lost_state else None


def supply(checkpoint: disk.Checkpoint) -> None:
    """Copy the newest save to the disks that lack it or a file of it, or that have an older."""
    call = staging.call_to("resume from", checkpoint.path)
    staging.recover(call, checkpoint.roots)
    look = functools.partial(_look_at, checkpoint)
    found = [_Copy(*own) for own in call.collect(look)]
    if not (best := max(found)).is_finished:
        return  # The framework says what is missing.
    source, hosts = found.index(best), call.session.hosts
    numbering.note(max(own.number for own in found))
    for target in call.members.ranks:
        if found[target] == best:
            continue
        with call.together():
            offer = _offer(checkpoint) if call.rank == source else ([], [], [])
        offer = call.broadcast(offer, source)
        with call.together():
            gaps = _gaps(checkpoint, best.number, offer) if call.rank == target else None
        if (gaps := call.broadcast(gaps, target)) == []:
            continue
        if found[target].number > best.number:
            _log.warn(
                f"'{checkpoint.path}' is damaged on {hosts[target]}, so the run goes on from the "
                f"earlier save that {hosts[source]} has"
            )
        else:
            what = f"{', '.join(gaps)} of" if gaps else "the newest"
            _log.say(
                f"{hosts[target]} lacks {what} '{checkpoint.path}', so {hosts[source]} sends it"
            )
        with staging.staged(call, checkpoint, only=target, adds=bool(gaps)) as staged:
            folder = staged.folder if call.rank == target else checkpoint.folder
            copying.copy(call, folder, gaps or offer[0], source, target)
        found = [_Copy(*own) for own in call.collect(look)]  # Other ranks may share that disk.


def numbered(folder: str | Path, stem: str) -> dict[int, str]:
    """The folders in `folder` whose name is `stem` and a number."""
    return disk.by_number(filter(os.path.isdir, disk.paths_in(folder)), stem)


def _newest_first(saves: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each is the number in a name and that of its save. One without the latter goes by name."""
    by_name = sorted(saves, reverse=True)
    by_save = iter(sorted(by_name, key=lambda save: save[1], reverse=True))
    return [next(by_save) if number else (name, number) for name, number in by_name]


def last_in(folder: str, stem: str, kind: type[disk.Folder]) -> int | None:
    """The number in the name of the newest among the `numbered` that is whole on any disk."""
    call = staging.call_to("resume from", folder)
    staging.recover(call, [Path(folder)])
    with call.together():
        paths = numbered(folder, stem)
        own = [(name, kind(path).claimed_number()) for name, path in paths.items()]
    every = _newest_first(set().union(*call.allgather(own)))
    numbering.note(max((number for _, number in every), default=0))
    for name, number in every:
        with call.together():
            is_whole = (name, number) in own and kind(paths[name]).is_whole()
        if not any(call.allgather(is_whole)):
            continue
        newest, highest = every[0][0], max(every)[0]
        if name != newest or name != highest:
            other, fault = (
                (newest, "is unfinished or damaged")
                if name != newest
                else (highest, "is left from an earlier run")
            )
            _log.warn(
                f"'{Path(folder, f'{stem}{other}')}' {fault}, so the run goes on from {stem}{name}"
            )
        return name
    return None


def rotate(last: disk.Folder, stem: str, limit: int, best: str | None = None) -> None:
    """Keep `limit` checkpoints beside and with `last`, and the `best`. On one rank of each disk."""

    def worth(name: int) -> tuple[bool, float, int]:
        checkpoint = type(last)(found[name])
        # A folder's own time changes with every file that is deleted from it.
        files = filter(os.path.exists, disk.paths_in(checkpoint.path))
        number = checkpoint.claimed_number() or 1000 * max(map(os.path.getmtime, files), default=0)
        return checkpoint.is_whole(), number, name

    found = numbered(last.path.parent, stem)
    if len(found) > limit:
        kept = {os.path.realpath(path) for path in (last.path, best) if path}
        others = (name for name, path in found.items() if os.path.realpath(path) not in kept)
        for name in sorted(others, key=worth)[: len(found) - limit]:
            if not os.path.islink(found[name]):
                staging.discard(Path(found[name]))
