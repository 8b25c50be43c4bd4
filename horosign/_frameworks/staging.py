"""Replacing the files of a framework's checkpoint on all disks, or on none.

The ranks write into a hidden folder on each disk. When all have finished, those folders are sealed,
and only then do their files take their places. After a kill, `recover` completes a save that was
sealed on any disk, and removes any other.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._job import queries
from horosign._state.checkpoints import claims, copying, file
from horosign._state.together import together

LABEL = "a framework's checkpoint"
_NAME = re.compile(r"\.horosign-save-[0-9a-f]{16}")
_FILES, _RANKS, _OBSOLETE, _SEALED = "files", "ranks", "obsolete.json", "sealed"


class Staging(NamedTuple):
    root: Path
    files: Path  # What is put here takes the same place under `root`.
    disk: list[int]  # The ranks that see the same folder.

    @property
    def is_first(self) -> bool:
        return self.disk[0] == queries.rank()

    def of(self, path: Path) -> Path:
        return self.files / path.relative_to(self.root)


def is_temporary(name: str) -> bool:
    return claims.is_temporary(name) or _NAME.fullmatch(name) is not None


def _merge(source: Path, target: Path) -> None:
    # Backwards, so that Lightning's file comes after those of the ranks, whose names extend it.
    for name in reversed(claims.names_in(source)):
        if (source / name).is_dir() and (target / name).is_dir():
            _merge(source / name, target / name)
        else:
            with contextlib.suppress(FileNotFoundError):  # Another job's load has been faster.
                os.replace(source / name, target / name)
    file.sync(target)


def _install(hidden: Path) -> None:
    """It can be begun again at any point."""
    with contextlib.suppress(FileNotFoundError):
        for name in json.loads((hidden / _OBSOLETE).read_text()):
            copying.inside(hidden.parent, name).unlink(missing_ok=True)
    _merge(hidden / _FILES, hidden.parent)
    shutil.rmtree(hidden, ignore_errors=True)


def recover(roots: Iterable[Path], failure: str) -> None:
    """Complete or remove what killed saves have left in `roots`. Every rank calls it."""
    left, sealed = [], []
    with together(LABEL, failure):
        for root in roots:
            names = list(filter(_NAME.fullmatch, claims.names_in(root)))
            live = claims.sweep(root)
            sealed += [name for name in names if (root / name / _SEALED).exists()]
            left += [root / name for name in names if name in sealed or name not in live]
    said = allgather_plain((bool(left), sealed), LABEL)
    # In turn, as they may share a disk.
    for rank in (rank for rank, (has_any, _) in enumerate(said) if has_any):
        with together(LABEL, failure):
            for hidden in filter(Path.is_dir, left if rank == queries.rank() else ()):
                if any(hidden.name in names for _, names in said):
                    (hidden / _SEALED).touch()
                    _install(hidden)
                else:
                    shutil.rmtree(hidden, ignore_errors=True)


def _finish(hidden: Path, replaced: Iterable[Path]) -> None:
    names = (path.relative_to(hidden.parent) for path in replaced)
    obsolete = [str(name) for name in names if not os.path.lexists(hidden / _FILES / name)]
    (hidden / _OBSOLETE).write_text(json.dumps(obsolete))
    for path in (*hidden.rglob("*"), hidden, hidden.parent):
        if not path.is_symlink():
            file.sync(path)


@contextlib.contextmanager
def staged(
    root: Path, replaced: Callable[[], Iterable[Path]], failure: str, only: int | None = None
) -> Iterator[Staging]:
    """Every rank enters it, after `recover`. Its block must raise on all ranks or on none.

    The files that `replaced` lists are removed even if none takes their place. With `only`, no
    other rank touches its disk.
    """
    rank = queries.rank()
    hidden = root / broadcast_plain(f".horosign-save-{secrets.token_hex(8)}", LABEL)
    writes, disk = only in (None, rank), [only or 0]
    with contextlib.ExitStack() as claimed:
        try:
            with together(LABEL, failure):
                if writes:
                    root.mkdir(parents=True, exist_ok=True)
                    claimed.enter_context(claims.claim(hidden))
                    for name in (_FILES, _RANKS):
                        (hidden / name).mkdir(parents=True, exist_ok=True)
                    (hidden / _RANKS / str(rank)).touch()
            with together(LABEL, failure):
                if writes:
                    disk = sorted(map(int, os.listdir(hidden / _RANKS)))
            staging = Staging(root, hidden / _FILES, disk)
            yield staging
            with together(LABEL, failure):
                if staging.is_first:
                    _finish(hidden, replaced())
        except (OSError, ValueError):  # After a lost rank, another may have gone on to seal it.
            shutil.rmtree(hidden, ignore_errors=True)
            raise
        with together(LABEL, failure):
            if staging.is_first:
                (hidden / _SEALED).touch()
                file.sync(hidden)
        with together(LABEL, failure):
            if staging.is_first:
                _install(hidden)
