"""The vote of all members, bucket by bucket."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from horosign._training.common.replica import Replica
from horosign._training.gradients.reducers.ballots import Ballots, Carries, Carry
from horosign._training.gradients.reducers.base import Move
from horosign._training.gradients.reducers.voting import Voting
from horosign.optim._bucket import Bucket
from horosign.optim._parameters import Entry, Groups, select
from horosign.optim._spans import Cuts, SplitBucket, cut


class Vote(Voting[Ballots]):
    def __init__(self, replica: Replica, shares_state: bool) -> None:
        """If it `shares_state`, the ranks of a host each keep a part of that."""
        super().__init__(replica)
        self._shares_state = shares_state and bool(self.rule.state_names)
        self._cuts: Cuts = {}
        self._idle_carries: dict[torch.Tensor, Carry] = {}  # Of parameters outside the plan.

    @property
    def sharers(self) -> int:
        """The number of ranks over which the rule's state is spread."""
        return self.replica.voters.local_size if self._shares_state else 1

    def reset(self) -> None:
        super().reset()
        self._idle_carries = {}

    def _make_bucket(self, number: int, entries: Sequence[Entry]) -> Ballots:
        abstain, voters = self.replica.options.abstain, self.replica.voters
        # Two voters agree with every verdict that is no tie, and a carry leaves no zeros.
        marks_zeros = voters.count > 2 and not self.has_carry
        given = entries, self.rule, abstain, marks_zeros
        bucket = SplitBucket(*given, self._cuts, voters.place) if self._cuts else Bucket(*given)
        label = self.peers.label(f"vote on bucket {number}")
        carries = self._idle_carries if self.has_carry else None
        return Ballots(bucket, self.replica.options, voters, label, carries)

    def make_buckets(self) -> None:
        # One that is removed from the optimizer keeps its carry for as long as it keeps its state.
        kept = {*self.rule.state, *(entry.parameter for entry in self.replica.entries)}
        self._idle_carries = {p: carry for p, carry in self._gather_carries().items() if p in kept}
        if self.sharers > 1:
            self._cuts = cut(self.replica.entries, self.rule, self.sharers)
        super().make_buckets()
        for entry in select(self.replica.entries, self.plan.mask):
            self._idle_carries.pop(entry.parameter, None)

    def _gather_carries(self) -> dict[torch.Tensor, Carry]:
        gathered = (ballots.gather_carries().items() for ballots in self.buckets)
        return self._idle_carries | dict(itertools.chain.from_iterable(gathered))

    def set_carries(self, carries: Carries) -> None:
        """On every member at once. Parameters that `carries` lacks start at 0."""
        self._idle_carries, self.replica.must_zero_carry = dict(carries), False
        for ballots in self.buckets if self.has_carry else ():
            ballots.set_carries(carries)

    def loaded(self) -> None:
        self.replica.must_zero_carry = self.has_carry and bool(self.buckets or self._idle_carries)

    def _count(self, used: int) -> list[Ballots]:
        """Take in the tally of the buckets that have a `used` parameter, and return those."""
        buckets = [ballots for ballots in self.buckets if ballots.mask & used]
        if buckets:
            self.agreement.record([(ballots.bucket, ballots.verdict) for ballots in buckets])
        for ballots in buckets:
            ballots.commit_carry(used)
        numel = sum(ballots.bucket.numel for ballots in buckets)
        self.peers.session.count_fp32_allreduce(self.peers.members, numel)
        return buckets

    def commit(self, used: int) -> list[tuple[Entry, torch.Tensor]]:
        """Apply the verdicts. For a rule that moves no weights, give them as gradients instead."""
        self.agreement.sample(self.replica.entries, self.replica.steps - 1)
        verdicts = [(ballots.bucket, ballots.verdict) for ballots in self._count(used)]
        gradients, groups, timed = [], self.replica.groups, self.peers.session.timed
        if not self.rule._moves_weights:
            for bucket, verdict in verdicts:
                with timed("apply", bucket.name):
                    gradients += bucket.unpack(verdict, used)
            return gradients
        with contextlib.ExitStack() as stack:
            with timed("apply", "all buckets, getting ready"):
                passes = [stack.enter_context(b.committing(groups, v, used)) for b, v in verdicts]
            for (bucket, _), run in zip(verdicts, passes, strict=True):
                with timed("apply", bucket.name):
                    run()
        return []

    def send_all(self, groups: Groups, used: int) -> Move:
        self.replica.has_loaded = False
        for ballots in self.buckets:
            ballots.send()
        self.agreement.sample(self.replica.entries, self.replica.steps - 1)
        self.commit_state(self.replica.groups, used)
        return Move([ballots.bucket.ballot for ballots in self.buckets], groups, used)

    def receive(self, own: Move, agreed: int, zeroes_carry: bool) -> Move:
        for ballots in self.buckets:
            ballots.arrive()
        self._count(agreed)
        if zeroes_carry:
            self.set_carries({})
        if not self.replica.has_loaded:
            self._correct_state(own, agreed)
        # Copies, as the next exchange starts before they are applied.
        return Move([ballots.verdict.clone() for ballots in self.buckets], own.groups, agreed)

    def _correct_state(self, own: Move, agreed: int) -> None:
        """Make up for what this rank could not know when it committed its state."""
        missed = agreed & ~own.mask  # A gradient that only others had counts as zeros here.
        for bucket in (ballots.bucket for ballots in self.buckets if ballots.mask & missed):
            spare = torch.empty_like(bucket.ballot)
            bucket.cast(own.groups, [None] * len(bucket.entries), 0, 1, spare)
            bucket.commit_state(own.groups, missed)
        # Zeros take sides by the count of commits, and cancel only if all ranks have the same.
        if not agreed and not self.has_carry:
            for entry in select((e for b in self.buckets for e in b.entries), own.mask):
                self.rule.state[entry.parameter]["step"] -= 1

    def shared_state(self) -> dict[str, Any]:
        replica = self.replica
        replica.refresh()
        if not self.rule._moves_weights:
            pairs = ((e.index, self.rule.state.get(e.parameter)) for e in replica.entries)
            return {"commits": {index: state["step"] for index, state in pairs if state}}
        if not self.has_carry:
            return {}
        reports = self.peers.share("saving of the carry", replica.must_zero_carry)
        carries = {} if any(report.content for report in reports) else self._gather_carries()
        known = (entry for entry in replica.entries if entry.parameter in carries)
        return {"carries": {e.index: carries[e.parameter].ordered_as(e) for e in known}}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """Carries are of use only among as many voters as saved them."""
        saved = ((self.replica.entries[n], own) for n, own in shared.get("carries", {}).items())
        self.set_carries({entry.parameter: Carry(planes, entry.order) for entry, planes in saved})
        if not self.rule._moves_weights:
            self.rule.state.clear()
            for index, commits in shared.get("commits", {}).items():
                self.rule.state[self.replica.entries[index].parameter] = {"step": commits}
