"""The barrier that all optimizers of one process set share.

So a rank that waits in one optimizer's step, or whose backward has reached other optimizers than
its peers' has, still takes part in every reduction of gradients.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from horosign._errors import MismatchError
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.reports import Report, share
from horosign._training.common.peers import ordinal
from horosign._training.common.report import ReductionReport, StepReport, pack, unpack

_barriers: weakref.WeakKeyDictionary[ProcessSet, Barrier] = weakref.WeakKeyDictionary()


class Averager(Protocol):
    def report(self) -> ReductionReport: ...
    def reduce(self, reports: list[Report[ReductionReport]]) -> None: ...


class _Arrival(NamedTuple):
    """Optimizers go by their number, which is their order of wrapping."""

    alive: Sequence[int]  # Those that average.
    due: Mapping[
        str, object
    ]  # After a backward: a ReductionReport for each that needs a reduction.
    waits: int | None  # In a step: whose it is,
    report: object  # and its StepReport.


class Barrier:
    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = weakref.ref(process_set)
        self.numbers = itertools.count()
        self.averagers: weakref.WeakValueDictionary[int, Averager] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, process_set: ProcessSet) -> Barrier:
        return _barriers.setdefault(process_set, cls(process_set))

    def _share(self, content: object) -> list[Report[Any]]:
        process_set = self._process_set()
        assert process_set is not None
        return share(*resolve(process_set), "the end of backward() or optimizer.step()", content)

    def run_reduction(self, averager: Averager) -> None:
        averager.reduce(unpack(ReductionReport, self._share(pack(averager.report()))))

    def after_pass(self, due: Sequence[int]) -> None:
        self._arrive({str(n): pack(self.averagers[n].report()) for n in due}, None, None)

    def wait(self, number: int, report: Callable[[], StepReport]) -> list[Report[StepReport]]:
        """Take part in reductions until every rank waits here too, then return their reports."""
        while True:
            first, *_ = arrivals = self._arrive({}, number, pack(report()))
            if all(arrival.content.waits is not None for arrival in arrivals):
                break
        for other in arrivals:
            if other.content.waits != first.content.waits:
                theirs, ours = (ordinal(own.content.waits or 0) for own in (other, first))
                raise MismatchError(
                    f"rank {other.ranks[0]} steps the {theirs} optimizer that it has wrapped, "
                    f"while rank {first.ranks[0]} steps the {ours}; wrap and step them in the same "
                    "order on every rank"
                )
        return unpack(StepReport, (Report(a.content.report, a.ranks) for a in arrivals))

    def _arrive(
        self, due: Mapping[str, object], waits: int | None, report: object
    ) -> list[Report[_Arrival]]:
        """Pass the barrier once, and reduce for every optimizer that is due on any rank."""
        alive = dict(self.averagers.items())  # Which, unlike lookups, a collection cannot upset.
        shared = self._share(_Arrival(list(alive), due, waits, report))
        arrivals = [Report(_Arrival(*own.content), own.ranks) for own in shared]
        numbers = {int(key) for arrival in arrivals for key in arrival.content.due}
        # One that a rank has dropped may linger on another until its garbage is collected.
        for number in sorted(numbers.intersection(*(a.content.alive for a in arrivals))):
            reports = [Report(a.content.due.get(str(number)), a.ranks) for a in arrivals]
            if all(report.content for report in reports):
                alive[number].reduce(unpack(ReductionReport, reports))
            else:
                self.run_reduction(alive[number])
        return arrivals
