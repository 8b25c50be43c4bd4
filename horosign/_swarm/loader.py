"""`swarm.loader`: batches from the places of the data that the run grants to this site."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from horosign._job.session import current
from horosign._swarm import ranges
from horosign._swarm.data import Appetite
from horosign._swarm.ranges import Ranges
from horosign._swarm.site import Site

# Runs a call on the site's leading rank, and gives every rank its result.
Lead = Callable[[Callable[[Site], Any]], Any]
_OURS = ("shuffle", "sampler", "batch_sampler")
_SHUFFLED_SAMPLES = 1000  # Of a shard, at a time.


def _own_of(batch: list[Any], size: int, fills: bool, rank: int, ranks: int) -> list[Any]:
    """One rank's samples. Some are repeated if a rank would get none, or if it `fills` batches."""
    count = size * ranks if fills else max(len(batch), ranks)
    return list(itertools.islice(itertools.cycle(batch), rank, count, ranks))


class _Shard(IterableDataset[Any]):
    """One rank's samples of a shard, batch after batch."""

    def __init__(self, samples: Any, size: int, own_of: Callable[[list[Any]], list[Any]]) -> None:
        self._samples, self._size, self._own_of = samples, size, own_of

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self._samples)
        while batch := list(itertools.islice(samples, self._size)):
            yield from self._own_of(batch)


class _Batches:
    """It ends rather than waits, as the loader's workers ask for batches ahead of the script."""

    def __init__(self, draw: Callable[[], list[int] | None]) -> None:
        self._draw = draw

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._draw, None)


class Loader(DataLoader[Any]):
    def __init__(self, lead: Lead, dataset: Any, epochs: int, keywords: dict[str, Any]) -> None:
        if keywords.pop("shuffle", True) is not True or any(key in keywords for key in _OURS):
            raise ValueError(
                "swarm.loader shuffles the data and shares it out by itself; leave out shuffle, "
                "sampler and batch_sampler"
            )
        size, fills = keywords.pop("batch_size", 1), bool(keywords.pop("drop_last", False))
        if type(size) is not int or size < 1 or keywords.get("in_order") is False:
            raise ValueError("swarm.loader needs a batch_size from 1 up, and its batches in order")
        self._lead, self._keywords, self._size = lead, keywords, size
        rank, self._ranks = current().rank, current().everyone.size
        self._own_of = functools.partial(
            _own_of, size=size, fills=fills, rank=rank, ranks=self._ranks
        )
        is_stream = isinstance(dataset, IterableDataset)
        self._has_shards = is_stream and hasattr(dataset, "num_shards")
        if not self._has_shards and (is_stream or not hasattr(dataset, "__len__")):
            raise ValueError(
                f"swarm.loader cannot share out a {type(dataset).__name__}; pass a data set with a "
                "length and an index, or a datasets.IterableDataset"
            )
        self._length = dataset.num_shards if self._has_shards else len(dataset)
        if not self._length:
            raise ValueError("the data set is empty; pass one with samples in it")
        batches = None if self._has_shards else _Batches(self._draw_samples)
        super().__init__(dataset, batch_sampler=batches, **keywords)
        # The places of the batches that the script has yet to get.
        self._drawn: deque[Ranges] = deque()
        self._batches: Iterator[Any] | None = None
        self._orders: dict[int, np.ndarray] = {}
        batch = 1 if self._has_shards else size * self._ranks
        ahead = self.num_workers * (self.prefetch_factor or 0)
        appetite = Appetite(batch, ahead, self._has_shards)
        run_id = lead(lambda site: site.share_data(self._length, epochs, appetite))
        self._seed = int(run_id[:8], 16)

    def __len__(self) -> int:
        raise TypeError(
            "a swarm's loader has no length, since a site's share depends on its speed; let the "
            "learning rate and any progress bar follow swarm.progress"
        )

    def _index(self, place: int) -> int:
        epoch, position = divmod(place, self._length)
        if epoch not in self._orders:
            # NumPy promises the same numbers from this generator in every version.
            order = np.random.RandomState([self._seed, epoch]).permutation(self._length)
            self._orders = dict([*self._orders.items(), (epoch, order)][-2:])
        return int(self._orders[epoch][position])

    def _draw_samples(self) -> list[int] | None:
        if not (places := self._lead(Site.draw)):
            return None
        self._drawn.append(places)
        return self._own_of([self._index(at) for first, end in places for at in range(first, end)])

    def _feed(self, ticket: int, places: Ranges, samples: int) -> bool:
        """False if the site has restarted meanwhile, so that what it had drawn is another's."""
        return bool(self._lead(lambda site: site.feed(ticket, places, samples)))

    def _samples_at_hand(self, ticket: int) -> Iterator[Any]:
        self._drawn.clear()
        for batch in super().__iter__():
            places = self._drawn.popleft()
            if not self._feed(ticket, places, ranges.size(places)):
                return
            yield batch

    def _shard_at_hand(self, ticket: int) -> Iterator[Any]:
        if not (places := self._lead(Site.draw)):
            return
        place, dataset = places[0][0], self.dataset
        shard = dataset.shard(self._length, self._index(place))  # type: ignore[attr-defined]
        shuffled = shard.shuffle(seed=(self._seed + place) % 2**32, buffer_size=_SHUFFLED_SAMPLES)
        samples = _Shard(shuffled, self._size * self._ranks, self._own_of)
        for batch in DataLoader(samples, self._size, **self._keywords):
            if not self._feed(ticket, (), self._size * self._ranks):
                return
            yield batch
        self._feed(ticket, places, 0)

    def _all_batches(self) -> Iterator[Any]:
        at_hand = self._shard_at_hand if self._has_shards else self._samples_at_hand
        try:
            while (ticket := self._lead(Site.wait_for_data)) is not None:
                yield from at_hand(ticket)
        finally:
            self._batches = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """A loop that follows a `break` goes on where the last has stopped."""
        self._batches = self._batches or self._all_batches()
        return itertools.chain(self._batches)
