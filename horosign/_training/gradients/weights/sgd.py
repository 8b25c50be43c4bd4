"""Moving weights by SGD, on gradients that arrive some time after their step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.sgd import sgd

from horosign import _torch
from horosign._training.gradients.reducers.average import Averaging
from horosign._training.gradients.reducers.base import Move
from horosign._training.gradients.weights.base import SharedWeights
from horosign.optim._parameters import Entry, select

_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_WAYS = ("foreach", "fused")


class SgdWeights(SharedWeights):
    """A move has a dict by entry for each bucket: of gradients, or once placed of the steps."""

    def __init__(self, reducer: Averaging) -> None:
        super().__init__(reducer.buckets)
        self._optimizer = reducer.replica.optimizer
        self._buckets = [bucket.entries for bucket in reducer.buckets]

    @torch.no_grad()
    def advance(self, verdict: Move | None, local: Move | None) -> None:
        for place, steps in enumerate(self.placed.values if self.placed else ()):
            edited = [self._adopt(entry, steps.get(entry)) for entry in self._buckets[place]]
            self.edits.tensors[place].bitwise_or_(torch.stack(edited))
        self.placed = None
        if verdict:
            self._apply(verdict)
        if local:
            steps = [
                {e: self._step(e, e.weight, own[e], local) for e in select(own, local.mask)}
                for own in local.values or [{} for _ in self._buckets]
            ]
            self.put_back(local._replace(values=steps))

    @torch.no_grad()
    def put_back(self, placed: Move) -> None:
        for entries, steps in zip(self._buckets, placed.values, strict=True):
            for entry in entries:
                self.shared(entry).copy_(entry.weight)
                if entry in steps:
                    entry.weight.add_(steps[entry])
        self.placed = placed

    def unedited(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        for place, steps in enumerate(self.placed.values if self.placed else ()):
            for entry in self._buckets[place]:
                yield entry, self._with_step(entry, steps.get(entry))

    @torch.no_grad()
    def moved(self, entry: Entry, values: torch.Tensor, verdict: Move) -> torch.Tensor:
        mean = next((means[entry] for means in verdict.values if entry in means), None)
        return values if mean is None else values + self._step(entry, values, mean, verdict)

    def _with_step(self, entry: Entry, step: torch.Tensor | None) -> torch.Tensor:
        return self.shared(entry) if step is None else self.shared(entry) + step

    def _adopt(self, entry: Entry, step: torch.Tensor | None) -> torch.Tensor:
        """Take `step` off a weight, but for elements that were edited. Says if there were any."""
        weight, shared = entry.weight, self.shared(entry)
        differs = weight != self._with_step(entry, step)
        weight.copy_(torch.where(differs, weight, shared, out=shared))
        return differs.any()

    def _apply(self, verdict: Move) -> None:
        means = {entry: mean for bucket in verdict.values for entry, mean in bucket.items()}
        state_of = self._optimizer.state
        for number, group in enumerate(verdict.groups):
            if not (entries := [entry for entry in means if entry.group == number]):
                continue
            parameters = [entry.parameter for entry in entries]
            states: list[Any] = [state_of[p] if group["momentum"] else {} for p in parameters]
            buffers = [state.get("momentum_buffer") for state in states]
            options: dict[str, Any] = {key: group.get(key) for key in _OPTIONS + _WAYS}
            gradients = [_torch.sharded_like(entry.parameter, means[entry]) for entry in entries]
            sgd(parameters, gradients, buffers, **options)
            for state, buffer in zip(states, buffers, strict=True):
                state["momentum_buffer"] = buffer

    def _step(
        self, entry: Entry, parameter: torch.Tensor, gradient: torch.Tensor | None, move: Move
    ) -> torch.Tensor:
        """What SGD would add to these values of the weight, were `gradient` the average."""
        group = move.groups[entry.group]
        direction = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        if group["maximize"]:
            direction = -direction
        if group["weight_decay"]:
            direction = direction + group["weight_decay"] * parameter
        if momentum := group["momentum"]:
            old = self._optimizer.state[entry.parameter].get("momentum_buffer")
            old = None if old is None else _torch.local(old)
            new = (
                direction if old is None else momentum * old + (1 - group["dampening"]) * direction
            )
            direction = direction + momentum * new if group["nesterov"] else new
        return (direction * -float(group["lr"])).to(entry.dtype)
