"""Telling the user something, once for the whole job."""

from __future__ import annotations

import sys
import time
import warnings

from horosign import _mpi, _session
from horosign._session import Members


def _speaks(members: Members | None) -> bool:
    session = _session.active
    if session is None:
        return _mpi.launched_rank() == 0
    return session.settings.log_warnings and (members or session.everyone).position == 0


def warn(text: str, members: Members | None = None) -> None:
    """Warn on the first of `members`. Every one of them must know of the matter."""
    if _speaks(members):
        warnings.warn(f"horosign: {text}", stacklevel=2)


def say(text: str, members: Members | None = None) -> None:
    """Print a line that is worth knowing but no fault, on the first of `members`."""
    if _speaks(members):
        stamped = _session.active is not None and _session.active.settings.log_time
        sys.stderr.write(f"{time.strftime('%F %T ') if stamped else ''}horosign: {text}\n")
