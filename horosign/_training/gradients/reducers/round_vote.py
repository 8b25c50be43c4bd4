"""A vote whose buckets share one ballot, since a round takes or discards a step as a whole."""

import itertools
from collections.abc import Sequence

import torch

from horosign._job.process_sets import resolve
from horosign._job.session import CPU
from horosign._training.gradients.reducers.voting import Signs, Voting
from horosign.optim._bucket import Bucket
from horosign.optim._parameters import Entry


class RoundVote(Voting[Signs]):
    ballot: torch.Tensor

    def engine_device(self) -> torch.device:
        devices = (entry.device for entry in self.replica.entries if entry.device != CPU)
        return resolve(self.peers.process_set)[0].device_for(next(devices, CPU))

    def _make_bucket(self, number: int, entries: Sequence[Entry]) -> Signs:
        return Signs(Bucket(entries, self.rule, abstain=True))

    def make_buckets(self) -> None:
        super().make_buckets()
        starts = [0, *itertools.accumulate(signs.bucket.words for signs in self.buckets)]
        self._parts = list(itertools.starmap(slice, itertools.pairwise(starts)))
        self.ballot = torch.zeros(2, starts[-1], dtype=torch.int64, device=self.engine_device())
        for signs, part in zip(self.buckets, self.split(self.ballot), strict=True):
            if signs.bucket.device == part.device:
                signs.bucket.ballot = signs.bucket.marked = part

    def split(self, bits: torch.Tensor) -> list[torch.Tensor]:
        """Each bucket's part of a ballot or verdict."""
        return [bits[:, part] for part in self._parts]

    def seal(self, used: int) -> torch.Tensor:
        """The ballot of the last casts, which abstains on all but the `used` parameters."""
        for signs, part in zip(self.buckets, self.split(self.ballot), strict=True):
            bucket = signs.bucket
            # Without a gradient its momentum stays as it is, and would vote the same way for ever.
            for place, entry in enumerate(bucket.entries if bucket.mask & ~used else ()):
                if not used >> entry.index & 1:
                    bucket.ballot[:, bucket.words_of(place)] = 0
            if bucket.device != part.device:
                part.copy_(bucket.ballot)
        numel = sum(signs.bucket.numel for signs in self.buckets)
        self.peers.session.count_fp32_allreduce(self.peers.members, numel)
        return self.ballot
