"""Which parameters travel, and in which buckets."""

from collections.abc import Sequence

import torch

from horosign.optim._parameters import Entry, select

Grouping = int | Sequence[Sequence[torch.Tensor]] | None

# Enough buckets that most of the exchange overlaps backward, none so small that latency rules it.
_BUCKETS = 16
_MIN_BUCKET_ELEMENTS = 1 << 18
_MAX_BUCKET_ELEMENTS = 1 << 23
# A parameter that has had no gradient on any rank for this many exchanges stops travelling.
_PATIENCE_EXCHANGES = 32


class Plan:
    """The parameters that have lately had a gradient on some rank.

    It changes only by what the ranks have agreed at a barrier, so all of them hold the same plan
    and can send a bucket during backward without asking. The first step has none, and waits.
    """

    def __init__(self, grouping: Grouping, mask: int = 0) -> None:
        self._grouping = grouping
        self.mask = mask
        self._recent = 0
        self._exchanges = 0

    def admit(self, used: int, is_outdated: bool) -> bool:
        """Before an exchange. Returns whether the buckets must be made anew."""
        if is_outdated:  # The places of a mask may stand for other parameters now.
            self.mask = self._recent = 0
        grows = is_outdated or bool(used & ~self.mask)
        self.mask |= used
        return grows

    def prune(self, used: int) -> bool:
        """After an exchange. Returns whether the buckets must be made anew."""
        self._recent |= used
        self._exchanges += 1
        if self._exchanges % _PATIENCE_EXCHANGES:
            return False
        shrinks = self._recent != self.mask
        self.mask, self._recent = self._recent, 0
        return shrinks

    def buckets(self, entries: Sequence[Entry]) -> list[list[Entry]]:
        """From the last parameter to the first, which is roughly the order of backward."""
        planned = select(entries, self.mask)[::-1]
        total = sum(entry.whole_numel for entry in planned)
        lists: dict[torch.Tensor, int] = {}
        if isinstance(self._grouping, int):
            full = total / self._grouping
        else:
            full = min(max(total // _BUCKETS, _MIN_BUCKET_ELEMENTS), _MAX_BUCKET_ELEMENTS)
            lists = {p: n for n, together in enumerate(self._grouping or ()) for p in together}
        buckets: list[list[Entry]] = []
        filling: dict[object, tuple[list[Entry], int]] = {}
        for entry in planned:
            listed = lists.get(entry.parameter)
            kind = entry.device, entry.dtype, entry.grad_dtype, entry.matrix, listed
            bucket, numel = filling.get(kind, ([], 0))
            if not bucket or (listed is None and numel >= full):
                bucket, numel = [], 0
                buckets.append(bucket)
            bucket.append(entry)
            filling[kind] = bucket, numel + entry.whole_numel
        return buckets
