"""Where each of a run's tensors lies in one flat array of fp32, and how that is cut up.

A tensor's elements are in the order of its indices, whatever its memory format on a site.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from horosign._kernels import WORD_BITS, words_for
from horosign._swarm.rules import PARTS

# A part is worked on, and saved, one piece at a time, which bounds the memory for that.
PIECE_ELEMENTS = 1 << 19


class Tensor(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Layout:
    def __init__(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self.tensors = [*weights, *buffers]
        padded = (words_for(tensor.numel) * WORD_BITS for tensor in self.tensors)
        self.starts = [0, *itertools.accumulate(padded)]
        self.numel, blocks = self.starts[-1], self.starts[len(weights)] // WORD_BITS
        cuts = [part * blocks // PARTS * WORD_BITS for part in range(PARTS + 1)]
        self.parts = [range(*pair) for pair in itertools.pairwise(cuts)]
        if self.numel > cuts[-1]:
            self.parts.append(range(cuts[-1], self.numel))

    def pieces(self, part: int) -> list[range]:
        whole = self.parts[part]
        return [range(at, min(at + PIECE_ELEMENTS, whole.stop)) for at in whole[::PIECE_ELEMENTS]]

    def tensors_in(self, piece: range) -> Iterator[int]:
        first = bisect.bisect_right(self.starts, piece.start) - 1
        return iter(range(first, bisect.bisect_left(self.starts, piece.stop)))
