"""Which of the files and folders that the ranks have under one name is to be loaded."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

from horosign import _log
from horosign._state.checkpoints import file, folder, numbering
from horosign._state.checkpoints.call import CheckpointCall
from horosign._state.checkpoints.folder import Listing


class Found(NamedTuple):
    """A save of hosts."""

    save: str
    parts: list[list[int]]  # For each rank, those that it sees.


def _is_whole(save: str, listings: list[Listing]) -> bool:
    seen = [own[save] for own in listings if save in own]
    hosts = seen[0][0]
    return len({part for _, parts in seen for part in parts}) == hosts


def newest(listings: list[Listing]) -> str:
    """The last save that is whole on all disks together, or else the last.

    A save that all hosts have finished removes the earlier ones. So an earlier one counts only
    where it lies beside the last; elsewhere it is from before that host was left out.
    """

    def last(saves: set[str]) -> str:
        return max(sorted(saves), key=folder.number_of)

    latest = last({save for own in listings for save in own})
    beside = {save for own in listings if latest in own for save in own}
    return last({save for save in beside if _is_whole(save, listings)} or {latest})


class File(NamedTuple):
    """One that has no number comes after all that have, and its time counts only among those."""

    number: int
    changed_ns: int
    inode: int


def _file(path: Path) -> tuple[int, int, int] | None:
    if not os.path.isfile(path):
        return None
    status = path.stat()
    return numbering.of_file(path), status.st_mtime_ns, status.st_ino


def _newest_first(call: CheckpointCall, files: dict[int, File]) -> list[int]:
    """The ranks that hold one, without those that see the same as another on their host."""
    distinct = {(call.session.hosts[r], files[r]): r for r in sorted(files, reverse=True)}

    def age(rank: int) -> tuple[int, int, int]:
        return -files[rank].number, 0 if files[rank].number else -files[rank].changed_ns, rank

    return sorted(distinct.values(), key=age)


def _damage(call: CheckpointCall, holder: int) -> Exception | None:
    try:
        with call.together():
            if call.rank == holder:
                file.check_whole(call.path)
    except (OSError, ValueError) as error:
        return error
    return None


def find(call: CheckpointCall) -> Found | int:
    """A save of hosts, or else the rank that has the newest whole file."""
    with call.together():
        path = Path(os.path.realpath(call.path))
        own = _file(path) if call.has_roots_name else None, folder.listing(path)
    said = call.allgather(own)
    files = {rank: File(*known) for rank, (known, _) in enumerate(said) if known}
    listings = [listing for _, listing in said]
    chosen: Found | int | None = None
    number, failures = -1, []
    if any(listings):
        save = newest(listings)
        # One that was to replace the file beside it counts only if every host has finished.
        if _is_whole(save, listings) or not any(save in listings[rank] for rank in files):
            chosen = Found(save, [seen[save][1] if save in seen else [] for seen in listings])
            number = folder.number_of(save)
    for holder in (rank for rank in _newest_first(call, files) if files[rank].number > number):
        if (failure := _damage(call, holder)) is None:
            chosen, number = holder, files[holder].number
            break
        failures.append(failure)
    if chosen is None:
        if failures:
            raise failures[0]
        with call.together():
            if call.rank == 0:
                if folder.is_checkpoint(path) or folder.saves(path):
                    raise OSError(errno.ENOENT, "no host has finished saving it")
                file.check_whole(call.path)  # For the cause, as the system words it.
        return 0
    if failures:
        _log.warn(
            f"{failures[0]}. The run goes on from the newest complete checkpoint that any rank has"
        )
    elif isinstance(chosen, int) and chosen and (0 not in files or files[0].number < number):
        _log.say(f"rank {chosen} on {call.session.hosts[chosen]} has the newest '{call.path}'")
    numbering.note(number)
    return chosen
