"""Temporary files that no two writers share, and that show whether their writer still lives.

A writer holds a lock on its file, which the kernel drops when the process ends in any way.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NAME = re.compile(r"(.*)\.horosign-[0-9a-f]{8}\.partial", re.DOTALL)
# On a file system without locks, a file that nothing has written to for so long is a leftover.
_IDLE_SECONDS = 3600


@contextlib.contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    """A new, locked file beside `path`. It is removed at the end, unless it has been renamed.

    Left empty, it tells that a live process is writing the folder `path`.
    """
    while True:
        own = path.with_name(f"{path.name}.horosign-{secrets.token_hex(4)}.partial")
        with own.open("xb") as opened:
            try:
                with contextlib.suppress(OSError):
                    fcntl.flock(opened, fcntl.LOCK_EX)
                if own.exists():  # Or a sweep has come between its creation and its lock.
                    yield opened
                    return
            finally:
                own.unlink(missing_ok=True)


def _remove_if_left(path: Path) -> bool:
    try:
        with path.open("rb") as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                if time.time() - path.stat().st_mtime < _IDLE_SECONDS:
                    return False
            path.unlink()
    except OSError as error:  # Another rank has been faster, or the file is another user's.
        return isinstance(error, FileNotFoundError)
    return True


def names_in(folder: Path) -> list[str]:
    """Empty if the folder is not there, or may not be listed."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def is_temporary(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def sweep(folder: Path) -> set[str]:
    """Remove what dead writers have left in `folder`, and return the names that live ones write."""
    found = filter(None, map(_NAME.fullmatch, names_in(folder)))
    return {name[1] for name in found if not _remove_if_left(folder / name[0])}
