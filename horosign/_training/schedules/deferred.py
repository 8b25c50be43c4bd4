"""What the schedules share whose steps do not wait for their own verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from horosign import _log
from horosign._job import exits, lifecycle, session
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import Report, share
from horosign._torch import Scaling
from horosign._training.mending import equalize, take_weights_of
from horosign._training.reducers.base import Reducer
from horosign._training.report import Mark
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Choice
from horosign._training.weights.base import MakeWeights, SharedWeights
from horosign.optim._parameters import Entry, mask_of

_Reducer = TypeVar("_Reducer", bound=Reducer[Any])

# Those over all ranks, by number. One that is gone leaves its key, so that the ranks agree on
# whether there are any, whatever their garbage collectors have done.
_global: dict[int, weakref.ref[Deferred[Any]]] = {}
_all: weakref.WeakSet[Deferred[Any]] = weakref.WeakSet()
_UNFLUSHED = (
    "an optimizer with a schedule was left with verdicts outstanding, so its last steps are lost "
    "and the ranks' weights may differ; call optimizer.flush() on every rank at the end of "
    "training, before saving the model"
)


class Deferred(Schedule[_Reducer]):
    def __init__(self, reducer: _Reducer, choice: Choice) -> None:
        super().__init__(reducer)
        self._name = type(choice).__name__
        self._shows_shared = self._has_abandoned = False
        self._home = session.active  # The session in which the replicas were last made equal.
        self.mark: Callable[[], Mark] = tuple
        # By rank, the mark up to which its steps are in the shared weights. Empty: all are, and
        # every rank is where this one is.
        self.counted: dict[int, Mark] = {}
        self.forget()
        _all.add(self)
        settings = {key: n and float(n) for key, n in dataclasses.asdict(choice).items()}
        self.replica.description |= {"the schedule": self._name, **settings}
        if self.replica.voters.given is global_process_set:
            _global[self.replica.number] = weakref.ref(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names may be gone.
            _warn_if_unflushed([self])

    def forget(self) -> None:
        """Drop all that is outstanding. Only the weights as they are count."""
        self.is_flushed = True  # This rank has sent nothing since the last flush.
        self.planned: list[Entry] | None = None
        self.weights = SharedWeights()

    @property
    def is_outstanding(self) -> bool:
        return not self.is_flushed and self.replica.session is session.active

    def abandon(self) -> None:
        """At the end of a session, while the weights are still as the last step left them."""
        if self.is_flushed:
            return
        # Alone, a rank's local step is as good as its verdict.
        if self.replica.members.size > 1 and all(map(Entry.still_fits, self.planned or ())):
            self.weights.take_off()
        self._has_abandoned = True
        self.forget()

    @property
    def _must_attach(self) -> bool:
        return self._has_abandoned or session.active not in (None, self._home)

    def start_afresh(self, in_new_session: bool) -> None:
        super().start_afresh(in_new_session)
        if self.replica.session is self._home:
            return
        if any(report.content for report in self._share("restart", self._has_abandoned)):
            self.replica.refresh()  # Ranks may have stopped at different verdicts.
            take_weights_of(self.replica.members.ranks[0], self.replica, "restart")
        self._home, self._has_abandoned = self.replica.session, False

    def _share(self, subject: str, content: object) -> list[Report[Any]]:
        label = f"the {subject} of optimizer {self.replica.number}"
        return share(self.replica.session, self.replica.members, label, content)

    def _equalize(
        self, subject: str, weights: list[tuple[Entry, torch.Tensor]], roots: Mapping[Entry, int]
    ) -> list[tuple[Entry, torch.Tensor]]:
        return equalize(self.replica, subject, weights, roots)

    def begin_flush(self) -> None:
        if self.host_mean is not None:
            self.host_mean.meet("flushes")
        self.replica.voters.weights_changed()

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
        is_same = (
            self.planned is self.replica.entries and self.replica.parameters.table.still_fits()
        )
        for entry in () if is_same or self.is_flushed else self.planned or ():
            if not entry.still_fits():
                raise ValueError(
                    f"'{entry.name}' has changed its dtype, device or shape while a verdict on it "
                    "is outstanding; call optimizer.flush() before converting the model"
                )
        self.replica.refresh()

    def trainable(self) -> int:
        """The parameters that must travel: no step waits to learn which of them have gradients."""
        self.refresh()
        parameters = (entry.parameter for entry in self.replica.entries)
        return mask_of([p.requires_grad or p.grad is not None for p in parameters])

    def needs_buckets(self) -> int | None:
        """The parameters to make them for, if some have been added, unfrozen or converted."""
        trainable = self.trainable()
        if self.planned is not self.replica.entries:
            return trainable
        travelling = self.reducer.plan.mask
        return trainable | travelling if trainable & ~travelling else None

    def make_buckets(self, travelling: int, make_weights: MakeWeights) -> None:
        self.reducer.plan.mask, self.planned = travelling, self.replica.entries
        self.reducer.make_buckets()
        self.weights = make_weights(self.reducer)

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        self.refresh()
        local, showed = self.weights.take_off(), self._shows_shared
        self._shows_shared = True
        self.replica.voters.weights_changed()
        try:
            yield
        finally:
            self._shows_shared = showed
            if local and not self.is_flushed:
                self.refresh()
                self.weights.put_back(local)
                self.replica.voters.weights_changed()


def _warn_if_unflushed(schedules: list[Deferred[Any]]) -> None:
    if session.active is None or session.active.engine.fault() or exits.is_failing():
        return
    # Not all know their members: a rank may have taken no step.
    sets = [own.replica.voters.given for own in schedules if own.is_outstanding]
    if shared := [ranks for own in sets if len(ranks := own.ranks or []) > 1]:
        _log.warn_once(_UNFLUSHED, session.Members.of(min(shared), session.active.rank))


def abandon_all() -> None:
    for schedule in list(_all):
        schedule.abandon()


def _at_shutdown() -> None:
    try:
        _warn_if_unflushed(list(_all))
    finally:
        abandon_all()


lifecycle.before_shutdown.append(_at_shutdown)


def _on_all_ranks(label: str) -> Iterator[tuple[Deferred[Any], bool]]:
    """Those that every rank still has, and whether any rank has a verdict of theirs outstanding."""
    if not _global:
        return
    alive = {str(number): own for number, held in _global.items() if (own := held())}
    is_busy = {number: own.is_outstanding for number, own in alive.items()}
    reports = share(*resolve(global_process_set), label, is_busy)
    for number, schedule in alive.items():
        if None not in (answers := [report.content.get(number) for report in reports]):
            yield schedule, any(answers)


def attach_all() -> None:
    """In a new session, while all ranks are at one point, so that no first step has to wait."""
    for schedule, _ in _on_all_ranks("the restart of the schedules"):
        schedule.attach(has_work=False)


def flush_all() -> None:
    """Before a broadcast, after which no rank may have a verdict to apply that another has not."""
    for schedule, is_busy in _on_all_ranks("the flush before a broadcast"):
        if is_busy:
            schedule.flush(compares=False)
