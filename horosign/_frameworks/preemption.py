"""Passing on a signal that some ranks have had, and choosing the step at which all act on it.

After a step, a rank posts a poll with its signals and its count of steps. One poll is in flight at
a time. If it shows a signal, the ranks stop a few steps after the furthest one that it shows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from horosign._job import session
from horosign._job.reports import post, share
from horosign._training.handle import Handle, Wrapper

# Ranks that need not keep step post a poll at different steps, and read it when it is there. If the
# script ties them together with collectives of its own, all must have read it by the step chosen.
_SPARE_STEPS = 2


def _lag(optimizer: Handle) -> int:
    """The steps by which its schedule has itself waited for all that was sent earlier."""
    lag = 2 if optimizer.delay is None else 1 + optimizer.delay
    return lag + _SPARE_STEPS if optimizer.allows_unequal_steps else lag


class Preemption:
    """Steps are counted from the last sync point."""

    def __init__(self, optimizers: Sequence[Wrapper]) -> None:
        self._optimizers = optimizers
        self.own: set[int] = set()  # A signal's handler adds to it at any time.
        self.heard: set[int] = set()  # The signals of all ranks.
        self.steps = self.polls = self._posted_at = 0
        self.due = math.inf  # The step after which to stop.
        self._poll: session.Pending | None = None

    def take(self) -> set[int]:
        """The signals on which the ranks now act."""
        heard, self.heard, self.due = self.heard, set(), math.inf
        self.own -= heard
        return heard

    def _post(self) -> session.Pending:
        job, name = session.current(), Handle(self._optimizers[0]).label("poll for signals")
        self.polls, self._posted_at = self.polls + 1, self.steps
        return post(job, job.everyone, name, [self.steps, sorted(self.own)], quiet=True)

    def after_step(self) -> None:
        """It waits for nothing that the step has not waited for."""
        self.steps += 1
        if self.heard:
            return
        handles = list(map(Handle, self._optimizers))
        lag = max(map(_lag, handles))
        # Each is asked, as the answer may need all ranks. None can then flush while another steps.
        lockstep = [own.is_in_lockstep() for own in handles]
        if self._poll is not None:
            if not (self.steps >= self._posted_at + lag if any(lockstep) else self._poll.poll()):
                return
            steps, signals = zip(*(report.content for report in self._poll.wait()), strict=True)
            self._poll, self.heard = None, set().union(*signals)
            if self.heard:
                self.due = max(steps) + lag
                return
        self._poll = self._post()

    def ask_all(self) -> None:
        """Where all ranks are at a sync point, and so may wait."""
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
        self.steps = 0
        self.due = 0 if self.heard else math.inf
