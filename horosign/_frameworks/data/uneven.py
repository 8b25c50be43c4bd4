"""Letting every rank go on until the last stream has ended, as frameworks need equal steps.

Each rank reports each batch without waiting. Only one that has run out waits, to hear whether any
other has not. It then repeats its own batches, as padding.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from horosign._collectives.objects import allgather_plain, broadcast_object
from horosign._job import reports, session
from horosign._job.session import Label, Pending

_passes = itertools.count()


class Batch(NamedTuple):
    content: Any
    samples: int  # Those that are no padding, which come first. A repeated batch has none.


class GlobalBatch(NamedTuple):
    """One batch of each rank."""

    own: Batch
    told: Pending

    def sizes(self) -> set[int]:
        """The numbers of samples in the ranks' batches. It waits until all have fetched theirs."""
        return {report.content for report in self.told.wait()}


@contextlib.contextmanager
def _leaving_no_trace_on(source: object) -> Iterator[None]:
    """A data set that counts its own epochs, or shuffles in place, must stay like the others'."""
    attributes: dict[str, Any] = getattr(source, "__dict__", {})
    with contextlib.ExitStack() as undo:
        undo.callback(attributes.update, dict(attributes))
        for own in attributes.values():
            if type(own) is list:
                undo.callback(operator.setitem, own, slice(None), own.copy())
            elif type(own) is random.Random:
                undo.callback(own.setstate, own.getstate())
            elif isinstance(own, np.random.Generator):
                undo.callback(setattr, own.bit_generator, "state", own.bit_generator.state)
            elif isinstance(own, np.random.RandomState | torch.Generator):
                undo.callback(own.set_state, own.get_state())  # type: ignore[arg-type]
        yield


def _repeats(
    first: Batch, again: Callable[[], Iterable[Batch]], source: object
) -> Generator[Batch]:
    with _leaving_no_trace_on(source):
        while True:
            yield Batch(first.content, 0)
            yield from (Batch(own.content, 0) for own in itertools.islice(again(), 1, None))


def _borrowed(first: Batch | None) -> Batch | None:
    """A rank with an empty stream has nothing to repeat, and is sent one batch."""
    have = allgather_plain(first is not None, "the first batch of a stream")
    if all(have) or not any(have):
        return first
    content = broadcast_object(
        first and first.content, have.index(True), "a batch for an empty stream"
    )
    return first or Batch(content, 0)


def until_all_end(
    batches: Iterable[Batch], again: Callable[[], Iterable[Batch]], source: object
) -> Iterator[GlobalBatch]:
    """Every rank calls it, and gets as many batches. `again` makes a pass that sends nothing."""
    job, own = session.current(), iter(batches)
    if (first := _borrowed(next(own, None))) is None:
        return
    number = next(_passes)
    in_flight: deque[Pending] = deque()
    with contextlib.closing(_repeats(first, again, source)) as repeats:
        for place, batch in enumerate(itertools.chain([first], own, itertools.repeat(None))):
            name = Label(f"batch {place} of pass {number} over a stream")
            samples = batch.samples if batch else 0
            told = reports.post(job, job.everyone, name, samples, quiet=bool(samples))
            if not samples and not any(report.content for report in told.wait()):
                return
            in_flight.append(told)
            while in_flight and in_flight[0].poll():
                in_flight.popleft().wait()
            yield GlobalBatch(batch or next(repeats), told)


def longest(length: int | None) -> int | None:
    """Of all ranks' lengths, or None if any has none. Every rank calls it."""
    lengths = allgather_plain(length, "the length of a stream")
    return None if None in lengths else max(lengths)


def length_of(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


class EvenLoader:
    """A loader that gives every rank as many batches. Every rank makes it, and passes over it."""

    def __init__(self, loader: Any) -> None:
        vars(self).update(loader=loader, _length=longest(length_of(loader)))

    @classmethod
    def of(cls, loader: Any) -> EvenLoader:
        """Lightning takes a loader for one with a state by its class's methods."""
        return (_EvenLoaderWithState if hasattr(loader, "load_state_dict") else cls)(loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the stream has no length on some rank")
        return int(self._length)

    def _batches(self) -> Iterator[Batch]:
        return (Batch(content, 1) for content in self.loader)

    def __iter__(self) -> Iterator[Any]:
        source = getattr(self.loader, "dataset", self.loader)
        return (step.own.content for step in until_all_end(self._batches(), self._batches, source))


class _EvenLoaderWithState(EvenLoader):
    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)
