"""A vote whose verdict is applied one step late."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from horosign._job.reports import Note
from horosign._torch import Scaling
from horosign._training.ballots import Ballots
from horosign._training.delay import Delay, Flight
from horosign._training.team import Report
from horosign._training.voting import Voting
from horosign._training.weights import Move, Weights, rates_of
from horosign.optim._base import SignOptimizerBase
from horosign.optim._parameters import Entry, select


class _Lane:
    """A bucket, with copies of the last step's bits: this step's exchange uses the originals."""

    def __init__(self, parcel: Ballots, weights: Weights) -> None:
        self.parcel, self.weights = parcel, weights
        self.ballot = torch.empty_like(parcel.bucket.ballot)
        self.verdict = torch.empty_like(parcel.verdict)


class DelayedVoting(Delay, Voting):
    _lanes: list[_Lane]
    _lane_of: dict[int, _Lane]
    _state_was_loaded = False  # Since the last step, whose state therefore needs no correction.

    def mode(self) -> str:
        return f"{super().mode()}, and applies each verdict one step late"

    def loaded(self) -> None:
        super().loaded()
        self._state_was_loaded = True
        if not self.parcels and not self._parked:
            # The others would hear of it a step late, and zero a carry that is 0 already.
            self._loaded_carries = None

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        self.attach()
        super().load_shared_state(shared)
        self._adopt_loaded_carries([Note(self.flags(), [])])  # Every member is here.

    def sign_step(self, optimizer: SignOptimizerBase, scaling: Scaling | None) -> None:
        if self.warms_up():
            return super().sign_step(optimizer, scaling)
        try:
            self.delayed_step()
        finally:
            for parcel in self.parcels:
                parcel.bucket.release()

    def make_delayed_parcels(self) -> None:
        self.make_parcels()
        self._lanes = [_Lane(parcel, Weights(parcel.bucket, self.rule)) for parcel in self.parcels]
        self._lane_of = {e.index: lane for lane in self._lanes for e in lane.parcel.entries}

    def flags(self) -> Report:
        return {"loaded": self._carry_state()}

    def prepare(self, as_zeros: bool) -> str:
        for parcel in self.parcels:
            self.cast(parcel, as_zeros)
        return self._nonfinite()

    def send(self, own: int) -> None:
        self._state_was_loaded = False
        for parcel in self.parcels:
            parcel.send(quiet=True)
        for parcel in self.parcels:
            if parcel.mask & own:
                with self.session.timed("apply", parcel.bucket.name):
                    parcel.bucket.commit_state(self.optimizer.param_groups, own)

    def receive(self, flight: Flight, notes: list[Note]) -> None:
        for lane in self._lanes:
            lane.parcel.arrive()
            lane.ballot.copy_(lane.parcel.bucket.ballot)
            lane.verdict.copy_(lane.parcel.verdict)
        parcels = [parcel for parcel in self.parcels if parcel.mask & flight.agreed]
        assert self.agreement is not None
        if parcels:
            self.agreement.record(parcels)
        for parcel in parcels:
            parcel.commit_carry(flight.agreed)
        self._adopt_loaded_carries(notes)
        self.session.count_fp32_allreduce(self.members, sum(p.bucket.numel for p in parcels))
        if not self._state_was_loaded:
            self._correct_state(flight)

    def _correct_state(self, flight: Flight) -> None:
        """Make up for what this rank could not know when it committed its state."""
        # A gradient that only others had counts as zeros here.
        missed = flight.agreed & ~flight.own
        for lane in self._lanes:
            if (bucket := lane.parcel.bucket).mask & missed:
                spare = torch.empty_like(bucket.ballot)
                bucket.cast(flight.groups, 0, 1, as_zeros=True, ballot=spare)
                bucket.commit_state(flight.groups, missed)
        # Zeros take sides by the count of commits, and cancel only if all ranks have the same.
        if not flight.agreed and not self.carries:
            for entry in select(self.parameters.entries, flight.own):
                self.rule.state[entry.parameter]["step"] -= 1

    def advance(self, placed: Flight | None, landed: Flight | None, local: Flight | None) -> int:
        def move(flight: Flight | None, bits: torch.Tensor, is_verdict: bool) -> Move | None:
            if flight is None:
                return None
            return Move(bits, rates_of(flight.groups), flight.agreed if is_verdict else flight.own)

        for lane in self._lanes:
            bucket, verdict = lane.parcel.bucket, move(landed, lane.verdict, True)
            # A step's ballot is in the bucket until it lands.
            old_bits = bucket.ballot if placed is self._flight else lane.ballot
            with self.session.timed("apply", bucket.name):
                if placed or local:
                    old, new = move(placed, old_bits, False), move(local, bucket.ballot, False)
                    lane.weights.advance(old, verdict, new)
                elif verdict:
                    lane.weights.apply(verdict)
        return sum(lane.weights.edited() for lane in self._lanes) if placed else 0

    def shared(self, entry: Entry) -> torch.Tensor:
        return self._lane_of[entry.index].weights.shared(entry)

    def exact(self, entry: Entry) -> torch.Tensor:
        return self.shared(entry) if entry.dtype.itemsize == 2 else super().exact(entry)
