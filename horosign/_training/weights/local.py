"""The shared weights under local steps, which a rank's own weights wander away from."""

from collections.abc import Mapping, Sequence

import torch

from horosign import _torch
from horosign._training.reducers.base import Move
from horosign._training.weights.base import SharedWeights
from horosign.optim._base import OptimizerBase
from horosign.optim._parameters import Entry

Momenta = Mapping[torch.Tensor, torch.Tensor]  # Of the outer step, by parameter.


class LocalWeights(SharedWeights):
    """From one flush to the next. The shared weights start as the model's."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, entries: Sequence[Entry], momenta: Momenta | None
    ) -> None:
        """`momenta` is None for an outer step without any. Parameters that it lacks start at 0."""
        super().__init__()
        self._optimizer, self.entries = optimizer, entries
        self._own: list[torch.Tensor] | None = None  # While the model shows the shared weights.
        self.momenta: dict[torch.Tensor, torch.Tensor] = {}
        for entry in entries:
            if entry.parameter.layout is not torch.strided:
                raise ValueError(
                    f"parameter '{entry.name}' is {entry.parameter.layout}, which hs.Local cannot "
                    "exchange; make it dense, or freeze it"
                )
            entry.require(takes_signs=False)
            self._copies[entry] = entry.empty(entry.wide).copy_(self.exact(entry))
            if momenta is not None:
                known = momenta.get(entry.parameter)
                self.momenta[entry.parameter] = (
                    entry.conformed(known, entry.wide, "the outer momentum")
                    if known is not None and known.shape == entry.shape
                    else entry.empty(entry.wide).zero_()
                )

    def master(self, entry: Entry) -> torch.Tensor | None:
        if entry.dtype.itemsize == 2 and isinstance(self._optimizer, OptimizerBase):
            return entry.master_in(self._optimizer.state[entry.parameter])
        return None

    def exact(self, entry: Entry) -> torch.Tensor:
        if self.master(entry) is None:
            return super().exact(entry)
        return entry.exact_in(self._optimizer.state[entry.parameter])

    def common(self, entry: Entry) -> torch.Tensor:
        return self._copies.get(entry, entry.weight)

    def _show_shared(self) -> None:
        for entry in self.entries:
            entry.weight.data.copy_(self.shared(entry))
        _torch.mark_changed([entry.parameter for entry in self.entries])

    def go_back(self) -> None:
        """Drop what this rank has that the others have not."""
        self._show_shared()
        for entry in self.entries:
            if (master := self.master(entry)) is not None:
                master.copy_(self.shared(entry))

    def take_off(self) -> Move | None:
        if self._own is not None:
            return None
        self._own = [entry.weight.detach().clone() for entry in self.entries]
        self._show_shared()
        return Move((), (), 0)

    def put_back(self, placed: Move | None = None) -> None:
        """An edit of the shared weights moves this rank's own as far."""
        if self._own is None:
            return
        for entry, own in zip(self.entries, self._own, strict=True):
            weight, shared = entry.weight.data, self.shared(entry)
            edited = weight != shared.to(entry.dtype)
            moved = torch.where(edited, weight + (own - shared), own)
            torch.where(edited, weight, shared, out=shared)
            weight.copy_(moved)
        self._own = None
        _torch.mark_changed([entry.parameter for entry in self.entries])
