"""What the driver and the gradient hooks ask of a schedule."""

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from horosign import _log
from horosign._job.process_sets import resolve
from horosign._torch import Scaling
from horosign._training.common import checks
from horosign._training.common.mending import mend
from horosign._training.common.replica import Replica


class Schedule(abc.ABC):
    moves_weights = True  # Or it only gets the gradients ready for the optimizer's own step.
    steps_alone = False  # The optimizer's own step is on gradients that no other rank has.
    averages_in_backward = False
    skips_synchronize = False
    # A step waits for every rank's step of this many steps ago. None: it waits for no rank.
    delay: int | None = 0
    allows_unequal_steps = False

    def __init__(self, replica: Replica) -> None:
        self.replica, self.peers = replica, replica.peers

    def current(self) -> "Schedule":
        """That which takes the next step, which is another during a warm-up. All members ask."""
        return self

    # Its life in the job

    def attach(self, *, has_work: bool = True) -> None:
        """Find the session, and catch up if that is new or a join has ended."""
        replica, peers = self.replica, self.peers
        session, peers.members = resolve(peers.process_set)
        if has_work:
            replica.meter.follow(session)
            if "setup_bytes_sent" not in session.totals:
                session.totals["setup_bytes_sent"] = session.engine.stats()["bytes_sent"]
        if session.epoch is replica.epoch:
            return
        is_new = replica.epoch is None or session is not peers.session
        replica.voters.follow()
        if replica.epoch is None and (mode := self.mode()):
            _log.say(f"{type(replica.optimizer).__name__} {mode}", replica.voters.audience)
        peers.session, replica.epoch = session, session.epoch
        if is_new:
            self.reset()
        else:
            self.after_join()

    @abc.abstractmethod
    def mode(self) -> str:
        """What it does, in words for the log."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Start again from the weights as they are, as at the start of a session."""

    @abc.abstractmethod
    def after_join(self) -> None:
        """The ranks have had different histories, and what was in flight has ended."""

    # Backward

    def early_buckets(self) -> Sequence[set[int]]:
        """The ids of the parameters in each bucket that is sent during backward."""
        return ()

    def bucket_ready(self, place: int) -> None:
        """Backward has finished the gradients of one of the early buckets."""

    def pass_ended(self, is_due: bool) -> None:
        """A pass that `is_due` is one whose gradients are sent."""

    def before_own_edit(self) -> None:
        """The script edits this rank's gradients on purpose, before they are reduced."""

    def reset_passes(self) -> None:
        """The count of backward passes starts again."""

    def synchronize(self) -> None: ...

    # A step

    def check_step(self, scaling: Scaling | None) -> None:
        """Raise for a step that this schedule cannot take."""

    @abc.abstractmethod
    def step(self, scaling: Scaling | None) -> bool:
        """Do the job's part of a step, and say whether the optimizer's own update is to follow."""

    def after_step(self) -> None:
        """Once for each step, after the optimizer's own update, or where that would have been."""

    # Between steps

    def flush(self, *, compares: bool = True) -> None:
        """Apply all that is outstanding; then, if `compares`, check the replicas."""
        replica = self.replica
        if not (compares and replica.is_member) or len(replica.voters.given.ranks or ()) == 1:
            return
        self.attach(has_work=False)
        replica.refresh()
        replica.checks.describe("weights", checks.describe_weights(replica.weights()))
        reports = self.peers.share("check of the weights", replica.checks.digests["weights"])
        digests = [{"weights": report.content} for report in reports]
        if replica.checks.review(self.peers, digests, can_mend=True):
            mend(replica)

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def bytes_sent_elsewhere(self) -> int:
        """In all, by another way than through the engine."""
        return 0

    def metrics(self) -> dict[str, float]:
        """Its own, beside those of every optimizer."""
        return {}

    def shared_state(self) -> dict[str, Any]:
        """What a checkpoint must hold of the schedule itself."""
        return {}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None: ...


class WarmUp:
    """The synchronous steps with which another schedule begins."""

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
