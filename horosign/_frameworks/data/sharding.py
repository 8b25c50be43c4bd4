"""Which samples of a stream each reader keeps. A reader is a rank, or one of its loader's workers.

Readers that have the same samples share them out, and no sample is left to a reader that may not
have it. Only digests travel.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from horosign._collectives.objects import allgather_plain
from horosign._frameworks.data.cursor import MOST_KEPT_SAMPLES, Cursor, Preview, digest_of, hashed

FIRST_SAMPLES = 256
MOST_EVALUATED_SAMPLES = 1 << 17  # That are compared, where an evaluation's stream may be endless.
_LEAST_OVERLAP = 3  # Streams of different samples may have a few in common, such as empty lines.


class Reader(NamedTuple):
    worker: int
    rank: int
    content: bytes  # Readers for which it is equal share out their samples.
    order: bytes
    is_whole: bool
    first: bytes  # The digests of its first samples, cut short, unless it is whole.

    @property
    def first_samples(self) -> set[bytes]:
        return {self.first[start : start + 4] for start in range(0, len(self.first), 4)}


def readers_of(previews: Sequence[Preview]) -> list[Reader]:
    """Those of all ranks, from the previews of this rank's. Every rank calls it."""
    own = []
    for worker, (digests, is_whole) in enumerate(previews):
        # Workers that repeat one sample may well have split the stream between them.
        kind = f"{is_whole} {worker if len(set(digests)) < 2 else ''}".encode()
        content = hashed(kind + b"".join(sorted(digests) if is_whole else digests))
        first = b"".join(digest[:4] for digest in digests[: 0 if is_whole else MOST_KEPT_SAMPLES])
        own.append((content, hashed(b"".join(digests)), is_whole, first))
    said = allgather_plain(own, "the start of a pass over a stream")
    found = (Reader(w, rank, *one) for rank, told in enumerate(said) for w, one in enumerate(told))
    return sorted(found)


def _open_streams(readers: Sequence[Reader]) -> list[Reader]:
    return list({own.content: own for own in readers if not own.is_whole}.values())


def overlap(readers: Sequence[Reader]) -> bool:
    """Whether streams that go on, and were taken for different ones, have samples in common."""
    counts = Counter(digest for own in _open_streams(readers) for digest in own.first_samples)
    # n samples each of two shuffles of N samples have about n * n / N in common.
    read = min((len(own.first) // 4 for own in _open_streams(readers)), default=0)
    least = max(_LEAST_OVERLAP, read * read // (4 * MOST_EVALUATED_SAMPLES))
    return sum(count > 1 for count in counts.values()) >= least


def ranks_differ(readers: Sequence[Reader]) -> bool:
    """Whether a stream that goes on was not found on every rank."""
    ranks = {own.rank for own in readers}
    return any(
        {other.rank for other in readers if other.content == own.content} != ranks
        for own in _open_streams(readers)
    )


def may_pool(readers: Sequence[Reader]) -> bool:
    """Whether each rank can batch its workers' last samples together.

    Then only one batch is short, as a length assumes that was taken from the data set's. Ranks
    that share any worker's samples must share all, or they would split different pools.
    """
    ranks = {own.rank for own in readers}
    kinds = {tuple((own.content, own.order) for own in readers if own.rank == r) for r in ranks}
    contents = [content for kind in kinds for content, _ in kind]
    is_long = not all(own.is_whole for own in readers)
    return is_long and min(map(len, kinds)) > 1 and len(set(contents)) == len(contents)


class Shard(NamedTuple):
    place: int  # Among the readers that have these samples in this order,
    readers: int  # and their number.
    others: frozenset[bytes]  # Where the orders differ: the samples that other readers keep.
    ranks: int  # How many ranks share the samples, in either way.
    samples: int | None  # How many it has before they go by place, if the preview was whole.

    @classmethod
    def of(cls, own: Reader, readers: Sequence[Reader], preview: Preview) -> Shard:
        alike = [other for other in readers if other.content == own.content]
        place, ranks = alike.index(own), len({other.rank for other in alike})
        samples = len(preview.digests) if preview.is_whole else None
        if len({other.order for other in alike}) == 1:
            return cls(place, len(alike), frozenset(), ranks, samples)
        counts, loads, others = Counter(preview.digests), [0] * len(alike), set()
        for digest in sorted(counts, key=lambda digest: (-counts[digest], digest)):
            keeper = loads.index(min(loads))
            loads[keeper] += counts[digest]
            if keeper != place:
                others.add(digest)
        return cls(0, 1, frozenset(others), ranks, loads[place])

    def batches(self, size: int, drops_last: bool) -> int | None:
        """Their number, if that is known."""
        if self.samples is None:
            return None
        chunks, rest = divmod(self.samples, size * self.readers)
        return chunks + (not drops_last and rest > size * self.place)

    def chunks(self, cursor: Cursor, size: int) -> Iterator[list[Any]]:
        """Each chunk has a batch for each of the `readers`, and only the last may be short."""
        whole = size * self.readers
        chunks = itertools.takewhile(len, map(cursor.take, itertools.repeat(whole)))
        if not self.others:
            return chunks
        samples = itertools.chain.from_iterable(chunks)
        kept = (sample for sample in samples if digest_of(sample) not in self.others)
        batches = (list(itertools.islice(kept, whole)) for _ in itertools.count())
        return itertools.takewhile(len, batches)
