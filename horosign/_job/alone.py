"""The bootstrap of a process that no launcher has started. It needs no library and no port."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from horosign._job.bootstrap import listed_ranks
from horosign._job.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Alone:
    """A world of one is also its only group."""

    rank, size = 0, 1
    survives_deaths = explains_deaths = True  # There is nobody to lose.
    trusts_peers = allows_mpi4py = True

    def connect(self, comm: Intracomm | Sequence[int] | None, settings: Settings) -> Alone:
        listed_ranks(comm, self.rank, self.size)
        return self

    def abandon(self, status: int) -> None:
        """No exit waits for anyone."""

    def abort(self, cause: str) -> NoReturn:
        os._exit(1)

    def hosts(self) -> list[str]:
        return [socket.gethostname()]

    def exchange(self, value: object) -> list[Any]:
        return [value]

    def ranks_of(self, comm: Intracomm) -> list[int]:
        return [-1] * (comm.size - 1) + [0] if comm else []

    def transport(self) -> None:
        return None

    inner_transport = transport

    def dead_ranks(self) -> list[int]:
        return []

    def regroup(self, *, drops_dead: bool, is_broken: bool) -> tuple[Alone, list[int]]:
        return self, [0]

    def close(self) -> None:
        """It holds nothing."""
