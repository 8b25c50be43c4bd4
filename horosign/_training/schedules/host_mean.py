"""The mean of a host's gradients, which its ranks take during backward, as under DDP."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Sequence

import torch

from horosign._collectives.compression import Compression
from horosign._collectives.options import Average
from horosign._job.process_sets import ProcessSet
from horosign._job.reports import Report
from horosign._torch import Scaling
from horosign._training.reducers.average import Averaging, Copies
from horosign._training.reducers.suspects import sample_of
from horosign._training.replica import Replica
from horosign._training.report import RoundReport, StepReport
from horosign._training.schedules.in_backward import InBackward
from horosign._training.voters import Voters
from horosign.optim._parameters import Entry, Gradients


class _Averaging(Averaging):
    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        # By round, of the last steps: each bucket's sum, which a NaN or an infinity spoils.
        self.sums: deque[list[tuple[int, torch.Tensor]]] = deque([[]], maxlen=3)
        self.rounds = 0

    def _make_bucket(self, number: int, entries: Sequence[Entry]) -> Copies:
        label = f"bucket {number} of the mean for optimizer {self.replica.number}"
        return Copies(entries, self.replica, label, keeps_memory=False)

    def cast(self, bucket: Copies, gradients: Gradients) -> None:
        super().cast(bucket, gradients)
        self.sums[-1].append((self.rounds, bucket.total()))


class HostMean(InBackward):
    """It comes before the schedule of the optimizer, which then takes the host for one rank."""

    def __init__(self, outer: Replica, host: ProcessSet, overlap: bool) -> None:
        options = dataclasses.replace(
            outer.options,
            op=Average,
            compression=Compression.none,
            predivide=1.0,
            overlap=overlap,
        )
        replica = Replica(outer.optimizer, outer.names, options, Voters(host), outer.number)
        self._averaging = _Averaging(replica)
        super().__init__(self._averaging)
        self._outer, self._sample = outer, sample_of((), 0)
        self._sampled = -1

    def announce(self) -> None:
        """The outer schedule does."""

    def _mend(self) -> None:
        """The outer schedule compares all ranks' weights, and decides."""

    def round(self, reports: list[Report[RoundReport]]) -> None:
        if self._sampled != self._outer.steps:
            self._sampled = self._outer.steps
            self._sample = sample_of(self.replica.entries, self._sampled)
        super().round(reports)
        self._averaging.rounds += 1

    def complete(self, scaling: Scaling | None) -> None:
        """In `step()`: reduce what backward has not."""
        self.attach()
        self._was_synchronized = False
        self.step(scaling)
        self._averaging.sums.append([])
        self._outer.same_data.is_proven |= self.replica.same_data.is_proven

    def meet(self, does: str) -> None:
        """Outside a step, before the host speaks. A rank that is alone in that is found at once."""
        self.attach(has_work=False)
        self._wait(lambda: StepReport(does))

    def first_nonfinite(self) -> int | None:
        """The first recent round to which this rank brought a NaN or an infinity."""
        sums = [pair for step in self._averaging.sums for pair in step]
        for step in self._averaging.sums:
            step.clear()
        return next((number for number, total in sums if not total.isfinite()), None)

    def sample(self) -> torch.Tensor:
        return self._sample
