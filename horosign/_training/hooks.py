"""Which gradients a backward has finished, which bucket is complete, and when a pass has ended."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from horosign import _log, _torch
from horosign._job import session
from horosign._training.barrier import Barrier
from horosign._training.schedules.base import Schedule
from horosign.optim._parameters import Entry

# Those that the running backward has reached.
_reached: weakref.WeakSet[GradientHooks] = weakref.WeakSet()


def _end_pass() -> None:
    # Every rank visits the process sets in one order, so that sets which overlap cannot deadlock.
    reached = sorted(_reached, key=GradientHooks.order)
    _reached.clear()
    due: dict[Barrier, list[int]] = {}
    for hooks in reached:
        hooks.passes += 1
        if hooks.schedule.pass_ended() and hooks.is_due:
            replica = hooks.schedule.replica
            due.setdefault(replica.barrier, []).append(replica.number)
    for barrier, numbers in due.items():
        barrier.after_pass(numbers)


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


class _Compiled:
    was_seen = was_told = False


class GradientHooks:
    def __init__(self, schedule: Schedule[Any]) -> None:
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
        self._held: list[int] = []
        self._compiled = _Compiled()
        self._owns = schedule.replica.ledger.owns
        weakref.finalize(self, _remove, self._handles)

    def order(self) -> tuple[int | None, int]:
        replica = self.schedule.replica
        return replica.process_set.process_set_id, replica.number

    def _implementations(self) -> list[int]:
        """A swap of tensors changes these, and takes the hooks along."""
        return list(map(_torch.implementation, self._parameters))

    def follow(self) -> None:
        """Catch up with parameters that were added, removed or swapped, and take charge of them."""
        replica, hooks = self.schedule.replica, weakref.ref(self)
        replica.ledger.claim()
        is_same = replica.entries is self._followed and self._held == self._implementations()
        if is_same and replica.parameters.has_members_of(replica.groups):
            return
        replica.refresh()
        self._followed, self._parameters = replica.entries, [e.parameter for e in replica.entries]
        self._held, compiled = self._implementations(), self._compiled

        is_compiling = torch.compiler.is_compiling

        def hook(parameter: torch.Tensor) -> None:
            if is_compiling():  # No code of ours can run when such a backward ends.
                compiled.was_seen = True
            elif (alive := hooks()) is not None:
                alive._on_gradient(id(parameter))

        _remove(self._handles)
        for parameter in self._parameters:
            is_float = parameter.is_floating_point() or parameter.is_complex()
            if is_float and parameter.is_leaf and not parameter.is_inference():
                self._handles.append(_torch.hook_gradient(parameter, hook))

    def restart(self) -> None:
        """Start the count of passes again."""
        self.passes = 0
        _reached.discard(self)  # It is still there if a backward has raised.
        if self._compiled.was_seen and not self._compiled.was_told:
            self._compiled.was_told = True
            _log.say(
                "under compiled autograd gradients travel in step(), not during backward; to clip "
                "their mean, call optimizer.synchronize() first"
            )

    def _on_gradient(self, key: int) -> None:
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
        replica = self.schedule.replica
        if session.active is None or replica.process_set._members is None or replica.is_alone:
            self.is_due = False
            return
        _torch.after_backward(_end_pass)
        if self in _reached:
            return
        self.schedule.attach()
        _reached.add(self)
        self.is_due = self.passes + 1 >= self.passes_per_step and not self.holds_back
        self._awaited.clear()
        for place, bucket in enumerate(self.schedule.early_buckets() if self.is_due else ()):
            self._awaited |= dict.fromkeys(bucket.keys, (place, set(bucket.keys)))
