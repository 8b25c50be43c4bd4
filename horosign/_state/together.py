"""Work that every rank does on its own, and that fails on all if it fails on one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import MismatchError
from horosign._job import reports
from horosign._job.process_sets import ProcessSet, global_process_set, resolve

_Value = TypeVar("_Value")


class Call:
    """One collective call, such as a save. Every rank `among` its members calls each method."""

    def __init__(self, label: str, failure: str, among: ProcessSet = global_process_set) -> None:
        """`label` names what it sends, and `failure` begins the message of each error."""
        self.label, self.failure, self._among = label, failure, among
        self.session, self.members = resolve(among)
        self.rank = self.session.rank

    def share(self, content: object) -> list[reports.Report[Any]]:
        """Each different `content`, which JSON must hold, with the ranks that have given it."""
        return reports.share(self.session, self.members, self.label, content)

    def allgather(self, value: _Value) -> list[_Value]:
        return allgather_plain(value, self.label, self._among)

    def broadcast(self, value: _Value, root_rank: int = 0) -> _Value:
        roots: _Value = broadcast_plain(value, self.label, root_rank, self._among)
        return roots

    def require_same(self, description: reports.Description, remedy: str) -> None:
        if text := reports.difference(self.session, self.members, self.label, description):
            raise MismatchError(f"in {self.label}, {text}; {remedy}")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around work that sends nothing. All raise `OSError` for one, else `ValueError`."""
        cause, report = None, None
        try:
            yield
        except Exception as error:
            cause, report = error, _errno_and_text(error)
        for said in self.share(report):
            if said.content is not None:
                errno, text = said.content
                text = f"{self.failure} on rank {said.ranks[0]}: {text}"
                raise (OSError(errno, text) if errno else ValueError(text)) from cause

    def collect(self, work: Callable[[], _Value]) -> list[_Value]:
        """What `work`, done together, returns on each rank."""
        with self.together():
            own = work()
        return self.allgather(own)


def _errno_and_text(error: Exception) -> tuple[int | None, str]:
    text = str(error) or type(error).__name__
    return (error.errno, error.strerror or text) if isinstance(error, OSError) else (None, text)


@contextlib.contextmanager
def blaming(subject: str, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Puts `subject` before an error of torch's or the user's, which cannot know the key."""
    try:
        yield
    except but:
        raise
    except Exception as error:
        raise ValueError(f"{subject}: {str(error) or type(error).__name__}") from error
