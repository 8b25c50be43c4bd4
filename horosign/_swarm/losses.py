"""A site's training loss, for `status` and its plot."""

import math
from collections import deque

import torch

_STEPS = 8  # A report has the mean of so many.


class Losses:
    """They stay on their device until a report needs them, so that no step waits for one."""

    def __init__(self) -> None:
        self._passes: list[torch.Tensor] = []
        self._steps: deque[torch.Tensor] = deque(maxlen=_STEPS)
        self._recent: float | None = None
        self._has_news = False

    def add(self, loss: torch.Tensor) -> None:
        """That of one backward pass. Accumulation has divided it already, so a step's add up."""
        own = loss.detach().float().sum()
        self._passes = [sum((other.to(own.device) for other in self._passes), own)]

    def end_step(self, scale: torch.Tensor | float) -> None:
        if self._passes:
            self._steps.append(self._passes.pop() / scale)
            self._has_news = True

    def recent(self) -> float | None:
        if self._has_news:
            finite = [own for own in map(float, self._steps) if math.isfinite(own)]
            self._recent = float(f"{sum(finite) / len(finite):.5g}") if finite else None
            self._has_news = False
        return self._recent
