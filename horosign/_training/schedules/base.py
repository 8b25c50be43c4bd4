"""What the driver and the gradient hooks ask of a schedule."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from horosign import _log
from horosign._errors import HorosignError
from horosign._job.process_sets import resolve
from horosign._job.reports import share
from horosign._torch import Scaling
from horosign._training import checks
from horosign._training.mending import mend
from horosign._training.reducers.base import Reducer, Transfer
from horosign.optim._parameters import gradients_of

if TYPE_CHECKING:
    from horosign._training.schedules.host_mean import HostMean

_Reducer = TypeVar("_Reducer", bound=Reducer[Any])


class Schedule(abc.ABC, Generic[_Reducer]):
    moves_weights = True  # Or it only gets the gradients ready for the optimizer's own step.
    steps_alone = False  # The optimizer's own step is on gradients that no other rank has.
    skips_synchronize = False
    host_mean: HostMean | None = None  # What comes first, where a host's ranks must act as one.

    def __init__(self, reducer: _Reducer) -> None:
        self.reducer, self.replica = reducer, reducer.replica
        self.overlap = self.replica.options.overlap

    @abc.abstractmethod
    def step(self, scaling: Scaling | None) -> bool:
        """Do the job's part of a step, and say whether the optimizer's own update is to follow."""

    def after_step(self) -> None:
        """Once for each step, after the optimizer's own update, or where that would have been."""

    def mode(self) -> str:
        return self.reducer.mode()

    def announce(self) -> None:
        name = type(self.replica.optimizer).__name__
        _log.say(f"{name} {self.mode()}", self.replica.voters.audience)

    def attach(self, *, has_work: bool = True) -> None:
        """Find the session, and start afresh if it is new or a join has ended."""
        replica = self.replica
        session, replica.members = resolve(replica.process_set)
        if has_work:
            replica.meter.follow(session)
            if "setup_bytes_sent" not in session.totals:
                session.totals["setup_bytes_sent"] = session.engine.stats()["bytes_sent"]
        if session.epoch is replica.epoch:
            return
        is_new = replica.epoch is None or session is not replica.session
        replica.voters.follow()
        if replica.epoch is None:
            self.announce()
        for bucket in () if is_new else self.reducer.buckets:
            with contextlib.suppress(HorosignError):  # The join has refused or finished it.
                bucket.arrive()
        replica.session, replica.epoch = session, session.epoch
        self.start_afresh(is_new)

    def start_afresh(self, in_new_session: bool) -> None:
        self.reducer.start_afresh(in_new_session)

    def cast_all(self, as_zeros: bool = False) -> None:
        for bucket in self.reducer.buckets:
            self.reducer.cast(bucket, gradients_of(bucket.entries, as_zeros))

    def early_buckets(self) -> Sequence[Transfer]:
        """Those that are sent during backward."""
        return self.reducer.buckets if self.overlap else ()

    def stop_overlap(self, why: str) -> None:
        if self.overlap:
            self.overlap = False
            _log.say(
                f"{type(self.replica.optimizer).__name__} no longer sends during backward, because "
                f"{why}; results are the same, and overlap=False chooses this from the start",
                self.replica.voters.audience,
            )

    def bucket_ready(self, place: int) -> None:
        """Backward has finished the gradients of one of the early buckets."""

    def pass_ended(self) -> bool:
        """Says whether a pass whose gradients are due ends with a round of averaging."""
        return False

    def restart(self) -> None:
        """The count of passes starts again."""

    def synchronize(self) -> None: ...

    def check_step(self, scaling: Scaling | None) -> None:
        """Raise for a step that this schedule cannot take."""

    def flush(self, *, compares: bool = True) -> None:
        """Apply all that is outstanding; then, if `compares`, check the replicas."""
        replica = self.replica
        if not (compares and replica.is_member) or len(replica.voters.given.ranks or ()) == 1:
            return
        self.attach(has_work=False)
        replica.refresh()
        replica.checks.describe("weights", checks.describe_weights(replica.weights()))
        label = f"the comparison of the replicas of optimizer {replica.number}"
        reports = share(replica.session, replica.members, label, replica.checks.digests["weights"])
        digests = [{"weights": report.content} for report in reports]
        if replica.checks.review(replica.session, replica.members, digests, can_mend=True):
            mend(replica)

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def shared_state(self) -> dict[str, Any]:
        self.attach(has_work=False)
        return self.reducer.shared_state()

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        self.attach(has_work=False)
        self.replica.refresh()
        self.reducer.load_shared_state(shared)
