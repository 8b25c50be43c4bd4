"""What the drivers of both schedules add to a synchronous one."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from horosign import _session
from horosign._distributed.driver import Driver, Options
from horosign._distributed.schedules import Schedule
from horosign._meetings import encode, meet, read_notes
from horosign._process_sets import global_process_set, resolve
from horosign._session import Kind, Own, Pending
from horosign._torch import Scaling
from horosign.optim._roster import mask_of

# The drivers over all ranks, by number. One that is gone leaves its key, so that the ranks agree on
# whether there are any, whatever their garbage collectors have done.
_global: dict[int, weakref.ref[Scheduled]] = {}


class Scheduled(Driver[Any]):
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
        return super().step(closure, None)

    def trainable(self) -> int:
        """The parameters that travel. No step waits to learn which of them have gradients."""
        parameters = (entry.parameter for entry in self.roster.entries)
        return mask_of([p.requires_grad or p.grad is not None for p in parameters])

    def post(self, name: Own, content: object, *, quiet: bool = False) -> Pending:
        """Start a meeting, without waiting for the other members."""
        note = encode(content)

        def setup(operation: Any) -> None:
            operation.set_note(note)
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
