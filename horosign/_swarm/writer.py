"""Writing a run's next verdict. The last verdict names a first choice, and the others stand by."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Callable

from horosign._swarm import rules
from horosign._swarm.records import Message, Verdict
from horosign._swarm.run import Lost, Run

_DAMAGED = Message(leaves="one of its messages was damaged in the store"), b""
_JOIN_POLL_SECONDS = 0.25
Mail = dict[tuple[int, int], tuple[Message, bytes]]  # By site and number, with their ballots.


def poll_seconds(verdict: Verdict) -> float:
    return min(max(verdict.usual_seconds / 4, 0.005), 1.0)


class Writer:
    """It lives on the courier's event loop."""

    def __init__(self, run: Run, mail: Mail, spawn: Callable[..., asyncio.Task[None]]) -> None:
        self._run, self._mail, self._spawn = run, mail, spawn
        self.wake = asyncio.Event()
        self._polls: dict[int, asyncio.Task[None]] = {}
        self._found_nothing_at: dict[int, float] = {}
        self._turn = -1
        self._business_at: float | None = None
        self._quorum_at: float | None = None

    def is_its_turn(self, head: Verdict, site: int, unanswered_seconds: float | None) -> bool:
        """`unanswered_seconds` is for how long this site has waited for a verdict, if it does."""
        if head.writer == site:
            return True
        if unanswered_seconds is None:
            return False
        if site not in head.sites and len(head.sites) >= rules.MAX_SITES:
            # It would take a member's place, so they get every chance to answer.
            return unanswered_seconds > self._run.limits.longest_turn
        place = sorted({*head.sites, site}).index(site)
        if head.writer not in head.sites:
            return unanswered_seconds >= 0.1 * place
        usual = rules.shortest_turn(head) + 4 * head.usual_seconds
        return unanswered_seconds > min(usual, self._run.limits.longest_turn) + 0.2 * (1 + place)

    def _unread(self, head: Verdict, site: int) -> tuple[list[Message], int]:
        """The messages that are here, and the number of the next."""
        number, found = head.sites[site].messages if site in head.sites else 0, []
        while (site, number) in self._mail:
            found.append(self._mail[site, number][0])
            number += 1
        return found, number

    async def _poll(self, head: Verdict, site: int) -> None:
        for number in itertools.count(self._unread(head, site)[1]):
            try:
                found = await self._run.message(site, number)
            except Lost:
                found = _DAMAGED
            if found is None:
                self._found_nothing_at[site] = time.monotonic()
                break
            self._mail[site, number] = found
            self.wake.set()
        is_member = site in head.sites
        await asyncio.sleep(max(poll_seconds(head), 0 if is_member else _JOIN_POLL_SECONDS))

    def _inbox(self, head: Verdict, own: int) -> dict[int, list[Message]]:
        """It starts to look for more, too."""
        newcomer = head.next_site
        while (newcomer, 0) in self._mail:
            newcomer += 1
        sites = [*head.sites, *range(head.next_site, newcomer + 1)]
        self._polls = {site: poll for site, poll in self._polls.items() if not poll.done()}
        for site in set(sites) - {own} - self._polls.keys():
            self._polls[site] = self._spawn(self._poll(head, site))
        return {site: unread for site in sites if (unread := self._unread(head, site)[0])}

    async def try_to_write(self, head: Verdict, seen_at: float, site: int) -> Verdict | float:
        """Gives the next verdict, which may be another writer's, or the seconds to wait first."""
        now, limits = time.monotonic(), self._run.limits
        if self._turn != head.turn:
            self._turn, self._business_at, self._quorum_at = head.turn, None, None
        inbox = self._inbox(head, site)
        if not (inbox or rules.has_business(head, limits)):
            return poll_seconds(head)
        draft = rules.read(head, inbox, now - seen_at, site, limits)
        if self._business_at is None:
            self._business_at = now
            # One that stands in has only begun to look, and would find no message but its own.
            if head.writer != site:
                return poll_seconds(head)
        if self._quorum_at is None and rules.has_quorum(draft, limits):
            self._quorum_at = now
        if self._quorum_at is None:
            delay = rules.delay(draft, now - self._business_at, None, limits)
        else:
            delay = rules.delay(draft, now - seen_at, now - self._quorum_at, limits)
        if delay > 0 and now - self._business_at < limits.longest_turn:
            return min(delay, poll_seconds(head))
        lately = now - 2 * poll_seconds(head) - 1
        unsure = {own for own in head.sites if self._found_nothing_at.get(own, -math.inf) < lately}
        return await self._run.propose(rules.decide(draft, now - seen_at, limits, unsure))
