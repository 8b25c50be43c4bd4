"""A model cut into parts, each of which is measured into a ballot and moved by a mean of such."""

import contextlib
import enum
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Sequence

import numpy as np
import torch

from horosign import _kernels
from horosign._kernels import WORD_BITS
from horosign._outer.shared import Shared
from horosign.optim._bucket import writing
from horosign.optim._parameters import Entry


class Code(enum.IntEnum):
    """How a ballot holds a block of 64 distances. The numbers are those of csrc/kernels/types.h."""

    COMPACT = 0  # The better of signs with a scale and the three largest, in 80 bits.
    WHOLE = 1
    FINE = 2  # Four bits an element, and a scale.


BLOCK_INT16S = {Code.COMPACT: 5, Code.FINE: 17}


def _reals(entry: Entry) -> int:
    return entry.numel * (1 + entry.dtype.is_complex)


class _Flat:
    """The parameters of one dtype and device, end to end, each in a whole number of blocks."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.dtype = entries[0].dtype.to_real() if entries else torch.float32
        self.device = entries[0].device if entries else torch.device("cpu")
        self.wide = torch.promote_types(self.dtype, torch.float32)
        blocks = (_kernels.words_for(_reals(entry)) for entry in entries)
        self.starts = [0, *itertools.accumulate(blocks)]


class Part:
    """Some blocks of one dtype and device, with their ballot. A tensor may lie in many parts."""

    def __init__(self, shared: Shared, flat: _Flat, blocks: range, code: Code) -> None:
        self._shared, self._flat, self.blocks, self.code = shared, flat, blocks, code
        self.device = flat.device
        first = bisect_right(flat.starts, blocks.start) - 1
        last = bisect_left(flat.starts, blocks.stop) if blocks else first
        self.entries, starts = flat.entries[first:last], np.array(flat.starts[first:last], int)
        self._skipped = np.maximum(blocks.start - starts, 0) * WORD_BITS  # Elements of each tensor.
        self._rows = np.zeros(len(starts), _kernels.STRETCH)
        self._rows["first_word"] = np.maximum(starts - blocks.start, 0)
        ends = np.minimum([_reals(e) for e in self.entries], (blocks.stop - starts) * WORD_BITS)
        self._rows["numel"] = ends - self._skipped

        self.flags = torch.zeros(len(starts), dtype=torch.int32, device=self.device)
        dtype = flat.wide if code is Code.WHOLE else torch.int16
        width = BLOCK_INT16S.get(code, WORD_BITS)
        # Until it is measured, and after `zero_()`, it says that nothing has moved.
        self.ballot = torch.zeros(len(blocks), width, dtype=dtype, device=self.device)
        self.is_in_own_weights = True  # What the ballot says.

    @contextlib.contextmanager
    def _table(self, with_momentum: bool = False) -> Iterator[tuple[int, int, int, int]]:
        """Made for each pass, since a step may give a weight or its master new memory."""
        shared, rows, flat = self._shared, self._rows, self._flat
        momenta = shared.momenta if with_momentum else {}
        with writing(self.entries) as addresses:
            rows["weight"] = np.array(addresses, int) + self._skipped * flat.dtype.itemsize
            offsets = (self._skipped * flat.wide.itemsize).tolist()
            for field, tensors in (
                ("master", map(shared.master, self.entries)),
                ("shared", map(shared.weights.get, self.entries)),
                ("momentum", (momenta.get(entry.parameter) for entry in self.entries)),
            ):
                pairs = zip(tensors, offsets, strict=True)
                rows[field] = [0 if t is None else t.data_ptr() + offset for t, offset in pairs]
            yield _kernels.table(rows, flat.dtype)

    def measure(self) -> None:
        """Write the distance from the shared weights into `ballot`, and flag what is not finite."""
        kernels, stream = _kernels.kernels(self.device), _kernels.stream(self.device)
        with self._table() as table:
            kernels.measure(table, self.code, self.ballot.data_ptr(), self.flags.data_ptr(), stream)

    def step(self, ballots: torch.Tensor, lr: float, momentum: float) -> None:
        """The outer step, by the mean of the stacked `ballots`."""
        self._move(ballots, lr, momentum, settles=False)

    def settle(self, ballots: torch.Tensor, spared: Container[Entry] = ()) -> None:
        """Put into the model the mean of the weights behind `ballots`, and change nothing else.

        This is the part's last use.
        """
        self._rows["numel"][[n for n, entry in enumerate(self.entries) if entry in spared]] = 0
        self._move(ballots, 1, 0, settles=True)

    def _move(self, ballots: torch.Tensor, lr: float, momentum: float, settles: bool) -> None:
        kernels, stream = _kernels.kernels(self.device), _kernels.stream(self.device)
        ballots = ballots.to(self.device)
        own = self.ballot.data_ptr() if self.is_in_own_weights else 0
        given = ballots.data_ptr(), len(ballots), len(self.blocks), own
        with self._table(with_momentum=momentum > 0) as table:
            kernels.outer_step(table, self.code, *given, lr, momentum, settles, stream)


class Parts:
    """Cuts the weights of each dtype and device into `turns` parts, which differ by a block."""

    def __init__(self, shared: Shared, turns: int) -> None:
        self._shared, self._turns = shared, turns
        kinds: dict[object, list[Entry]] = {}
        for entry in (entry for entry in shared.entries if entry.numel):
            kinds.setdefault((entry.device, entry.dtype), []).append(entry)
        # Even with no weights a turn has a part, so that it can be told whether it took place.
        self._flats = list(map(_Flat, kinds.values())) or [_Flat(())]
        self.numel = sum(map(_reals, shared.entries))

    def filled_turns(self) -> list[int]:
        """Those with a block in them, which in a tiny model are not all."""
        if any(flat.starts[-1] >= self._turns for flat in self._flats):
            return list(range(self._turns))
        totals = {flat.starts[-1] for flat in self._flats}
        return sorted({((n + 1) * self._turns - 1) // all_ for all_ in totals for n in range(all_)})

    def of_turn(self, turn: int, code: Code) -> list[Part]:
        """One for each dtype and device."""
        return [Part(self._shared, own, self._blocks(own, turn), code) for own in self._flats]

    def _blocks(self, flat: _Flat, turn: int) -> range:
        total = flat.starts[-1]
        return range(turn * total // self._turns, (turn + 1) * total // self._turns)
