"""What a job needs from whatever has started it. choice.py picks an implementation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from horosign import _core
from horosign._job.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# For the threads and atexit functions of a rank that exits with a failing status.
CLEANUP_SECONDS = 5


class Bootstrap(Protocol):
    """This process among all that were launched. It lasts from the first `init()` to the exit."""

    rank: int
    size: int
    survives_deaths: bool  # Whether the launcher lets the others live when a rank dies.
    allows_mpi4py: bool  # Whether MPI sees these ranks, and a script may call it beside the engine.

    def connect(self, comm: Intracomm | Sequence[int] | None, settings: Settings) -> Group:
        """A new group of the ranks that `init` was given, or of all that live. They all call it."""

    def abandon(self, status: int) -> None:
        """Have the exit that is under way end soon and with `status`, waiting for no rank."""

    def abort(self, cause: str) -> NoReturn:
        """Exit now, so that the job ends or, if it survives deaths, learns of this one."""

    def close(self) -> None:
        """Let go of the launcher, as the process exits in good order."""


class Group(Protocol):
    """The ranks of one engine. Calls that all make raise `RankLostError` if one has died."""

    rank: int
    size: int
    explains_deaths: bool  # Whether the engine's own error says who has died, and how.
    trusts_peers: bool  # Whether a user's objects may arrive as pickles, which can run code.

    def hosts(self) -> list[str]:
        """Each rank's host, by a name that no other host has. All ranks call it."""

    def exchange(self, value: object) -> list[Any]:
        """Each rank's `value`, which is small and fit for JSON. All ranks call it."""

    def ranks_of(self, comm: Intracomm) -> list[int]:
        """The members of a user's communicator, in order; negative for those outside the group."""

    def transport(self) -> dict[str, Any] | _core.Channel | None:
        """What the engine builds its transport from. All ranks call it, and return together."""

    def inner_transport(self) -> dict[str, Any] | _core.Channel | None:
        """The same for a second engine, with the same numbers for ranks. It waits for nobody."""

    def dead_ranks(self) -> list[int]:
        """Who has died, once a transfer has failed. Empty where that cannot be told."""

    def regroup(self, *, drops_dead: bool, is_broken: bool) -> tuple[Group, list[int]]:
        """A new group, and the ranks that its members have in this one. All that live call it.

        If this group `is_broken`, ranks that still wait in it are made to fail, and so to come.
        """

    def close(self) -> None:
        """Release the group, after its engine has closed without a fault."""


def listed_ranks(comm: object, rank: int, size: int) -> list[int]:
    """`init`'s `comm`, if it is no communicator, as checked on `rank`. Empty stands for all."""
    if comm is not None and (isinstance(comm, str) or not isinstance(comm, Sequence)):
        raise ValueError(f"comm is {comm!r}; pass an mpi4py communicator or a list of ranks")
    ranks = list(comm or ())
    if len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(size)):
        raise ValueError(f"comm is {ranks}; list distinct ranks from 0 to {size - 1}")
    if ranks and rank not in ranks:
        raise ValueError(f"rank {rank} is not in comm={ranks}; only those ranks call init()")
    return ranks
