"""A loader of an iterable data set, from which all ranks together get each sample once.

Accelerate would have rank 0 send every batch, and leave the other ranks' streams unread.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from horosign import _log
from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import MismatchError
from horosign._frameworks.data import reading, sharding, shuffles, uneven
from horosign._frameworks.data.cursor import MOST_KEPT_SAMPLES, Look, Preview, seed_of
from horosign._frameworks.data.reading import Batcher, End, Reading
from horosign._frameworks.data.sharding import Reader, Shard
from horosign._frameworks.data.uneven import Batch, GlobalBatch
from horosign._job import queries

_ANY_SEED = -1


def _with_equal_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A stream is cut up by the number of workers, and only equal cuts can be shared out."""
    counts = allgather_plain(loader.num_workers, "the workers of a stream")
    if max(counts) > (most := max(min(counts), 1)):
        _log.say(
            f"the ranks' loaders have {min(counts)} to {max(counts)} workers; none uses more than "
            f"{most}, so that all ranks cut an iterable data set alike"
        )
    vars(twin := copy.copy(loader)).update(num_workers=min(loader.num_workers, most))
    return twin


class Stream(IterableDataset[Any]):
    """The data set of a loader that only hands on its batches. Every rank makes it, and each pass.

    A batch is given as often as it has samples, so that this loader has the script's batch size.
    """

    def __init__(self, loader: DataLoader[Any], number: int, splits: bool, is_held_out: bool):
        """`number` tells it from other streams. One that `is_held_out` ends, and is not padded."""
        self.source: Any = loader.dataset
        self.size, ranks = loader.batch_size, queries.size()
        if splits and (self.size is None or self.size % ranks):
            raise ValueError(
                f"split_batches cannot split a batch_size of {self.size} among {ranks} ranks; "
                f"use a multiple of {ranks}"
            )
        if splits and self.size:
            self.size //= ranks
        self._loader, self.is_held_out = _with_equal_workers(loader), is_held_out
        self.evaluates = is_held_out  # Whether the next pass does, and so drops no last batch.
        self.recent: deque[GlobalBatch] = deque(maxlen=2)  # The loader reads one ahead.
        self.samples = 0  # Those of all ranks, in the last pass that has ended.
        self._epoch = self._repeats = 0
        self._looked_in_vain: set[bool] = set()  # The values of `evaluates` with which it has.
        self._kept: tuple[int, Reading] | None = None  # For the pass that has this seed.
        shuffles.agree(self.source)
        self._seed = seed_of(broadcast_plain(torch.initial_seed(), "the seed of a stream"), number)
        self._has_length = uneven.longest(uneven.length_of(self.source)) is not None
        self._batches = uneven.longest(self._own_length()) if self._has_length else None

    def __getattr__(self, name: str) -> Any:
        # A state would be ahead of the loop's. Without one, a loader counts its batches.
        if name in ("source", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recent": deque(maxlen=2), "_kept": None}

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("the stream has no length on some rank")
        return self._batches * (self.size or 1)

    def loader(self) -> DataLoader[Any]:
        collate = operator.itemgetter(0) if self.size else reading.as_it_is
        return DataLoader(self, self.size, collate_fn=collate)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._repeats = epoch, 0
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    @property
    def _next_seed(self) -> int:
        return seed_of(self._seed, self._epoch, self._repeats)

    def _own_length(self) -> int:
        _, batchers = self._plan(own := self._begin())
        # A stream with one of these can be read again, and may be told where to start.
        if not any(hasattr(self.source, name) for name in ("set_epoch", "load_state_dict")):
            self._kept = self._next_seed, own
        size, drops_last = self.size or 1, batchers[0].drops_last
        counts = [batcher.shard.batches(size, drops_last) for batcher in batchers]
        if None not in counts and not batchers[0].pools:
            return sum(filter(None, counts))
        chunks, rest = divmod(len(self.source), size * batchers[0].shard.ranks)
        return chunks + bool(rest and not drops_last)

    def _begin(self) -> Reading:
        kept, self._kept = self._kept, None
        if kept is not None and kept[0] in (self._next_seed, _ANY_SEED):
            return kept[1]
        generator = getattr(self.source, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.source, "set_epoch"):
            generator.manual_seed(self._epoch)  # As Accelerate does.
        return reading.begin(self._loader, self._next_seed)

    def _compare(self, own: Reading) -> tuple[list[Reader], list[Preview]]:
        """Read on for as long as that may show that the ranks' streams have the same samples."""

        def look(samples: int | None, keeps: bool = True) -> tuple[list[Reader], list[Preview]]:
            previews = own.previews(Look(samples, keeps))
            return sharding.readers_of(previews), previews

        readers, previews = look(sharding.FIRST_SAMPLES)
        if not (sharding.overlap(readers) or (self.evaluates and sharding.ranks_differ(readers))):
            return readers, previews
        if self.is_held_out:
            return look(None, keeps=False)
        if self.evaluates in self._looked_in_vain:
            return readers, previews
        readers, previews = look(MOST_KEPT_SAMPLES)
        if self.evaluates and sharding.overlap(readers):
            readers, previews = look(sharding.MOST_EVALUATED_SAMPLES, keeps=False)
        if not all(reader.is_whole for reader in readers):
            self._looked_in_vain.add(self.evaluates)
        if sharding.overlap(readers):
            _log.say(
                "the ranks' iterable data sets have samples in common, but in different "
                "orders, so horosign cannot split them and each rank reads all of its own; to "
                "split the data between the ranks, shuffle with the same seed on all ranks"
            )
        return readers, previews

    def _plan(self, own: Reading) -> tuple[list[Reader], list[Batcher]]:
        """All ranks' readers, and the batcher of each of this rank's."""
        readers, previews = self._compare(own)
        ours = (reader for reader in readers if reader.rank == queries.rank())
        shards = (Shard.of(reader, readers, previews[reader.worker]) for reader in ours)
        drops_last, pads = self._loader.drop_last and not self.evaluates, not self.is_held_out
        pools = self._has_length and sharding.may_pool(readers)
        return readers, [Batcher(shard, self.size, drops_last, pads, pools) for shard in shards]

    def __iter__(self) -> Iterator[Any]:
        own, seeds, samples = self._begin(), itertools.count(self._next_seed + 1), 0
        self._repeats += 1
        readers, batchers = self._plan(own)
        ends: dict[int, tuple[int, list[bytes]]] = {}

        def batches(items: Iterable[Batch | End]) -> Iterator[Batch]:
            for item in items:
                if isinstance(item, End):
                    ends.setdefault(item.worker, (item.samples, item.last))
                else:
                    yield item

        def again() -> Iterator[Batch]:
            return batches(reading.begin(self._loader, next(seeds)).items(batchers))

        for step in uneven.until_all_end(batches(own.items(batchers)), again, self.source):
            self.recent.append(step)
            samples += step.own.samples
            yield from itertools.repeat(step.own.content, self.size or 1)
        # Workers stay alike on all ranks only if they make whole passes, and no others.
        self._kept = (_ANY_SEED, own) if self._loader.persistent_workers else None
        said = allgather_plain((samples, ends), "the end of a pass over a stream")
        self.samples = sum(count for count, _ in said)
        _require_same_ends(readers, [told for _, told in said])


def _require_same_ends(
    readers: Sequence[Reader], ends: Sequence[Mapping[int, tuple[int, list[bytes]]]]
) -> None:
    firsts: dict[bytes, Reader] = {}
    for own in (own for own in readers if not own.is_whole):
        first = firsts.setdefault(own.content, own)
        (count, last), (expected, theirs) = (ends[one.rank][one.worker] for one in (own, first))
        if count != expected:
            difference = f"has {count} samples on rank {own.rank} but {expected}"
        elif last and set(last).isdisjoint(theirs):
            difference = f"ends with other samples on rank {own.rank} than"
        else:
            continue
        raise MismatchError(
            f"a stream {difference} on rank {first.rank}, although it began with the same samples "
            "on both. horosign therefore split it between the ranks, and some samples were "
            "skipped; give all ranks the same iterable data set, or ones that differ from their "
            "first samples on"
        )
