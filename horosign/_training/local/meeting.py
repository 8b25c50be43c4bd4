"""Where ranks that have stopped stepping wait for the others, and meanwhile serve their turns.

A rank that still steps may need this one for any optimizer under `Local`, and not only for the one
that is being flushed. So all those of a process set share one meeting.
"""

from __future__ import annotations

import contextlib
import enum
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from horosign._collectives import handles
from horosign._errors import HorosignError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.reports import post
from horosign._job.session import Label
from horosign._training.chain import Awaitable, Chain, Links
from horosign._training.schedules.warm_up import WarmUp

_POLL_SECONDS = 0.001


class Guest(Protocol):
    """An optimizer under `Local`."""

    warm_up: WarmUp

    @property
    def is_outstanding(self) -> bool: ...
    @property
    def can_serve(self) -> bool: ...
    def prepare_to_serve(self) -> None: ...
    def begin_flush(self) -> None: ...
    def serve(self, quiet: bool) -> Links: ...
    def settle(self, compares: bool) -> Links: ...


class Intent(enum.IntEnum):
    """Why a rank has come. It leaves after a meeting at which no rank had a lower one."""

    STEP_ON = 0  # Its trainable parameters have changed, and so it must flush inside a step.
    FLUSH = 1
    JOIN = 2


class _Serving:
    """Waits for `awaited`, or for the first failure, and keeps the `chains` moving."""

    def __init__(self, chains: Sequence[Chain], awaited: Sequence[Awaitable]) -> None:
        self._chains, self._awaited = chains, awaited

    def poll(self) -> bool:
        has_failed = [chain.poll() and chain.has_failed for chain in self._chains]
        return any(has_failed) or all(own.poll() for own in self._awaited)

    def wait(self) -> None:
        while not self.poll():
            time.sleep(_POLL_SECONDS)
        for chain in (chain for chain in self._chains if chain.has_failed):
            chain.wait()


# A process set keeps its key, so all ranks meet there whatever their garbage collectors have done.
_guests: weakref.WeakKeyDictionary[ProcessSet, weakref.WeakValueDictionary[int, Guest]]
_guests = weakref.WeakKeyDictionary()


def invite(process_set: ProcessSet, number: int, guest: Guest) -> None:
    _guests.setdefault(process_set, weakref.WeakValueDictionary())[number] = guest


def _present(process_set: ProcessSet) -> dict[int, Guest]:
    guests = {number: own for number, own in _guests[process_set].items() if own.can_serve}
    for guest in guests.values():
        guest.prepare_to_serve()
    return guests


def _meet(
    process_set: ProcessSet,
    guests: Mapping[int, Guest],
    intent: Intent,
    flushed: Mapping[int, bool],
) -> Links:
    """`flushed` says, of each optimizer that this rank flushes, whether to compare its replicas."""
    while True:
        name = Label("the flush of local steps", counted=True)
        present = [[number, guest.warm_up.taken] for number, guest in guests.items()]
        said = [intent, present, list(flushed.items())]
        # A turn that it offers, or the join, says for whom this rank waits.
        quiet = bool(flushed) or intent is Intent.JOIN
        arrival = post(*resolve(process_set), name, said, quiet=quiet, awaits_joined=True)
        # Another rank may have dropped an optimizer that this one does not flush.
        servers = {n: Chain(guest.serve(quiet=n not in flushed)) for n, guest in guests.items()}
        if list(servers) == list(flushed) and len(servers) == 1:
            yield next(iter(servers.values()))
        else:
            with arrival.polled():
                yield _Serving(list(servers.values()), [arrival])
        reports = yield arrival
        intents, listed, wishes = zip(*(report.content for report in reports), strict=True)
        warm_ups = list(map(dict, listed))
        common = sorted(set(guests).intersection(*warm_ups))
        for number in guests.keys() - common:  # It is garbage, and its offer stays unanswered.
            del _guests[process_set][number]
        guests = {number: guests[number] for number in common}
        for number in common:
            yield servers[number]
            # A rank that has joined early has missed some synchronous steps.
            guests[number].warm_up.taken = max(own[number] for own in warm_ups)
        wanted = [pair for own in wishes for pair in own]
        if min(intents) == Intent.JOIN:
            wanted = [(number, True) for number in common if guests[number].is_outstanding]
        for number in sorted({number for number, _ in wanted}):
            if number not in common:
                raise HorosignError(
                    f"a rank flushes optimizer {number}, counting in the order of wrapping, which "
                    "another does not have; wrap the same optimizers on every rank, and keep them"
                )
            yield from guests[number].settle(all(own for n, own in wanted if n == number))
        if min(intents) >= intent:
            return


def flush(process_set: ProcessSet, number: int, intent: Intent, compares: bool) -> None:
    Chain(_meet(process_set, _present(process_set), intent, {number: compares})).wait()


def flush_all() -> None:
    """Those over all ranks in which any rank has taken a step. Every rank calls it."""
    if global_process_set in _guests:
        guests = _present(global_process_set)
        flushed = {number: False for number, own in guests.items() if own.is_outstanding}
        Chain(_meet(global_process_set, guests, Intent.FLUSH, flushed)).wait()


@contextlib.contextmanager
def _serve_in_join() -> Iterator[None]:
    sets = [own for own in _guests if own.process_set_id is not None and own.included()]
    present = list(map(_present, sets))
    for guest in (own for guests in present for own in guests.values() if own.is_outstanding):
        guest.begin_flush()
    yield
    meetings = [Chain(_meet(*pair, Intent.JOIN, {})) for pair in zip(sets, present, strict=True)]
    _Serving(meetings, meetings).wait()


handles.around_joining.append(_serve_in_join)
