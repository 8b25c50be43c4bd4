"""Which gradients a backward has finished, which bucket is complete, and when a pass has ended."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from horosign import _torch
from horosign._job import session
from horosign._training import backward, clipping
from horosign._training.common.barrier import Barrier
from horosign._training.schedules.base import Schedule
from horosign.optim._parameters import Entry

_alive: weakref.WeakSet[GradientHooks] = weakref.WeakSet()
# Those that the running backward has reached.
_reached: weakref.WeakSet[GradientHooks] = weakref.WeakSet()


class _Passes:
    has_reached = False  # Whether the last backward has reached any optimizer.
    # Whom an empty pass is for: those that the last pass has reached, or that were wrapped since.
    expected: Sequence[weakref.ref[GradientHooks]] = ()
    are_new = False
    is_any_held = False  # As the last pass has left them. Without one, clipping compiles whole.


def _before_backward() -> None:
    _Passes.has_reached = False
    for hooks in list(_alive):
        hooks.rehook()


def _after_backward(loss: object) -> None:
    if compiled := [hooks for hooks in _alive if hooks.take_compiled_pass()]:
        _end_unhooked_pass(compiled)
    elif not _Passes.has_reached and (expected := _expected()) and backward.is_stand_in(loss):
        _pass_empty(expected)


def _expected() -> list[GradientHooks]:
    found = [hooks for reference in _Passes.expected if (hooks := reference()) is not None]
    return [own for own in found if own.averages]


def _pass_empty(expected: Sequence[GradientHooks]) -> None:
    _Passes.has_reached = True
    if any(hooks.holds_back and hooks not in expected for hooks in _alive):
        return  # The pass is that optimizer's, and ends with no reduction.
    _end_unhooked_pass(expected)


@_torch.never_compiled
def _end_unhooked_pass(reached: Sequence[GradientHooks]) -> None:
    _Passes.has_reached = True
    for hooks in reached:
        hooks.begin_pass()
    _end_pass()


def after_training_loss() -> None:
    """For a framework, which knows that the last backward was a pass, whatever its loss."""
    if not _Passes.has_reached:
        _pass_empty(_expected())


def _end_pass() -> None:
    # Every rank visits the process sets in one order, so that sets which overlap cannot deadlock.
    reached = sorted(_reached, key=GradientHooks.order)
    _reached.clear()
    if reached:
        _Passes.expected, _Passes.are_new = list(map(weakref.ref, reached)), False
    for hooks in reached:
        hooks.passes += 1
        hooks.schedule.pass_ended(hooks.is_due)
    _Passes.is_any_held = any(hooks.is_held for hooks in _alive)
    _reduce(reached)


def _before_clipping(parameters: Sequence[torch.Tensor]) -> None:
    if _Passes.is_any_held:
        _reduce_held(parameters)


@_torch.never_compiled
def _reduce_held(parameters: Sequence[torch.Tensor]) -> None:
    """A pass that was held back proves to be the last, unless the script is inside no_sync()."""
    held = [own for own in _alive if own.is_held and own.owns_any_of(parameters)]
    for hooks in held:
        hooks.is_due = not hooks.holds_back
        hooks.schedule.before_own_edit()
    _reduce(sorted(held, key=GradientHooks.order))


def _reduce(ordered: Sequence[GradientHooks]) -> None:
    due: dict[Barrier, list[int]] = {}
    for hooks in ordered:
        if hooks.schedule.averages_in_backward and hooks.is_due:
            replica = hooks.schedule.replica
            due.setdefault(replica.barrier, []).append(replica.peers.number)
    for barrier, numbers in due.items():
        barrier.after_pass(numbers)


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


class _Compiled:
    has_run = False


class GradientHooks:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.passes_per_step = 1
        self.holds_back = False  # Inside no_sync().
        self.passes = 0
        self.is_due = False  # Whether the running pass is one whose gradients are sent.
        self._backward_id = -1
        self._followed: Sequence[Entry] = ()
        # By a parameter's id: the place of its bucket, and the ids that the pass still owes that.
        self._awaited: dict[int, tuple[int, set[int]]] = {}
        self._handles: list[Any] = []
        self._parameters: list[torch.Tensor] = []
        # A swap of tensors exchanges these too. Addresses would not do, as they are used again.
        self._attributes: list[dict[str, Any]] = []
        self._compiled = _Compiled()
        self._owns = schedule.replica.ownership.owns
        weakref.finalize(self, _remove, self._handles)
        _alive.add(self)
        _Passes.expected = [*(_Passes.expected if _Passes.are_new else ()), weakref.ref(self)]
        _Passes.are_new = True
        backward.watch(_before_backward, _after_backward)
        if schedule.averages_in_backward:
            clipping.watch(_before_clipping)

    @property
    def averages(self) -> bool:
        """Only then has it a result to deliver when a pass ends."""
        return self.schedule.averages_in_backward and self.is_in_job

    def take_compiled_pass(self) -> bool:
        """Whether compiled autograd has just made a pass that must end with a result."""
        has_run, self._compiled.has_run = self._compiled.has_run, False
        return has_run and self.averages and bool(self.schedule.replica.ownership.owned())

    @property
    def is_held(self) -> bool:
        """Whether its gradients still wait for a reduction that a later pass would start."""
        return self.passes > 0 and not self.is_due and self.averages

    def owns_any_of(self, parameters: Sequence[torch.Tensor]) -> bool:
        return any(map(self._owns, map(id, parameters)))

    @property
    def is_in_job(self) -> bool:
        replica = self.schedule.replica
        is_member = session.active is not None and replica.peers.process_set._members is not None
        return is_member and not replica.is_alone

    def order(self) -> tuple[int | None, int]:
        replica = self.schedule.replica
        return replica.peers.process_set.process_set_id, replica.peers.number

    def _has_hooks(self) -> bool:
        """A swap of tensors takes them along."""
        return all(map(operator.is_, map(vars, self._parameters), self._attributes))

    def rehook(self) -> None:
        """Before a backward: hook the parameters that were swapped or have got their shape."""
        if self.schedule.replica.parameters.has_materialised:
            self.follow()
        elif not self._has_hooks():
            self._hook()

    def follow(self) -> None:
        """Catch up with parameters that were added, removed or swapped, and take charge of them."""
        replica = self.schedule.replica
        replica.ownership.claim()
        is_same = replica.entries is self._followed and self._has_hooks()
        if is_same and replica.parameters.has_members_of(replica.groups):
            return
        replica.refresh()
        self._followed, self._parameters = replica.entries, [e.parameter for e in replica.entries]
        self._hook()

    def _hook(self) -> None:
        self._attributes = list(map(vars, self._parameters))
        hooks, compiled = weakref.ref(self), self._compiled
        is_compiling = torch.compiler.is_compiling

        def hook(parameter: torch.Tensor) -> None:
            if is_compiling():  # No other code of ours can run inside such a backward.
                compiled.has_run = True
            elif (alive := hooks()) is not None:
                alive._on_gradient(id(parameter))

        _remove(self._handles)
        for parameter in self._parameters:
            is_float = parameter.is_floating_point() or parameter.is_complex()
            if is_float and parameter.is_leaf and not parameter.is_inference():
                self._handles.append(_torch.hook_gradient(parameter, hook))

    def reset_passes(self) -> None:
        self.passes, self._compiled.has_run = 0, False
        _reached.discard(self)  # It is still there if a backward has raised.

    def _on_gradient(self, key: int) -> None:
        _Passes.has_reached = True
        if not self._owns(key):
            return
        if (backward_id := _torch.backward_id()) != self._backward_id:
            self._backward_id = backward_id
            self._enter_backward()
        if self.is_due and key in self._awaited:
            place, owed = self._awaited[key]
            owed.discard(key)
            if not owed:
                self.schedule.bucket_ready(place)

    def _enter_backward(self) -> None:
        if not self.is_in_job:
            self.is_due = False
            return
        _torch.after_backward(_end_pass)
        if self not in _reached:
            self.begin_pass()

    def begin_pass(self) -> None:
        self.schedule.attach()
        _reached.add(self)
        self.is_due = self.passes + 1 >= self.passes_per_step and not self.holds_back
        self._awaited.clear()
        for place, keys in enumerate(self.schedule.early_buckets() if self.is_due else ()):
            self._awaited |= dict.fromkeys(keys, (place, set(keys)))
