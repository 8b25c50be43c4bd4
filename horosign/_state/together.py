"""Work that every rank does on its own, and that fails on all if it fails on one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from horosign._job import session as _session
from horosign._job.reports import share


@contextlib.contextmanager
def together(label: str, failure: str) -> Iterator[None]:
    """Around work that sends nothing. Raises `OSError` for one of those, else `ValueError`."""
    cause, report = None, None
    try:
        yield
    except Exception as error:
        cause = error
        report = (error.errno, error.strerror) if isinstance(error, OSError) else (0, None)
        report = report[0], report[1] or str(error) or type(error).__name__
    session = _session.current()
    for said in share(session, session.everyone, label, report):
        if said.content is not None:
            errno, text = said.content
            text = f"{failure} on rank {said.ranks[0]}: {text}"
            raise (OSError(errno, text) if errno else ValueError(text)) from cause


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Puts `subject` before an error of torch's or the user's, which cannot know the key."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{subject}: {str(error) or type(error).__name__}") from error
