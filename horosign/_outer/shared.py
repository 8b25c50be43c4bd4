"""The shared weights, which a rank's own weights wander away from."""

from collections.abc import Mapping, Sequence

import torch

from horosign import _torch
from horosign.optim._base import OptimizerBase
from horosign.optim._parameters import Entry

Momenta = Mapping[torch.Tensor, torch.Tensor]  # Of the outer step, by parameter.


class Shared:
    """They start as the model's."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, entries: Sequence[Entry], momenta: Momenta | None
    ) -> None:
        """`momenta` is None for an outer step without any. Parameters that it lacks start at 0."""
        self._optimizer, self.entries = optimizer, entries
        self.weights: dict[Entry, torch.Tensor] = {}
        self._hidden: list[torch.Tensor] | None = (
            None  # This rank's own, while the model has these.
        )
        self.momenta: dict[torch.Tensor, torch.Tensor] = {}
        for entry in entries:
            if entry.parameter.layout is not torch.strided:
                raise ValueError(
                    f"parameter '{entry.name}' is {entry.parameter.layout}, which hs.Local cannot "
                    "exchange; make it dense, or freeze it"
                )
            entry.require(takes_signs=False)
            self.weights[entry] = entry.empty(entry.wide).copy_(self.own(entry))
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

    def own(self, entry: Entry) -> torch.Tensor:
        """This rank's weight, or its master if it has one."""
        if self.master(entry) is None:
            return entry.weight.detach()
        return entry.exact_in(self._optimizer.state[entry.parameter])

    def overruled_masters(self) -> dict[Entry, torch.Tensor]:
        """Copies of those whose weights have been edited, and which `own` would overwrite."""
        return {
            entry: master.clone()
            for entry in self.entries
            if (master := self.master(entry)) is not None
            and not torch.equal(master.to(entry.dtype), entry.weight)
        }

    def _put_into_model(self) -> None:
        for entry, shared in self.weights.items():
            entry.weight.data.copy_(shared)
        _torch.mark_changed([entry.parameter for entry in self.entries])

    def show(self) -> bool:
        """Put them into the model until `hide`, and say whether they were not there already."""
        if self._hidden is not None:
            return False
        self._hidden = [entry.weight.detach().clone() for entry in self.entries]
        self._put_into_model()
        return True

    def hide(self) -> None:
        """Put this rank's own weights back. An edit of the shared ones moves those as far."""
        if self._hidden is None:
            return
        for (entry, shared), own in zip(self.weights.items(), self._hidden, strict=True):
            weight = entry.weight.data
            edited = weight != shared.to(entry.dtype)
            moved = torch.where(edited, weight + (own - shared), own)
            torch.where(edited, weight, shared, out=shared)
            weight.copy_(moved)
        self._hidden = None
        _torch.mark_changed([entry.parameter for entry in self.entries])

    @torch.no_grad()
    def roll_back(self) -> None:
        """Drop this rank's own steps, and make its optimizer's state finite."""
        self._put_into_model()
        for entry, shared in self.weights.items():
            if (master := self.master(entry)) is not None:
                master.copy_(shared)
        for state in self._optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    _torch.local(value).nan_to_num_(0, 0, 0)
