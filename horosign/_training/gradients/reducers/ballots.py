"""One bucket's ballot on its way to a verdict, with its share of the tally's carry."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from horosign._collectives import options, requests
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Label, Pending
from horosign._training.common.replica import Options
from horosign._training.common.voters import Voters
from horosign._training.gradients.reducers.voting import Signs
from horosign.optim._bucket import Bucket
from horosign.optim._parameters import Entry
from horosign.optim._spans import SplitBucket


class Carry(NamedTuple):
    """A parameter's planes of the tally's carry, as csrc/kernels/types.h lays them out."""

    planes: torch.Tensor
    order: Sequence[int]  # Of the parameter's dimensions in memory, which its bits follow.

    def ordered_as(self, entry: Entry) -> torch.Tensor:
        if list(self.order) == entry.order or len(self.order) != len(entry.order):
            return self.planes
        bits = np.unpackbits(self.planes.contiguous().numpy().view(np.uint8), 1, bitorder="little")
        for plane in bits[:, : entry.numel]:
            old = plane.reshape([entry.shape[dim] for dim in self.order])
            plane[:] = old.transpose([self.order.index(dim) for dim in entry.order]).flatten()
        return torch.from_numpy(np.packbits(bits, 1, bitorder="little").view(np.int64))


Carries = Mapping[torch.Tensor, Carry]  # By parameter.


class Ballots(Signs):
    def __init__(
        self, bucket: Bucket, given: Options, voters: Voters, label: Label, carries: Carries | None
    ) -> None:
        """`carries` is None for a rule without a carry. Parameters that it lacks start at 0."""
        super().__init__(bucket)
        self._name, self._voters = label, voters
        count, words, has_carry = voters.count, bucket.words, carries is not None
        self._device = resolve(voters.members)[0].device_for(bucket.device)
        self._sharded = options.is_sharded(given.exchange, words, count, given.abstain, has_carry)
        planes = options.verdict_planes(count, given.abstain, has_carry)
        self._verdict = torch.zeros(planes, words, dtype=torch.int64, device=self._device)
        # What the last cast read, if that was during backward.
        self.fingerprint: tuple[list[object], list[torch.Tensor]] | None = None

        # The words that this rank tallies.
        own = resolve(voters.senders)[1].position if voters.sends else 0
        each, extra = divmod(words, count)
        first, last = (place * each + min(place, extra) for place in (own, own + 1))
        self._shard = slice(first, last) if self._sharded else slice(0, words)
        self._carry: tuple[torch.Tensor, torch.Tensor] | None = None  # The present and the next.
        if carries is not None:
            self.set_carries(carries)

    def set_carries(self, carries: Carries) -> None:
        if not self._voters.sends:
            return
        voters = self._voters.count
        zero = [-(voters // 2 >> plane & 1) for plane in range((voters - 1).bit_length())]
        whole = torch.tensor(zero, dtype=torch.int64, device="cpu").view(-1, 1)
        whole = whole.repeat(1, self.bucket.words)
        for place, entry in enumerate(self.entries):
            part, known = whole[:, self.bucket.words_of(place)], carries.get(entry.parameter)
            if known is not None and known.planes.shape == part.shape:
                part.copy_(known.ordered_as(entry))
        own = whole[:, self._shard].contiguous().to(self._device, copy=True)
        self._carry = own, own.clone()

    def gather_carries(self) -> Carries:
        """Every member calls it."""
        if self._carry is None:
            return {}
        whole = self._carry[0].cpu()
        if self._sharded:
            name = Label(f"the carry of {self._name.text}")
            whole = requests.allgather([whole.t()], name, self._voters.senders).wait()[0][0].t()
        parts = (whole[:, self.bucket.words_of(place)] for place in range(len(self.entries)))
        return {
            e.parameter: Carry(part.clone(), e.order)
            for e, part in zip(self.entries, parts, strict=True)
        }

    def send(self) -> None:
        if isinstance(self.bucket, SplitBucket):
            self.bucket.assemble(self._voters.gather(self.bucket.own_words, self._name))
        self.pending = self._voters.exchange(self._start, self._name, lambda: self._verdict)

    def _start(self, senders: ProcessSet) -> Pending:
        ballot = self.bucket.ballot.to(self._device)
        return requests.exchange(
            ballot, self._verdict, self._name, senders, sharded=self._sharded, carry=self._carry
        )

    @property
    def verdict(self) -> torch.Tensor:
        return self._verdict.to(self.bucket.device)

    def commit_carry(self, used: int) -> None:
        """Adopt the carry that the last tally left, for the `used` parameters."""
        if self._carry is None:
            return
        old, new = self._carry
        if self.mask & ~used:
            for place, entry in enumerate(self.entries):
                if not used >> entry.index & 1:
                    words, first = self.bucket.words_of(place), self._shard.start
                    own = slice(max(words.start - first, 0), max(words.stop - first, 0))
                    new[:, own] = old[:, own]
        self._carry = new, old
