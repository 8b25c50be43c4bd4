"""Passing on a signal that some ranks have had, and choosing the step at which all act on it.

After a step, a rank posts a poll with its signals and its count of steps. One poll is in flight at
a time. If it shows a signal, the ranks stop a few steps after the furthest one that it shows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from horosign._job import session
from horosign._job.reports import post, share
from horosign._training.handle import Handle, Wrapper

# Ranks that need not keep step post a poll at different steps, and read it when it is there. If the
# script ties them together with collectives of its own, all must have read it by the step chosen.
_SPARE_STEPS = 2


class _Pace(NamedTuple):
    lag: int  # The steps by which the schedule itself has waited for all that was sent earlier.
    is_lockstep: bool  # Then a rank cannot wait in a flush while another steps.

    @classmethod
    def of(cls, optimizer: Wrapper) -> _Pace:
        handle = Handle(optimizer)
        lag = 1 + (1 if handle.delay is None else handle.delay)
        return cls(lag + _SPARE_STEPS * handle.allows_unequal_steps, handle.is_in_lockstep())


class Stops:
    """Steps are counted from the last point at which all ranks met."""

    def __init__(self, optimizers: Sequence[Wrapper]) -> None:
        self._optimizers = optimizers
        self.own: set[int] = set()  # A signal's handler adds to it at any time.
        self.heard: set[int] = set()  # Of all ranks.
        self.steps = self.polls = self._posted_at = 0
        self.due = math.inf
        self._poll: session.Pending | None = None

    def note(self, signal: int) -> None:
        """Safe in a signal's handler."""
        self.own.add(int(signal))

    def take(self) -> set[int]:
        """The signals on which the ranks now act."""
        heard, self.heard, self.due = self.heard, set(), math.inf
        self.own -= heard
        return heard

    def _post(self) -> session.Pending:
        job, number = session.current(), Handle(self._optimizers[0]).number
        name = session.Label(f"the poll for signals of optimizer {number}", counted=True)
        self.polls, self._posted_at = self.polls + 1, self.steps
        return post(job, job.everyone, name, [self.steps, sorted(self.own)], quiet=True)

    def after_step(self) -> None:
        """It waits for nothing that the step has not waited for."""
        self.steps += 1
        if self.heard:
            return
        paces = list(map(_Pace.of, self._optimizers))
        lag, is_lockstep = max(own.lag for own in paces), any(own.is_lockstep for own in paces)
        if self._poll is not None:
            if not (self.steps >= self._posted_at + lag if is_lockstep else self._poll.poll()):
                return
            steps, signals = zip(*(report.content for report in self._poll.wait()), strict=True)
            self._poll, self.heard = None, set().union(*signals)
            if self.heard:
                self.due = max(steps) + lag
                return
        self._poll = self._post()

    def ask_all(self) -> None:
        """Where all ranks are at one point, and so may wait."""
        job = session.current()
        for report in share(job, job.everyone, "the check for signals", sorted(self.own)):
            self.heard.update(report.content)
        self.restart()

    def end_polls(self, most: int) -> None:
        """Once all ranks have met, of which some may have posted one more than this one."""
        last = self._post() if self.polls < most else self._poll
        self._poll, self.polls = None, 0
        if last is not None:
            last.wait()

    def restart(self) -> None:
        self.steps, self.due = 0, 0 if self.heard else math.inf
