"""What the two schedules share whose steps wait for their own exchange."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from horosign import _log
from horosign._training.gradients.reducers.base import Reducer
from horosign._training.schedules.base import Schedule

_Reducer = TypeVar("_Reducer", bound=Reducer[Any])


class Synchronous(Schedule, Generic[_Reducer]):
    def __init__(self, reducer: _Reducer) -> None:
        super().__init__(reducer.replica)
        self.reducer, self.overlap = reducer, self.replica.options.overlap

    def mode(self) -> str:
        return self.reducer.mode()

    def reset(self) -> None:
        self.reducer.reset()

    def after_join(self) -> None:
        self.reducer.after_join()

    def early_buckets(self) -> Sequence[set[int]]:
        return [bucket.keys for bucket in self.reducer.buckets] if self.overlap else ()

    def stop_overlap(self, why: str) -> None:
        if self.overlap:
            self.overlap = False
            _log.say(
                f"{type(self.replica.optimizer).__name__} no longer sends during backward, because "
                f"{why}; results are the same, and overlap=False chooses this from the start",
                self.replica.voters.audience,
            )
