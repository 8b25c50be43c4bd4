"""The bootstrap without MPI. The store serves once; all else goes over the ranks' own links."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from horosign import _core
from horosign._errors import RankLostError
from horosign._job import links
from horosign._job.bootstrap import CLEANUP_SECONDS, listed_ranks
from horosign._job.links import Links, Presence
from horosign._job.roll_call import RollCall
from horosign._job.settings import Settings
from horosign._job.store import Store

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_NO_COMMUNICATORS = (
    "this job runs over ZeroMQ, so an mpi4py communicator cannot be used to choose its ranks; pass "
    "a list of ranks, or start the job with horosignrun"
)
_REVOKED = b""  # No JSON text is empty.


class ZmqBootstrap:
    allows_mpi4py = False

    def __init__(self) -> None:
        self._store = Store()
        self.rank, self.size = self._store.rank, self._store.size
        self.survives_deaths = False
        self._links: dict[tuple[int, ...], Links] = {}  # By the ranks that `init` was given.
        self._inits: Counter[tuple[int, ...]] = Counter()

    def connect(self, comm: Intracomm | Sequence[int] | None, settings: Settings) -> ZmqGroup:
        if hasattr(comm, "Get_group"):
            raise ValueError(_NO_COMMUNICATORS)
        ranks = tuple(map(int, listed_ranks(comm, self.rank, self.size) or range(self.size)))
        # No launcher need agree: the others go on for as long as it lets them live.
        self.survives_deaths = bool(settings.min_np)
        is_new = ranks not in self._links
        if is_new:
            self._links[ranks] = links.connect(self._store, ranks, settings)
        self._inits[ranks] += 1
        membership = self._links[ranks].membership
        membership.require_included()
        group = ZmqGroup(
            self._links[ranks],
            f"init {self._inits[ranks]}",
            membership.members if self.survives_deaths else range(len(ranks)),
            ranks.index(self.rank),
            settings.timeout_seconds,
        )
        if self.survives_deaths and not is_new:
            return group.regroup(drops_dead=True, is_broken=False)[0]
        return group

    def abandon(self, status: int) -> None:
        self._close(f"it exited with status {status}")
        _core.exit_after_python(status, CLEANUP_SECONDS)

    def abort(self, cause: str) -> NoReturn:
        try:
            self._close(cause)
        finally:
            os._exit(1)

    def close(self) -> None:
        self._close("")

    def _close(self, error: str) -> None:
        for each in self._links.values():
            each.mesh.close(error.encode(errors="replace").decode())


class ZmqGroup:
    explains_deaths = True

    def __init__(
        self, links: Links, name: str, members: Sequence[int], own: int, seconds: float
    ) -> None:
        """`members` and `own` are ranks of the mesh. No earlier group on it had this `name`."""
        self._links, self._mesh, self._seconds = links, links.mesh, seconds
        self._members, self._own = list(members), own
        self.trusts_peers = links.trusts_peers
        self._number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        self.rank, self.size = self._members.index(own), len(members)

    def hosts(self) -> list[str]:
        # Asked again, since what the store said of them is not to be trusted.
        return links.host_names([Presence(*theirs) for theirs in self.exchange(self._links.own)])

    def exchange(self, value: object) -> list[Any]:
        topic, deadline = f"{self._number} values", time.monotonic() + self._seconds
        self._tell(topic, json.dumps(value).encode())
        values = []
        for member in self._members:
            try:
                text = self._hear(member, topic, deadline)
            except _core.LinkError as error:
                raise RankLostError(f"{error}, while the ranks were connecting") from None
            if text == _REVOKED:
                raise RankLostError(f"{self._who(member)} lost a rank while they were connecting")
            values.append(json.loads(text))
        return values

    def ranks_of(self, comm: Intracomm) -> list[int]:
        raise ValueError(_NO_COMMUNICATORS)

    def transport(self) -> _core.Channel:
        self._links.membership.find_local_processes(self._members, self.exchange, self._links.own)
        return self._mesh.channel(self._number, self._members)

    def inner_transport(self) -> _core.Channel:
        return self._mesh.channel(self._number ^ 1, self._members)

    def dead_ranks(self) -> list[int]:
        dead = set(self._mesh.dead())
        return [rank for rank, member in enumerate(self._members) if member in dead]

    def regroup(self, *, drops_dead: bool, is_broken: bool) -> tuple[ZmqGroup, list[int]]:
        if drops_dead and is_broken:
            lost = ", ".join(self._who(self._members[rank]) for rank in self.dead_ranks())
            self._mesh.revoke(self._number, f"{self._who(self._own)} has lost {lost or 'a rank'}")
            self._tell(f"{self._number} values", _REVOKED)
        members = self._survivors() if drops_dead else self._members
        kept = [self._members.index(member) for member in members]
        name = f"{members} after {self._number}"
        return ZmqGroup(self._links, name, members, self._own, self._seconds), kept

    def close(self) -> None:
        """The mesh serves the next group too."""

    def _survivors(self) -> list[int]:
        """The members with which this rank goes on. Raises if others may be going on without it."""
        membership, deadline = self._links.membership, time.monotonic() + self._seconds
        membership.require_included()
        roll_call = RollCall(self._links, self._number, self._members)
        roll_call.report_deaths()
        gone = self._agree_on_the_dead(deadline)
        if self._own in gone:
            roll_call.stay_out()
            membership.exclude(
                f"the connection between {self._who(self._own)} and another rank broke, so this "
                "rank stops, and the remaining ranks may go on without the two; check the network "
                "between them"
            )
        part = [member for member in self._members if member not in gone]
        present, rivals = roll_call.count(part, deadline)
        membership.require_quorum(self._who(self._own), present, rivals, self._who)
        membership.members = part
        return part

    def _agree_on_the_dead(self, deadline: float) -> list[int]:
        """All tell each other who is gone, again and again, until all have said the same.

        A rank that dies while it tells may have been heard by only some, who are then done while
        others are not. So whoever is done says so, and its list holds for all. Only the two ends
        know of a broken connection, and they tell of it in their second message.
        """
        topic = f"{self._number} deaths"
        gone: list[int] = []
        is_first, is_final = True, False
        while True:
            self._tell(topic, json.dumps([gone, is_final]).encode())
            if is_final or self._own in gone:
                return gone
            heard = []
            for member in (member for member in self._members if member not in gone):
                try:
                    heard.append(json.loads(self._hear(member, topic, deadline)))
                except _core.LinkError:
                    heard.append([[member], False])
            finals = [theirs for theirs, is_done in heard if is_done]
            is_agreed = not is_first and all(theirs == gone for theirs, _ in heard)
            is_first, is_final = False, bool(finals) or is_agreed
            gone = finals[0] if finals else sorted({m for theirs, _ in heard for m in theirs})

    def _tell(self, topic: str, value: bytes) -> None:
        for member in self._members:
            self._mesh.send(member, topic, value)

    def _hear(self, member: int, topic: str, deadline: float) -> bytes:
        text = self._mesh.receive(member, topic, max(deadline - time.monotonic(), 0))
        if text is None:
            raise RankLostError(
                f"{self._who(member)} does not answer: it has not reached this init() within "
                f"{self._seconds:g} s (HOROSIGN_TIMEOUT_SECONDS); check whether it is frozen or "
                "cut off, or has skipped a call of init()"
            )
        return text

    def _who(self, member: int) -> str:
        return f"rank {self._members.index(member)} at {self._links.peers[member]}"
