"""The mean of how far each rank has gone from the shared weights, a part of the model at a time."""

import contextlib
import functools
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from horosign import _kernels
from horosign._collectives import requests
from horosign._collectives.options import MAX_RANKS_TO_GATHER_DISTANCES
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Members, Own, Pending
from horosign._kernels import WORD_BITS
from horosign._training.chain import Awaited
from horosign._training.replica import Replica
from horosign._training.weights.local import LocalWeights
from horosign.optim._bucket import writing
from horosign.optim._parameters import Entry


def _name(replica: Replica, number: int) -> Own:
    return Own(f"distances {number} of optimizer {replica.number}", counted=True)


def _reals(entry: Entry) -> int:
    return entry.numel * (1 + entry.dtype.is_complex)


class Strand:
    """The parameters of one dtype and device, end to end, each in a whole number of words."""

    def __init__(self, entries: Sequence[Entry], name: Own) -> None:
        self.entries, self.name = entries, name
        self.dtype, self.device = entries[0].dtype.to_real(), entries[0].device
        self.wide = entries[0].wide.to_real()
        words = (_kernels.words_for(_reals(entry)) for entry in entries)
        self.starts = [0, *itertools.accumulate(words)]
        self.remainders: dict[int, torch.Tensor] = {}  # Of this rank's shard, by the part's first.


class Part:
    """Some words of a strand, from their ballot to their outer step. A tensor may lie in many."""

    def __init__(
        self, replica: Replica, weights: LocalWeights, strand: Strand, words: range, whole: bool
    ) -> None:
        self._replica, self._weights, self._strand = replica, weights, strand
        self._words, self._whole = words, whole
        first = bisect_right(strand.starts, words.start) - 1
        last = bisect_left(strand.starts, words.stop) if words else first
        self.entries, starts = strand.entries[first:last], np.array(strand.starts[first:last], int)
        self._name = f"words {words.start} to {words.stop} of {strand.name.label}"
        self._skipped = np.maximum(words.start - starts, 0) * WORD_BITS  # Elements of each tensor.
        self._rows = np.zeros(len(starts), _kernels.STRETCH)
        self._rows["first_word"] = np.maximum(starts - words.start, 0)
        ends = np.minimum([_reals(e) for e in self.entries], (words.stop - starts) * WORD_BITS)
        self._rows["numel"] = ends - self._skipped

        self.flags = torch.zeros(len(starts), dtype=torch.int32, device=strand.device)
        width, dtype = (WORD_BITS, strand.wide) if whole else (_kernels.BLOCK_INT16S, torch.int16)
        self._ballot = torch.zeros(len(words), width, dtype=dtype, device=strand.device)
        self.is_in_own_weights = True  # What the ballot says.
        self._pending: Awaited | None = None

    @contextlib.contextmanager
    def _table(self, phase: str, with_momentum: bool) -> Iterator[tuple[int, int, int, int]]:
        """Made for each pass, since a step may give a weight or its master new memory."""
        weights, rows, strand = self._weights, self._rows, self._strand
        momenta = weights.momenta if with_momentum else {}
        with self._replica.session.timed(phase, self._name), writing(self.entries) as addresses:
            rows["weight"] = np.array(addresses, int) + self._skipped * strand.dtype.itemsize
            offsets = (self._skipped * strand.wide.itemsize).tolist()
            for field, tensors in (
                ("master", map(weights.master, self.entries)),
                ("shared", map(weights.shared, self.entries)),
                ("momentum", (momenta.get(entry.parameter) for entry in self.entries)),
            ):
                pairs = zip(tensors, offsets, strict=True)
                rows[field] = [0 if t is None else t.data_ptr() + offset for t, offset in pairs]
            yield _kernels.table(rows, strand.dtype)

    def measure(self) -> None:
        device, ballot, flags = self._strand.device, self._ballot.data_ptr(), self.flags.data_ptr()
        with self._table("pack", with_momentum=False) as table:
            kernels, stream = _kernels.kernels(device), _kernels.stream(device)
            kernels.measure(table, self._whole, ballot, flags, stream)

    def abstain(self) -> None:
        self._ballot.zero_()

    def _is_sharded(self) -> bool:
        """The two exchanges round differently, so the part's size has no say."""
        exchange, voters = self._replica.options.exchange, self._replica.voters.count
        is_large = exchange == "auto" and voters > MAX_RANKS_TO_GATHER_DISTANCES
        return bool(self._words) and not self._whole and (is_large or exchange == "sharded")

    def _remainder(self, senders: Members) -> torch.Tensor:
        replica, remainders, words = self._replica, self._strand.remainders, self._words
        if words.start not in remainders:
            own = len(words[senders.position :: senders.size])
            device = replica.session.device_for(self._strand.device)
            remainders[words.start] = torch.zeros(
                own * WORD_BITS, dtype=torch.bfloat16, device=device
            )
        return remainders[words.start]

    def send(self, step: int, flushes: bool) -> None:
        ballot, name, voters = self._ballot, self._strand.name, self._replica.voters
        rest = (
            self._remainder(resolve(voters.senders)[1])
            if voters.sends and self._is_sharded()
            else None
        )
        stacked = 1 if self._whole or self._is_sharded() else voters.count

        def start(senders: ProcessSet) -> Pending:
            return requests.mean(ballot, name, senders, step=step, flushes=flushes, remainder=rest)

        self._pending = voters.exchange(
            start, name, lambda: ballot.new_empty(stacked, *ballot.shape)
        )

    def wait(self) -> torch.Tensor:
        assert self._pending is not None
        ballots: torch.Tensor = self._pending.wait()
        return ballots

    def commit(self, lr: float, momentum: float) -> None:
        device = self._strand.device
        ballots = self.wait().to(device)
        own = self._ballot.data_ptr() if self.is_in_own_weights else 0
        given = ballots.data_ptr(), len(ballots), len(self._words), own
        with self._table("apply", with_momentum=momentum > 0) as table:
            kernels, stream = _kernels.kernels(device), _kernels.stream(device)
            kernels.outer_step(table, self._whole, *given, lr, momentum, stream)


class Distances:
    """Cuts every strand into `turns` parts that differ by a word at most."""

    def __init__(self, replica: Replica, weights: LocalWeights, turns: int, whole: bool) -> None:
        self._replica, self._weights, self._turns, self._whole = replica, weights, turns, whole
        kinds: dict[object, list[Entry]] = {}
        for entry in (entry for entry in weights.entries if entry.numel):
            kinds.setdefault((entry.device, entry.dtype), []).append(entry)
        self._strands = [Strand(own, _name(replica, n)) for n, own in enumerate(kinds.values())]
        self.numel = sum(map(_reals, weights.entries))

    def _words(self, strand: Strand, turn: int) -> range:
        total = strand.starts[-1]
        return range(turn * total // self._turns, (turn + 1) * total // self._turns)

    def busy_turns(self) -> list[int]:
        """Those with a word in them, which in a tiny model are not all."""
        if any(strand.starts[-1] >= self._turns for strand in self._strands):
            return list(range(self._turns))
        totals = {strand.starts[-1] for strand in self._strands}
        return sorted({((n + 1) * self._turns - 1) // all_ for all_ in totals for n in range(all_)})

    def measure(self, turn: int) -> list[Part]:
        parts = [
            Part(self._replica, self._weights, strand, self._words(strand, turn), self._whole)
            for strand in self._strands
        ]
        for part in parts:
            part.measure()
        return parts


def meet_in_flush(replica: Replica, step: int) -> None:
    """An empty ballot, which the ballot of a rank that has taken more steps does not match."""
    nothing = torch.empty(0, _kernels.BLOCK_INT16S, dtype=torch.int16, device="cpu")
    name, voters = _name(replica, 0), replica.voters
    start = functools.partial(requests.mean, nothing, name, step=step, flushes=True)
    voters.exchange(start, name, lambda: nothing.new_empty(voters.count, *nothing.shape)).wait()
