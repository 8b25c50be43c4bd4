"""Telling the user something, once for the whole job."""

from __future__ import annotations

import sys
import time
import warnings
from types import FrameType
from typing import NamedTuple, Protocol

from horosignrun._launched import announced


class Job(NamedTuple):
    rank: int
    size: int
    warns: bool = True
    stamps_time: bool = False


class Audience(Protocol):
    """Some ranks, of which the one at position 0 shows the message."""

    @property
    def position(self) -> int: ...


class _ThisRank:
    position = 0


THIS_RANK: Audience = _ThisRank()  # For a matter that no other rank knows of.
running: Job | None = None  # From init() to shutdown().
_NOT_THE_USERS = frozenset(["horosign", "torch", "contextlib"])
_shown: dict[str | tuple[str, type[Warning], int], int] = {}


def job() -> Job:
    """The running job, or else what its launcher says of it."""
    if running is not None:
        return running
    size, rank, _ = announced()
    return Job(rank, size)


def _is_shown_here(audience: Audience | None) -> bool:
    return job().warns and (job().rank if audience is None else audience.position) == 0


def warn(text: str, audience: Audience | None = None) -> None:
    """Warn on the first rank of `audience`, or of the job. All of them must know of the matter."""
    if _is_shown_here(audience):
        warn_here(f"horosign: {text}")


def warn_once(text: str, audience: Audience) -> None:
    """As `warn`, for what no line of the user's has caused. Python then shows no repeat."""
    if _is_shown_here(audience):
        warnings.warn_explicit(f"horosign: {text}", UserWarning, "horosign", 0, registry=_shown)


def warn_here(text: str, category: type[Warning] = UserWarning) -> None:
    """Warn on this rank, and point at the user's call, or at nothing if there is none."""
    # It walks the stack, since the number of torch's frames in between varies for one warning.
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    if frame is None:
        warnings.warn_explicit(text, category, "horosign", 0)
    else:
        warnings.warn(text, category, stacklevel=level)


def say(text: str, audience: Audience | None = None) -> None:
    """Print a line that is worth knowing but no fault, as `warn` would."""
    if _is_shown_here(audience):
        stamp = time.strftime("%F %T ") if job().stamps_time else ""
        sys.stderr.write(f"{stamp}horosign: {text}\n")
