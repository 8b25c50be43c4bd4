"""What the drivers of both schedules add to a synchronous one."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from horosign._job import session as _session
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import encode, meet, read_notes
from horosign._job.session import Kind, Own, Pending
from horosign._torch import Scaling
from horosign._training.driver import Driver, Options
from horosign._training.schedules.choices import Schedule
from horosign.optim._parameters import Entry, mask_of

# The drivers over all ranks, by number. One that is gone leaves its key, so that the ranks agree on
# whether there are any, whatever their garbage collectors have done.
_global: dict[int, weakref.ref[Scheduled]] = {}


class Scheduled(Driver[Any]):
    _planned: tuple[list[Entry], int] | None = None  # The parameters, and which of them travel.
    _shows_shared = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        options: Options,
        schedule: Schedule,
    ) -> None:
        self._schedule = schedule
        self.is_flushed = True  # This rank has sent nothing since the last flush.
        # A ballot that has left during backward could not be recalled, were it to go stale.
        options = dataclasses.replace(options, overlap=False)
        super().__init__(optimizer, names, options)  # type: ignore[call-arg]
        if options.process_set is global_process_set:
            _global[self.number] = weakref.ref(self)

    def description(self) -> dict[str, object]:
        settings = dataclasses.asdict(self._schedule)
        return {
            **super().description(),
            "the schedule": type(self._schedule).__name__,
            **{name: value and float(value) for name, value in settings.items()},
        }

    def end_pass(self) -> bool:
        super().end_pass()
        return False

    def synchronize(self) -> None:
        self.restart()

    def step(self, closure: Callable[[], Any] | None, scaling: Scaling | None) -> Any:
        if scaling is not None:
            raise ValueError(
                f"a GradScaler needs all ranks to agree on a step before it is taken, which "
                f"hs.{type(self._schedule).__name__} does not wait for; use bfloat16, which needs "
                "no scaler, or leave out the schedule"
            )
        if self._shows_shared:
            raise ValueError("step() was called inside shared_weights(); leave that block first")
        return super().step(closure, None)

    def refresh(self) -> None:
        planned = self._planned[0] if self._planned and not self.is_flushed else ()
        for entry in planned:
            if not entry.still_fits():
                raise ValueError(
                    f"'{entry.name}' has changed its dtype, device or shape while a verdict on it "
                    "is outstanding; call optimizer.flush() before converting the model"
                )
        super().refresh()

    @abc.abstractmethod
    def lift_local_step(self) -> Callable[[], None]:
        """Take the local step off the weights, and return what puts it back."""

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        self.refresh()
        put_back, showed = self.lift_local_step(), self._shows_shared
        self._shows_shared = True
        try:
            yield
        finally:
            self._shows_shared = showed
            if not self.is_flushed:
                self.refresh()
                put_back()

    def trainable(self) -> int:
        """The parameters that travel. No step waits to learn which of them have gradients."""
        parameters = (entry.parameter for entry in self.parameters.entries)
        return mask_of([p.requires_grad or p.grad is not None for p in parameters])

    def post(self, name: Own, content: object, *, quiet: bool = False) -> Pending:
        """Start a meeting, without waiting for the other members."""
        note = encode(content)

        def setup(operation: Any) -> None:
            operation.set_report(note)
            if quiet:
                operation.set_quiet()

        return self.session.submit(Kind.BARRIER, self.members, name, setup=setup, finish=read_notes)


def flush_all() -> None:
    """Before a broadcast, after which no rank may have a verdict to apply that another has not."""
    if not _global:
        return
    drivers = {number: driver for number, held in _global.items() if (driver := held())}
    is_busy = {
        str(number): not driver.is_flushed and driver.session is _session.active
        for number, driver in drivers.items()
    }
    notes = meet(*resolve(global_process_set), "the flush before a broadcast", is_busy)
    for number, driver in drivers.items():
        answers = [note.content.get(str(number)) for note in notes]
        if None not in answers and any(answers):
            driver.flush(compares=False)
