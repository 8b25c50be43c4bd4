"""What an optimizer's steps have cost since it was last asked."""

from collections import Counter

from horosign._job.session import Session


def _totals(session: Session) -> tuple[int, int, float]:
    sent = session.engine.stats()["bytes_sent"]
    return int(sent), session.totals["fp32_allreduce_bytes"], session.seconds["blocked"]


class Meter:
    def __init__(self) -> None:
        self.counts = Counter({"steps": 0, "skipped_steps": 0})  # Since the wrapping.
        self._counts_read: Counter[str] = Counter()
        self._session: Session | None = None
        self._totals_read = 0, 0, 0.0
        self._elsewhere_read = 0

    def follow(self, session: Session) -> None:
        """Before any work, so that what came earlier, such as a broadcast, is left out."""
        if session is not self._session:
            self._session, self._totals_read = session, _totals(session)

    def read(self, sent_elsewhere: int) -> dict[str, float]:
        found: dict[str, float] = {
            key: n - self._counts_read[key] for key, n in self.counts.items()
        }
        before, self._counts_read = self._totals_read, self.counts.copy()
        if self._session is not None:
            self._totals_read = _totals(self._session)
        sent, fp32, seconds = (
            new - old for new, old in zip(self._totals_read, before, strict=True)
        )
        elsewhere, self._elsewhere_read = sent_elsewhere - self._elsewhere_read, sent_elsewhere
        found |= {"bytes_sent": sent + elsewhere, "wait_seconds": seconds}
        return found | ({"saving": fp32 / sent} if sent and fp32 else {})
