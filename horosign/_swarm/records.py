"""What sites write to the store: messages, and verdicts that hold the whole state of the run.

They are stored as JSON under these field names, so a change here is a change of the format.
Times are on the run's own clock, which is the sum of the turns' durations.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from horosign._swarm import ranges
from horosign._swarm.ranges import Ranges

# A site rests once all its work is counted, and has finished if the run's data is done by then.
Activity = Literal["training", "resting", "finished"]
_ENDLESS = 2**24  # Epochs.
_TURN_0 = json.loads(
    '{"turn": 0, "writer": -1, "part": null, "counted": [], "clock": 0.0, "usual_seconds": 0.1, '
    '"moves": 0, "due": 0, "steps": 0, "sites": {}, "next_site": 0, "former": [], "data": [], '
    '"free": [], "unsaved": 0, "buffer_weights": []}'
)


def encode(record: object) -> bytes:
    def fields_of(own: Any) -> dict[str, object]:
        return {each.name: getattr(own, each.name) for each in dataclasses.fields(own)}

    return json.dumps(record, default=fields_of, separators=(",", ":")).encode()


class Plan(NamedTuple):
    """How long a run is: so many `epochs`, or else so many `steps` of all sites together."""

    length: int  # Of the data.
    epochs: float
    steps: int = 0

    @property
    def places(self) -> int:
        return self.length * _ENDLESS if self.steps else max(round(self.length * self.epochs), 1)

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else f"{self.epochs:g} epoch(s)"


@dataclass(frozen=True)
class Report:
    """What a site says of itself in every message."""

    activity: Activity = "resting"
    steps: int = 0  # Those that are counted.
    samples: int = 0
    speed: float = 0.0  # Samples a second.
    step_seconds: float = 0.0
    turn_seconds: float = 0.0  # The shortest turn that would suit it.
    fetch_seconds: float = 0.0  # How long a ballot takes to reach it.
    bytes_sent: int = 0
    data: Sequence[float] = ()  # Its `Plan`.
    asked: int = 0  # How many places of the data it has asked for in all.
    trained: int = 0  # How many it has trained on that are not done yet.
    loss: float | None = None  # The mean of its last steps, if it knows one.
    step_samples: int = 0  # The samples in one of its steps, if its framework has said so.
    steps_asked: int = 0  # In all, where the plan limits the steps.
    steps_taken: int = 0  # With those that are not counted yet.
    is_leaving: bool = False  # Its ballots then wait for no others.


class Ballot(NamedTuple):
    part: int
    code: int
    length: float  # Of its distance, scaled to one step.


@dataclass(frozen=True)
class Message:
    report: Report = Report()
    name: str = ""  # These two are in a site's first message.
    token: str = ""  # Random, so that a site knows that message for its own.
    ballot: Ballot | None = None
    done: Ranges = ()  # Data whose steps have been counted since its last message.
    snapshot: Sequence[int] = ()  # The part and the turn of one that it has written.
    leaves: str = ""  # Why.

    @classmethod
    def decode(cls, text: bytes) -> Message:
        found = json.loads(text)
        ballot = found["ballot"] and Ballot(*found["ballot"])
        return cls(**found | {"report": Report(**found["report"]), "ballot": ballot})


class Waiting(NamedTuple):
    """A ballot that has been read, and waits for its part's turn."""

    message: int
    code: int
    length: float


@dataclass(frozen=True)
class Member:
    """A living site."""

    name: str
    joined: float
    heard: float
    report: Report = Report()
    messages: int = 0  # How many of its messages have been read.
    voted: Sequence[float] = ()  # The run's count of moves and its clock at the site's last ballot.
    waiting: Mapping[int, Waiting] = field(default_factory=dict)  # By part.
    lengths: Mapping[int, float] = field(default_factory=dict)  # Of its recent ballots, by part.
    held: Ranges = ()  # The data that it has been given, and that is not done.
    granted: int = 0
    steps_granted: int = 0

    @classmethod
    def of(cls, found: dict[str, Any]) -> Member:
        found["waiting"] = {int(part): Waiting(*own) for part, own in found["waiting"].items()}
        found["lengths"] = {int(part): own for part, own in found["lengths"].items()}
        found["report"] = Report(**found["report"])
        return cls(**found)


class Former(NamedTuple):
    """A site that is gone. If it comes back, it does so under a new number."""

    number: int
    name: str
    cause: Literal["left", "silent", "outlier", "full"]
    reason: str
    heard: float
    steps: int
    bytes_sent: int


class Counted(NamedTuple):
    site: int
    message: int
    code: int
    share: float


@dataclass(frozen=True)
class Verdict:
    """One turn's decision, and the run after it. That of turn 0 is not stored."""

    previous: str  # The digest of the verdict before.
    snapshots: Sequence[Sequence[int]]  # For each part, the turns of its last but one and its last.
    turn: int = 0
    writer: int = -1  # The first choice for the next verdict, who has usually written this one.
    part: int | None = None  # None in a turn that counts no ballot.
    counted: Sequence[Counted] = ()
    clock: float = 0.0
    usual_seconds: float = 0.1  # Of a turn that moves the weights.
    moves: int = 0  # How many turns have.
    due: int = 0  # The part whose turn is next.
    steps: int = 0
    sites: Mapping[int, Member] = field(default_factory=dict)
    next_site: int = 0
    former: Sequence[Former] = ()  # The last few.
    data: Sequence[float] = ()  # The run's `Plan`.
    step_samples: int = 0  # Of the first site that has said so. Frameworks count in such steps.
    free: Ranges = ()  # The data that no site holds, and that is not done.
    unsaved: int = 0  # The ballots that have counted since the last snapshot of any part.
    buffer_weights: Sequence[Sequence[float]] = ()  # Time, weight and site of each recent one.

    @classmethod
    def decode(cls, text: bytes) -> Verdict:
        found = json.loads(text)
        found["counted"] = [Counted(*own) for own in found["counted"]]
        found["former"] = [Former(*own) for own in found["former"]]
        found["sites"] = {int(number): Member.of(own) for number, own in found["sites"].items()}
        verdict = cls(**found)
        vars(verdict)["text"] = text
        return verdict

    @classmethod
    def first(cls, run_id: str, parts: int) -> Verdict:
        """That of turn 0. Turn 1 has the digest of this text, so no later field may get into it."""
        fields = {"previous": run_id, "snapshots": [[0, 0]] * parts, **_TURN_0}
        return cls.decode(encode(fields))

    @cached_property
    def text(self) -> bytes:
        return encode(self)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:32]

    @cached_property
    def undone(self) -> Ranges:
        return ranges.union(self.free, *(site.held for site in self.sites.values()))

    @cached_property
    def plan(self) -> Plan | None:
        return Plan(*self.data) if self.data else None  # type: ignore[arg-type]

    @property
    def is_data_done(self) -> bool:
        plan = self.plan
        return plan is not None and (not self.undone or 0 < plan.steps <= self.steps)

    @property
    def free_steps(self) -> int:
        """Those of the plan that are neither counted nor granted to a site."""
        held = (max(own.steps_granted - own.report.steps, 0) for own in self.sites.values())
        return max(self.plan.steps - self.steps - sum(held), 0) if self.plan else 0

    @property
    def has_free_work(self) -> bool:
        return bool(self.free_steps if self.plan and self.plan.steps else self.free)

    def epoch(self, trained: Mapping[int, int] | None = None) -> float:
        """The passes over the data so far. `trained` replaces what some sites have reported."""
        if self.plan is None:
            return 0.0
        reported = {number: site.report.trained for number, site in self.sites.items()}
        left = ranges.size(self.undone) - sum((reported | dict(trained or {})).values())
        return (self.plan.places - max(left, 0)) / self.plan.length

    def progress(
        self, trained: Mapping[int, int] | None = None, taken: Mapping[int, int] | None = None
    ) -> float:
        """From 0 to 1. `taken` replaces the counts of steps that some sites have reported."""
        if (plan := self.plan) is None:
            return 0.0
        if not plan.steps:
            return round(self.epoch(trained) * plan.length) / plan.places
        uncounted = (
            max((taken or {}).get(number, own.report.steps_taken) - own.report.steps, 0)
            for number, own in self.sites.items()
        )
        return min((self.steps + sum(uncounted)) / plan.steps, 1.0)
