"""The sync points: where a framework's ranks wait for each other, to leave with one model.

At each, a rank flushes and then says why it has come. The flush is first since it alone lets a rank
wait while others still step, and so ranks may find that they have come for different reasons.

A site of a swarm waits for no other site. Its model holds the run's shared weights from a sync
point until training goes on.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from horosign._collectives.checksums import checksums
from horosign._errors import MismatchError
from horosign._frameworks.preemption import Preemption
from horosign._job import queries, session
from horosign._job.reports import Report, digest, share
from horosign._state.broadcasts import broadcast_parameters
from horosign._state.optimizers import parameters_of
from horosign._swarm.participant import Participant
from horosign._training.handle import OWN_GRADIENTS, Handle, Wrapper

_ON_EVERY_RANK = (
    "With a schedule, evaluating and saving first call optimizer.flush(), which needs all ranks, "
    "so do them on every rank and not on the main process alone"
)


class _Kind(enum.IntEnum):
    STOP = 0  # For a signal. It gives way to the others, and is taken up again after them.
    OPTIONAL = 1  # A rank may skip it, if it then waits at a later one.
    REQUIRED = 2


class _Arrival(NamedTuple):
    name: str
    kind: int
    is_strict: bool
    steps: int  # Since the last sync point, of all optimizers.
    weights: str  # A digest, as is the next.
    patterns: str
    has_changed: bool  # Whether the weights have, since the last sync point.
    signals: list[int]
    polled_steps: int
    polls: int


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The others are caches, which may differ between ranks even in shape."""
    buffers = dict(model.named_buffers())
    return {key: buffers[key] for key in (model.state_dict() if buffers else ()) if key in buffers}


def _rank_patterns(models: Sequence[torch.nn.Module]) -> list[str]:
    """What AdaLoRA has pruned, which PEFT keeps outside the weights."""
    found = (vars(module).get("peft_config") for model in models for module in model.modules())
    configs = (config for own in found if isinstance(own, dict) for config in own.values())
    return [repr(sorted((getattr(own, "rank_pattern", None) or {}).items())) for own in configs]


class SyncPoints:
    def __init__(self, models: Sequence[torch.nn.Module], optimizers: Sequence[Wrapper]) -> None:
        self._models, self._optimizers = models, optimizers
        self.preemption = Preemption(optimizers)
        self.is_idle = False  # Whether the framework knows that no rank has anything to flush.
        self._steps_met = self._steps_polled = self._steps_of_buffers = 0
        self._weights = ""  # As the last sync point left them.
        self._was_swap = False  # Whether all ranks came to the last one with other weights.
        self._has_met = False  # Since training last went on.
        self._is_awaited = False  # Other ranks are at a sync point that this one has yet to reach.

    @property
    def schedules(self) -> list[Handle]:
        return [own for own in map(Handle, self._optimizers) if own.has_schedule]

    @property
    def swarms(self) -> list[Participant]:
        return [own.swarm for own in map(Handle, self._optimizers) if own.swarm is not None]

    def show_shared_weights(self) -> None:
        """Those of a swarm. One rank may call it alone."""
        for swarm in self.swarms:
            swarm.lend_shared_weights()

    def leave_swarms(self, *, is_urgent: bool = False) -> None:
        """Training has ended on this site, which must not keep data that others could train on."""
        for swarm in self.swarms if session.active else ():
            swarm.leave(is_urgent=is_urgent)

    def steps(self) -> int:
        return sum(Handle(own).steps for own in self._optimizers)

    @property
    def _is_between_steps(self) -> bool:
        """Whether all ranks have met, and training has not gone on since."""
        return self._has_met and self.steps() == self._steps_met

    def synchronize(self, name: str, *, is_strict: bool = True) -> None:
        """Make the replicas identical, with rank 0's buffers as under DDP. Every rank calls it.

        Unless it `is_strict`, they may differ if no step has come since the last sync point. A
        script may well change the main process's model alone once training is over.
        """
        self.show_shared_weights()
        is_due = is_strict or self.steps() != self._steps_of_buffers
        if not ((is_due or self.schedules) and self._optimizers and session.active):
            return
        self._meet(name, _Kind.REQUIRED, is_strict)
        self._steps_of_buffers = self.steps()
        found = list(filter(None, map(persistent_buffers, self._models)))
        if found and queries.size() > 1:
            # A rank may have taken no step while others have.
            job = session.current()
            if any(own.content for own in share(job, job.everyone, "the buffers", is_due)):
                for buffers in found:
                    broadcast_parameters(buffers, 0)

    def flush(self, name: str) -> None:
        """A sync point that other ranks may skip."""
        self._meet(name, _Kind.OPTIONAL)

    def flush_if_outstanding(self, name: str) -> None:
        """With nothing outstanding, one rank may call it alone."""
        self.show_shared_weights()
        if self._is_awaited or any(schedule.is_outstanding for schedule in self.schedules):
            self.flush(name)

    def before_forward(self, prepare: Callable[[], object] = lambda: None) -> None:
        """Of training. The script may have undone a swap of weights since the last sync point."""
        for swarm in self.swarms:
            swarm.take_back()
        if self._is_between_steps and self.schedules:
            prepare()
            self._meet("the return to training", _Kind.OPTIONAL, is_strict=False)
        self._has_met = False

    def after_load(self) -> None:
        """An optimizer that was saved after `eval()` changes each rank's weights in `train()`."""
        if self.schedules and any(hasattr(own, "train") for own in self._optimizers):
            self._has_met, self._weights = True, ""

    def signals(self) -> set[int]:
        """After a whole step, on every rank: those to act on now. All ranks get them at one step.

        It waits only once a rank has had one, or if the ranks have just met.
        """
        preemption = self.preemption
        if queries.size() == 1 or not self._optimizers:
            preemption.heard.update(preemption.own)
            preemption.restart()
        elif self._is_between_steps:
            preemption.ask_all()
        elif (steps := self.steps()) != self._steps_polled:
            self._steps_polled = steps
            preemption.after_step()
        if preemption.steps >= preemption.due and self._meet("a stop for a signal", _Kind.STOP):
            self.leave_swarms(is_urgent=True)
            return preemption.take()
        return set()

    def _meet(self, name: str, kind: _Kind, is_strict: bool = True) -> bool:
        """Says whether all ranks were there. Only a stop returns otherwise, to take more steps."""
        preemption = self.preemption
        while True:
            if not self.is_idle:
                self._flush()
            reports = self._exchange(name, kind, is_strict)
            arrivals = [report.content for report in reports]
            stopping = [own for own in arrivals if own.kind == _Kind.STOP]
            furthest = max(own.polled_steps for own in arrivals)
            if stopping and len(stopping) < len(arrivals):
                if kind == _Kind.STOP:
                    preemption.due, self._is_awaited = math.inf, True
                    return False
            elif any(own.polled_steps < furthest for own in stopping):
                preemption.due = furthest
                if preemption.steps < furthest:
                    return False
            else:
                self._conclude(reports)
                if all(own.kind >= kind for own in arrivals):
                    return True

    def _flush(self) -> None:
        try:
            for schedule in self.schedules:
                schedule.flush()
        except MismatchError as error:
            raise MismatchError(f"{error}. {_ON_EVERY_RANK}") from None

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(p for own in self._optimizers for p in parameters_of(own)))

    def _exchange(self, name: str, kind: _Kind, is_strict: bool) -> list[Report[_Arrival]]:
        preemption, job = self.preemption, session.current()
        weights = digest(checksums(self._parameters())) if queries.size() > 1 else ""
        own = _Arrival(
            name,
            kind,
            is_strict,
            steps=self.steps() - self._steps_met,
            weights=weights,
            patterns=digest(_rank_patterns(self._models)),
            has_changed=weights != self._weights,
            signals=sorted(preemption.own | preemption.heard),
            polled_steps=preemption.steps,
            polls=preemption.polls,
        )
        reports = [Report(own, [job.rank])]
        if queries.size() > 1 and self._optimizers:
            said = share(job, job.everyone, "an evaluation, a save or the end of training", own)
            reports = [Report(_Arrival(*report.content), report.ranks) for report in said]
        preemption.heard.update(*(report.content.signals for report in reports))
        preemption.end_polls(max(report.content.polls for report in reports))
        return reports

    def _conclude(self, reports: list[Report[_Arrival]]) -> None:
        arrivals = [report.content for report in reports]
        self._steps_met = self._steps_polled = self.steps()
        self._has_met, self._is_awaited = True, False
        self.preemption.restart()
        _require_same_point(reports)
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
            if differ:
                for optimizer in self._optimizers:
                    optimizer.flush()  # It names the tensor, in an error or in a warning.
            _require_one_pattern(reports)


def _require_same_point(reports: Sequence[Report[_Arrival]]) -> None:
    for one in reports:
        for other in reports:
            ours, theirs = one.content, other.content
            may_skip = _Kind.OPTIONAL in (ours.kind, theirs.kind) and ours.steps == theirs.steps
            if ours.name != theirs.name and not may_skip:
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
