"""What Lightning's steps give to `self.log(sync_dist=True)`, reduced over all ranks but late.

Every rank reports after every step, whatever it has logged, so ranks may log different names.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from horosign._collectives.objects import allgather_plain
from horosign._frameworks import late_logs
from horosign._frameworks.learner import Learner
from horosign._job import queries
from horosign._job.session import Pending

_OPS = ("mean", "avg", "sum", "max", "min")
_LABEL = "the numbers that a step has logged"
_MOST_IN_FLIGHT = 1024


class _Number(NamedTuple):
    own: torch.Tensor
    weight: float
    op: str
    shown: torch.Tensor  # Lightning holds it, and reads it once the batch has ended.


def reduced(said: Sequence[Sequence[Any]]) -> float:
    values, weights, (op, *_) = zip(*said, strict=True)
    if op in ("sum", "max", "min"):
        return float(getattr(torch.tensor(values, dtype=torch.float64), op)())
    if not sum(weights):
        return float(sum(values) / len(values))
    return float(sum(value * weight for value, weight, _ in said if weight) / sum(weights))


def mean_now(value: torch.Tensor, batch_size: Any, total: Callable[[Any], Any]) -> torch.Tensor:
    """As `reduced`, but on the device and by one call of `total`, which sums over the ranks."""
    one = torch.ones_like(value)
    weight = (one * batch_size).view_as(value)
    sums = total(torch.stack([(value * weight).where(weight != 0, 0), weight, value, one]))
    return torch.where(sums[1] != 0, sums[0] / sums[1], sums[2] / sums[3])


def _results(pending: Pending) -> Iterator[tuple[str, float]]:
    said = late_logs.of_each_rank(pending)
    for name in set().union(*said):
        yield name, reduced([own[name] for own in said if name in own])


class StepLogs:
    """Of one call of `fit()`."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._numbers: dict[str, _Number] = {}
        self._sent: deque[tuple[int, Pending]] = deque()
        self._latest: dict[str, float] = {}
        self._step = self._reports = 0
        self.updating: tuple[str, int] | None = None  # A name and its batch size, in `self.log`.

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLogs, (self._learner,)

    def reduce(self, module: Any, value: torch.Tensor, op: Any) -> torch.Tensor | None:
        """The newest result, or None if the step must wait for this one.

        Until there is any, this rank's number stands for every rank's.
        """
        if self.updating is None or op not in _OPS or self._learner.is_dense:
            return None
        name, batch_size = self.updating
        watchers = (*module.trainer.callbacks, *module.trainer.lr_scheduler_configs)
        if any(getattr(own, "monitor", None) in (name, f"{name}_step") for own in watchers):
            return None
        shown = value.detach() * (queries.size() if op == "sum" else 1)
        self._numbers[name] = _Number(value.detach(), float(batch_size), op, shown)
        return shown.fill_(self._latest[name]) if name in self._latest else shown

    def after_batch(self, trainer: Any, may_be_uneven: bool) -> None:
        """Where ranks `may_be_uneven`, some may have ended the epoch, so it waits for none."""
        step = trainer.global_step // max(len(self._learner.optimizers), 1)
        if step == self._step or self._learner.is_dense or queries.size() == 1:
            return
        numbers, self._numbers, self._step, sent = self._numbers, {}, step, self._sent
        if len(sent) < _MOST_IN_FLIGHT or not may_be_uneven:
            content = {name: (n.own.item(), n.weight, n.op) for name, n in numbers.items()}
            sent.append((step, late_logs.post(_LABEL, content, quiet=may_be_uneven)))
            self._reports += 1
        is_exact = bool(numbers) and not may_be_uneven and self._is_exact(trainer, step, numbers)
        while sent and (is_exact or self._is_due(step, may_be_uneven)):
            if may_be_uneven and not sent[0][1].poll():
                self._latest.clear()  # The ranks that it would come from have stopped.
                break
            self._latest.update(_results(sent.popleft()[1]))
        for name in numbers.keys() & self._latest.keys():
            numbers[name].shown.fill_(self._latest[name])

    def _is_due(self, step: int, may_be_uneven: bool) -> bool:
        then, pending = self._sent[0]
        is_in = may_be_uneven and pending.poll()
        return is_in or (then < step and late_logs.is_due(pending, step - then, self._learner))

    def _is_exact(self, trainer: Any, step: int, numbers: dict[str, _Number]) -> bool:
        """The first, the last and the last log; under a vote, whose steps wait anyway, each log."""
        every, steps = trainer.log_every_n_steps, trainer.estimated_stepping_batches
        is_last = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or step == steps or trainer.should_stop or numbers.keys() - self._latest.keys():
            return True
        is_logged = every and step % every == 0
        return bool(is_logged and (not self._learner.has_schedule or 0 < steps < step + every))

    def catch_up(self) -> None:
        """After an epoch of unequal lengths, make the reports that other ranks have yet to get."""
        most = max(allgather_plain(self._reports, "the count of a step's reports"))
        owed = [late_logs.post(_LABEL, {}) for _ in range(most - self._reports)]
        for pending in (*(own for _, own in self._sent), *owed):
            self._latest.update(_results(pending))
        self._sent.clear()
        self._reports = most
