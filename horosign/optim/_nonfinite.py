"""The rule for a step that is not finite."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Literal, NamedTuple

from horosign import _log
from horosign._errors import NonFiniteError

Policy = Literal["skip", "zero", "raise"]
MAX_SKIPS_IN_A_ROW = 50


class Action(enum.Enum):
    COMMIT = enum.auto()
    CAST_AGAIN = enum.auto()
    CAST_ZEROS = enum.auto()  # Again, with zeros for the gradients of ranks that found a NaN.
    SKIP = enum.auto()
    RAISE = enum.auto()


class Ruling(NamedTuple):
    action: Action
    message: str = ""


def rule(policy: Policy, skipped: int, nonfinite: str, zeroed: str = "") -> Ruling:
    """What follows a cast that is `nonfinite` in that place, after `skipped` steps in a row.

    `zeroed` is the place whose NaN has already made this cast one of zeros.
    """
    cause = f"the gradient or new state of {nonfinite or zeroed} holds a NaN or an infinity"
    remedy = "lower the learning rate, or look at the data there"
    if not nonfinite:
        warning = f"{cause}, so the gradients there count as zeros in this step"
        return Ruling(Action.COMMIT, warning if zeroed else "")
    if policy == "raise":
        return Ruling(Action.RAISE, f"{cause}; nothing was changed, so {remedy}")
    if policy == "zero" and not zeroed:
        return Ruling(Action.CAST_ZEROS)
    if skipped + 1 >= MAX_SKIPS_IN_A_ROW:
        count = f"{skipped + 1} steps in a row were skipped"
        return Ruling(Action.RAISE, f"{count}, the last because {cause}; {remedy}")
    return Ruling(Action.SKIP, f"{cause}, so this step is skipped ({skipped + 1} in a row)")


def rule_on_distance(policy: Policy, restarts: int, nonfinite: str, voter: str = "rank") -> Ruling:
    """Under local steps, whose ranks find a NaN only once it is in their own weights."""
    if not nonfinite:
        return Ruling(Action.COMMIT)
    text = (
        f"{nonfinite} holds a NaN or an infinity, so that {voter} goes back to the shared weights"
    )
    text += f" ({restarts + 1} in a row)"
    if policy == "raise" or (policy == "skip" and restarts + 1 >= MAX_SKIPS_IN_A_ROW):
        return Ruling(Action.RAISE, f"{text}; lower the learning rate, or look at the data there")
    return Ruling(Action.SKIP, text)


class Skips:
    """An optimizer's policy, and its count of skipped steps."""

    def __init__(self, policy: Policy = "skip") -> None:
        if policy not in ("skip", "zero", "raise"):
            raise ValueError(f"on_nonfinite is {policy!r}; use 'skip', 'zero' or 'raise'")
        self.policy = policy
        self.in_a_row = 0
        self.has_skipped = False  # Until whoever counts steps clears it.

    def enact(self, ruling: Ruling, audience: _log.Audience | None) -> bool:
        """Count, warn or raise, and say whether the step commits."""
        commits = ruling.action is Action.COMMIT
        self.in_a_row = 0 if commits else self.in_a_row + bool(ruling.message)
        self.has_skipped |= not commits
        if ruling.action is Action.RAISE:
            raise NonFiniteError(ruling.message)
        if ruling.message:
            _log.warn(ruling.message, audience)
        return commits

    def cast(self, cast: Callable[[bool], str]) -> tuple[str, str]:
        """Without other ranks: `cast(as_zeros)`, and again if the rule asks for zeros.

        Returns `nonfinite` and `zeroed`, of which the first is what `cast` last returned.
        """
        nonfinite = cast(False)
        if nonfinite and rule(self.policy, self.in_a_row, nonfinite).action is Action.CAST_ZEROS:
            return cast(True), nonfinite
        return nonfinite, ""

    def commits(self, cast: Callable[[bool], str], audience: _log.Audience | None = None) -> bool:
        """Cast, and rule on that alone."""
        return self.enact(rule(self.policy, self.in_a_row, *self.cast(cast)), audience)
