"""SGD on averaged gradients that arrive one step late."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.sgd import sgd

from horosign._job.reports import Note
from horosign._torch import Scaling
from horosign._training.averaging import Averaging
from horosign._training.delay import Delay, Flight
from horosign.optim._parameters import Entry, select

_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")

Gradients = dict[torch.Tensor, torch.Tensor | None]  # By parameter.


class DelayedSGD(Delay, Averaging):
    _entries: list[Entry]  # The planned ones.
    _copies: dict[int, torch.Tensor]  # The shared weights, by index.
    _averages: Gradients
    _local_steps: tuple[Flight | None, dict[Entry, torch.Tensor]] = None, {}
    _as_zeros = False
    _hidden: Gradients | None = None

    def mode(self) -> str:
        return f"{super().mode()}, and applies each average one step late"

    def step(self, closure: Callable[[], Any] | None, scaling: Scaling | None) -> Any:
        try:
            # As a closure, the work runs between the optimizer's step hooks.
            return super().step(closure or (lambda: None), scaling)
        finally:
            self._swap_gradients(self._hidden or {})
            self._hidden = None

    def before_step(self, scaling: Scaling | None) -> bool:
        if self.warms_up():
            self.skips_synchronize, skipped = False, self.skips_synchronize
            try:
                return super().before_step(scaling)
            finally:
                self.skips_synchronize = skipped
        self.delayed_step()
        self._hidden = self._hide_gradients()  # So SGD's own step has nothing left to do.
        return True

    @staticmethod
    def _swap_gradients(gradients: Gradients) -> Gradients:
        before = {parameter: parameter.grad for parameter in gradients}
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return before

    def _hide_gradients(self) -> Gradients:
        return self._swap_gradients({entry.parameter: None for entry in self._entries})

    def make_delayed_parcels(self) -> None:
        self._make_parcels()
        self._entries, self._copies = select(self.parameters.entries, self.plan.mask), {}

    def prepare(self, as_zeros: bool) -> str:
        self._as_zeros = as_zeros
        for entry in () if as_zeros else self._entries:
            gradient = entry.parameter.grad
            if gradient is not None and not gradient.to_dense().isfinite().all():
                return entry.name
        return ""

    def send(self, own: int) -> None:
        gradients = self._hide_gradients() if self._as_zeros or not own else {}
        try:
            for parcel in self.parcels:
                parcel.send(quiet=True)
        finally:
            self._swap_gradients(gradients)

    def receive(self, flight: Flight, notes: list[Note]) -> None:
        gradients = self._hide_gradients()
        try:
            for parcel in self.parcels:
                parcel.deliver(flight.agreed, {})
        finally:
            self._averages = self._swap_gradients(gradients)

    def _apply(self, flight: Flight) -> None:
        averages, self._averages = self._averages, {}
        entries = select(self._entries, flight.agreed)
        for number, group in enumerate(flight.groups):
            parameters = [entry.parameter for entry in entries if entry.group == number]
            states: list[dict[str, Any]] = [
                self.optimizer.state[p] if group["momentum"] else {} for p in parameters
            ]
            buffers = [state.get("momentum_buffer") for state in states]
            gradients: list[Any] = [averages[parameter] for parameter in parameters]
            options: dict[str, Any] = {
                key: group.get(key) for key in ("foreach", "fused", *_OPTIONS)
            }
            if parameters:
                sgd(parameters, gradients, buffers, **options)
            for state, buffer in zip(states, buffers, strict=True):
                state["momentum_buffer"] = buffer

    def _local_step(self, entry: Entry, group: dict[str, Any]) -> torch.Tensor:
        """What SGD would add to the weight, were this rank's gradient the average."""
        parameter, gradient = entry.parameter, entry.parameter.grad
        assert gradient is not None
        direction = torch.zeros_like(parameter) if self._as_zeros else gradient.to_dense()
        if group["maximize"]:
            direction = -direction
        if group["weight_decay"]:
            direction = direction + group["weight_decay"] * parameter
        if momentum := group["momentum"]:
            old = self.optimizer.state[parameter].get("momentum_buffer")
            new = (
                direction if old is None else momentum * old + (1 - group["dampening"]) * direction
            )
            direction = direction + momentum * new if group["nesterov"] else new
        return direction * -float(group["lr"])

    @torch.no_grad()
    def advance(self, placed: Flight | None, landed: Flight | None, local: Flight | None) -> int:
        edited = 0
        for entry in self._entries if placed else ():
            weight, shared = entry.parameter, self.shared(entry)
            step = self._local_steps[1].get(entry)
            differs = weight != (shared if step is None else shared + step)
            if differs.any():
                edited |= 1 << entry.index
                torch.where(differs, weight, shared, out=shared)
            weight.copy_(shared)
        if landed:
            self._apply(landed)
        if local and local is not self._local_steps[0]:
            entries = select(self._entries, local.own)
            self._local_steps = (
                local,
                {e: self._local_step(e, local.groups[e.group]) for e in entries},
            )
        for entry in self._entries if local else ():
            self.shared(entry).copy_(entry.parameter)
            if (step := self._local_steps[1].get(entry)) is not None:
                entry.parameter.add_(step)
        return edited

    def shared(self, entry: Entry) -> torch.Tensor:
        if entry.index not in self._copies:
            self._copies[entry.index] = entry.empty(entry.dtype)
        return self._copies[entry.index]
