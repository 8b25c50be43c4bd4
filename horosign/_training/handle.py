"""All that checkpoints, elastic training and the frameworks may ask of a wrapped optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from horosign._collectives.options import MajorityVote
from horosign._job.session import Label
from horosign._training.common.checks import OWN_GRADIENTS
from horosign._training.common.report import Position
from horosign._training.gradients.reducers.vote import Vote
from horosign._training.hooks import after_training_loss
from horosign._training.local.rendezvous import flush_local_steps
from horosign._training.schedules.choices import Async, Local
from horosign._training.schedules.deferred import Deferred, abandon_all, attach_all, flush_verdicts
from horosign._training.swarm import SAME_BATCHES, SwarmSchedule
from horosign._training.wrapper import DistributedOptimizer, Wrapper

__all__ = [
    "OWN_GRADIENTS",
    "SAME_BATCHES",
    "Async",
    "DistributedOptimizer",
    "Handle",
    "Local",
    "Position",
    "Wrapper",
    "abandon_all",
    "after_training_loss",
    "attach_all",
    "flush_local_steps",
    "flush_verdicts",
]


class Handle:
    """It has no state of its own, so make one wherever it is needed."""

    def __init__(self, optimizer: Wrapper) -> None:
        self._driver = optimizer._driver
        self._schedule, self._replica = self._driver.schedule, self._driver.replica
        self.inner = self._driver.optimizer  # The optimizer that was wrapped.
        self.votes_by_host = self._replica.voters.is_by_host
        self.is_sharded = self._replica.voters.is_sharded
        self.has_schedule = isinstance(self._schedule, Deferred)
        self.swarm = self._schedule.swarm if isinstance(self._schedule, SwarmSchedule) else None
        self.allows_unequal_steps = self._schedule.allows_unequal_steps
        # A step waits for every rank's step of this many steps ago. None: it waits for no rank.
        self.delay = self._schedule.delay

    @classmethod
    def of(cls, thing: object) -> Handle | None:
        """None unless it is a wrapped optimizer."""
        return cls(thing) if isinstance(thing, Wrapper) else None

    # Steps

    @property
    def is_member(self) -> bool:
        """Outside its process set, an optimizer steps alone and has no shared state."""
        return self._replica.is_member

    @property
    def steps(self) -> int:
        """The calls of `step()` on this rank."""
        return self._replica.meter.counts["steps"]

    def is_in_lockstep(self) -> bool:
        """Whether all members must take the next step before any may flush. All of them ask."""
        return not (self.allows_unequal_steps and self._schedule.current().allows_unequal_steps)

    def steps_on_one_gradient(self) -> bool:
        """Whether the optimizer's own state must then be equal on all members. All of them ask."""
        schedule = self._schedule.current()
        votes_on_updates = schedule.moves_weights and self._replica.options.op == MajorityVote
        return not (votes_on_updates or schedule.steps_alone)

    @property
    def all_skipped_last_step(self) -> bool:
        """For a GradScaler's overflow. One under local steps concerns this rank alone."""
        return self._driver.has_overflowed and not self._schedule.steps_alone

    @property
    def is_outstanding(self) -> bool:
        """Whether this rank has steps that only a flush would bring into the shared weights."""
        return isinstance(self._schedule, Deferred) and self._schedule.is_outstanding

    def attach(self) -> None:
        """Catch up with the job now, rather than in the next call. It may wait for the others."""
        self._schedule.attach(has_work=False)

    def flush(self) -> None:
        """As the optimizer's own, but it does not compare the replicas."""
        self._schedule.flush(compares=False)

    # Frameworks

    @property
    def is_adopted(self) -> bool:
        return self._driver.is_adopted

    def adopt(self, *, steps_alone: bool = False) -> None:
        """One of horosign's classes drives it. If it `steps_alone`, it never exchanges anything."""
        if isinstance(self._schedule, SwarmSchedule):
            self._schedule.needs_loader = True
        self._driver.is_adopted = True
        self._replica.is_alone |= steps_alone

    def label(self, subject: str) -> Label:
        """For a series of operations on this optimizer's behalf."""
        return self._replica.peers.label(subject, counted=True)

    # Checkpoints

    def voter_layout(self) -> object:
        """Plain data that is equal in two jobs only if their ranks vote in the same groups."""
        return self._replica.voters.layout()

    def parameters(self) -> list[torch.Tensor]:
        """In the order by which the shared state numbers them."""
        return [entry.parameter for entry in self._replica.entries]

    def shared_state(self) -> dict[str, Any]:
        """What belongs to the whole job, and is in no `state_dict()`. Every member calls it."""
        self.attach()
        reducer = self._driver.reducer
        return ({} if reducer is None else reducer.shared_state()) | self._schedule.shared_state()

    def load_shared_state(self, shared: Mapping[str, Any], *, same_voters: bool = True) -> None:
        """After `load_state_dict()`, on every member.

        A tally's carry counts votes, so it is kept only among the `same_voters`.
        """
        kept = {key: own for key, own in shared.items() if same_voters or key != "carries"}
        self.attach()
        self._replica.refresh()
        if self._driver.reducer is not None:
            self._driver.reducer.load_shared_state(kept)
        self._schedule.load_shared_state(kept)

    def undo_for_load(self) -> Callable[[], None]:
        """A load makes the ranks restart the carry. The result takes that back if it fails."""
        replica = self._replica
        before = replica.has_loaded, replica.must_zero_carry

        def undo() -> None:
            replica.has_loaded, replica.must_zero_carry = before

        return undo

    def span_orders(self, ranks: int) -> dict[torch.Tensor, list[int]] | None:
        """If a host's `ranks` each keep a span of the state: each tensor's order in memory."""
        reducer = self._driver.reducer
        if not isinstance(reducer, Vote) or reducer.sharers != ranks:
            return None
        self._replica.refresh()
        return {entry.parameter: entry.order for entry in self._replica.entries}

    # Elastic training

    @property
    def counts_commits(self) -> bool:
        """Whether the shared state is a count of commits, which needs no other rank to read."""
        is_vote = isinstance(self._driver.reducer, Vote)
        return self.is_member and is_vote and not self._schedule.moves_weights

    def send_positions(self, position: Callable[[], Position]) -> None:
        """Under a schedule, send with each step where this rank is in its data."""
        if isinstance(self._schedule, Deferred):
            self._schedule.position = position

    @property
    def positions(self) -> dict[int, Position]:
        """By rank, the position up to which its steps are in the shared weights.

        It is empty if all steps are, and every rank is where this one is.
        """
        return dict(self._schedule.positions) if isinstance(self._schedule, Deferred) else {}

    @positions.setter
    def positions(self, positions: Mapping[int, Position]) -> None:
        if isinstance(self._schedule, Deferred):
            self._schedule.positions = dict(positions)
