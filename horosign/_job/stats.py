"""Where a rank's bytes and time have gone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields

from horosign._job.session import Session, current


@dataclass(frozen=True)
class CommStats:
    """One rank's running totals since `init()`. Subtract two to get those of a stretch."""

    bytes_sent: int = 0  # As the transports counted them, control messages included.
    bytes_received: int = 0
    control_bytes_sent: int = 0
    control_messages_sent: int = 0
    setup_bytes_sent: int = 0  # Sent before an optimizer first had work, as by a broadcast.
    fp32_allreduce_bytes: int = 0  # What a ring allreduce in fp32 would have sent instead.
    rounds: int = 0  # Phases of collectives: messages that had to arrive before work could go on.
    steps: int = 0  # Calls of a DistributedOptimizer's step().
    ballots_discarded: int = 0  # For lagging, under the Async schedule.
    buffer_bytes: int = 0  # The engine's scratch memory now.
    buffer_allocations: int = 0
    pack_seconds: float = 0
    exchange_seconds: float = 0  # With payload in flight, which backward may hide.
    tally_seconds: float = 0
    apply_seconds: float = 0
    wait_seconds: float = 0  # Blocked until the slowest rank came.
    # Every rank's discarded ballots: as of the last flush(), or on rank 0 of the last verdict.
    discards_by_rank: Counter[int] = field(default_factory=Counter, hash=False)

    def __sub__(self, earlier: CommStats) -> CommStats:
        return CommStats(*(getattr(self, f.name) - getattr(earlier, f.name) for f in fields(self)))

    def per_step(self) -> float:
        """MB (10^6 bytes) sent for each optimizer step, leaving out the set-up."""
        return (self.bytes_sent - self.setup_bytes_sent) / self.steps / 1e6 if self.steps else 0.0

    def per_item(self, n: int) -> float:
        """MB sent for each training item, if this rank trains on `n` items a step."""
        if n <= 0:
            raise ValueError(f"n is {n}; pass this rank's number of items in a step")
        return self.per_step() / n

    def report(self, items_per_step: int | None = None) -> str:
        """The text that `--comm-info` prints."""
        steps = self.steps or 1
        unit = "a step" if self.steps else "in all"
        rows = {
            "sent": f"{self.bytes_sent / 1e6:.3f} MB, of which "
            f"{(self.bytes_sent - self.control_bytes_sent) / 1e6:.3f} payload and "
            f"{self.control_bytes_sent / 1e6:.3f} control",
            "received": f"{self.bytes_received / 1e6:.3f} MB",
        }
        if self.steps:
            rows["per step"] = f"{self.per_step():.4g} MB over {self.steps} steps"
            if items_per_step:
                rows["per item"] = f"{self.per_item(items_per_step):.4g} MB"
        rows["rounds"] = (
            f"{self.rounds / steps:.1f} of payload and {self.control_messages_sent / steps:.1f} "
            f"control messages {unit}"
        )
        if self.fp32_allreduce_bytes and (sent := self.bytes_sent - self.setup_bytes_sent):
            rows["fp32 allreduce"] = (
                f"{self.fp32_allreduce_bytes / 1e6:.3f} MB, "
                f"{self.fp32_allreduce_bytes / sent:.1f} times as much"
            )
        if discards := sorted(self.discards_by_rank.items()):
            rows["discarded"] = ", ".join(f"{n} ballots of rank {rank}" for rank, n in discards)
        for phase in ("pack", "exchange", "tally", "apply", "wait"):
            milliseconds = 1e3 * getattr(self, f"{phase}_seconds") / steps
            rows["slowest rank" if phase == "wait" else phase] = f"{milliseconds:.3f} ms {unit}"
        lines = (f"  {name:<15}{value}" for name, value in rows.items())
        return "\n".join(["horosign: this rank's communication", *lines])


def of(session: Session) -> CommStats:
    totals = {**session.engine.stats(), **session.totals}
    totals["pack_seconds"] += session.seconds["pack"]
    totals["discards_by_rank"] = session.discards.copy()
    return CommStats(**totals, apply_seconds=session.seconds["apply"])


def comm_stats() -> CommStats:
    """This rank's running totals, such as `bytes_sent`. It is local, and sends nothing."""
    return of(current())
