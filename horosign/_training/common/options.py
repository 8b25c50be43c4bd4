"""The arguments of `DistributedOptimizer` that its parts read, once they have been checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from horosign._collectives.compression import Compressor
from horosign._collectives.options import Exchange
from horosign.optim._nonfinite import Policy

Grouping = int | Sequence[Sequence[torch.Tensor]] | None


@dataclass(frozen=True)
class Options:
    op: int
    compression: Compressor
    predivide: float
    grouping: Grouping
    sparse_as_dense: bool
    exchange: Exchange
    abstain: bool
    overlap: bool
    on_nonfinite: Policy
