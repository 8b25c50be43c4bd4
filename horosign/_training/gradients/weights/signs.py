"""Moving weights along bits, some time after the state was committed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from horosign import _kernels
from horosign._training.gradients.reducers.base import Move
from horosign._training.gradients.reducers.voting import Voting
from horosign._training.gradients.weights.base import SharedWeights
from horosign.optim._bucket import Bucket, step_factors, writing
from horosign.optim._parameters import Entry, select


def _factors(entries: Sequence[Entry], move: Move | None) -> list[tuple[float, float]]:
    """Each parameter's lr and decay. Those of 0 and 1 leave it alone."""
    if move is None:
        return [(0.0, 1.0)] * len(entries)
    by_group, moved = step_factors(move.groups), set(select(entries, move.mask))
    return [by_group[entry.group] if entry in moved else (0.0, 1.0) for entry in entries]


class SignWeights(SharedWeights):
    def __init__(self, vote: Voting[Any]) -> None:
        super().__init__(vote.buckets)
        self._session, self._rule = vote.peers.session, vote.rule
        self._buckets: list[Bucket] = [signs.bucket for signs in vote.buckets]
        self._tracks = [bucket.table(_kernels.TRACK) for bucket in self._buckets]
        self._rows = {
            entry: (place, row)
            for place, bucket in enumerate(self._buckets)
            for row, entry in enumerate(bucket.entries)
        }

    def shared(self, entry: Entry) -> torch.Tensor:
        if entry.dtype.itemsize == 2:
            return entry.master_in(self._rule.state[entry.parameter])
        return super().shared(entry)

    def exact(self, entry: Entry) -> torch.Tensor:
        return self.shared(entry) if entry.dtype.itemsize == 2 else super().exact(entry)

    def unedited(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        if (placed := self.placed) is not None:
            yield from ((e, self.moved(e, self.shared(e), placed)) for e in self.entries)

    def moved(self, entry: Entry, values: torch.Tensor, verdict: Move) -> torch.Tensor:
        """The kernel that moves the weights does it, on copies, so that both round alike."""
        place, row = self._rows[entry]
        track = self._tracks[place][row : row + 1].copy()
        shared, weight = (entry.empty(dtype).copy_(values) for dtype in (entry.wide, entry.dtype))
        track["shared"], track["weight"] = shared.data_ptr(), weight.data_ptr()
        self._launch(place, [entry], track, (None, None, verdict), edits=None)
        return weight

    def advance(self, verdict: Move | None, local: Move | None) -> None:
        for place, bucket in enumerate(self._buckets):
            if self.placed or local or (verdict and bucket.mask & verdict.mask):
                with self._session.timed("apply", bucket.name):
                    self._advance(place, bucket, (self.placed, verdict, local))
        # The ballot is cast anew before this step is taken off.
        self.placed = local and local._replace(values=[bits.clone() for bits in local.values])

    def _advance(self, place: int, bucket: Bucket, moves: tuple[Move | None, ...]) -> None:
        """In one pass."""
        placed, verdict, local = moves
        if placed or local:
            tracks = self._tracks[place]
            tracks["shared"] = [self.shared(entry).data_ptr() for entry in bucket.entries]
            # With no local step placed the copy is out of date, and to differ from it is no edit.
            edits = self.edits.tensors[place] if placed else None
            with writing(bucket.entries) as tracks["weight"]:
                self._launch(place, bucket.entries, tracks, moves, edits)
        elif verdict:
            entries, slots = select(bucket.entries, verdict.mask), bucket.table(_kernels.SLOT)
            slots["lr"], slots["decay"] = np.transpose(_factors(bucket.entries, verdict))
            slots = slots[bucket.places(entries)]
            if bucket.dtype.itemsize == 2:
                slots["master"] = [self.shared(entry).data_ptr() for entry in entries]
            bits = verdict.values[place].to(bucket.device)
            kernels, stream = _kernels.kernels(bucket.device), _kernels.stream(bucket.device)
            with writing(entries) as slots["weight"]:
                kernels.commit(_kernels.table(slots, bucket.dtype), _kernels.planes(bits), stream)

    def _launch(
        self,
        place: int,
        entries: Sequence[Entry],
        tracks: npt.NDArray[np.void],
        moves: tuple[Move | None, ...],
        edits: torch.Tensor | None,
    ) -> None:
        """Make the `moves` on the `tracks` of some `entries` of a bucket, and flag any `edits`."""
        dtype, device = self._buckets[place].dtype, self._buckets[place].device
        bits = [move.values[place].to(device) if move and move.mask else None for move in moves]
        planes = [(0, 0) if own is None else _kernels.planes(own) for own in bits]
        for number, move in enumerate(moves):
            tracks["moves"][:, number] = _factors(entries, move)
        flags = torch.empty_like(self.edits.tensors[place]) if edits is None else edits
        table, stream = _kernels.table(tracks, dtype), _kernels.stream(device)
        _kernels.kernels(device).advance(table, planes, flags.data_ptr(), stream)
