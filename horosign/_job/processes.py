"""Whether a rank on this host has died, which its kernel can tell for certain."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_PF_EXITING = 4  # Linux sets this flag before it closes a process's connections.


def own_process() -> tuple[int, int]:
    """This process's id, after the namespace in which that means something."""
    return os.stat("/proc/self/ns/pid").st_ino, os.getpid()


def has_ended(pid: int) -> bool:
    with contextlib.suppress(OSError):
        flags = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6]
        # A /proc that was mounted in another namespace has other processes under these ids.
        if int(flags) & _PF_EXITING and os.readlink("/proc/self") == str(os.getpid()):
            return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
