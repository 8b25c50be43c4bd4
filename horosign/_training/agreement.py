"""How often each rank's bits are on the side of the verdict."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch

from horosign import _kernels, _log
from horosign._collectives import requests
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Own, Pending
from horosign._training.ballots import Ballots

WINDOW_STEPS = 50
# In `make bad-voters` an honest rank's share stays within 4 points of the median. A carry's
# rounding decides most bits, so with one they stay within 0.2, and a bad rank is only 5 behind.
_FAR_BELOW, _FAR_BELOW_WITH_CARRY = 0.08, 0.03


class Agreement:
    def __init__(self, process_set: ProcessSet, number: int, carries: bool) -> None:
        self._process_set, self._number = process_set, number
        self._far_below = _FAR_BELOW_WITH_CARRY if carries else _FAR_BELOW
        self._members = resolve(process_set)[1]
        # For each step and rank: the bits that count, and those of them against the verdict.
        self._window: deque[npt.NDArray[np.int64]] = deque(maxlen=WINDOW_STEPS)
        self._pending: Pending | None = None
        self._steps = 0
        self._named: set[int] = set()

    def record(self, parcels: Sequence[Ballots]) -> None:
        """Count this step's bits, and share the counts in the background."""
        self._collect()
        counts: dict[torch.device, torch.Tensor] = {}
        padding = 0
        for parcel in parcels:
            bucket, device, verdict = parcel.bucket, parcel.bucket.device, parcel.verdict
            if device not in counts:
                counts[device] = torch.zeros(2, dtype=torch.int64, device=device)
            _kernels.kernels(device).compare(
                _kernels.planes(bucket.ballot),
                _kernels.planes(verdict),
                bucket.words,
                counts[device].data_ptr(),
                _kernels.stream(device),
            )
            if bucket.ballot.shape[0] == 1:  # Spare bits read as unanimous votes for +1.
                padding += bucket.words * _kernels.WORD_BITS - bucket.numel
        total = np.sum([count.tolist() for count in counts.values()], axis=0) - (padding, 0)
        name = Own(f"the agreement of optimizer {self._number}")
        self._pending = requests.allgather([torch.from_numpy(total)], name, self._process_set)

    def add(self, counts: Mapping[int, Sequence[int]]) -> None:
        """Take in what some ranks have counted. Late ballots agree less, so none is named."""
        self._window.append(np.array([counts.get(rank, (0, 0)) for rank in self._members.ranks]))

    def _collect(self) -> None:
        if self._pending is None:
            return
        pending, self._pending = self._pending, None
        self._window.append(pending.wait()[0].tensor.numpy().reshape(-1, 2))
        self._steps += 1
        if self._steps % WINDOW_STEPS == 0 and self._members.size > 2:
            self._name_outliers()

    def shares(self) -> list[float]:
        self._collect()
        if not self._window:
            return [float("nan")] * self._members.size
        totals = np.sum(self._window, axis=0).tolist()
        return [1 - against / bits if bits else float("nan") for bits, against in totals]

    def _name_outliers(self) -> None:
        shares = self.shares()
        usual = float(np.median(shares))
        # Three standard deviations of a share, which matter only for a tiny model.
        chance = 1.5 / max(1, np.sum(self._window, axis=0)[:, 0].min()) ** 0.5
        for rank, share in zip(self._members.ranks, shares, strict=True):
            if share < usual - self._far_below - chance and rank not in self._named:
                self._named.add(rank)
                _log.warn(
                    f"rank {rank} agreed with the verdict in {share:.0%} of its bits over the last "
                    f"{WINDOW_STEPS} steps, where most ranks agreed in {usual:.0%}; check its "
                    "data, code and hardware",
                    self._members,
                )
