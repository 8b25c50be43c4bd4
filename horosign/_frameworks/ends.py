"""Letting every rank go on until the last stream has ended, as frameworks need equal steps.

Each rank reports each batch without waiting. Only one that has run out waits, to hear whether any
other has not. It then gives stand-ins, which are its own batches again.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from horosign._collectives.objects import allgather_plain, broadcast_object
from horosign._frameworks.team import Team
from horosign._job import reports, session
from horosign._job.session import Label, Pending
from horosign._training.handle import Async, Handle, Local

_passes = itertools.count()


class Batch(NamedTuple):
    content: Any
    samples: int  # Those that are no padding, which come first. A stand-in has none.


class Turn(NamedTuple):
    """One batch of each rank."""

    own: Batch
    told: Pending

    def samples(self) -> set[int]:
        """What the ranks' batches hold. It waits until all have fetched theirs."""
        return {report.content for report in self.told.wait()}


def _stand_ins(first: Batch, again: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
    while True:
        yield Batch(first.content, 0)
        yield from (Batch(own.content, 0) for own in itertools.islice(again(), 1, None))


def _borrowed(first: Batch | None) -> Batch | None:
    """A rank with an empty stream has nothing to repeat, and is sent one batch."""
    have = allgather_plain(first is not None, "the first batch of a stream")
    if all(have) or not any(have):
        return first
    content = broadcast_object(first and first.content, have.index(True), "a stream's stand-in")
    return first or Batch(content, 0)


def to_the_last(batches: Iterable[Batch], again: Callable[[], Iterable[Batch]]) -> Iterator[Turn]:
    """Every rank calls it, and gets as many turns. `again` makes a pass that sends nothing."""
    job, own = session.current(), iter(batches)
    if (first := _borrowed(next(own, None))) is None:
        return
    number, stand_ins, in_flight = next(_passes), _stand_ins(first, again), deque[Pending]()
    for place, batch in enumerate(itertools.chain([first], own, itertools.repeat(None))):
        name, samples = (
            Label(f"batch {place} of pass {number} over a stream"),
            batch and batch.samples,
        )
        told = reports.post(job, job.everyone, name, samples or 0, quiet=bool(samples))
        if not samples and not any(report.content for report in told.wait()):
            return
        in_flight.append(told)
        while in_flight and in_flight[0].poll():
            in_flight.popleft().wait()
        yield Turn(batch or next(stand_ins), told)


def steps_may_differ(team: Team) -> bool:
    """Whether its schedules let a rank that has run out simply stop."""
    if not team.optimizers:
        return isinstance(team.options.get("schedule"), Local | Async)
    return all(Handle(own).allows_unequal_steps for own in team.optimizers)


def longest(length: int | None) -> int | None:
    """Of all ranks' lengths, or None if any has none. Every rank calls it."""
    lengths = allgather_plain(length, "the length of a stream")
    return None if None in lengths else max(lengths)


def length_of(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


class Evened:
    """A loader that gives every rank as many batches. Every rank makes it, and passes over it."""

    def __init__(self, loader: Any) -> None:
        vars(self).update(loader=loader, _length=longest(length_of(loader)))

    @classmethod
    def of(cls, loader: Any) -> Evened:
        """Lightning takes a loader for one with a state by its class's methods."""
        return (_EvenedWithState if hasattr(loader, "load_state_dict") else cls)(loader)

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
        return (turn.own.content for turn in to_the_last(self._batches(), self._batches))


class _EvenedWithState(Evened):
    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)
