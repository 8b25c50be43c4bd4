"""Giving every rank the newest whole checkpoint of a framework that any rank has."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from horosign import _log
from horosign._collectives.objects import allgather_plain
from horosign._frameworks import rank_files, staging
from horosign._frameworks.places import Folder, Place
from horosign._frameworks.staging import LABEL
from horosign._job import queries, session
from horosign._state.checkpoints import claims, copying, numbering
from horosign._state.together import together


def failure_of(where: object) -> str:
    return f"cannot resume from '{where}'"


def numbers(place: Place | None) -> list[int | None]:
    """What every rank has in its `place`."""
    with together(LABEL, failure_of(place and place.path)):
        own = place.number() if place else None
    return allgather_plain(own, LABEL)


def supply(place: Place) -> None:
    """After `staging.recover`: copy the newest save to the disks that lack it or have an older."""
    found, failure = numbers(place), failure_of(place.path)
    if (newest := max((n for n in found if n is not None), default=None)) is None:
        return  # The framework says what is missing.
    source, hosts = found.index(newest), session.current().hosts
    numbering.note(newest)
    for target in range(len(found)):
        # One that has no files of ranks may be the newer, so it is never replaced.
        if (own := found[target]) is not None and own in (0, newest):
            continue
        _log.say(f"{hosts[target]} lacks the newest '{place.path}', so {hosts[source]} sends it")
        with together(LABEL, failure):
            names = place.names() if queries.rank() == source else []
        with staging.staged(place.root, place.files_of_ranks, failure, only=target) as staged:
            folder = staged.of(place.folder) if queries.rank() == target else place.folder
            step = functools.partial(together, LABEL, failure)
            copying.copy(LABEL, step, folder, names, source, target)
        found = numbers(place)  # Other ranks may share that disk.


def numbered(folder: str | Path, stem: str) -> dict[int, Path]:
    paths = [str(Path(folder, name)) for name in claims.names_in(Path(folder))]
    return {n: Path(p) for n, p in rank_files.by_number(paths, stem).items() if os.path.isdir(p)}


def last_in(folder: str | Path, stem: str, kind: Callable[[Path], Folder]) -> int | None:
    """The number of the last whole checkpoint whose name is `stem` and a number.

    One that is damaged on some disks is taken only if no earlier one is whole.
    """
    failure = failure_of(folder)
    staging.recover([Path(folder)], failure)
    with together(LABEL, failure):
        own = numbered(folder, stem)
    every = sorted(set().union(*allgather_plain(list(own), LABEL)), reverse=True)
    chosen: int | None = None
    for number in every:
        with together(LABEL, failure):
            is_whole = kind(own[number]).is_whole() if number in own else None
        said = allgather_plain(is_whole, LABEL)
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
