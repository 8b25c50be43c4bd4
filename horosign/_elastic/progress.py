"""Taking samplers back to the last position up to which every rank's steps are in the weights.

Under a schedule, a rank's own position says little about the others', and a dead rank cannot be
asked. So each step is sent with its rank's position in the data, which the schedule keeps once the
step's verdict has been applied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from horosign._elastic.sampler import ElasticSampler
from horosign._training.handle import Handle, Position


def _position(samplers: Sequence[ElasticSampler]) -> Position:
    """The end of an epoch is the start of the next."""
    return [
        [int(own.epoch) + 1, 0]
        if own.processed_num >= len(own.dataset)
        else [int(own.epoch), int(own.processed_num)]
        for own in samplers
    ]


class Progress:
    """Of the samplers and the scheduled optimizers among `values`, in one order on every rank."""

    def __init__(self, values: Iterable[object]) -> None:
        values = list(values)
        self._samplers = [value for value in values if isinstance(value, ElasticSampler)]
        self._optimizers = [own for own in map(Handle.of, values) if own and own.has_schedule]

    def follow(self) -> None:
        for optimizer in self._optimizers:
            optimizer.send_positions(functools.partial(_position, self._samplers))

    def rewind(self, from_root: Callable[[Any], Any]) -> int | None:
        """By rank 0's positions, as its weights are those that count. Every rank calls it.

        Returns the epoch that a sampler has gone back to, if any has.
        """
        if not (self._samplers and self._optimizers):
            return None
        applied = [at for own in self._optimizers for at in own.positions.values() if at]
        states = []
        for sampler, own, *others in zip(
            self._samplers, _position(self._samplers), *applied, strict=False
        ):
            epoch, processed = least = min([own, *others], key=tuple)
            position = {"epoch": epoch, "processed_num": processed} if least != own else {}
            states.append(sampler.state_dict() | position)
        earlier = []
        for sampler, state in zip(self._samplers, from_root(states), strict=True):
            if state["epoch"] < sampler.epoch:
                earlier.append(state["epoch"])
                sampler._has_gone_back = True
            sampler.load_state_dict(state)
        for optimizer in self._optimizers:
            optimizer.positions = {}
        return min(earlier, default=None)
