"""Subsets of the ranks that run collectives among themselves."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from horosign._errors import MismatchError
from horosign._job.bootstrap import Group
from horosign._job.reports import difference
from horosign._job.session import Members, Session, current

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class ProcessSet:
    """Some of the job's ranks, given as a list or as an mpi4py communicator.

    >>> even = hs.add_process_set([0, 2])            # on every rank
    >>> if even.included():
    ...     total = hs.allreduce(x, op=hs.Sum, process_set=even)
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Intracomm) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Intracomm | None = None
        self._members: Members | None = None
        self._sides: list[ProcessSet] = []  # Of a split communicator: one set for each.
        if isinstance(ranks_or_comm, Iterable):
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError as error:
                raise ValueError(f"a process set's ranks must be integers: {error}") from None
        elif hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
        else:
            raise ValueError(f"{ranks_or_comm!r} is neither a list of ranks nor a communicator")

    def size(self) -> int | None:
        """The number of members, or None while the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This rank's position in the set, or None while the set is not registered."""
        return None if self.process_set_id is None else resolve(self)[1].position

    def included(self) -> bool | None:
        """Whether this rank is a member, or None while the members are not known."""
        return None if self.ranks is None else current().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def _session_in(self, session: Session) -> Session:
        """That which runs its operations."""
        return session

    def _register(self, number: int, ranks: Sequence[int], rank: int) -> None:
        self.process_set_id, self.ranks = number, list(ranks)
        self._members = Members.of(ranks, rank) if rank in ranks else None
        registered.append(self)


global_process_set = ProcessSet([])
registered: list[ProcessSet] = []


def resolve(process_set: ProcessSet) -> tuple[Session, Members]:
    """The session and the members for a collective of this rank in `process_set`."""
    session = current()
    if not isinstance(process_set, ProcessSet) or process_set.process_set_id is None:
        raise ValueError(
            f"{process_set!r} is not registered; pass it to init() or to add_process_set()"
        )
    session = process_set._session_in(session)
    if process_set._members is None:
        raise ValueError(
            f"rank {session.rank} is not in {process_set!r}; only its members may call with it"
        )
    return session, process_set._members


def _find(ranks: Sequence[int]) -> int | None:
    return next((known.process_set_id for known in registered if known.ranks == list(ranks)), None)


def _free_id() -> int:
    taken = {known.process_set_id for known in registered}
    return next(number for number in itertools.count() if number not in taken)


def _add(process_set: ProcessSet, rank: int, size: int) -> None:
    ranks = process_set.ranks or []
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"a process set needs distinct ranks from 0 to {size - 1}, not {ranks}")
    if (number := _find(ranks)) is not None:
        raise ValueError(f"process set {number} already has the ranks {ranks}; use that one")
    process_set._register(_free_id(), ranks, rank)


def register_at_init(group: Group, given: Sequence[ProcessSet]) -> None:
    """Register the global set and those `given`. Every rank of `group` calls it."""

    def listed(process_set: ProcessSet) -> tuple[bool, list[int]]:
        comm = process_set.mpi_comm
        return (False, process_set.ranks or []) if comm is None else (True, group.ranks_of(comm))

    process_sets = [process_set for process_set in given if process_set is not global_process_set]
    everyones = [
        [(is_comm, tuple(ranks)) for is_comm, ranks in theirs]
        for theirs in group.exchange([listed(process_set) for process_set in process_sets])
    ]
    # A communicator has other ranks on each side of a split, so only lists are compared.
    lists = [[None if is_comm else ranks for is_comm, ranks in theirs] for theirs in everyones]
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            raise MismatchError(
                f"rank {rank} gave init() other process_sets than rank 0 did; pass the same list "
                "on every rank"
            )
    global_process_set._register(0, range(group.size), group.rank)
    for index, process_set in enumerate(process_sets):
        if process_set.mpi_comm is None:
            _add(process_set, group.rank, group.size)
            continue
        # A split communicator stands for another set on each side of the split.
        sides = sorted({theirs[index][1] for theirs in everyones} - {()})
        if not sides or min(sides)[0] < 0:
            raise ValueError(
                f"process set {index} has a communicator with ranks outside the job; make it from "
                "the communicator that init() was given"
            )
        own = everyones[group.rank][index][1] or sides[0]
        process_set._sides = [process_set if side == own else ProcessSet(side) for side in sides]
        for side, holder in zip(sides, process_set._sides, strict=True):
            number = _find(side)
            holder._register(_free_id() if number is None else number, side, group.rank)


def unregister(process_sets: Iterable[ProcessSet]) -> None:
    for process_set in list(process_sets):
        process_set.process_set_id = process_set._members = None
        registered.remove(process_set)  # Last, so that an interrupted call can be repeated.


def unregister_all() -> None:
    unregister(registered)


def _agree(call: str, ranks: object) -> Session:
    session = current()
    label = "add_process_set() or remove_process_set()"
    if text := difference(session, session.everyone, label, {call: ranks}):
        raise MismatchError(f"{text}; all ranks must add and remove the same sets in one order")
    return session


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set, or a list of ranks, and return the set. All ranks call it, in one order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise ValueError("a set made from a communicator must be passed to init(process_sets=...)")
    session = _agree("the argument of add_process_set", process_set.ranks)
    _add(process_set, session.rank, session.everyone.size)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set; False for the global set or an unregistered one. All ranks call it."""
    current()
    if not isinstance(process_set, ProcessSet):
        raise ValueError(
            f"{process_set!r} is not a ProcessSet; pass what add_process_set() returned"
        )
    if not process_set.process_set_id:
        return False
    # The sides of a split communicator go together, so that ids stay equal on all ranks.
    numbers = [side.process_set_id for side in process_set._sides or [process_set]]
    _agree("the argument of remove_process_set", numbers)
    unregister(known for known in registered if known.process_set_id in numbers)
    return True
