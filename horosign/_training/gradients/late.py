"""What Delayed and Async share: verdicts that move the weights some steps after their ballots."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from horosign._training.gradients.reducers.base import Reducer
from horosign._training.gradients.swaps import Swaps
from horosign._training.gradients.weights.base import MakeWeights, SharedWeights
from horosign._training.schedules.choices import Choice
from horosign._training.schedules.deferred import Deferred

_Reducer = TypeVar("_Reducer", bound=Reducer[Any])


class Late(Deferred, Generic[_Reducer]):
    def __init__(self, reducer: _Reducer, make_weights: MakeWeights, choice: Choice) -> None:
        self.reducer, self._make_weights = reducer, make_weights
        self._swaps = Swaps(reducer.replica)
        super().__init__(reducer.replica, choice)

    def _drop_outstanding(self) -> None:
        super()._drop_outstanding()
        self.weights = SharedWeights()
        self._swaps.clear()

    def reset(self) -> None:
        self.reducer.reset()
        super().reset()

    def _show_shared(self) -> Callable[[], None] | None:
        placed = self.weights.take_off()
        return None if placed is None else partial(self.weights.put_back, placed)

    def _needs_buckets(self) -> int | None:
        """The parameters to make them for, if some have been added, unfrozen or converted."""
        trainable = self.trainable()
        if self.planned is not self.replica.entries:
            return trainable
        travelling = self.reducer.plan.mask
        return trainable | travelling if trainable & ~travelling else None

    def _make_buckets(self, travelling: int) -> None:
        self.reducer.plan.mask, self.planned = travelling, self.replica.entries
        self.reducer.make_buckets()
        self.weights = self._make_weights(self.reducer)
