"""Giving every rank the newest whole checkpoint of a framework that any rank has."""

from __future__ import annotations

import os
from pathlib import Path

from horosign import _log
from horosign._frameworks.saves import disk, staging
from horosign._state.checkpoints import copying, numbering


def supply(checkpoint: disk.Checkpoint) -> None:
    """Copy the newest save to the disks that lack it or have an older."""
    call = staging.call_to("resume from", checkpoint.path)
    staging.recover(call, checkpoint.roots)
    found = call.collect(checkpoint.number)
    if (newest := max((n for n in found if n is not None), default=None)) is None:
        return  # The framework says what is missing.
    source, hosts = found.index(newest), call.session.hosts
    numbering.note(newest)
    for target in call.members.ranks:
        # One that has no files of ranks may be the newer, so it is never replaced.
        if found[target] in (0, newest):
            continue
        _log.say(
            f"{hosts[target]} lacks the newest '{checkpoint.path}', so {hosts[source]} sends it"
        )
        with call.together():
            names = checkpoint.names() if call.rank == source else []
        with staging.staged(call, checkpoint, only=target) as staged:
            folder = staged.folder if call.rank == target else checkpoint.folder
            copying.copy(call, folder, names, source, target)
        found = call.collect(checkpoint.number)  # Other ranks may share that disk.


def numbered(folder: str | Path, stem: str) -> dict[int, str]:
    """The folders in `folder` whose name is `stem` and a number."""
    return disk.by_number(filter(os.path.isdir, disk.paths_in(folder)), stem)


def last_in(folder: str, stem: str, kind: type[disk.Folder]) -> int | None:
    """The number of the last whole checkpoint among the `numbered`.

    One that is damaged on some disks is taken only if no earlier one is whole.
    """
    call = staging.call_to("resume from", folder)
    staging.recover(call, [Path(folder)])
    found = call.collect(lambda: numbered(folder, stem))
    own, every = found[call.rank], sorted(set().union(*found), reverse=True)
    chosen: int | None = None
    for number in every:
        with call.together():
            is_whole = kind(own[number]).is_whole() if number in own else None
        said = call.allgather(is_whole)
        if True in said and (chosen is None or False not in said):
            chosen = number
            if False not in said:
                break
    if chosen is not None and chosen != every[0]:
        _log.warn(
            f"'{Path(folder, f'{stem}{every[0]}')}' is unfinished or damaged, so the run goes on "
            f"from {stem}{chosen}"
        )
    return chosen
