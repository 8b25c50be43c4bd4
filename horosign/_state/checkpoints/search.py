"""Which of the files and folders that the ranks have under one name is to be loaded."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

from horosign import _log
from horosign._collectives.objects import allgather_plain
from horosign._state.checkpoints import by_host, file, folder, numbering
from horosign._state.checkpoints.call import Call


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


def _newest_first(call: Call, files: dict[int, File]) -> list[int]:
    """The ranks that hold one, without those that see the same as a mate."""
    distinct = {(call.session.hosts[r], files[r]): r for r in sorted(files, reverse=True)}

    def age(rank: int) -> tuple[int, int, int]:
        return -files[rank].number, 0 if files[rank].number else -files[rank].changed_ns, rank

    return sorted(distinct.values(), key=age)


def _damage(call: Call, holder: int) -> Exception | None:
    try:
        with call.together():
            if call.rank == holder:
                file.check_whole(call.path)
    except (OSError, ValueError) as error:
        return error
    return None


def find(call: Call) -> by_host.Found | int:
    """A save of hosts, or else the rank that has the newest whole file."""
    with call.together():
        path = Path(os.path.realpath(call.path))
        own = _file(path) if call.has_roots_name else None, by_host.sight(path)
    said = allgather_plain(own, call.label)
    files = {rank: File(*known) for rank, (known, _) in enumerate(said) if known}
    sights = [sight for _, sight in said]
    save = by_host.newest(sights) if any(sights) else None
    if save and not by_host.is_whole(save, sights) and any(save in sights[r] for r in files):
        save = None  # It was to replace the file beside it, and some host has not finished.
    chosen: by_host.Found | int | None = by_host.found(save, sights) if save else None
    number, failures = folder.number_of(save) if save else -1, []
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
        _log.warn(f"{failures[0]}. The run goes on from the newest whole one that a rank has")
    elif isinstance(chosen, int) and chosen and (0 not in files or files[0].number < number):
        _log.say(f"rank {chosen} on {call.session.hosts[chosen]} has the newest '{call.path}'")
    numbering.note(number)
    return chosen
