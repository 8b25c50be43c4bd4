"""Serving other ranks' turns while the model holds weights that a script has swapped in.

Such weights are no steps of this rank's, so it must not send their distance. And the script's copy
of the trained weights misses the outer steps, which are therefore kept until that copy is back.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from horosign import _torch
from horosign._outer.parts import Part
from horosign._outer.shared import Shared
from horosign.optim._parameters import Entry

_SAMPLE_ELEMENTS = 256


class Swap:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        # The last tensor is usually the output layer's, which every step moves.
        self._watched = next((entry for entry in reversed(shared.entries) if entry.numel), None)
        self._owed: dict[Entry, torch.Tensor] = {}
        self.remember()

    def _sample(self) -> torch.Tensor:
        if self._watched is None:
            return torch.empty(0)
        weight = self._watched.weight.detach().permute(self._watched.order)
        return weight.reshape(-1)[:_SAMPLE_ELEMENTS]

    def remember(self) -> None:
        """While the model holds the trained weights."""
        self._seen = self._sample().clone()

    def _lasts(self) -> bool:
        return 2 * int((self._sample() != self._seen).count_nonzero()) > len(self._seen)

    def review(self) -> bool:
        """Says whether the model holds other weights. If not, a swap has ended."""
        if not (lasts := self._lasts()):
            self.end()
        return lasts

    def end(self) -> None:
        """Give the trained weights the outer steps that they have missed."""
        if not self._owed:
            return
        for entry, owed in self._owed.items():
            entry.weight.data.copy_(self._shared.own(entry).add_(owed))
        _torch.mark_changed([entry.parameter for entry in self._owed])
        self._owed = {}
        self.remember()

    @contextlib.contextmanager
    def around_outer_steps(self, parts: Iterable[Part]) -> Iterator[None]:
        shared = self._shared
        if not self._lasts():
            yield
            self.remember()
            return
        entries = {entry for part in parts for entry in part.entries}
        held = [
            own for e in entries for own in (e.weight.data, shared.master(e)) if own is not None
        ]
        copies = [tensor.clone() for tensor in held]
        before = {entry: shared.own(entry).to(entry.wide, copy=True) for entry in entries}
        yield
        for entry, start in before.items():
            self._owed[entry] = self._owed.get(entry, 0) + (shared.own(entry) - start)
        _torch.copy_all(held, copies)
