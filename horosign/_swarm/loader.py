"""`swarm.loader`: batches from the places of the data that the run grants to this site."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from horosign._job.session import current
from horosign._swarm import ranges, supply
from horosign._swarm.data import Appetite
from horosign._swarm.participant import Participant
from horosign._swarm.ranges import Ranges
from horosign._swarm.records import Plan

_OURS = ("shuffle", "sampler", "batch_sampler")
_SHUFFLED_SAMPLES = 1000  # Of a shard, at a time.
# Fewer are cut up. A site that found no shard left would have no work, or would begin the next
# epoch with the samples that others are on.
_FEWEST_SHARDS = 8


def _own_of(batch: list[Any], size: int, fills: bool, rank: int, ranks: int) -> list[Any]:
    """One rank's samples. Some are repeated if a rank would get none, or if it `fills` batches."""
    count = size * ranks if fills else max(len(batch), ranks)
    return list(itertools.islice(itertools.cycle(batch), rank, count, ranks))


def _counts_samples(stage: Any) -> bool:
    """Whether `skip` or `take` has made this stream. Each of its shards would count for itself."""
    inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
    is_counting = type(stage).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable")
    return is_counting or any(map(_counts_samples, filter(None, inner)))


class _Shard(IterableDataset[Any]):
    """One rank's samples of a shard, or of a `cut` of one, batch after batch."""

    def __init__(
        self, samples: Any, cut: range, size: int, own_of: Callable[[list[Any]], list[Any]]
    ) -> None:
        self._samples, self._cut, self._size, self._own_of = samples, cut, size, own_of

    def __iter__(self) -> Iterator[Any]:
        samples = itertools.islice(self._samples, self._cut.start, None, self._cut.stop)
        while batch := list(itertools.islice(samples, self._size)):
            yield from self._own_of(batch)


class _Batches:
    """It ends rather than waits, as the loader's workers ask for batches ahead of the script."""

    def __init__(self, draw: Callable[[], list[int] | None]) -> None:
        self._draw = draw

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._draw, None)


class Loader(DataLoader[Any]):
    def __init__(
        self,
        swarm: Participant,
        dataset: Any,
        keywords: dict[str, Any],
        epochs: float,
        steps: int = 0,
        batches_a_step: int = 0,
    ) -> None:
        """A framework may give the run's `steps` in place of its `epochs`."""
        if keywords.pop("shuffle", True) is not True or any(key in keywords for key in _OURS):
            raise ValueError(
                "swarm.loader shuffles the data and shares it out by itself; leave out shuffle, "
                "sampler and batch_sampler"
            )
        size, fills = keywords.pop("batch_size", 1), bool(keywords.pop("drop_last", False))
        if type(size) is not int or size < 1 or keywords.get("in_order") is False:
            raise ValueError(
                "swarm.loader needs a batch_size of at least 1, and does not support in_order=False"
            )
        self.swarm, self._lead = swarm, swarm.lead
        self._keywords, self.own_batch_size, self._fills = keywords, size, fills
        self._batches_a_step = batches_a_step
        is_stream = isinstance(dataset, IterableDataset)
        self._has_shards = is_stream and hasattr(dataset, "num_shards")
        if not self._has_shards and (is_stream or not hasattr(dataset, "__len__")):
            raise ValueError(
                f"swarm.loader cannot share out a {type(dataset).__name__}; pass a data set with a "
                "length and an index, or a datasets.IterableDataset"
            )
        length = dataset.num_shards if self._has_shards else len(dataset)
        if self._has_shards and _counts_samples(getattr(dataset, "_ex_iterable", None)):
            length = 1
        if not length:
            raise ValueError("the data set is empty; pass one with samples in it")
        shards = length * (1 if steps else epochs)
        self._cuts = math.ceil(_FEWEST_SHARDS / shards) if self._has_shards else 1
        self.plan = Plan(length * self._cuts, 0 if steps else epochs, steps)
        batches = None if self._has_shards else _Batches(self._draw_samples)
        super().__init__(dataset, batch_sampler=batches, **keywords)
        # The places of the batches that the script has yet to get.
        self._drawn: deque[Ranges] = deque()
        self._batches: Iterator[Any] | None = None
        self._orders: dict[int, np.ndarray] = {}
        self._is_inside_shard = False
        self._declared_for: object = None
        self.step_samples = 0  # Those of the steps by which the run counts.
        if swarm.model is not None and not swarm.has_left:  # So that a mistake shows at once.
            self.declare()

    def declare(self) -> None:
        """Tell the run of this data, unless it knows. Every rank calls it."""
        if self._declared_for is not None and self._declared_for is self.swarm.model:
            return
        model = self.swarm.require_model("a loop over swarm.loader()")
        self._ranks = model.ranks
        self._own_of = functools.partial(
            _own_of,
            size=self.own_batch_size,
            fills=self._fills,
            rank=current().rank,
            ranks=self._ranks,
        )
        samples, ahead = (
            self.own_batch_size * self._ranks,
            self.num_workers * (self.prefetch_factor or 0),
        )
        batch, step = 1 if self._has_shards else samples, samples * self._batches_a_step
        appetite = Appetite(batch, ahead, self._has_shards, step)
        run_id, samples = self._lead(lambda site: supply.declare(site, self.plan, appetite))
        self._seed, self.step_samples = int(run_id[:8], 16), samples or step or batch
        self._declared_for, self._batches, self._orders = model, None, {}

    @property
    def _needs_places(self) -> bool:
        return not (self._drawn or self._is_inside_shard)

    def has_more(self) -> bool:
        """False if this site's data has run out, although a site that is lost may leave it more."""
        return bool(self._lead(lambda site: supply.has_more(site, self._needs_places)))

    def goes_on(self) -> bool:
        """Wait until there is another batch, or the run is done."""
        self.declare()
        return bool(self._lead(lambda site: supply.goes_on(site, self._needs_places)))

    def __len__(self) -> int:
        raise TypeError(
            "a swarm's loader has no length, since a site's share depends on its speed; let the "
            "learning rate and any progress bar follow swarm.progress"
        )

    def _index(self, place: int) -> int:
        epoch, position = divmod(place, self.plan.length)
        if epoch not in self._orders:
            # NumPy promises the same numbers from this generator in every version.
            order = np.random.RandomState([self._seed, epoch]).permutation(self.plan.length)
            self._orders = dict([*self._orders.items(), (epoch, order)][-2:])
        return int(self._orders[epoch][position])

    def _draw_samples(self) -> list[int] | None:
        if not (places := self._lead(supply.draw)):
            return None
        self._drawn.append(places)
        return self._own_of([self._index(at) for first, end in places for at in range(first, end)])

    def _feed(self, ticket: int, places: Ranges, samples: int) -> bool:
        """False if the site has restarted meanwhile, so that what it had drawn is another's."""
        return bool(self._lead(lambda site: supply.feed(site, ticket, places, samples)))

    def _samples_at_hand(self, ticket: int) -> Iterator[Any]:
        self._drawn.clear()
        for batch in super().__iter__():
            places = self._drawn.popleft()
            if not self._feed(ticket, places, ranges.size(places)):
                return self._drawn.clear()
            yield batch

    def _shard_at_hand(self, ticket: int) -> Iterator[Any]:
        if not (places := self._lead(supply.draw)):
            return
        place, samples = places[0][0], self.own_batch_size * self._ranks
        number, cut = divmod(self._index(place), self._cuts)
        shard = self.dataset.shard(self.plan.length // self._cuts, number)  # type: ignore[attr-defined]
        # All cuts of a shard need the same order.
        seed = (self._seed + place - place % self.plan.length + number) % 2**32
        shuffled = shard.shuffle(seed=seed, buffer_size=_SHUFFLED_SAMPLES)
        own = _Shard(shuffled, range(cut, self._cuts), samples, self._own_of)
        batches = iter(DataLoader(own, self.own_batch_size, **self._keywords))
        if not (ahead := list(itertools.islice(batches, 1))):
            self._feed(ticket, places, 0)
        while ahead:  # The shard is fed with its last batch.
            batch, ahead = ahead[0], list(itertools.islice(batches, 1))
            is_fed = self._feed(ticket, () if ahead else places, samples)
            self._is_inside_shard = is_fed and bool(ahead)
            if not is_fed:
                return
            yield batch

    def _all_batches(self) -> Iterator[Any]:
        at_hand = self._shard_at_hand if self._has_shards else self._samples_at_hand
        try:
            while (ticket := self._lead(supply.new_ticket)) is not None:
                yield from at_hand(ticket)
        finally:
            self._batches = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """A loop that follows a `break` goes on where the last has stopped."""
        self.declare()
        self.swarm.has_loader = True
        if self._batches is not None:
            self._lead(supply.begin_loop)
        self._batches = self._batches or self._all_batches()
        return itertools.chain(self._batches)
