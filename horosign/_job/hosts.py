"""How the members of a process set lie on hosts, and the sets that follow from that."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

from horosign._errors import HorosignError
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.reports import share
from horosign._job.session import Members, Session, current


class Hosts(NamedTuple):
    """As one member sees them, in the order of their first ranks."""

    names: list[str]
    ranks: list[list[int]]
    position: int  # Of this rank's host.
    place: int  # Of this rank among those of its host.

    @classmethod
    def of(cls, process_set: ProcessSet) -> Hosts:
        session, members = resolve(process_set)
        found: dict[str, list[int]] = {}
        for rank in members.ranks:
            found.setdefault(session.hosts[rank], []).append(rank)
        names, own = list(found), session.hosts[session.rank]
        return cls(names, list(found.values()), names.index(own), found[own].index(session.rank))

    @property
    def own_ranks(self) -> list[int]:
        """The ranks of this host, with this one."""
        return self.ranks[self.position]

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.ranks))

    def require_equal(self) -> None:
        if len(set(self.sizes)) > 1:
            counts = ", ".join(f"{n} on {h}" for n, h in zip(self.sizes, self.names, strict=True))
            raise ValueError(
                "a sharded model needs the same number of ranks on each host, but this job has "
                f"{counts}; start as many ranks on every host, or do not use fully_shard"
            )

    def require_own_mesh(self, name: str, sharded: Any) -> None:
        if (mesh := sharded.device_mesh.mesh.tolist()) != self.own_ranks:
            raise ValueError(
                f"{name} is sharded over the ranks {mesh}, but {self.names[self.position]} has "
                f"{self.own_ranks}. A mesh that spans hosts sends whole weights and gradients "
                "between them; use fully_shard(model, mesh=hs.host_mesh(device_type))"
            )
        self.require_equal()

    def counterpart(self, rank: int) -> int:
        """The one on the host of `rank` that has this rank's place."""
        return next(ranks for ranks in self.ranks if rank in ranks)[self.place]


class Subset(enum.Enum):
    """The values are the sets' ids. HOST's is lowest, so a host's mean precedes what leaves it."""

    HOST = -3  # The ranks of this host.
    LEADERS = -2  # The first rank of each host.
    CROSS = -1  # The rank of each host that has this one's place.


def _inner(session: Session, ranks: list[int]) -> Session:
    """An engine of the host's own, so that what stays inside it asks no sequencer outside."""
    if session.inner is None:
        label = 'the setup of voters="hosts" on this host'
        reports = share(session, Members.of(ranks, session.rank), label, None)
        if absent := sorted(set(ranks) - set(reports[0].ranks)):
            raise HorosignError(
                f'voters="hosts" needs rank {absent[0]}, which has called join(); give every rank '
                'the same number of steps, or average with voters="ranks"'
            )
        session.inner = Session(session.group, session.hosts, session.settings, only=ranks)
    return session.inner


class _Derived(ProcessSet):
    """It is in no register, and follows its parent from one session to the next."""

    def __init__(self, parent: ProcessSet, subset: Subset) -> None:
        super().__init__([])
        self._parent, self._subset = parent, subset
        self._followed: Members | None = None
        self._follow(current())

    def _follow(self, session: Session) -> None:
        if (members := resolve(self._parent)[1]) is self._followed:
            return
        hosts = Hosts.of(self._parent)
        if self._subset is Subset.HOST:
            ranks = hosts.own_ranks
        else:
            place = hosts.place if self._subset is Subset.CROSS else 0
            ranks = sorted(own[place] for own in hosts.ranks)
        self.process_set_id, self.ranks = self._subset.value, ranks
        scope = " inside a host" if self._subset is Subset.HOST else " between hosts"
        self._members = Members.of(ranks, session.rank, scope) if session.rank in ranks else None
        self._followed = members

    def _session_in(self, session: Session) -> Session:
        self._follow(session)
        return _inner(session, self.ranks or []) if self._subset is Subset.HOST else session


_derived = functools.cache(_Derived)


def subset(parent: ProcessSet, which: Subset) -> ProcessSet:
    """Of the members of `parent`, which must hold all ranks of a host or none."""
    found = _derived(parent, which)
    found._follow(current())
    return found
