"""A wrapped optimizer's parts, and where in its `step()` the schedule gets its turn."""

import weakref
from typing import Any

from horosign import _torch
from horosign._errors import NonFiniteError
from horosign._job import session
from horosign._torch import Scaling
from horosign._training.gradients.host_mean import HostMean
from horosign._training.gradients.reducers.base import Reducer
from horosign._training.hooks import GradientHooks
from horosign._training.mistakes import warn_of_stock_classes
from horosign._training.schedules.base import Schedule
from horosign.optim._base import Alone, SignOptimizerBase


class _Skipped(Exception):
    """Leaves the wrapped optimizer's step from inside its closure, with the loss."""


class Driver:
    def __init__(
        self, schedule: Schedule, reducer: Reducer[Any] | None, host_mean: HostMean | None
    ) -> None:
        """The `reducer` is the schedule's, or under `Local` the warm-up's. A swarm has none."""
        self.schedule, self.reducer, self.replica = schedule, reducer, schedule.replica
        self._host_mean = host_mean  # It comes first, where a host's ranks must act as one.
        self._schedules = [schedule] if host_mean is None else [host_mean, schedule]
        self.hooks = GradientHooks(self._schedules[0])
        self.is_adopted = False  # Whether one of horosign's classes for a framework drives it.
        replica, self.optimizer = self.replica, self.replica.optimizer
        self._alone = Alone(replica.parameters, replica.skips, replica.options.abstain)
        self.has_overflowed = False  # In the last step, by the judgement of a GradScaler.
        self.hooks.follow()
        loaded = weakref.WeakMethod(self._loaded)
        _torch.after_load(self.optimizer, lambda: (call := loaded()) and call())

    def reset_passes(self) -> None:
        self.hooks.reset_passes()
        for schedule in self._schedules:
            schedule.reset_passes()

    def _loaded(self) -> None:
        self.reset_passes()
        self.replica.has_loaded = True
        if self.reducer is not None:
            self.reducer.loaded()

    @_torch.never_compiled
    def gradients_cleared(self) -> None:
        self.reset_passes()
        self.hooks.follow()
        for schedule in self._schedules:
            schedule.replica.ownership.clear_results()

    def synchronize(self) -> None:
        try:
            if self.replica.is_member:
                for schedule in self._schedules:
                    schedule.synchronize()
        finally:
            self.hooks.reset_passes()

    def step(self, args: list[Any], kwargs: dict[str, Any], scaling: Scaling | None) -> Any:
        """The arguments are for the wrapped optimizer's own `step`."""
        self.schedule.check_step(scaling)
        self.has_overflowed = False
        try:
            try:
                loss = self._update(args, kwargs, scaling)
            except _Skipped as skipped:
                loss = skipped.args[0]
            except NonFiniteError:  # A loop that goes on after it has still taken its turn.
                self._after_step()
                raise
            self._after_step()
            self.has_overflowed = scaling is not None and scaling.has_overflowed
            return loss
        finally:
            self._count_step()
            vars(self.optimizer).pop("_stand_in", None)
            _torch.note_step(self.optimizer)
            self.reset_passes()
            self.hooks.follow()
            if session.active is not None:
                session.active.totals["steps"] += 1

    def _after_step(self) -> None:
        if self.replica.is_member:
            self.schedule.after_step()
            if not self.replica.meter.counts["steps"]:
                warn_of_stock_classes(
                    self.replica.entries, self.replica.peers.members, self.is_adopted
                )

    def _count_step(self) -> None:
        counts, skips = self.replica.meter.counts, self.replica.skips
        counts["steps"] += 1
        counts["skipped_steps"] += skips.has_skipped or self.has_overflowed
        skips.has_skipped = False

    def _step_alone(self, optimizer: SignOptimizerBase) -> None:
        voters = self.replica.voters
        if self.schedule.steps_alone:  # Other voters take other steps, and know nothing of this.
            self._alone.step(optimizer, voters.blame, voters.own_audience)
        elif voters.is_sharded:  # On an average, of which only one shard may be spoilt.
            self._alone.step(optimizer, voters.blame, voters.audience)
        else:
            self._alone.step(optimizer)

    def _update(self, args: list[Any], kwargs: dict[str, Any], scaling: Scaling | None) -> Any:
        optimizer, schedule, is_member = self.optimizer, self.schedule, self.replica.is_member
        holder: Any
        holder, key = (args, 0) if args and callable(args[0]) else (kwargs, "closure")
        closure = args[0] if holder is args else kwargs.get("closure")

        def may_update() -> bool:
            if is_member:
                schedule.attach()
                if self._host_mean is not None:
                    self._host_mean.complete(scaling)
                return schedule.step(scaling)
            return scaling is None or scaling.allows_step()

        def closure_and_exchange() -> Any:
            assert closure is not None
            loss = closure()
            if not may_update():
                raise _Skipped(loss)
            return loss

        is_inside = is_member and schedule.moves_weights
        if isinstance(optimizer, SignOptimizerBase):

            def stand_in() -> None:
                if not is_inside or may_update():
                    self._step_alone(optimizer)

            optimizer._stand_in = stand_in
            if is_inside:
                return optimizer.step(*args, **kwargs)
        elif is_inside:
            return _torch.step_if(optimizer, closure, may_update)
        if closure is not None:
            holder[key] = closure_and_exchange
        return optimizer.step(*args, **kwargs) if closure is not None or may_update() else None
