"""The points at which a framework's ranks meet, to leave with one model.

At each, a rank flushes and then says why it has come. The flush is first since it alone lets a rank
wait while others still step, and so ranks may find that they have come for different reasons.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from horosign._collectives.checksums import checksums
from horosign._errors import MismatchError
from horosign._frameworks.stops import Stops
from horosign._job import queries, session
from horosign._job.reports import Report, digest, share
from horosign._state.broadcasts import broadcast_parameters
from horosign._state.optimizers import parameters_of
from horosign._training.handle import OWN_GRADIENTS, Handle, Wrapper

_ON_EVERY_RANK = (
    "Under a schedule, evaluating and saving flush first, so do those on every rank and not on "
    "the main process alone"
)


class Kind(enum.IntEnum):
    STOP = 0  # For a signal. It gives way to the others, and is taken up again after them.
    PASSING = 1  # One that a rank may skip, if it then waits at a later point.
    ALL = 2


class Point(NamedTuple):
    name: str
    kind: Kind = Kind.ALL
    # Whether replicas must be alike even with no step since the last point. A script may well
    # change the main process's model alone once training is over.
    is_strict: bool = True


class _Arrival(NamedTuple):
    name: str
    kind: int
    is_strict: bool
    steps: int  # Since the last point, of all optimizers.
    weights: str  # A digest, as is the next.
    patterns: str
    has_changed: bool  # Whether the weights have, since the last point.
    signals: list[int]
    polled_steps: int
    polls: int


_STOP = Point("a stop for a signal", Kind.STOP)
_REPAIR = Point("the return to training", Kind.PASSING, is_strict=False)


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The others are caches, which may differ between ranks even in shape."""
    buffers = dict(model.named_buffers())
    return {key: buffers[key] for key in (model.state_dict() if buffers else ()) if key in buffers}


def _rank_patterns(models: Sequence[torch.nn.Module]) -> list[str]:
    """What AdaLoRA has pruned, which PEFT keeps outside the weights."""
    found = (vars(module).get("peft_config") for model in models for module in model.modules())
    configs = (config for own in found if isinstance(own, dict) for config in own.values())
    return [repr(sorted((getattr(own, "rank_pattern", None) or {}).items())) for own in configs]


class Points:
    def __init__(self, models: Sequence[torch.nn.Module], optimizers: Sequence[Wrapper]) -> None:
        self._models, self._optimizers = models, optimizers
        self.stops = Stops(optimizers)
        self.is_idle = False  # Whether the framework knows that no rank has anything to flush.
        self._steps_met = self._steps_polled = self._steps_of_buffers = 0
        self._weights = ""  # As the last point left them.
        self._was_swap = False  # Whether all ranks came to the last point with other weights.
        self._has_met = False  # Since training last went on.
        self._is_awaited = False  # Other ranks are at a point that this one has yet to reach.

    @property
    def schedules(self) -> list[Handle]:
        return [own for own in map(Handle, self._optimizers) if own.has_schedule]

    def steps(self) -> int:
        return sum(Handle(own).steps for own in self._optimizers)

    @property
    def _is_between_steps(self) -> bool:
        """Whether all ranks have met, and training has not gone on since."""
        return self._has_met and self.steps() == self._steps_met

    def settle(self, point: Point) -> None:
        """Make the replicas identical, with rank 0's buffers as under DDP. Every rank calls it."""
        is_due = point.is_strict or self.steps() != self._steps_of_buffers
        if not ((is_due or self.schedules) and self._optimizers and session.active):
            return
        self.meet(point)
        self._steps_of_buffers, job = self.steps(), session.current()
        found = list(filter(None, map(persistent_buffers, self._models)))
        if found and queries.size() > 1:
            # A rank may have taken no step while others have.
            reports = share(job, job.everyone, "the sharing of buffers", is_due)
            for buffers in found if any(report.content for report in reports) else ():
                broadcast_parameters(buffers, 0)

    def flush_if_outstanding(self, name: str) -> None:
        """With nothing outstanding, one rank may call it alone."""
        if self._is_awaited or any(schedule.is_outstanding for schedule in self.schedules):
            self.meet(Point(name, Kind.PASSING))

    def repair(self, prepare: Callable[[], object] = tuple) -> None:
        """Before a forward of training: the script may have undone a swap since the last point."""
        if self._is_between_steps and self.schedules:
            prepare()
            self.meet(_REPAIR)
        self._has_met = False

    def loaded(self) -> None:
        """An optimizer that was saved after `eval()` changes each rank's weights in `train()`."""
        if self.schedules and any(hasattr(own, "train") for own in self._optimizers):
            self._has_met, self._weights = True, ""

    def signals(self) -> set[int]:
        """After a whole step, on every rank: those to act on now. All ranks get them at one step.

        It waits only once a rank has had one, or if the ranks have just met.
        """
        stops = self.stops
        if queries.size() == 1 or not self._optimizers:
            stops.heard.update(stops.own)
            stops.restart()
        elif self._is_between_steps:
            stops.ask_all()
        elif (steps := self.steps()) != self._steps_polled:
            self._steps_polled = steps
            stops.after_step()
        return stops.take() if stops.steps >= stops.due and self.meet(_STOP) else set()

    def meet(self, point: Point) -> bool:
        """Says whether all ranks were there. Only a stop returns otherwise, to take more steps."""
        stops = self.stops
        while True:
            self._flush()
            reports = self._exchange(point)
            arrivals = [report.content for report in reports]
            stopping = [own for own in arrivals if own.kind == Kind.STOP]
            furthest = max(own.polled_steps for own in arrivals)
            if stopping and len(stopping) < len(arrivals):
                if point.kind == Kind.STOP:
                    stops.due, self._is_awaited = math.inf, True
                    return False
            elif any(own.polled_steps < furthest for own in stopping):
                stops.due = furthest
                if stops.steps < furthest:
                    return False
            else:
                self._conclude(reports)
                if all(own.kind >= point.kind for own in arrivals):
                    return True

    def _flush(self) -> None:
        for schedule in () if self.is_idle else self.schedules:
            try:
                schedule.flush()
            except MismatchError as error:
                raise MismatchError(f"{error}. {_ON_EVERY_RANK}") from None

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(p for own in self._optimizers for p in parameters_of(own)))

    def _exchange(self, point: Point) -> list[Report[_Arrival]]:
        stops, job = self.stops, session.current()
        weights = digest(checksums(self._parameters())) if queries.size() > 1 else ""
        own = _Arrival(
            *point,
            steps=self.steps() - self._steps_met,
            weights=weights,
            patterns=digest(_rank_patterns(self._models)),
            has_changed=weights != self._weights,
            signals=sorted(stops.own | stops.heard),
            polled_steps=stops.steps,
            polls=stops.polls,
        )
        reports = [Report(own, [job.rank])]
        if queries.size() > 1 and self._optimizers:
            said = share(job, job.everyone, "an evaluation, a save or the end of training", own)
            reports = [Report(_Arrival(*report.content), report.ranks) for report in said]
        stops.heard.update(*(report.content.signals for report in reports))
        stops.end_polls(max(report.content.polls for report in reports))
        return reports

    def _conclude(self, reports: list[Report[_Arrival]]) -> None:
        arrivals = [report.content for report in reports]
        self._steps_met = self._steps_polled = self.steps()
        self._has_met, self._is_awaited = True, False
        self.stops.restart()
        _require_one_place(reports)
        has_stepped = any(own.steps for own in arrivals)
        differ = len({own.weights for own in arrivals}) > 1
        # After a swap that rank 0's weights have won, the same swap again changes all but those.
        changed = (r.content.has_changed or (self._was_swap and r.ranks == [0]) for r in reports)
        self._was_swap = bool(self.schedules) and not has_stepped and all(changed)
        self._weights = next(r.content.weights for r in reports if queries.rank() in r.ranks)
        if differ and self._was_swap:  # No flush has kept what it takes to average them.
            broadcast_parameters(self._parameters(), 0)
            self._weights = arrivals[0].weights
        elif has_stepped or any(own.is_strict for own in arrivals):
            for optimizer in self._optimizers if differ else ():
                optimizer.flush()  # It names the tensor, in an error or, if it averages, a warning.
            _require_one_pattern(reports)


def _require_one_place(reports: Sequence[Report[_Arrival]]) -> None:
    for one in reports:
        for other in reports:
            ours, theirs = one.content, other.content
            may_pass = Kind.PASSING in (ours.kind, theirs.kind) and ours.steps == theirs.steps
            if ours.name != theirs.name and not may_pass:
                raise MismatchError(
                    f"rank {one.ranks[0]} has come to {ours.name} after {ours.steps} step(s), but "
                    f"rank {other.ranks[0]} to {theirs.name} after {theirs.steps}. {_ON_EVERY_RANK}"
                )


def _require_one_pattern(reports: Sequence[Report[_Arrival]]) -> None:
    first, *others = reports
    for other in others:
        if other.content.patterns != first.content.patterns:
            raise MismatchError(
                f"the adapter's rank_pattern on rank {other.ranks[0]} is not that on rank "
                f"{first.ranks[0]}, so no one adapter can be saved{OWN_GRADIENTS}"
            )
