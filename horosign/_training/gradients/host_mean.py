"""The mean of a host's gradients, which its ranks take during backward, as under DDP."""

from __future__ import annotations

import dataclasses
from collections import deque

import torch

from horosign._collectives.compression import Compression
from horosign._collectives.options import Average
from horosign._job.process_sets import ProcessSet
from horosign._job.reports import Report
from horosign._torch import Scaling
from horosign._training.common.replica import Replica
from horosign._training.common.report import ReductionReport, StepReport
from horosign._training.common.voters import Voters
from horosign._training.gradients.in_backward import InBackward
from horosign._training.gradients.reducers.average import Averaging, Copies
from horosign._training.gradients.reducers.suspects import sample_of
from horosign.optim._parameters import Gradients


class _Averaging(Averaging):
    _subject, _keeps_memory = "host's own gradients", False

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        # By reduction, of the last steps: each bucket's sum, which a NaN or an infinity spoils.
        self.sums: deque[list[tuple[int, torch.Tensor]]] = deque([[]], maxlen=3)
        self.reductions = 0

    def cast(self, bucket: Copies, gradients: Gradients) -> None:
        super().cast(bucket, gradients)
        self.sums[-1].append((self.reductions, bucket.total()))


class HostMean(InBackward):
    """It comes before the schedule of the optimizer, which then takes the host for one rank."""

    def __init__(
        self, outer: Replica, host: ProcessSet, overlap: bool, mends: bool = False
    ) -> None:
        """It `mends` replicas that differ if the outer schedule does not compare them."""
        options = dataclasses.replace(
            outer.options,
            op=Average,
            compression=Compression.none,
            predivide=1.0,
            overlap=overlap,
        )
        replica = Replica(outer.optimizer, outer.names, options, Voters(host), outer.peers.number)
        self._averaging = _Averaging(replica)
        super().__init__(self._averaging)
        self._outer, self._sample = outer, sample_of((), 0)
        self._sampled, self._mends = -1, mends

    def mode(self) -> str:
        """The line of the outer schedule covers this one too."""
        return ""

    def _mend(self) -> None:
        if self._mends:
            super()._mend()

    def reduce(self, reports: list[Report[ReductionReport]]) -> None:
        if self._sampled != self._outer.steps:
            self._sampled = self._outer.steps
            self._sample = sample_of(self.replica.entries, self._sampled)
        super().reduce(reports)
        self._averaging.reductions += 1

    def complete(self, scaling: Scaling | None) -> None:
        """In `step()`: reduce what backward has not."""
        self.attach()
        self._was_synchronized = False
        self.step(scaling)
        self._averaging.sums.append([])
        self._outer.same_data.is_proven |= self.replica.same_data.is_proven

    def before_flush(self) -> None:
        """A rank that flushes while the others of its host step is found at once."""
        self.attach(has_work=False)
        self._wait(lambda: StepReport("flushes"))

    def first_nonfinite(self) -> int | None:
        """The first recent reduction to which this rank brought a NaN or an infinity."""
        sums = [pair for step in self._averaging.sums for pair in step]
        for step in self._averaging.sums:
            step.clear()
        return next((number for number, total in sums if not total.isfinite()), None)

    def sample(self) -> torch.Tensor:
        return self._sample
