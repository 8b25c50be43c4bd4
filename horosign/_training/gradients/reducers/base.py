"""What every reducer has: a plan, and the buckets that are made from it."""

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from horosign._errors import HorosignError
from horosign._training.common.chain import Awaited
from horosign._training.common.plan import Plan
from horosign._training.common.replica import Replica
from horosign.optim._parameters import Entry, Gradients, Groups, gradients_of


class Transfer(abc.ABC):
    """A bucket on its way to the other ranks."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.mask = sum(1 << entry.index for entry in entries)
        self.keys = {id(entry.parameter) for entry in entries}
        self.pending: Awaited | None = None

    @property
    @abc.abstractmethod
    def flags(self) -> torch.Tensor:
        """On the device, for each entry: whether the last cast met a NaN or an infinity."""

    def arrive(self) -> Any:
        """Wait for the exchange, if one was started."""
        if (pending := self.pending) is None:
            return None
        try:
            return pending.wait()
        finally:
            if pending.ended:
                self.pending = None


class Move(NamedTuple):
    """One step of the parameters in `mask`, with the options that `groups` had at its cast."""

    values: Sequence[Any]  # By bucket: a vote's bits, or the gradients of an average.
    groups: Groups
    mask: int


_Transfer = TypeVar("_Transfer", bound=Transfer)


class Reducer(abc.ABC, Generic[_Transfer]):
    def __init__(self, replica: Replica) -> None:
        self.replica, self.peers = replica, replica.peers
        self.plan = Plan(replica.options.grouping)
        self.buckets: list[_Transfer] = []
        self._bucketed: list[Entry] = []

    @abc.abstractmethod
    def mode(self) -> str:
        """What it does, in words for the log."""

    @abc.abstractmethod
    def cast(self, bucket: _Transfer, gradients: Gradients) -> None:
        """Get a bucket ready to be sent. It changes neither gradients nor state."""

    @abc.abstractmethod
    def _make_bucket(self, number: int, entries: Sequence[Entry]) -> _Transfer: ...

    def make_buckets(self) -> None:
        """For the plan. Every member calls it, with no exchange in flight."""
        self.buckets, self._bucketed = [], self.replica.entries  # Frees the old buffers first.
        planned = enumerate(self.plan.buckets(self._bucketed))
        self.buckets = [self._make_bucket(number, entries) for number, entries in planned]

    @property
    def is_outdated(self) -> bool:
        return bool(self.buckets) and self._bucketed is not self.replica.entries

    def cast_all(self, as_zeros: bool = False) -> None:
        for bucket in self.buckets:
            self.cast(bucket, gradients_of(bucket.entries, as_zeros))

    def finish_exchanges(self) -> None:
        """After a join, which has refused or finished each of them."""
        for bucket in self.buckets:
            with contextlib.suppress(HorosignError):
                bucket.arrive()

    def after_join(self) -> None:
        """No rank votes while another has joined, so that leaves their histories equal."""
        self.finish_exchanges()

    def reset(self) -> None:
        self.plan, self.buckets = Plan(self.replica.options.grouping), []
        self.replica.steps = 0
        self.replica.checks.clear()

    def release(self) -> None:
        """Let go of the gradients of a cast."""

    def loaded(self) -> None:
        """After the optimizer's `load_state_dict()`."""

    def shared_state(self) -> dict[str, Any]:
        """What belongs to the job and is in no state_dict(). All members call it."""
        return {}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """After load_state_dict(). All members call it."""

    def send_all(self, groups: Groups, used: int) -> Move:
        """Start the exchange of the last casts, commit this rank's state, and give its own move."""
        raise NotImplementedError

    def receive(self, own: Move, agreed: int, zeroes_carry: bool) -> Move:
        """In a later step: wait for that, and give all ranks' move of the `agreed` parameters."""
        raise NotImplementedError
