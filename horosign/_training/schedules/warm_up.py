"""The synchronous steps with which another schedule begins."""

from horosign._training.schedules.base import Schedule


class WarmUp:
    def __init__(self, schedule: Schedule, steps: int) -> None:
        self.schedule, self._steps = schedule, steps
        self.taken = 0
        self._has_started = self._must_agree = False

    def recount(self) -> None:
        """After a fault or a join, ranks may have taken different numbers."""
        self._must_agree = self._has_started and self._steps > 0
        self._has_started = True

    def lasts(self) -> bool:
        """Whether this step is one of them. All members ask."""
        if self._must_agree:
            reports = self.schedule.peers.share("count of warm-up steps", self.taken)
            self.taken, self._must_agree = max(report.content for report in reports), False
        return self.taken < self._steps
