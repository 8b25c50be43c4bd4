"""Where ranks that have stopped stepping wait for the others, and meanwhile serve their turns.

A rank that still steps may need this one for any optimizer under `Local`, and not only for the one
that is being flushed. So all those of a process set share one rendezvous.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from horosign._collectives import handles
from horosign._errors import HorosignError
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.reports import post
from horosign._job.session import Label
from horosign._training.common.chain import Awaitable, Chain, Operations
from horosign._training.common.peers import ordinal
from horosign._training.schedules.base import WarmUp
from horosign._training.schedules.deferred import Deferred

_POLL_SECONDS = 0.001


class Participant(Deferred):
    """What a rendezvous asks of an optimizer under `Local`."""

    warm_up: WarmUp
    is_garbage = False  # Another rank has dropped it, so it lingers here only until a collection.

    @abc.abstractmethod
    def prepare_to_serve(self) -> bool:
        """Says whether it can."""

    @abc.abstractmethod
    def serve(self, quiet: bool) -> Operations:
        """Take part in the turns of ranks that still step, until none does."""

    @abc.abstractmethod
    def finish_flush(self, compares: bool) -> Operations:
        """Once no rank steps: put the mean of the ranks' weights into the model."""


class Intent(enum.IntEnum):
    """Why a rank has come. It leaves after a rendezvous at which no rank had a lower one."""

    STEP_ON = 0  # Its trainable parameters have changed, and so it must flush inside a step.
    FLUSH = 1
    JOIN = 2


class _Arrival(NamedTuple):
    """What a rank says at a rendezvous. Optimizers go by their number."""

    intent: int
    warm_up_steps: Sequence[tuple[int, int]]  # Taken, by each optimizer that it can serve.
    flushed: Sequence[tuple[int, bool]]  # With whether to compare the replicas.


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


def _present(process_set: ProcessSet) -> dict[int, Participant]:
    alive = Participant.registered()[process_set].items()
    return {number: own for number, own in alive if not own.is_garbage and own.prepare_to_serve()}


def _meet(
    process_set: ProcessSet,
    schedules: Mapping[int, Participant],
    intent: Intent,
    flushed: Mapping[int, bool],
) -> Operations:
    """`flushed` says, of each optimizer that this rank flushes, whether to compare its replicas."""
    while True:
        label = Label("the flush of local steps", counted=True)
        taken = [(number, own.warm_up.taken) for number, own in schedules.items()]
        said = _Arrival(intent, taken, list(flushed.items()))
        # A turn that it offers, or the join, says for whom this rank waits.
        quiet = bool(flushed) or intent is Intent.JOIN
        arrival = post(*resolve(process_set), label, said, quiet=quiet, awaits_joined=True)
        # Another rank may have dropped an optimizer that this one does not flush.
        servers = {n: Chain(own.serve(quiet=n not in flushed)) for n, own in schedules.items()}
        if list(servers) == list(flushed) and len(servers) == 1:
            yield next(iter(servers.values()))
        else:
            with arrival.polled():
                yield _Serving(list(servers.values()), [arrival])
        reports = yield arrival
        arrivals = [_Arrival(*report.content) for report in reports]
        lowest = min(own.intent for own in arrivals)
        warm_ups = [dict(own.warm_up_steps) for own in arrivals]
        common = sorted(set(schedules).intersection(*warm_ups))
        for number in schedules.keys() - common:  # Its offer stays unanswered.
            schedules[number].is_garbage = True
        schedules = {number: schedules[number] for number in common}
        for number in common:
            yield servers[number]
            # A rank that has joined early has missed some synchronous steps.
            schedules[number].warm_up.taken = max(own[number] for own in warm_ups)
        wanted = [pair for own in arrivals for pair in own.flushed]
        if lowest == Intent.JOIN:
            wanted = [(number, True) for number in common if schedules[number].is_outstanding]
        for number in sorted({number for number, _ in wanted}):
            if number not in common:
                raise HorosignError(
                    f"a rank flushes the {ordinal(number)} optimizer that it has wrapped, which "
                    "another rank does not have; wrap the same optimizers on every rank, and keep "
                    "a reference to each"
                )
            yield from schedules[number].finish_flush(all(own for n, own in wanted if n == number))
        if lowest >= intent:
            return


def flush(process_set: ProcessSet, number: int, intent: Intent, compares: bool) -> None:
    Chain(_meet(process_set, _present(process_set), intent, {number: compares})).wait()


def flush_local_steps() -> None:
    """Those over all ranks in which any rank has taken a step. Every rank calls it."""
    if global_process_set in Participant.registered():
        schedules = _present(global_process_set)
        flushed = {number: False for number, own in schedules.items() if own.is_outstanding}
        Chain(_meet(global_process_set, schedules, Intent.FLUSH, flushed)).wait()


@contextlib.contextmanager
def _serve_in_join() -> Iterator[None]:
    sets = (own for own in Participant.registered() if own.process_set_id is not None)
    present = {own: _present(own) for own in sets if own.included()}
    for schedules in present.values():
        for schedule in schedules.values():
            if schedule.is_outstanding:
                schedule.replica.voters.before_flush()
    yield
    chains = [Chain(_meet(own, schedules, Intent.JOIN, {})) for own, schedules in present.items()]
    _Serving(chains, chains).wait()


handles.around_joining.append(_serve_in_join)
