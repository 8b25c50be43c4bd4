"""Moving a bucket's weights some time after its state was committed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from horosign import _kernels, _torch
from horosign.optim._bucket import Bucket, UpdateRule
from horosign.optim._parameters import Entry, Groups, select

Rates = Sequence[tuple[float, float]]  # The learning rate and weight decay of each group.


def rates_of(groups: Groups) -> list[tuple[float, float]]:
    return [(float(group["lr"]), float(group["weight_decay"])) for group in groups]


class Move(NamedTuple):
    """One step along `bits`, for the parameters in `mask`."""

    bits: torch.Tensor
    rates: Rates
    mask: int


class Weights:
    def __init__(self, bucket: Bucket, rule: UpdateRule) -> None:
        self._bucket, self._rule = bucket, rule
        self._kernels = _kernels.kernels(bucket.device)
        self._has_master = bucket.dtype.itemsize == 2
        self._copies: dict[Entry, torch.Tensor] = {}
        self._edited = torch.zeros(len(bucket.entries), dtype=torch.int32, device=bucket.device)
        self._slots = np.zeros(len(bucket.entries), _kernels.SLOT)
        self._tracks = np.zeros(len(bucket.entries), _kernels.TRACK)
        for table in (self._slots, self._tracks):
            table["numel"] = [entry.numel for entry in bucket.entries]
            table["first_word"] = bucket.starts[:-1]

    def shared(self, entry: Entry) -> torch.Tensor:
        """Where `advance` keeps the weight that all ranks have in common: a master, or a copy."""
        if self._has_master:
            state = self._rule.state[entry.parameter]
            master = state.get("master", entry.parameter)
            state["master"] = master = entry.conformed(master, torch.float32, "the master")
            return master
        if entry not in self._copies:
            self._copies[entry] = entry.empty(entry.dtype).zero_()
        return self._copies[entry]

    def _factors(self, move: Move | None) -> list[tuple[float, float]]:
        """Each parameter's lr and decay. Those of 0 and 1 leave it alone."""
        entries = self._bucket.entries
        if move is None:
            return [(0.0, 1.0)] * len(entries)
        by_group = [(lr, 1 - lr * weight_decay) for lr, weight_decay in move.rates]
        moved = set(select(entries, move.mask))
        return [by_group[entry.group] if entry in moved else (0.0, 1.0) for entry in entries]

    @contextlib.contextmanager
    def _addresses(self, entries: Sequence[Entry]) -> Iterator[list[int]]:
        weights = [
            e.parameter if e.is_dense else e.conformed(e.parameter, e.dtype, "the weight")
            for e in entries
        ]
        yield [weight.data_ptr() for weight in weights]
        for entry, weight in zip(entries, weights, strict=True):
            if not entry.is_dense:
                entry.parameter.data.copy_(weight)
        _torch.mark_changed(entry.parameter for entry in entries)

    def apply(self, verdict: Move) -> None:
        """Move weights that hold no local step."""
        bucket = self._bucket
        entries = select(bucket.entries, verdict.mask)
        chosen = set(entries)
        self._slots["lr"], self._slots["decay"] = zip(*self._factors(verdict), strict=True)
        slots = self._slots[[entry in chosen for entry in bucket.entries]]
        if self._has_master:
            slots["master"] = [self.shared(entry).data_ptr() for entry in entries]
        with self._addresses(entries) as slots["weight"]:
            self._kernels.commit(
                _kernels.table(slots, bucket.dtype),
                _kernels.planes(verdict.bits),
                _kernels.stream(bucket.device),
            )

    def advance(self, placed: Move | None, verdict: Move | None, local: Move | None) -> None:
        """In one pass: take the `placed` local step off, apply `verdict`, and place `local`."""
        bucket, tracks, moves = self._bucket, self._tracks, (placed, verdict, local)
        tracks["shared"] = [self.shared(entry).data_ptr() for entry in bucket.entries]
        for number, move in enumerate(moves):
            tracks["moves"][:, number] = self._factors(move)
        self._edited.zero_()
        with self._addresses(bucket.entries) as tracks["weight"]:
            self._kernels.advance(
                _kernels.table(tracks, bucket.dtype),
                [(0, 0) if move is None else _kernels.planes(move.bits) for move in moves],
                self._edited.data_ptr(),
                _kernels.stream(bucket.device),
            )

    def edited(self) -> int:
        """The parameters in which the last `advance` adopted an edit."""
        pairs = zip(self._bucket.entries, self._edited.tolist(), strict=True)
        return sum(1 << entry.index for entry, flag in pairs if flag)
