"""One rank's end of the rounds that csrc/engine/rounds.h describes."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from horosign import _core, _kernels
from horosign._errors import HorosignError
from horosign._job import session as _session
from horosign._job.reports import Report, encode, read_reports
from horosign._job.session import CPU, Kind, Label, Members, Pending, Session, once_copied


class Verdict(NamedTuple):
    bits: torch.Tensor
    reports: list[Report[Any]]  # Of the voters.


class Limits(NamedTuple):
    quorum: int
    discard_lag: float
    max_backlog: int


class Rounds:
    """While it exists, this rank's engine tallies and takes in verdicts, whatever Python does."""

    def __init__(
        self, session: Session, members: Members, label: Label, device: torch.device, limits: Limits
    ) -> None:
        self.session, self.device = session, device
        self._members, self.limits = members, limits
        self._name = label
        self._verdicts: deque[Pending] = deque()
        self._ballot: Pending | None = None
        self._epoch = session.epoch
        self._discards = [0] * members.size
        self._ask(limits.max_backlog)

    def _submit(
        self,
        kind: Kind,
        setup: Callable[[_core.Operation], None] | None = None,
        finish: Callable[[_core.Operation], object] | None = None,
        held: object = None,
    ) -> Pending:
        device = CPU if kind is Kind.FLUSH else self.device
        return self.session.submit(
            kind, self._members, self._name, device=device, held=held, setup=setup, finish=finish
        )

    def _ask(self, backlog: int) -> None:
        while len(self._verdicts) < backlog:
            self._verdicts.append(self._submit(Kind.VERDICT, _core.Operation.set_quiet, self._read))

    def _read(self, operation: _core.Operation) -> object:
        if (words := operation.verdict_words()) is None:
            return None  # The end of a flush.
        self._count_discards(operation.discards())
        device = self.device
        bits = torch.empty(2, words, dtype=torch.int64, device=device)
        kernels, stream = _kernels.kernels(device), _kernels.stream(device)
        operation.copy_result(0, bits.data_ptr(), bits.nbytes, kernels, stream)
        return once_copied(Verdict(bits, read_reports(operation)), device)

    def _count_discards(self, totals: list[int]) -> None:
        for place, total in enumerate(totals):
            if (more := total - self._discards[place]) > 0:
                self._discards[place] = total
                self.session.discards[self._members.ranks[place]] += more

    def cast(self, ballot: torch.Tensor, sharded: bool, commits_seen: int, report: object) -> None:
        """Submit `ballot`, which must not change until `is_accepted` has answered."""

        def setup(operation: _core.Operation) -> None:
            operation.set_exchange(sharded, True)
            operation.set_bits(ballot.shape[1], _kernels.planes(ballot), (0, 0), None)
            operation.set_round(commits_seen, self.limits.discard_lag, self.limits.quorum)
            operation.set_report(encode(report))

        self._ballot = self._submit(Kind.BALLOT, setup, lambda own: not own.is_discarded(), ballot)

    def is_accepted(self) -> bool | None:
        """Wait for the round that took the last ballot, or for its discard. None: there is none."""
        if (ballot := self._ballot) is None:
            return None
        if not ballot.poll():
            # Verdicts that are still on their way may have used up all of this rank's requests.
            self._ask(self.limits.max_backlog + 1)
        try:
            accepted: bool = ballot.wait()
        finally:
            if ballot.ended:
                self._ballot = None
        return accepted

    def _next(self) -> Verdict | None:
        verdict: Verdict | None = self._verdicts[0].wait(for_any_stream=False)
        self._verdicts.popleft()
        self._ask(self.limits.max_backlog)
        return verdict

    def verdicts(self, is_owed: Callable[[], bool]) -> Iterator[Verdict]:
        """Those that are here, and further ones while one `is_owed`."""
        self.session.collect()  # Just once, or faster ranks could keep this one here for ever.
        here = sum(pending.ended for pending in self._verdicts)
        while is_owed() or (here > 0 and self._verdicts[0].ended):
            here -= 1
            verdict = self._next()
            assert verdict is not None
            yield verdict

    def has_verdicts(self) -> bool:
        self.session.collect()
        return any(pending.result is not None for pending in self._verdicts)

    def flush(self) -> Iterator[Verdict]:
        """Every verdict, up to the last before all members have come here."""
        flush = self._submit(Kind.FLUSH, finish=_core.Operation.discards)
        while (verdict := self._next()) is not None:
            yield verdict
        self._count_discards(flush.wait())

    def resume(self) -> None:
        """After a join, which has refused all that was waiting."""
        if self._epoch is self.session.epoch:
            return
        self._epoch = self.session.epoch
        for pending in [*self._verdicts, *filter(None, [self._ballot])]:
            with contextlib.suppress(HorosignError):
                pending.wait()
        self._verdicts = deque(pending for pending in self._verdicts if pending.error is None)
        if self._ballot is not None and self._ballot.error is not None:
            self._ballot = None
        self._ask(self.limits.max_backlog)

    def close(self) -> None:
        if _session.active is self.session:
            self._submit(Kind.FLUSH, _core.Operation.set_quiet)
