"""What the schedules share whose steps do not wait for their own verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from horosign._job import session
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share
from horosign._torch import Scaling
from horosign._training.reducers.base import Reducer
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Async, Delayed
from horosign._training.weights.base import MakeWeights, SharedWeights
from horosign.optim._parameters import Entry, mask_of

_Reducer = TypeVar("_Reducer", bound=Reducer[Any])

# Those over all ranks, by number. One that is gone leaves its key, so that the ranks agree on
# whether there are any, whatever their garbage collectors have done.
_global: dict[int, weakref.ref[Deferred[Any]]] = {}


class Deferred(Schedule[_Reducer]):
    def __init__(self, reducer: _Reducer, weights: MakeWeights, choice: Delayed | Async) -> None:
        super().__init__(reducer)
        self._make_weights, self._name = weights, type(choice).__name__
        self._shows_shared = False
        self.forget()
        settings = {key: n and float(n) for key, n in dataclasses.asdict(choice).items()}
        self.replica.description |= {"the schedule": self._name, **settings}
        if self.replica.options.process_set is global_process_set:
            _global[self.replica.number] = weakref.ref(self)

    def forget(self) -> None:
        """Drop all that is outstanding. Only the weights as they are count."""
        self.is_flushed = True  # This rank has sent nothing since the last flush.
        self.planned: list[Entry] | None = None
        self.weights = SharedWeights()

    @property
    def is_outstanding(self) -> bool:
        return not self.is_flushed and self.replica.session is session.active

    def check_step(self, scaling: Scaling | None) -> None:
        if scaling is not None:
            raise ValueError(
                f"a GradScaler needs all ranks to agree on a step before it is taken, which "
                f"hs.{self._name} does not wait for; use bfloat16, which needs no scaler, or leave "
                "out the schedule"
            )
        if self._shows_shared:
            raise ValueError("step() was called inside shared_weights(); leave that block first")

    def refresh(self) -> None:
        for entry in () if self.is_flushed else self.planned or ():
            if not entry.still_fits():
                raise ValueError(
                    f"'{entry.name}' has changed its dtype, device or shape while a verdict on it "
                    "is outstanding; call optimizer.flush() before converting the model"
                )
        self.replica.refresh()

    def needs_buckets(self) -> int | None:
        """The parameters that must travel, if some have been added, unfrozen or converted.

        Those are all the trainable ones: no step waits to learn which of them have gradients.
        """
        self.refresh()
        parameters = (entry.parameter for entry in self.replica.entries)
        trainable = mask_of([p.requires_grad or p.grad is not None for p in parameters])
        if self.planned is not self.replica.entries:
            return trainable
        travelling = self.reducer.plan.mask
        return trainable | travelling if trainable & ~travelling else None

    def make_buckets(self, travelling: int) -> None:
        self.reducer.plan.mask, self.planned = travelling, self.replica.entries
        self.reducer.make_buckets()
        self.weights = self._make_weights(self.reducer)

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        self.refresh()
        local, showed = self.weights.take_off(), self._shows_shared
        self._shows_shared = True
        try:
            yield
        finally:
            self._shows_shared = showed
            if local and not self.is_flushed:
                self.refresh()
                self.weights.put_back(local)


def flush_all() -> None:
    """Before a broadcast, after which no rank may have a verdict to apply that another has not."""
    if not _global:
        return
    alive = {str(number): own for number, held in _global.items() if (own := held())}
    is_busy = {number: own.is_outstanding for number, own in alive.items()}
    reports = share(*resolve(global_process_set), "the flush before a broadcast", is_busy)
    for number, schedule in alive.items():
        answers = [report.content.get(number) for report in reports]
        if None not in answers and any(answers):
            schedule.flush(compares=False)
