"""What voting and averaging share: gradient hooks, the count of passes, and the shape of a step."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from horosign import _log, _torch
from horosign._collectives.compression import Compressor
from horosign._collectives.options import OP_NAMES, Exchange, MajorityVote
from horosign._errors import HorosignError
from horosign._job import session as _session
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.reports import digest
from horosign._job.session import Members, Pending, Session
from horosign._torch import Scaling
from horosign._training import checks
from horosign._training.plan import Grouping, Plan
from horosign._training.team import Team
from horosign.optim._base import Alone, SignOptimizerBase
from horosign.optim._nonfinite import Policy, Skips
from horosign.optim._parameters import Entry, Parameters


@dataclass(frozen=True)
class Options:
    op: int
    process_set: ProcessSet
    compression: Compressor
    predivide: float
    grouping: Grouping
    sparse_as_dense: bool
    exchange: Exchange
    abstain: bool
    overlap: bool
    on_nonfinite: Policy


class Parcel:
    """A bucket on its way to the other ranks."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.mask = sum(1 << entry.index for entry in entries)
        self.awaited: set[int] = set()  # The parameters that this pass has yet to reach, by id.
        self.pending: Pending | None = None

    def arrive(self) -> Any:
        """Wait for the exchange, if one was started."""
        if (pending := self.pending) is None:
            return None
        try:
            return pending.wait()
        finally:
            if pending.ended:
                self.pending = None


_Parcel = TypeVar("_Parcel", bound=Parcel)

# The drivers that the running backward has reached.
_reached: weakref.WeakSet[Driver[Any]] = weakref.WeakSet()


def _end_pass() -> None:
    # Every rank visits the process sets in one order, so that sets which overlap cannot deadlock.
    drivers = sorted(_reached, key=lambda d: (d.options.process_set.process_set_id, d.number))
    _reached.clear()
    due: dict[Team, list[Any]] = {}
    for driver in drivers:
        if driver.end_pass():
            due.setdefault(driver.team, []).append(driver)
    for team, averagers in due.items():
        team.after_pass(averagers)


def _remove_hooks(hooks: dict[torch.Tensor, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


class _Skipped(Exception):
    """Leaves the wrapped optimizer's step from inside its closure, with the loss."""


class Driver(abc.ABC, Generic[_Parcel]):
    session: Session
    members: Members

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        options: Options,
        comparisons: checks.Checks,
    ) -> None:
        self.optimizer, self.options, self.checks = optimizer, options, comparisons
        self.parameters = Parameters(names)
        self.skips = Skips(options.on_nonfinite)
        self.overlap = options.overlap
        self.passes_per_step = 1
        self.holds_back = False  # Inside no_sync().
        self.skips_synchronize = False
        self.plan = Plan(options.grouping)
        self.parcels: list[_Parcel] = []
        self.meetings = 0  # Of step() or synchronize(); the same on every member.

        self._alone = Alone(self.parameters, self.skips, options.abstain)
        self._parcel_of: dict[int, _Parcel] = {}
        self._planned_entries: list[Entry] = []
        self._described_entries: list[Entry] | None = None
        self._passes = 0
        self._is_due = False
        self._backward_id = -1
        self._epoch: object = None
        self._hooks: dict[torch.Tensor, Any] = {}
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.refresh()

        self.team = Team.of(options.process_set)
        self.number = next(self.team.numbers)
        loaded = weakref.WeakMethod(self.loaded)
        optimizer.register_load_state_dict_post_hook(lambda _: (call := loaded()) and call())

    @abc.abstractmethod
    def mode(self) -> str:
        """What it does, in words for the log."""

    @abc.abstractmethod
    def send_early(self, parcel: _Parcel) -> None:
        """Start a bucket whose gradients backward has just finished."""

    @abc.abstractmethod
    def before_step(self, scaling: Scaling | None) -> bool:
        """Do what must precede the wrapped optimizer's step, and say whether that is to run."""

    def sign_step(self, optimizer: SignOptimizerBase, scaling: Scaling | None) -> None:
        """The work of an hs.optim optimizer's step, between its hooks."""
        self._alone.step(optimizer)

    def synchronize(self) -> None:
        self.restart()

    def flush(self, *, compares: bool = True) -> None:
        """Apply what a schedule has outstanding; then, if `compares`, check the replicas."""

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def loaded(self) -> None:
        self.restart()

    def shared_state(self) -> dict[str, Any]:
        """What belongs to the job and is in no state_dict(). All members call it."""
        return {}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """After load_state_dict()."""

    def gradients_cleared(self) -> None:
        self.restart()

    def description(self) -> dict[str, object]:
        """What the ranks must have in common, besides the parameters."""
        return {
            "the optimizer": type(self.optimizer).__name__,
            "op": OP_NAMES[self.options.op],
            "on_nonfinite": self.options.on_nonfinite,
        }

    @property
    def is_member(self) -> bool:
        """Outside its process set, an optimizer steps on its own gradients."""
        process_set = self.options.process_set
        return process_set.process_set_id is None or process_set._members is not None

    def attach(self) -> None:
        """Find the session, and start afresh if it is new or a join has ended."""
        session, self.members = resolve(self.options.process_set)
        if session.epoch is self._epoch:
            return
        if self._epoch is None:
            _log.say(f"{type(self.optimizer).__name__} {self.mode()}", self.members)
            checks.warn_of_ddp(self.parameters.entries, self.members)
        elif session is self.session:
            for parcel in self.parcels:
                with contextlib.suppress(HorosignError):  # The join has refused or finished it.
                    parcel.arrive()
        is_new = self._epoch is None or session is not self.session
        self.session, self._epoch = session, session.epoch
        if "setup_bytes_sent" not in session.totals:
            session.totals["setup_bytes_sent"] = session.engine.stats()["bytes_sent"]
        self.start_afresh(is_new)

    def start_afresh(self, in_new_session: bool) -> None:
        self.plan, self.meetings = Plan(self.options.grouping), 0
        self.checks.forget()
        self.use_parcels([])

    def use_parcels(self, parcels: list[_Parcel]) -> None:
        self.parcels, self._planned_entries = parcels, self.parameters.entries
        self._parcel_of = {id(e.parameter): parcel for parcel in parcels for e in parcel.entries}

    @property
    def parcels_are_outdated(self) -> bool:
        return bool(self.parcels) and self._planned_entries is not self.parameters.entries

    def refresh(self) -> None:
        """Catch up with the optimizer's parameters."""
        self.parameters.refresh(self.optimizer.param_groups)
        entries = self.parameters.entries
        if entries is self._described_entries:
            return
        self._described_entries = entries
        description, votes = self.description(), self.options.op == MajorityVote
        description["the number of parameters"] = len(entries)
        for entry in entries:
            description[f"parameter '{entry.name}'"] = entry.describe(with_layout=votes)
        description["the buckets' layout"] = digest(self._layout(entries))
        self.checks.describe("model", description)
        self._add_hooks(entry.parameter for entry in entries)

    def _layout(self, entries: Sequence[Entry]) -> object:
        plan = Plan(self.options.grouping)
        plan.admit((1 << len(entries)) - 1)
        return [[(e.index, e.group) for e in bucket] for bucket in plan.buckets(entries)]

    def _add_hooks(self, parameters: Iterable[torch.Tensor]) -> None:
        driver = weakref.ref(self)

        def hook(parameter: torch.Tensor) -> None:
            if (alive := driver()) is not None:
                alive._on_gradient(parameter)

        for parameter in parameters:
            if parameter in self._hooks or not parameter.is_floating_point():
                continue
            # A frozen parameter takes no hook, but keeps one for when it is unfrozen.
            was_trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(was_trainable)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if (backward_id := _torch.backward_id()) != self._backward_id:
            self._backward_id = backward_id
            self._enter_backward()
        if self._is_due and (parcel := self._parcel_of.get(id(parameter))) is not None:
            parcel.awaited.discard(id(parameter))
            if not parcel.awaited and parcel.pending is None and self.overlap:
                self.send_early(parcel)

    def _enter_backward(self) -> None:
        if _session.active is None or self.options.process_set._members is None:
            self._is_due = False
            return
        _torch.after_backward(_end_pass)
        if self in _reached:
            return
        self.attach()
        _reached.add(self)
        self._is_due = self._passes + 1 >= self.passes_per_step and not self.holds_back
        for parcel in self.parcels if self._is_due and self.overlap else ():
            parcel.awaited = {id(entry.parameter) for entry in parcel.entries}

    def end_pass(self) -> bool:
        """Count the pass that has just ended, and say whether it calls for a round."""
        self._passes += 1
        return self._is_due

    def restart(self) -> None:
        """Start the count of passes again."""
        self._passes = 0
        _reached.discard(self)  # It is still there if a backward has raised.

    def describe_step(self) -> None:
        """Bring the digests up to date for the meeting of a step."""
        self.refresh()
        self.checks.describe("options", checks.describe_options(self.optimizer.param_groups))
        is_time = self.meetings % checks.CHECKSUM_EVERY == 0 and self.members.size > 1
        self.checks.describe(
            "weights", checks.describe_weights(self.parameters.entries) if is_time else None
        )

    def stop_overlap(self, why: str) -> None:
        if self.overlap:
            self.overlap = False
            _log.say(
                f"{type(self.optimizer).__name__} no longer sends during backward, because {why}; "
                "results are the same, and overlap=False chooses this from the start",
                self.members,
            )

    def step(self, closure: Callable[[], Any] | None, scaling: Scaling | None) -> Any:
        optimizer = self.optimizer

        def may_step() -> bool:
            if self.is_member:
                self.attach()
                return self.before_step(scaling)
            if scaling is not None:
                scaling.unscale()
            return scaling is None or not scaling.overflowed()

        def closure_and_exchange() -> Any:
            assert closure is not None
            loss = closure()
            if not may_step():
                raise _Skipped(loss)
            return loss

        if isinstance(optimizer, SignOptimizerBase):
            sign_step = self.sign_step if self.is_member else lambda own, _: self._alone.step(own)
            optimizer._stand_in = lambda: sign_step(optimizer, scaling)
        try:
            if closure is not None:
                return optimizer.step(closure_and_exchange)
            return optimizer.step() if may_step() else None
        except _Skipped as skipped:
            return skipped.args[0]
        finally:
            vars(optimizer).pop("_stand_in", None)
            _torch.note_step(optimizer)
            self.restart()
            if _session.active is not None:
                _session.active.totals["steps"] += 1
