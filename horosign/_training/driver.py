"""A wrapped optimizer's parts, and where in its `step()` the schedule gets its turn."""

import functools
import weakref
from typing import Any

from horosign import _torch
from horosign._job import session
from horosign._torch import Scaling
from horosign._training.hooks import GradientHooks
from horosign._training.schedules.base import Schedule
from horosign.optim._base import Alone, SignOptimizerBase


class _Skipped(Exception):
    """Leaves the wrapped optimizer's step from inside its closure, with the loss."""


class Driver:
    def __init__(self, schedule: Schedule[Any]) -> None:
        self.schedule, self.reducer, self.replica = schedule, schedule.reducer, schedule.replica
        self.hooks = GradientHooks(schedule)
        replica, self.optimizer = self.replica, self.replica.optimizer
        self._alone = Alone(replica.parameters, replica.skips, replica.options.abstain)
        self.hooks.follow()
        loaded = weakref.WeakMethod(self._loaded)
        _torch.after_load(self.optimizer, lambda: (call := loaded()) and call())

    def restart(self) -> None:
        """Start the count of passes again."""
        self.hooks.restart()
        self.schedule.restart()

    def _loaded(self) -> None:
        self.restart()
        self.reducer.loaded()

    def gradients_cleared(self) -> None:
        self.restart()
        self.hooks.follow()
        self.replica.ledger.forget()

    def synchronize(self) -> None:
        try:
            if self.replica.is_member:
                self.schedule.synchronize()
        finally:
            self.hooks.restart()

    def step(self, args: list[Any], kwargs: dict[str, Any], scaling: Scaling | None) -> Any:
        """The arguments are for the wrapped optimizer's own `step`."""
        optimizer, schedule, is_member = self.optimizer, self.schedule, self.replica.is_member
        schedule.check_step(scaling)
        holder: Any
        holder, key = (args, 0) if args and callable(args[0]) else (kwargs, "closure")
        closure = args[0] if holder is args else kwargs.get("closure")

        def may_update() -> bool:
            if is_member:
                schedule.attach()
                return schedule.step(scaling)
            if scaling is not None:
                scaling.unscale()
            return scaling is None or not scaling.overflowed()

        def closure_and_exchange() -> Any:
            assert closure is not None
            loss = closure()
            if not may_update():
                raise _Skipped(loss)
            return loss

        is_inside = is_member and schedule.moves_weights
        try:
            if isinstance(optimizer, SignOptimizerBase):
                alone = functools.partial(self._alone.step, optimizer)
                optimizer._stand_in = may_update if is_inside else alone
                if is_inside:
                    return optimizer.step(*args, **kwargs)
            elif is_inside:
                return _torch.step_if(optimizer, closure, may_update)
            if closure is not None:
                holder[key] = closure_and_exchange
            return optimizer.step(*args, **kwargs) if closure is not None or may_update() else None
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            vars(optimizer).pop("_stand_in", None)
            _torch.note_step(optimizer)
            self.restart()
            self.hooks.follow()
            if session.active is not None:
                session.active.totals["steps"] += 1
