"""What a rank has at a step, and what follows from all ranks' reports. It touches no tensor."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from horosign._errors import MismatchError
from horosign._job.reports import Report
from horosign.optim._nonfinite import Action, Policy, Ruling, rule

Digests = Mapping[str, str]  # By topic: see checks.py.
_NONE: Digests = {}
Sparse = Sequence[Sequence[int]]  # The index and the sparse dimensions of each sparse gradient.
Position = Sequence[Sequence[int]]  # Where a rank is in its data: see _elastic/progress.py.
# Every integer in a record is a mask of parameters.


class StepReport(NamedTuple):
    does: str = "steps"
    digests: Digests = _NONE
    used: int = 0  # The parameters with a gradient.
    sparse: Sparse = ()
    stale: str = ""  # Why a cast that has left no longer holds.
    outdated: bool = False  # The buckets were made for other parameters.
    loaded: bool = False  # State was loaded, which zeroes the carry.
    nonfinite: str = ""  # The parameter and rank at which the cast met a NaN or an infinity.
    zeroed: str = ""  # The same of an earlier cast, which is why this one is of zeros.
    overflow: bool = False  # By a GradScaler.
    unreduced: bool = False  # When averaging: some gradients are this rank's own.
    results: str = ""  # The digest of the other gradients, if any has been touched.
    edited: bool = False  # Weights were edited while they held a local step.


class ReductionReport(NamedTuple):
    """Before a reduction of gradients."""

    digests: Digests = _NONE
    wanted: int = 0  # The parameters whose gradient is this rank's own.
    dense: int = 0
    sparse: Sparse = ()
    early: Sequence[int] = ()  # The buckets that have left already.
    stale: bool = False
    outdated: bool = False
    spoilt: int = 0  # Those whose gradient holds a result, which only an average may reduce again.
    edited: int = 0  # In step(): those whose gradient the script has changed in place.
    has_news: bool = False  # It brings a pass that such an edit should have followed.


class AsyncReport(NamedTuple):
    """Travels with an asynchronous ballot."""

    model: str = ""  # Its digest.
    planned: int = 0
    used: int = 0
    step: float = 0.0
    rates: Sequence[Sequence[float]] = ()  # The learning rate and weight decay of each group.
    agreed: Sequence[int] = ()  # As Agreement counts it, of the last ballot that met its verdict.
    position: Position = ()


_Record = TypeVar("_Record", StepReport, ReductionReport, AsyncReport)


def pack(record: _Record) -> list[object]:
    """For JSON, which cannot take the decimal digits of a large model's mask."""
    return [f"{value:x}" if type(value) is int else value for value in record]


def unpack(kind: type[_Record], reports: Iterable[Report[Any]]) -> list[Report[_Record]]:
    def record(values: Sequence[Any]) -> _Record:
        pairs = zip(values, kind._field_defaults.values(), strict=True)
        return kind._make(int(value, 16) if type(usual) is int else value for value, usual in pairs)

    return [Report(record(report.content), report.ranks) for report in reports]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def absent(reports: Sequence[Report[Any]], members: Iterable[int]) -> int | None:
    """The first member that gave no report, because it has called join()."""
    return min(set(members).difference(*(report.ranks for report in reports)), default=None)


_SAME_STEPS = (
    "every rank must take the same synchronous steps, and call optimizer.flush() at the same step"
)


def require_same_call(reports: Sequence[Report[StepReport]], rule: str = _SAME_STEPS) -> None:
    first, *others = reports
    for other in others:
        if other.content.does != first.content.does:
            raise MismatchError(
                f"rank {other.ranks[0]} {other.content.does} where rank {first.ranks[0]} "
                f"{first.content.does}; {rule}"
            )


class Decision(NamedTuple):
    ruling: Ruling
    used: int = 0  # The parameters with a gradient on any rank.
    zeroing: Sequence[int] = ()  # The ranks that must cast zeros.


def decide(
    reports: Sequence[Report[StepReport]],
    policy: Policy,
    skipped: int,
    *,
    planned: int | None,
) -> Decision:
    """Commit, cast again, skip or raise: the same on every rank, as it has the same reports.

    `planned` are the parameters that were cast, or None if this step is past casting again.
    """
    used = union(report.content.used for report in reports)
    if any(report.content.overflow for report in reports):
        return Decision(Ruling(Action.SKIP), used)
    is_void = any(r.content.stale or r.content.outdated or r.content.loaded for r in reports)
    if planned is not None and (is_void or used & ~planned):
        return Decision(Ruling(Action.CAST_AGAIN), used)

    def place(places: Iterable[str]) -> str:
        when = " in the last step" if planned is None else ""
        return next((where + when for where in places if where), "")

    nonfinite = place(report.content.nonfinite for report in reports)
    ruling = rule(policy, skipped, nonfinite, place(report.content.zeroed for report in reports))
    return Decision(ruling, used, [n for r in reports if r.content.nonfinite for n in r.ranks])
