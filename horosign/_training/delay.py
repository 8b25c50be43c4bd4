"""The course of a delayed step, for votes and averages alike.

A step first takes in what the last one sent, then sends its own ballot and flags, and only then
touches the weights. So the link is busy for as much of the time as can be.
"""

from __future__ import annotations

import abc
import copy
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from horosign import _log, _torch
from horosign._collectives import requests
from horosign._errors import HorosignError, MismatchError
from horosign._job.reports import Note, meet
from horosign._job.session import Own, Pending
from horosign._training import checks
from horosign._training.driver import Options
from horosign._training.scheduled import Scheduled
from horosign._training.schedules.choices import Delayed
from horosign._training.team import Report
from horosign.optim._parameters import Entry, Groups, select

_LISTS = frozenset(["params", "param_names"])  # The keys of a group that are not options.


@dataclass
class Flight:
    """A step that has been sent."""

    meeting: Pending
    groups: Groups  # Its options, as they were.
    own: int  # The parameters for which this rank had a gradient; none if one was not finite.
    agreed: int = 0  # Once it has landed: those that its verdict moves; none if that is dropped.


def _standing_in(entry: Entry, weight: torch.Tensor) -> Entry:
    twin = copy.copy(entry)
    twin.parameter, twin.dtype = weight, weight.dtype
    return twin


class Delay(Scheduled):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        options: Options,
        schedule: Delayed,
    ) -> None:
        super().__init__(optimizer, names, options, schedule)
        self.schedule = schedule
        self._steps: int = 0  # Counted up to the end of the warm-up.
        self._has_started = self._must_agree_on_steps = False
        self._has_warned_of_edits = False
        self._forget()

    def _forget(self) -> None:
        self._flight: Flight | None = None  # In the air.
        self._landed: Flight | None = None  # Its verdict is here, and has yet to be applied.
        self._placed: Flight | None = None  # Its local step is in the weights.
        self._edited = 0  # The parameters that were edited while they held a local step.
        self._planned = None
        self.is_flushed = True

    @abc.abstractmethod
    def make_delayed_parcels(self) -> None:
        """For `self.plan`. Every member calls it, with nothing outstanding."""

    @abc.abstractmethod
    def prepare(self, as_zeros: bool) -> str:
        """Get this step ready to be sent, and name a parameter that is not finite, if any."""

    @abc.abstractmethod
    def send(self, own: int) -> None:
        """Start the exchange, then commit the private state of the `own` parameters."""

    @abc.abstractmethod
    def receive(self, flight: Flight, notes: list[Note]) -> None:
        """Wait for the exchange, and keep its result out of the way of the next."""

    @abc.abstractmethod
    def advance(self, placed: Flight | None, landed: Flight | None, local: Flight | None) -> int:
        """Replace the local step, and say in which parameters an edit was adopted."""

    @abc.abstractmethod
    def shared(self, entry: Entry) -> torch.Tensor:
        """A planned parameter's shared weight, as the last `advance` left it."""

    def exact(self, entry: Entry) -> torch.Tensor:
        """The weight of a parameter that holds no local step, or its master if it has one."""
        return entry.parameter.detach()

    def flags(self) -> Report:
        """What else the other ranks must learn with this step's ballot."""
        return {}

    def start_afresh(self, in_new_session: bool) -> None:
        if in_new_session or self._planned is None:
            super().start_afresh(in_new_session)
        if in_new_session:
            # Survivors may have applied different verdicts, so only the weights as they are count.
            self._forget()
        self._must_agree_on_steps, self._has_started = self._has_started, True

    def warms_up(self) -> bool:
        """Count a step, and say whether it is a synchronous one."""
        if self._must_agree_on_steps and self.schedule.warmup_steps:
            label = f"the warm-up of optimizer {self.number}"
            notes = meet(self.session, self.members, label, self._steps)
            self._steps = max(note.content for note in notes)
        self._must_agree_on_steps = False
        if self._steps >= self.schedule.warmup_steps:
            return False
        self._steps += 1
        return True

    def delayed_step(self) -> None:
        self._land()
        self._follow_model()
        bad = first_bad = self.prepare(as_zeros=False)
        if bad and self.options.on_nonfinite == "zero":
            bad = self.prepare(as_zeros=True)
        own = 0 if bad else self.parameters.with_gradients()
        self._describe(self.meetings % checks.CHECKSUM_EVERY == 0)
        meeting = self._post(
            "steps", used=f"{own:x}", nonfinite=first_bad, drops=bool(bad), **self.flags()
        )
        groups = [{k: copy.deepcopy(g[k]) for k in g.keys() - _LISTS} for g in self._groups]
        self._flight, self.is_flushed = Flight(meeting, groups, own), False
        self.meetings += 1
        self.send(own)
        self._advance(self._flight if self.schedule.local_update else None)

    @property
    def _groups(self) -> Groups:
        return self.optimizer.param_groups

    def _advance(self, local: Flight | None) -> None:
        placed, landed = self._placed, self._landed
        if placed or landed or local:
            edited = self.advance(placed, landed, local)
            self._edited |= edited if placed else 0
            self._placed, self._landed = local, None

    def _take_off(self) -> None:
        """Remove the local step, and nothing else."""
        if self._placed:
            self._edited |= self.advance(self._placed, None, None)
            self._placed = None

    def _post(self, action: str, **flags: object) -> Pending:
        """All of an optimizer's meetings share one name, so ranks that are out of step notice."""
        report = {"does": action, "digests": self.checks.digests, "edited": bool(self._edited)}
        return self.post(Own(f"the delayed step of optimizer {self.number}"), report | flags)

    def _describe(self, with_weights: bool) -> None:
        self.checks.describe("options", checks.describe_options(self._groups))
        weights = None
        if with_weights and self.members.size > 1 and not self._edited:
            entries = list(self.parameters.entries)
            for entry in select(entries, self.plan.mask if self._placed else 0):
                entries[entry.index] = _standing_in(entry, self.shared(entry).to(entry.dtype))
            weights = checks.describe_weights(entries)
        self.checks.describe("weights", weights)

    def _require_one_course(self, notes: list[Note]) -> None:
        """Raise if the ranks differ in such a way that their ballots may never meet."""
        if absent := set(self.members.ranks).difference(*(note.ranks for note in notes)):
            raise HorosignError(
                f"a delayed step needs rank {min(absent)}, which has called join(); give every "
                "rank the same number of steps, or use hs.Async, which does not need that"
            )
        models = [
            Note({"digests": {"model": n.content["digests"]["model"]}}, n.ranks) for n in notes
        ]
        self.checks.review(self.session, self.members, models)
        first = notes[0]
        for note in notes:
            if note.content["does"] != first.content["does"]:
                raise MismatchError(
                    f"rank {note.ranks[0]} {note.content['does']} where rank {first.ranks[0]} "
                    f"{first.content['does']}; under hs.Delayed every rank must take the same "
                    "steps with the same trainable parameters, and flush at the same point"
                )

    def _land(self) -> None:
        if (flight := self._flight) is None:
            return
        notes = flight.meeting.wait()
        self._require_one_course(notes)
        for parcel in self.parcels:
            if parcel.pending is not None:
                parcel.pending.wait()
        self._flight = None
        try:
            self.checks.review(self.session, self.members, notes)
            if self._commits(notes):
                masks = (int(note.content["used"], 16) for note in notes)
                flight.agreed = functools.reduce(operator.or_, masks)
        finally:
            self.receive(flight, notes)
            self._landed = flight
        if any(note.content["edited"] for note in notes):
            self._share_edits()

    def _commits(self, notes: list[Note]) -> bool:
        dropping = [note for note in notes if note.content["drops"]]
        for note in (dropping or [note for note in notes if note.content["nonfinite"]])[:1]:
            where = f"'{note.content['nonfinite']}' on rank {note.ranks[0]} in the last step"
            if not self.skips.tries_zeros(where, self.members, bool(dropping)):
                return False
        self.skips.in_a_row = 0
        return True

    def _share_edits(self) -> None:
        """An edit such as a clamp sees each rank's own local step, and so ends differently on
        each. Where it has, all take the result of the first rank that made it."""
        self._take_off()
        label = f"the edits to the weights of optimizer {self.number}"
        editors = meet(self.session, self.members, label, f"{self._edited:x}")
        self._edited, roots = 0, {}
        for note in reversed(editors):
            edited = select(self.parameters.entries, int(note.content, 16))
            roots.update(dict.fromkeys(edited, note.ranks[0]))
        weights = {entry: self.exact(entry) for entry in self.parameters.entries if entry in roots}
        sums = [checks.describe_weights([_standing_in(*pair)]) for pair in weights.items()]
        notes = meet(self.session, self.members, label, sums)
        process_set = self.options.process_set
        for place, (entry, weight) in enumerate(weights.items()):
            if all(note.content[place] == notes[0].content[place] for note in notes):
                continue
            root = roots[entry]
            requests.broadcast([weight], root, Own(label), process_set, in_place=True).wait()
            entry.parameter.data.copy_(weight)
            _torch.mark_changed([entry.parameter])
            if not self._has_warned_of_edits:
                self._has_warned_of_edits = True
                _log.warn(
                    f"an edit left '{entry.name}' different on different ranks, so all took rank "
                    f"{root}'s, at the cost of a broadcast; to avoid that, edit alike on every "
                    "rank, inside `with optimizer.shared_weights():`",
                    self.members,
                )

    def _follow_model(self) -> None:
        """Make new buckets if parameters have been added, unfrozen or converted."""
        self.refresh()
        entries, trainable = self.parameters.entries, self.trainable()
        if self._planned and self._planned[0] is entries and not trainable & ~self._planned[1]:
            return
        if self._planned:
            self._drain("changes its trainable parameters", compares=False)
        if self._planned and self._planned[0] is entries:
            trainable |= self._planned[1]
        self.plan.mask, self._planned = trainable, (entries, trainable)
        self.make_delayed_parcels()

    def _drain(self, action: str, compares: bool) -> None:
        self.refresh()
        try:
            self._land()
        finally:
            if self._flight is None:
                self._advance(None)
                self.is_flushed = True
        self._describe(compares)
        notes = self._post(action).wait()
        self._require_one_course(notes)
        if any(note.content["edited"] for note in notes):
            self._share_edits()
        if compares:
            self.checks.review(self.session, self.members, notes)

    def flush(self, *, compares: bool = True) -> None:
        if self.is_member and not self.is_flushed:
            self.attach()
        if self.is_member and not self.is_flushed:  # A new session has nothing outstanding.
            self._drain("flushes", compares)

    def lift_local_step(self) -> Callable[[], None]:
        placed = self._placed
        self._take_off()
        return lambda: self._advance(placed) if placed else None

    def shared_state(self) -> dict[str, Any]:
        return {**super().shared_state(), "warmup_steps_taken": self._steps}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        super().load_shared_state(shared)
        if self._planned is None:
            self._steps = shared.get("warmup_steps_taken", self._steps)
