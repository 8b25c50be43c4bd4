"""What the schedules share whose steps do not wait for their own exchange, and their register."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from horosign import _log
from horosign._job import exits, lifecycle, session
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.reports import share
from horosign._torch import Scaling
from horosign._training.common.mending import take_weights_of
from horosign._training.common.replica import Replica
from horosign._training.common.report import Position
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Choice
from horosign.optim._parameters import Entry, mask_of

_UNFLUSHED = (
    "an optimizer with a schedule was not flushed, so its last steps are lost and the ranks' "
    "weights may differ; call optimizer.flush() on every rank at the end of training, before "
    "saving the model"
)
_Kind = TypeVar("_Kind", bound="Deferred")
# By process set and number. One that is gone leaves its class, so that the ranks agree on whether
# there are any, whatever their garbage collectors have done.
_register: weakref.WeakKeyDictionary[ProcessSet, dict[int, tuple[type, weakref.ref[Deferred]]]]
_register = weakref.WeakKeyDictionary()


class Deferred(Schedule):
    def __init__(self, replica: Replica, choice: Choice) -> None:
        super().__init__(replica)
        self._name = type(choice).__name__
        self._shows_shared = self._was_abandoned = False
        self._equal_in = session.active  # The session in which the replicas were last made equal.
        self.position: Callable[[], Position] = tuple
        # By rank, the position up to which its steps are in the shared weights. Empty: all are, and
        # every rank is where this one is.
        self.positions: dict[int, Position] = {}
        self._drop_outstanding()
        settings = {key: n and float(n) for key, n in dataclasses.asdict(choice).items()}
        replica.description |= {"the schedule": self._name, **settings}
        by_number = _register.setdefault(replica.voters.given, {})
        by_number[self.peers.number] = type(self), weakref.ref(self)

    @classmethod
    def registered(cls: type[_Kind]) -> dict[ProcessSet, dict[int, _Kind]]:
        """For each process set that has had one of this class: those that are left, by number."""
        found: dict[ProcessSet, dict[int, _Kind]] = {}
        for process_set, by_number in _register.items():
            for number, (kind, reference) in by_number.items():
                if issubclass(kind, cls):
                    alive = found.setdefault(process_set, {})
                    if isinstance(schedule := reference(), cls):
                        alive[number] = schedule
        return found

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names may be gone.
            _warn_if_unflushed([self])

    def _drop_outstanding(self) -> None:
        """Only the weights as they are count."""
        self.is_flushed = True  # This rank has sent nothing since the last flush.
        self.planned: list[Entry] | None = None

    @abc.abstractmethod
    def _show_shared(self) -> Callable[[], None] | None:
        """Put the shared weights into the model. If that changes it, return the way back."""

    @property
    def is_outstanding(self) -> bool:
        return not self.is_flushed and self.peers.session is session.active

    def abandon(self) -> None:
        """At the end of a session, while the weights are still as the last step left them."""
        if self.is_flushed:
            return
        # Alone, a rank's local step is as good as its verdict.
        if self.peers.members.size > 1 and all(map(Entry.still_fits, self.planned or ())):
            self._show_shared()
        self._was_abandoned = True
        self._drop_outstanding()

    @property
    def _must_attach(self) -> bool:
        return self._was_abandoned or session.active not in (None, self._equal_in)

    def reset(self) -> None:
        """The survivors of a fault may have stopped at different exchanges."""
        if self.peers.session is not self._equal_in:
            if any(report.content for report in self.peers.share("restart", self._was_abandoned)):
                self.replica.refresh()
                take_weights_of(self.peers.members.ranks[0], self.replica)
            self._equal_in, self._was_abandoned = self.peers.session, False
        self._drop_outstanding()

    def check_step(self, scaling: Scaling | None) -> None:
        if scaling is not None and not self.steps_alone:
            raise ValueError(
                f"a GradScaler needs all ranks to agree on a step before it is taken, which "
                f"hs.{self._name} does not wait for; use bfloat16, which needs no scaler, or leave "
                "out the schedule"
            )
        if self._shows_shared:
            raise ValueError("step() was called inside shared_weights(); leave that block first")

    def refresh(self) -> None:
        """Catch up with the optimizer's parameters, unless one that is in flight has changed."""
        replica = self.replica
        is_same = self.planned is replica.entries and replica.parameters.table.still_fits()
        if not (is_same or self.is_flushed):
            for entry in self.planned or ():
                if not entry.still_fits():
                    raise ValueError(
                        f"'{entry.name}' has changed its dtype, device or shape while an update of "
                        "it is outstanding; call optimizer.flush() before converting the model"
                    )
        replica.refresh()

    def trainable(self) -> int:
        """The parameters that must travel: no step waits to learn which of them have gradients."""
        self.refresh()
        parameters = (entry.parameter for entry in self.replica.entries)
        return mask_of([p.requires_grad or p.grad is not None for p in parameters])

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        self.refresh()
        show_own, showed = self._show_shared(), self._shows_shared
        self._shows_shared = True
        self.replica.voters.weights_changed()
        try:
            yield
        finally:
            self._shows_shared = showed
            if show_own and not self.is_flushed:
                self.refresh()
                show_own()
                self.replica.voters.weights_changed()


def _all() -> list[Deferred]:
    return [own for alive in Deferred.registered().values() for own in alive.values()]


def _warn_if_unflushed(schedules: Iterable[Deferred]) -> None:
    if session.active is None or session.active.engine.fault() or exits.is_failing():
        return
    # Not all know their members: a rank may have taken no step.
    sets = [own.replica.voters.given for own in schedules if own.is_outstanding]
    if shared := [ranks for own in sets if len(ranks := own.ranks or []) > 1]:
        _log.warn_once(_UNFLUSHED, session.Members.of(min(shared), session.active.rank))


def abandon_all() -> None:
    for schedule in _all():
        schedule.abandon()


def _at_shutdown() -> None:
    try:
        _warn_if_unflushed(_all())
    finally:
        abandon_all()


lifecycle.before_shutdown.append(_at_shutdown)


def _on_all_ranks(label: str) -> Iterator[tuple[Deferred, bool]]:
    """Those that every rank still has, and whether any rank has steps of theirs outstanding."""
    if (alive := Deferred.registered().get(global_process_set)) is None:
        return
    is_outstanding = {str(number): own.is_outstanding for number, own in alive.items()}
    reports = share(*resolve(global_process_set), label, is_outstanding)
    for number, schedule in alive.items():
        if None not in (answers := [report.content.get(str(number)) for report in reports]):
            yield schedule, any(answers)


def attach_all() -> None:
    """In a new session, while all ranks are at one point, so that no first step has to wait."""
    for schedule, _ in _on_all_ranks("the restart of the schedules"):
        schedule.attach(has_work=False)


def flush_verdicts() -> None:
    """Before a broadcast, after which no rank may have a verdict to apply that another has not."""
    for schedule, is_outstanding in _on_all_ranks("the flush before a broadcast"):
        if is_outstanding:
            schedule.flush(compares=False)
