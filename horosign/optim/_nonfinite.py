"""What to do about a step that is not finite."""

from __future__ import annotations

from typing import Literal

from horosign import _log
from horosign._errors import NonFiniteError

Policy = Literal["skip", "zero", "raise"]

MAX_SKIPS_IN_A_ROW = 50


class Skips:
    def __init__(self, policy: Policy = "skip") -> None:
        if policy not in ("skip", "zero", "raise"):
            raise ValueError(f"on_nonfinite is {policy!r}; use 'skip', 'zero' or 'raise'")
        self._policy = policy
        self.in_a_row = 0

    def tries_zeros(self, where: str, members: _log.Audience | None, has_tried: bool) -> bool:
        """Whether to cast again with zeros for the bad gradients. If not, the step is skipped."""
        cause = f"the gradient or new state of {where} holds a NaN or an infinity"
        remedy = "lower the learning rate, or look at the data there"
        if self._policy == "raise":
            raise NonFiniteError(f"{cause}; nothing was changed, so {remedy}")
        if self._policy == "zero" and not has_tried:
            _log.warn(f"{cause}, so the gradients there count as zeros in this step", members)
            return True
        self.in_a_row += 1
        if self.in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"{self.in_a_row} steps in a row were skipped, the last because {cause}; {remedy}"
            )
        _log.warn(f"{cause}, so this step is skipped ({self.in_a_row} in a row)", members)
        return False
