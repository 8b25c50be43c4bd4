"""Which part of a job may go on, when the rest may be alive behind a broken network."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from horosign._errors import RankLostError
from horosign._job import processes
from horosignrun.variables import HOPELESS


def has_quorum(part: Collection[int], rivals: Collection[int]) -> bool:
    """`rivals` are the other ranks of the last membership, without those known to have stopped.

    Each of two parts counts the other among its rivals, so at most one gets True.
    """
    if len(part) != len(rivals):
        return len(part) > len(rivals)
    return bool(part) and min(part) < min(rivals)


@dataclass
class Membership:
    """What a rank remembers of the job from one group to the next."""

    members: list[int]  # Those that last went on together.
    _local_pids: dict[int, int] = field(default_factory=dict)  # Of the members on this host.
    _exclusion: str = ""  # Why this rank may never go on, once it has been left out.

    def find_local_processes(
        self, members: Sequence[int], exchange: Callable[[object], list[Any]], host: Sequence[str]
    ) -> None:
        """All `members` call it, with their group's `exchange` and what tells their hosts apart."""
        namespace, own_pid = processes.own_process()
        place = [*host, namespace]
        everyones = zip(members, exchange([place, own_pid]), strict=True)
        self._local_pids = {member: pid for member, (at, pid) in everyones if at == place}

    def has_ended_here(self, member: int) -> bool:
        """Whether it ran on this host, whose kernel says that it has ended."""
        return member in self._local_pids and processes.has_ended(self._local_pids[member])

    def exclude(self, cause: str) -> NoReturn:
        """Leave this rank out for good."""
        self._exclusion = cause
        raise RankLostError(cause)

    def require_included(self) -> None:
        if self._exclusion:
            raise RankLostError(self._exclusion)

    def require_quorum(
        self, who: str, part: Collection[int], rivals: Collection[int], name: Callable[[int], str]
    ) -> None:
        """Exclude this rank, which messages call `who`, unless its `part` may go on."""
        if not has_quorum(part, rivals):
            self.exclude(
                f"{who} has lost {', '.join(map(name, rivals))}, and cannot tell whether they died "
                f"or the network was cut; {HOPELESS} here, because this part has {len(part)} of "
                f"{len(part) + len(rivals)} ranks. Only a majority may continue, or in a tie the "
                "half that has rank 0, so that two parts never train separately. Check whether the "
                "other ranks are still training. If not, start the job again from its checkpoint, "
                "as --max-restarts does"
            )
