"""`Trainer`'s logged loss, as the mean over all ranks' tokens."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from horosign._frameworks import late_logs
from horosign._frameworks.private import overriding
from horosign._job import queries
from horosign._job.session import Pending
from horosign._torch import setting

_MOST_STEPS_IN_A_REPORT = 256
_IGNORED_LABEL = -100
_PROGRESS = ("global_step", "epoch", "num_input_tokens_seen")


class _Log(NamedTuple):
    parts: Sequence[Pending]
    progress: dict[str, Any]  # The trainer's, when it made the log.
    logs: dict[str, float]
    arguments: Sequence[Any]


def _tokens_in(batch: Any, label_names: Sequence[str]) -> torch.Tensor | int:
    """A batch whose labels cannot be counted has the weight of any other."""
    names = ["labels"] if "labels" in label_names else [*label_names, "labels"]
    found = map(batch.get, names) if hasattr(batch, "get") else ()
    labels = next((own for own in found if isinstance(own, torch.Tensor) and own.dim()), None)
    if labels is None:
        return 1
    return len(labels) if labels.is_floating_point() else labels.ne(_IGNORED_LABEL).sum()


def _means(parts: Sequence[Pending]) -> Iterator[float]:
    """Of each step in which any rank had a token."""
    for part in parts:
        for pairs in itertools.zip_longest(*late_logs.of_each_rank(part), fillvalue=(0, 0)):
            total, tokens = map(sum, zip(*pairs, strict=True))
            if tokens:
                yield total / tokens


class LoggedLoss:
    """Of one call of `train()`."""

    def __init__(self, is_site: bool = False) -> None:
        # One rank can keep the stock mean, unless its `global_step` counts other sites' steps too.
        self._is_stock = not is_site and queries.size() == 1
        self._steps: list[torch.Tensor] = []  # Of each: a sum of losses, and how many they are.
        self._step: int | None = None
        self._parts: list[Pending] = []
        self._logs: deque[_Log] = deque()
        self._total, self._counted = 0.0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LoggedLoss, (True,)  # It asks for no job.

    @contextlib.contextmanager
    def watching(self, trainer: Any) -> Iterator[None]:
        """Around `train()`. A subclass's `training_step` need not call that of its base."""
        stock = trainer.training_step

        def training_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            items = num_items_in_batch
            # They are counted first, since the step may take the labels out of the batch.
            tokens = _tokens_in(inputs, trainer.label_names) if items is None else None
            self._add(trainer, loss := stock(model, inputs, items), tokens, items)
            return loss

        with overriding(trainer, training_step=stock if self._is_stock else training_step):
            yield

    def _add(self, trainer: Any, loss: torch.Tensor, tokens: Any, items: Any) -> None:
        """`loss` is a batch's part of its rank's mean. `items` counts the whole step's tokens."""
        if (step := trainer.accelerator._learner.sync.steps()) != self._step:
            if len(self._steps) == _MOST_STEPS_IN_A_REPORT:
                self._send()
            self._step = step
            self._steps.append(loss.new_zeros(2, dtype=torch.float32))
        batches = getattr(trainer, "current_gradient_accumulation_steps", 1)
        ranks = queries.size() if trainer.args.average_tokens_across_devices else 1
        tokens = tokens if items is None else items / (ranks * batches)
        loss = loss.detach().float().sum()
        weight = torch.zeros_like(loss) + tokens
        counts = (weight > 0) & (loss.isfinite() | (not trainer.args.logging_nan_inf_filter))
        self._steps[-1] += torch.stack([loss * batches * weight, weight]).where(counts, 0)

    def _send(self) -> None:
        steps = torch.stack(self._steps).tolist() if self._steps else []
        self._parts.append(late_logs.post("the losses for a log", steps))
        self._steps, self._step = [], None

    def _take_parts(self) -> list[Pending]:
        self._send()
        parts, self._parts = self._parts, []
        return parts

    @contextlib.contextmanager
    def holding_back(self, trainer: Any) -> Iterator[None]:
        """Around the end of a step. A log that it makes is written once its loss has come."""
        if self._is_stock:
            yield
            return
        write = trainer.log

        def hold_back(logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
            stack.close()  # Only the first can be the step's.
            if "loss" not in logs:
                write(logs, *arguments, **keywords)
                return
            progress = {name: getattr(trainer.state, name) for name in _PROGRESS}
            self._logs.append(_Log(self._take_parts(), progress, logs, arguments))
            trainer.control.should_log = False
            self.deliver(trainer, waits=False)

        with contextlib.ExitStack() as stack:
            if trainer.control.should_log:
                stack.enter_context(overriding(trainer, log=hold_back))
            yield
        self.deliver(trainer, waits=False)

    def deliver(self, trainer: Any, *, waits: bool = True) -> None:
        """Write the logs that were held back, each under its own step."""
        while self._logs:
            log, learner = self._logs[0], trainer.accelerator._learner
            age = trainer.state.global_step - log.progress["global_step"]
            if not (waits or late_logs.is_due(log.parts[-1], age, learner)):
                return
            loss = self._count(self._logs.popleft().parts)
            with contextlib.ExitStack() as stack:
                for name, value in log.progress.items():
                    stack.enter_context(setting(trainer.state, name, value))
                trainer.log(log.logs | {"loss": loss}, *log.arguments)

    def _count(self, parts: Sequence[Pending]) -> float:
        """Their steps' mean. If they had no token, that of all steps stands in."""
        means = list(_means(parts))
        self._total, self._counted = self._total + sum(means), self._counted + len(means)
        if means:
            return sum(means) / len(means)
        return self._total / self._counted if self._counted else math.nan

    def finish(self, trainer: Any) -> float | None:
        """The mean of all steps, if it has counted any. Every rank calls it."""
        if self._is_stock:
            return None
        self.deliver(trainer)
        self._count(self._take_parts())
        return self._total / self._counted if self._counted else None
