"""Showing the shared weights in the model for a while."""

import torch

from horosign import _torch
from horosign._outer.shared import Shared
from horosign._training.reducers.base import Move
from horosign._training.weights.base import SharedWeights


class LocalWeights(SharedWeights):
    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self._shared = shared
        self._own: list[torch.Tensor] | None = None  # While the model shows the shared weights.

    def take_off(self) -> Move | None:
        if self._own is not None:
            return None
        self._own = [entry.weight.detach().clone() for entry in self._shared.entries]
        self._shared.show()
        return Move((), (), 0)

    def put_back(self, placed: Move | None = None) -> None:
        """An edit of the shared weights moves this rank's own as far."""
        if self._own is None:
            return
        for (entry, shared), own in zip(self._shared.weights.items(), self._own, strict=True):
            weight = entry.weight.data
            edited = weight != shared.to(entry.dtype)
            moved = torch.where(edited, weight + (own - shared), own)
            torch.where(edited, weight, shared, out=shared)
            weight.copy_(moved)
        self._own = None
        _torch.mark_changed([entry.parameter for entry in self._shared.entries])
