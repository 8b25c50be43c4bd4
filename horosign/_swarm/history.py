"""A run's past, from a sample of its verdicts that misses no site's arrival or departure."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from horosign._swarm import rules
from horosign._swarm.records import Verdict
from horosign._swarm.run import Lost, Run

_MOST_EVEN_SAMPLES = 1024  # About one for each pixel of a plot's width.
_REQUESTS_AT_ONCE = 32


class Point(NamedTuple):
    """The numbers are NaN if the site was not training."""

    clock: float
    loss: float
    speed: float


@dataclass
class Stay:
    """A site's time in the run under one number."""

    number: int
    name: str
    heard: float
    joined: float | None = None  # None until a verdict has shown it as a member.
    cause: str | None = None  # Of its departure, once a verdict has shown that.
    points: dict[int, Point] = field(default_factory=dict)  # By turn.

    @property
    def start(self) -> float:
        return self.heard if self.joined is None else self.joined


class _Roll(NamedTuple):
    """Who was in the run after one turn."""

    next_site: int
    members: frozenset[int]


class History:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.stays: dict[int, Stay] = {}
        self.lost: set[int] = set()  # The turns whose verdicts were missing or damaged.
        self._rolls = {0: _Roll(0, frozenset())}
        self._searched: set[int] = set()  # The turns that were read to find a site.

    async def update(self, head: Verdict) -> None:
        """The stride is a power of two, so a later call can use what an earlier one has read."""
        stride = 1 << (head.turn // _MOST_EVEN_SAMPLES).bit_length()
        self._note(head)
        await self._read(range(stride, head.turn, stride))
        while turns := self._turns_to_search():
            self._searched |= turns
            await self._read(turns)
        # A watch may last for weeks, so it forgets what a fresh start would not read.
        for turn in self._rolls.keys() - self._searched - {head.turn}:
            if turn % stride:
                for number in self._rolls.pop(turn).members:
                    if len(points := self.stays[number].points) > 1:
                        points.pop(turn, None)

    def _turns_to_search(self) -> set[int]:
        """The middle of each span in which a site has come or gone without the samples' notice."""
        found = set()
        for (low, before), (high, after) in itertools.pairwise(sorted(self._rolls.items())):
            came = range(before.next_site, after.next_site)
            went = {*before.members, *came} - after.members
            is_unknown = any(
                n not in self.stays or self.stays[n].joined is None for n in came
            ) or any(self.stays[n].cause is None for n in went)
            if is_unknown and high - low > 1:
                found.add((low + high) // 2)
        return found - self.lost

    async def _read(self, turns: Iterable[int]) -> None:
        unread = (turn for turn in turns if turn not in self._rolls and turn not in self.lost)

        async def work() -> None:
            for turn in unread:
                try:
                    self._note(await self.run.past_verdict(turn))
                except Lost:
                    self.lost.add(turn)

        workers = [asyncio.ensure_future(work()) for _ in range(_REQUESTS_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    def _note(self, verdict: Verdict) -> None:
        self._rolls[verdict.turn] = _Roll(verdict.next_site, frozenset(verdict.sites))
        for number, site in verdict.sites.items():
            stay = self.stays.setdefault(number, Stay(number, site.name, site.heard))
            stay.joined, stay.heard = site.joined, max(stay.heard, site.heard)
            point, report = Point(site.heard, math.nan, math.nan), site.report
            if rules.is_active(verdict, site):
                point = Point(site.heard, _finite(report.loss), _finite(report.speed))
            stay.points[verdict.turn] = point
        for own in verdict.former:
            stay = self.stays.setdefault(own.number, Stay(own.number, own.name, own.heard))
            stay.heard, stay.cause = own.heard, own.cause

    def machines(self, alive: Container[int]) -> list[list[Stay]]:
        """The stays, of which those that follow each other under one name are taken for a machine.

        A stay ends when it was last heard, since a machine may be back before it has been missed.
        """
        machines: list[list[Stay]] = []
        by_name: dict[str, list[list[Stay]]] = {}
        for _, stay in sorted(self.stays.items()):
            namesakes = by_name.setdefault(stay.name, [])
            away = [m for m in namesakes if m[-1].number not in alive and m[-1].heard <= stay.start]
            if away:
                max(away, key=lambda own: own[-1].heard).append(stay)
            else:
                namesakes.append(machine := [stay])
                machines.append(machine)
        return machines


def _finite(number: float | None) -> float:
    return number if number is not None and math.isfinite(number) else math.nan
