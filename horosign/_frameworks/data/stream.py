"""A loader of an iterable data set, from which all ranks together get each sample once.

Accelerate would have rank 0 send every batch, and leave the other ranks' streams unread.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from horosign import _log
from horosign._collectives.objects import allgather_plain, broadcast_plain
from horosign._errors import MismatchError
from horosign._frameworks.data import sharding, uneven
from horosign._frameworks.data.cursor import (
    MOST_KEPT_SAMPLES,
    Cursor,
    Preview,
    Randomness,
    seed_globals,
    shufflers_in,
)
from horosign._frameworks.data.sharding import Reader, Shard
from horosign._frameworks.data.uneven import Batch, GlobalBatch
from horosign._job import queries, reports


def _seed(*parts: object) -> int:
    return int(reports.digest(parts), 16)


def _as_it_is(item: object) -> object:
    return item


class _End(NamedTuple):
    worker: int
    samples: int  # That it has read, also for other readers.


@dataclass
class _Batcher:
    """How a reader makes batches of its shard."""

    shards: Sequence[Shard]  # By worker.
    size: int | None
    collate: Callable[[Any], Any]
    drops_last: bool
    pads: bool

    def batches(self, cursor: Cursor, worker: int) -> Iterator[Batch | _End]:
        shard, size, samples = self.shards[worker], self.size or 1, 0
        padding: list[Any] = []
        for found in shard.chunks(cursor, size):
            samples += len(found)
            own = found[shard.place * size :][:size]
            if not own or (self.drops_last and len(found) < size * shard.readers):
                continue
            padding, count = padding or found[:size], len(own)
            if self.pads and count < size:
                own += itertools.islice(itertools.cycle(padding), size - count)
            yield Batch(self.collate(own if self.size else own[0]), count)
        yield _End(worker, samples)


class _Pass(NamedTuple):
    evaluates: bool
    readers: list[Reader]
    batcher: _Batcher
    items: Iterable[Batch | _End]


class _InWorkers(IterableDataset[Any]):
    """Each worker makes a preview of so many samples, or batches."""

    def __init__(self, source: Any, task: _Batcher | int | None) -> None:
        self._source, self._task, self._rank = source, task, queries.rank()
        self._randomness: Randomness | None = None

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        if self._randomness is None:  # The stream's is alike on all ranks, and the rest is not.
            self._randomness = Randomness()
            seed_globals(_seed(torch.initial_seed(), self._rank))
        cursor = Cursor(self._source, self._randomness)
        if isinstance(self._task, _Batcher):
            yield from self._task.batches(cursor, worker.id)
        else:
            yield worker.id, cursor.preview(self._task)


@dataclass
class _WorkerStart:
    """Shows the script's own data set to its `worker_init_fn`, and to the data set itself."""

    start: Callable[[int], None] | None

    def __call__(self, number: int) -> None:
        worker: Any = get_worker_info()
        object.__setattr__(worker, "dataset", worker.dataset._source)
        if self.start is not None:
            self.start(number)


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
        self._loader, self.is_held_out = loader, is_held_out
        self.evaluates = is_held_out  # Whether the next pass does, and so drops no last batch.
        self.recent: deque[GlobalBatch] = deque(maxlen=2)  # The loader reads one ahead.
        self.samples = 0  # Those of all ranks, in the last pass that has ended.
        self._epoch = self._repeats = 0
        self._looks_further = True
        self._kept: _Pass | None = None
        self._seed = _seed(self._agree_on_seeds(), number)
        self._batches = uneven.longest(self._own_length())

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
        collate = operator.itemgetter(0) if self.size else _as_it_is
        return DataLoader(self, self.size, collate_fn=collate)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._repeats = epoch, 0
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def _agree_on_seeds(self) -> int:
        generators = [own.bit_generator for own in shufflers_in(self.source)]
        own = torch.initial_seed(), [generator.state for generator in generators]
        seed, states = broadcast_plain(own, "the seed of a stream")
        for generator, state in zip(generators, states, strict=False):
            if generator.state["bit_generator"] == state["bit_generator"]:
                generator.state = state
        return int(seed)

    def _own_length(self) -> int | None:
        length = uneven.length_of(self.source)
        if uneven.longest(length) is None or length is None:
            return None
        _, batcher, _ = self._plan(self._seed)
        size, drops_last = self.size or 1, batcher.drops_last
        counts = [shard.batches(size, drops_last) for shard in batcher.shards]
        if None not in counts:
            return sum(filter(None, counts))
        chunks, rest = divmod(length, size * batcher.shards[0].ranks)
        return chunks + bool(rest and not drops_last)

    def _in_workers(self, task: _Batcher | int | None, seed: int) -> DataLoader[Any]:
        given, twin = self._loader, copy.copy(self._loader)
        vars(twin).update(
            dataset=_InWorkers(self.source, task),
            batch_size=None,
            batch_sampler=None,
            drop_last=False,
            collate_fn=_as_it_is,
            worker_init_fn=_WorkerStart(given.worker_init_fn),
            generator=torch.Generator().manual_seed(seed),
            persistent_workers=given.persistent_workers and isinstance(task, _Batcher),
        )
        return twin

    def _plan(self, seed: int) -> tuple[list[Reader], _Batcher, Cursor]:
        """Compare the ranks' streams. Without workers, the pass goes on with the same cursor."""
        given, generator = self._loader, getattr(self.source, "generator", None)
        cursor = Cursor(self.source, Randomness(seed))
        if isinstance(generator, torch.Generator) and not hasattr(self.source, "set_epoch"):
            generator.manual_seed(self._epoch)  # As Accelerate does.

        def preview(samples: int | None) -> list[Preview]:
            if not given.num_workers:
                return [cursor.preview(samples)]
            return [own for _, own in sorted(self._in_workers(samples, seed))]

        readers = sharding.readers_of(previews := preview(sharding.FIRST_SAMPLES))
        if self.is_held_out and (sharding.overlap(readers) or sharding.ranks_differ(readers)):
            readers = sharding.readers_of(previews := preview(None))
        elif self._looks_further and sharding.overlap(readers):
            readers = sharding.readers_of(previews := preview(MOST_KEPT_SAMPLES))
            if sharding.overlap(readers):
                self._looks_further = False
                _log.say(
                    "the ranks' iterable data sets have samples in common, but in different "
                    "orders, so horosign cannot split them and each rank reads all of its own; to "
                    "split the data between the ranks, shuffle with the same seed on all ranks"
                )
        own = [reader for reader in readers if reader.rank == queries.rank()]
        found = [Shard.of(one, readers, previews[one.worker]) for one in own]
        drops_last, pads = given.drop_last and not self.evaluates, not self.is_held_out
        return readers, _Batcher(found, self.size, given.collate_fn, drops_last, pads), cursor

    def _items(self, batcher: _Batcher, seed: int, cursor: Cursor | None = None) -> Iterable[Any]:
        """This rank's batches, and the ends of its readers."""
        if self._loader.num_workers:
            return self._in_workers(batcher, seed)
        items = batcher.batches(cursor or Cursor(self.source, Randomness(seed)), 0)
        if not self._loader.pin_memory:
            return items
        options: Any = {"collate_fn": _as_it_is, "generator": torch.Generator()}
        return DataLoader(_Items(items), None, pin_memory=True, **options)

    def _open(self, seed: int) -> _Pass:
        kept, self._kept = self._kept, None
        if kept is not None and kept.evaluates == self.evaluates:
            return kept
        readers, batcher, cursor = self._plan(seed)
        return _Pass(self.evaluates, readers, batcher, self._items(batcher, seed, cursor))

    def __iter__(self) -> Iterator[Any]:
        seed = _seed(self._seed, self._epoch, self._repeats)
        self._repeats += 1
        own = self._open(seed)
        seeds, samples = itertools.count(seed + 1), 0
        read: dict[int, int] = {}

        def batches(items: Iterable[Batch | _End]) -> Iterator[Batch]:
            for item in items:
                if isinstance(item, _End):
                    read.setdefault(*item)
                else:
                    yield item

        def again() -> Iterator[Batch]:
            return batches(self._items(own.batcher, next(seeds)))

        for step in uneven.until_all_end(batches(own.items), again):
            self.recent.append(step)
            samples += step.own.samples
            yield from itertools.repeat(step.own.content, self.size or 1)
        # Workers stay alike on all ranks only if they make whole passes, and no others.
        self._kept = own if self._loader.persistent_workers else None
        said = allgather_plain((samples, read), "the end of a pass over a stream")
        self.samples = sum(count for count, _ in said)
        _require_same_ends(own.readers, [counts for _, counts in said])


class _Items(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def _require_same_ends(readers: Sequence[Reader], read: Sequence[dict[int, int]]) -> None:
    firsts: dict[bytes, Reader] = {}
    for own in (own for own in readers if not own.is_whole):
        first = firsts.setdefault(own.content, own)
        counts = [read[reader.rank][reader.worker] for reader in (own, first)]
        if counts[0] != counts[1]:
            raise MismatchError(
                f"a stream has {counts[0]} samples on rank {own.rank} but {counts[1]} on rank "
                f"{first.rank}, although it began with the same samples on both. horosign "
                "therefore split it between the ranks, and some samples were skipped; give all "
                "ranks the same iterable data set, or ones that differ from their first samples on"
            )
