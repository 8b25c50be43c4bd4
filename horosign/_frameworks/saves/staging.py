"""Replacing the files of a framework's checkpoint on all disks, or on none.

The ranks write into a hidden folder on each disk. When all have finished, those folders are sealed,
and only then do their files take their places. After a kill, `recover` completes a save that was
sealed on any disk, and removes any other.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from horosign._frameworks.saves.disk import HIDDEN, Checkpoint
from horosign._state.checkpoints import copying, file, temporary
from horosign._state.together import Call

LABEL = "a framework's checkpoint"
_FILES, _RANKS, _OBSOLETE, _SEALED = "files", "ranks", "obsolete.json", "sealed"


class Staging(NamedTuple):
    folder: Path  # It stands for the checkpoint's folder.
    disk: list[int]  # The ranks that see the same one.
    is_first: bool  # Whether this rank is the first of those.


def call_to(verb: str, where: object) -> Call:
    return Call(LABEL, f"cannot {verb} '{where}'")


def _hidden_name() -> str:
    return f".horosign-save-{secrets.token_hex(8)}"


def discard(folder: Path) -> None:
    """A kill leaves all of it under its name, or a rest that `recover` removes."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(_hidden_name())), ignore_errors=True)


def _merge(source: Path, target: Path) -> None:
    # Backwards, so that Lightning's file comes after those of the ranks, whose names extend it.
    for name in reversed(temporary.names_in(source)):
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


def recover(call: Call, roots: Iterable[Path]) -> None:
    """Complete or remove what killed saves have left in `roots`."""
    left, sealed = [], []
    with call.together():
        for root in roots:
            names = list(filter(HIDDEN.fullmatch, temporary.names_in(root)))
            live = temporary.sweep(root)
            sealed += [name for name in names if (root / name / _SEALED).exists()]
            left += [root / name for name in names if name in sealed or name not in live]
    said = call.allgather((bool(left), sealed))
    sealed_anywhere = {name for _, names in said for name in names}
    # One rank after another, as they may share a disk.
    for rank in (rank for rank, (has_any, _) in enumerate(said) if has_any):
        with call.together():
            if rank == call.rank:
                for hidden in filter(Path.is_dir, left):
                    if hidden.name in sealed_anywhere:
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
    call: Call, checkpoint: Checkpoint, only: int | None = None, *, adds: bool = False
) -> Iterator[Staging]:
    """Every rank enters it, and its block must raise on all ranks or on none.

    With `only`, no other rank writes. If it `adds` to the old save, the ranks' files stay.
    """
    recover(call, checkpoint.roots)
    root = next(filter(os.path.isdir, reversed(checkpoint.roots)), checkpoint.roots[0])
    hidden = root / call.broadcast(_hidden_name())
    writes = only in (None, call.rank)
    with contextlib.ExitStack() as locks:
        try:
            with call.together():
                if writes:
                    root.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(temporary.create(hidden))
                    for name in (_FILES, _RANKS):
                        (hidden / name).mkdir(parents=True, exist_ok=True)
                    (hidden / _RANKS / str(call.rank)).touch()
            with call.together():
                disk = sorted(map(int, os.listdir(hidden / _RANKS))) if writes else []
            is_first = writes and disk[0] == call.rank
            yield Staging(hidden / _FILES / checkpoint.folder.relative_to(root), disk, is_first)
            with call.together():
                if is_first:
                    _finish(hidden, [] if adds else checkpoint.replaced_files())
        except (OSError, ValueError):  # After a lost rank, another may have gone on to seal it.
            shutil.rmtree(hidden, ignore_errors=True)
            raise
        with call.together():
            if is_first:
                (hidden / _SEALED).touch()
                file.sync(hidden)
        with call.together():
            if is_first:
                _install(hidden)
