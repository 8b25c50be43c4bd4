"""Moving weights along bits, some time after the state was committed."""

from typing import Any

import numpy as np
import torch

from horosign import _kernels
from horosign._training.reducers.base import Move
from horosign._training.reducers.voting import Voting
from horosign._training.weights.base import SharedWeights
from horosign.optim._bucket import Bucket, step_factors, writing
from horosign.optim._parameters import Entry, select


def _factors(bucket: Bucket, move: Move | None) -> list[tuple[float, float]]:
    """Each parameter's lr and decay. Those of 0 and 1 leave it alone."""
    if move is None:
        return [(0.0, 1.0)] * len(bucket.entries)
    by_group, moved = step_factors(move.groups), set(select(bucket.entries, move.mask))
    return [by_group[entry.group] if entry in moved else (0.0, 1.0) for entry in bucket.entries]


class SignWeights(SharedWeights):
    def __init__(self, vote: Voting[Any]) -> None:
        super().__init__(vote.buckets)
        self._replica, self._rule = vote.replica, vote.rule
        self._buckets: list[Bucket] = [signs.bucket for signs in vote.buckets]
        self._tracks = [bucket.table(_kernels.TRACK) for bucket in self._buckets]

    def shared(self, entry: Entry) -> torch.Tensor:
        if entry.dtype.itemsize == 2:
            return entry.master_in(self._rule.state[entry.parameter])
        return super().shared(entry)

    def exact(self, entry: Entry) -> torch.Tensor:
        return self.shared(entry) if entry.dtype.itemsize == 2 else super().exact(entry)

    def advance(self, verdict: Move | None, local: Move | None) -> None:
        for place, bucket in enumerate(self._buckets):
            if self.placed or local or (verdict and bucket.mask & verdict.mask):
                with self._replica.session.timed("apply", bucket.name):
                    self._advance(place, bucket, (self.placed, verdict, local))
        # The ballot is cast anew before this step is taken off.
        self.placed = local and local._replace(values=[bits.clone() for bits in local.values])

    def _advance(self, place: int, bucket: Bucket, moves: tuple[Move | None, ...]) -> None:
        """In one pass."""
        placed, verdict, local = moves
        bits = [move and move.values[place].to(bucket.device) for move in moves]
        planes = [(0, 0) if own is None else _kernels.planes(own) for own in bits]
        kernels, stream = _kernels.kernels(bucket.device), _kernels.stream(bucket.device)
        if placed or local:
            tracks, flags = self._tracks[place], self.edits.tensors[place]
            tracks["shared"] = [self.shared(entry).data_ptr() for entry in bucket.entries]
            for number, move in enumerate(moves):
                tracks["moves"][:, number] = _factors(bucket, move)
            # With no local step placed the copy is out of date, and to differ from it is no edit.
            flags = flags if placed else torch.empty_like(flags)
            with writing(bucket.entries) as tracks["weight"]:
                table = _kernels.table(tracks, bucket.dtype)
                kernels.advance(table, planes, flags.data_ptr(), stream)
        elif verdict:
            entries, slots = select(bucket.entries, verdict.mask), bucket.table(_kernels.SLOT)
            slots["lr"], slots["decay"] = np.transpose(_factors(bucket, verdict))
            slots = slots[bucket.places(entries)]
            if bucket.dtype.itemsize == 2:
                slots["master"] = [self.shared(entry).data_ptr() for entry in entries]
            with writing(entries) as slots["weight"]:
                kernels.commit(_kernels.table(slots, bucket.dtype), planes[1], stream)
