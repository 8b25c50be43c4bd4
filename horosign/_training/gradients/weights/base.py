"""What a schedule asks of the shared weights. This class itself serves before the first step."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from horosign._kernels import Readout
from horosign._training.gradients.reducers.base import Move, Transfer
from horosign.optim._parameters import Entry

# A local step that moves nothing. While it is placed, the shared copy is kept and edits show.
STILL = Move((), [], 0)


class Edits(Readout):
    """For each bucket, flags on the entries that were edited while they held a local step."""

    def __init__(self, buckets: Sequence[Transfer]) -> None:
        self._entries = [entry for bucket in buckets for entry in bucket.entries]
        shapes = ((len(bucket.entries), bucket.entries[0].device) for bucket in buckets)
        super().__init__(*(torch.zeros(n, dtype=torch.int32, device=on) for n, on in shapes))

    @property
    def mask(self) -> int:
        """As of the last read."""
        flagged = itertools.compress(self._entries, itertools.chain(*self.values))
        return sum(1 << entry.index for entry in flagged)

    def take(self) -> int:
        mask, self.values = self.mask, []
        for flags in self.tensors:
            flags.zero_()
        return mask


class SharedWeights:
    def __init__(self, buckets: Sequence[Transfer] = ()) -> None:
        self.edits = Edits(buckets)
        self.placed: Move | None = None  # The local step that is in the model.
        self._copies: dict[Entry, torch.Tensor] = {}
        self.entries: Sequence[Entry] = [entry for bucket in buckets for entry in bucket.entries]
        self._planned = set(self.entries)

    def advance(self, verdict: Move | None, local: Move | None) -> None:
        """Take the local step off and adopt edits, apply `verdict`, then place `local`."""

    def take_off(self) -> Move | None:
        placed = self.placed
        self.advance(None, None)
        return placed

    def put_back(self, placed: Move) -> None:
        self.advance(None, placed)

    def unedited(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """While a local step is placed: each weight as that step left it, made one at a time."""
        return iter(())

    def moved(self, entry: Entry, values: torch.Tensor, verdict: Move) -> torch.Tensor:
        """What `verdict` would make of `values` as that weight. It changes nothing."""
        return values

    def shared(self, entry: Entry) -> torch.Tensor:
        """Where the weight that all ranks have in common is kept while a local step is placed."""
        if entry not in self._copies:
            self._copies[entry] = entry.empty(entry.dtype).zero_()
        return self._copies[entry]

    def common(self, entry: Entry) -> torch.Tensor:
        """Any parameter's weight without the local step."""
        is_off = self.placed is not None and entry in self._planned
        return self.shared(entry).to(entry.dtype) if is_off else entry.weight

    def exact(self, entry: Entry) -> torch.Tensor:
        """With no local step placed: the weight, or its master if it has one."""
        return entry.weight.detach()


MakeWeights = Callable[[Any], SharedWeights]  # From the reducer whose moves they take.
