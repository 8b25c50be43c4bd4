"""A wrapped optimizer's parts, and where in its `step()` the schedule gets its turn."""

import functools
import weakref
from collections.abc import Callable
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
        self.refresh()
        loaded = weakref.WeakMethod(self._loaded)
        self.optimizer.register_load_state_dict_post_hook(lambda _: (call := loaded()) and call())

    def refresh(self) -> None:
        self.replica.refresh()
        self.hooks.follow(self.replica.entries)

    def restart(self) -> None:
        """Start the count of passes again."""
        self.hooks.restart()
        self.schedule.restart()

    def _loaded(self) -> None:
        self.restart()
        self.reducer.loaded()

    def synchronize(self) -> None:
        try:
            if self.replica.is_member:
                self.schedule.synchronize()
        finally:
            self.hooks.restart()

    def step(self, closure: Callable[[], Any] | None, scaling: Scaling | None) -> Any:
        optimizer, schedule, is_member = self.optimizer, self.schedule, self.replica.is_member
        schedule.check_step(scaling)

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
                    return optimizer.step() if closure is None else optimizer.step(closure)
            elif is_inside:
                return _torch.step_if(optimizer, closure, may_update)
            if closure is not None:
                return optimizer.step(closure_and_exchange)
            return optimizer.step() if may_update() else None
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            vars(optimizer).pop("_stand_in", None)
            _torch.note_step(optimizer)
            self.restart()
            self.hooks.follow(self.replica.entries)
            if session.active is not None:
                session.active.totals["steps"] += 1
