"""Over ZeroMQ, whether the ranks that have agreed to go on together are the only ones that do.

Each rank of a group answers once: with the part that it joins, or that it joins none. A rank is
known to have stopped if it gives the second answer, or if it is proven to have ended without any.
A reset or a refused connection is no proof, since a firewall or a port mapping sends the same.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence

from horosign import _core
from horosign._job.links import Links
from horosign._job.quorum import has_quorum

# For the last word of a rank that has been dropped while its link to this one still works.
_LAST_WORD_SECONDS = 2.0


class RollCall:
    def __init__(self, links: Links, number: int, members: Sequence[int]) -> None:
        """For the group of that `number`. Its `members` are ranks of the mesh."""
        self._links, self._mesh = links, links.mesh
        self._number, self._members = number, members
        self._answers: dict[int, list[int] | None] = {}  # Empty for no part; None if it never came.
        self._reported: set[int] = set()

    def report_deaths(self) -> None:
        """At once, since torchrun is about to end the only witnesses of a death on their host."""
        self._tell("early news", self._stopped(0))

    def stay_out(self) -> None:
        self._tell("answers", [])

    def count(self, part: list[int], deadline: float) -> tuple[list[int], list[int]]:
        """Join `part`. Returns the members that have done the same, and their possible rivals."""
        self._tell("answers", part)
        present = [member for member in part if self._answer(member, deadline) == part]

        def rivals() -> list[int]:
            return sorted(set(self._members) - {*present, *self._stopped(0)})

        for member in self._members:
            self._reported.update(self._hear(member, "early news", 0) or ())
        if not has_quorum(present, rivals()):
            self._stopped(min(deadline, time.monotonic() + _LAST_WORD_SECONDS))
        self._tell("news", self._stopped(0))
        for member in present:
            if not has_quorum(present, rivals()):
                self._reported.update(self._hear(member, "news", deadline) or ())
        return present, rivals()

    def _stopped(self, deadline: float) -> list[int]:
        found = set(self._reported)
        for member in set(self._members) - found:
            answer = self._answer(member, deadline)
            is_silent = answer is None and member in self._answers
            if answer == [] or (is_silent and self._is_proven_gone(member)):
                found.add(member)
        return sorted(found)

    def _is_proven_gone(self, member: int) -> bool:
        return self._mesh.has_closed(member) or self._links.membership.has_ended_here(member)

    def _answer(self, member: int, deadline: float) -> list[int] | None:
        if member not in self._answers:
            try:
                if (answer := self._receive(member, "answers", deadline)) is not None:
                    self._answers[member] = answer
            except _core.LinkError:
                self._answers[member] = None
        return self._answers.get(member)

    def _tell(self, topic: str, ranks: list[int]) -> None:
        for member in self._members:
            self._mesh.send(member, f"{self._number} {topic}", json.dumps(ranks).encode())

    def _receive(self, member: int, topic: str, deadline: float) -> list[int] | None:
        seconds = max(deadline - time.monotonic(), 0)
        text = self._mesh.receive(member, f"{self._number} {topic}", seconds)
        return None if text is None else list(json.loads(text))

    def _hear(self, member: int, topic: str, deadline: float) -> list[int] | None:
        with contextlib.suppress(_core.LinkError):
            return self._receive(member, topic, deadline)
        return None
