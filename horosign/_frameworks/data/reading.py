"""One rank's pass over a stream, in its own process or in its loader's workers.

A pass makes previews, and then batches. One process makes both, since a stream may not give its
samples twice.
"""

from __future__ import annotations

import copy
import itertools
import multiprocessing
import os
import queue
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from horosign._frameworks.data.cursor import (
    Cursor,
    Look,
    Preview,
    Randomness,
    digest_of,
    seed_globals,
    seed_of,
    serialised,
)
from horosign._frameworks.data.sharding import Shard
from horosign._frameworks.data.uneven import Batch
from horosign._job import queries

_LAST_SAMPLES = 3  # A rare augmentation may make one of them differ between ranks, but not all.


def as_it_is(item: object) -> object:
    return item


class End(NamedTuple):
    worker: int
    samples: int  # That it has read, also for other readers.
    last: list[bytes]  # The digests of its last few samples, if it has shared them out.
    rest: list[Any]  # Its short last chunk, if it `pools`.


class Batcher(NamedTuple):
    """How a reader makes batches of its shard."""

    shard: Shard
    size: int | None
    drops_last: bool
    pads: bool
    pools: bool  # Whether it leaves a short last chunk to be batched with the other workers'.

    def batches(self, cursor: Cursor, collate: Any, worker: int) -> Iterator[Batch | End]:
        shard, size, samples = self.shard, self.size or 1, 0
        padding: list[Any] = []
        rest: list[Any] = []
        last: deque[bytes] = deque(maxlen=_LAST_SAMPLES)
        for found in shard.chunks(cursor, size):
            samples += len(found)
            if shard.readers > 1:
                last.extend(map(digest_of, found[-_LAST_SAMPLES:]))
            own, is_short = found[shard.place * size :][:size], len(found) < size * shard.readers
            if is_short and self.pools and serialised(found) is not None:
                rest = found
            if rest or not own or (is_short and self.drops_last):
                continue
            padding, count = padding or found[:size], len(own)
            if self.pads and count < size:
                own += itertools.islice(itertools.cycle(padding), size - count)
            yield Batch(collate(own if self.size else own[0]), count)
        yield End(worker, samples, list(last), rest)


class _Items(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


class InProcess:
    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        source: Any = loader.dataset
        self._loader, self._cursor = loader, Cursor(source, Randomness(seed), loader.collate_fn)

    def previews(self, look: Look) -> list[Preview]:
        return [self._cursor.preview(look)]

    def items(self, batchers: Sequence[Batcher]) -> Iterable[Batch | End]:
        items = batchers[0].batches(self._cursor, self._loader.collate_fn, 0)
        if not self._loader.pin_memory:
            return items
        options: Any = {"collate_fn": as_it_is, "generator": torch.Generator()}
        return DataLoader(_Items(items), None, pin_memory=True, **options)


class _Served(IterableDataset[Any]):
    """Each worker makes the previews that its queue asks for, until it is sent a `Batcher`."""

    def __init__(self, loader: DataLoader[Any], queues: Sequence[Any]) -> None:
        self.source: Any = loader.dataset
        self._collate, self._queues, self._rank = loader.collate_fn, queues, queries.rank()
        self._randomness: Randomness | None = None

    def _task(self, worker: int) -> Look | Batcher | None:
        parent = os.getppid()
        while os.getppid() == parent:
            try:
                task: Look | Batcher | None = self._queues[worker].get(timeout=1)
            except queue.Empty:
                continue
            return task
        return None

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        if self._randomness is None:  # The stream's is alike on all ranks, and the rest is not.
            self._randomness = Randomness()
            seed_globals(seed_of(torch.initial_seed(), self._rank))
        cursor = Cursor(self.source, self._randomness, self._collate)
        while isinstance(task := self._task(worker.id), Look):
            yield worker.id, cursor.preview(task)
        if task is not None:
            yield from task.batches(cursor, self._collate, worker.id)


@dataclass
class _WorkerStart:
    """Shows the script's own data set to its `worker_init_fn`, and to the data set itself."""

    start: Callable[[int], None] | None

    def __call__(self, number: int) -> None:
        worker: Any = get_worker_info()
        object.__setattr__(worker, "dataset", worker.dataset.source)
        if self.start is not None:
            self.start(number)


def _send(queues: Sequence[Any], tasks: Iterable[object]) -> None:
    for own, task in zip(queues, tasks, strict=False):
        own.cancel_join_thread()  # A worker that has died must not keep this process from ending.
        own.put(task)


class InWorkers:
    """With persistent workers, one of these makes pass after pass."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        context = loader.multiprocessing_context or multiprocessing
        self._collate = loader.collate_fn
        self._queues = [context.Queue() for _ in range(loader.num_workers)]
        self._loader = copy.copy(loader)
        vars(self._loader).update(
            dataset=_Served(loader, self._queues),
            batch_size=None,
            batch_sampler=None,
            drop_last=False,
            collate_fn=as_it_is,
            worker_init_fn=_WorkerStart(loader.worker_init_fn),
            generator=torch.Generator().manual_seed(seed),
            _iterator=None,
        )
        self._results: Iterator[Any] | None = None
        weakref.finalize(self, _send, self._queues, itertools.repeat(None))

    def _ask(self, tasks: Iterable[object]) -> Iterator[Any]:
        if self._results is None:
            self._results = iter(self._loader)
        _send(self._queues, tasks)
        return self._results

    def previews(self, look: Look) -> list[Preview]:
        found = itertools.islice(self._ask(itertools.repeat(look)), len(self._queues))
        return [own for _, own in sorted(found)]

    def items(self, batchers: Sequence[Batcher]) -> Iterable[Batch | End]:
        results, self._results = self._ask(batchers), None
        rests: list[list[Any]] = [[] for _ in batchers]
        for item in results:
            if isinstance(item, End):
                rests[item.worker] = item.rest
            yield item
        pooled = Cursor(itertools.chain(*rests), Randomness(), None)
        items = batchers[0]._replace(pools=False).batches(pooled, self._collate, 0)
        yield from (item for item in items if isinstance(item, Batch))


Reading = InProcess | InWorkers


def begin(loader: DataLoader[Any], seed: int) -> Reading:
    return (InWorkers if loader.num_workers else InProcess)(loader, seed)
