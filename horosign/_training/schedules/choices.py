"""The schedules under which a step does not wait for its own verdict."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, SupportsIndex

MAX_BACKLOG = 4096


def checked_integer(name: str, value: object, least: int, most: int | None = None) -> int:
    if not isinstance(value, SupportsIndex) or not least <= int(value) <= (most or math.inf):
        limit = "up" if most is None else f"to {most}"
        raise ValueError(f"{name} is {value!r}; pass an integer from {least} {limit}")
    return int(value)


def _require_boolean(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}; pass True or False")


@dataclass(frozen=True)
class Delayed:
    """Hide the network: apply each verdict one step late (after OD-SGD, Xu et al., 2020).

    >>> optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Delayed())

    After `warmup_steps` synchronous steps, `step()` sends its ballot and returns. Until the verdict
    is in, the model's weights are the shared ones plus a step along this rank's own ballot, unless
    `local_update` is false. It serves the `hs.optim` optimizers, and averaging with SGD. Every rank
    must take the same number of steps, and then call `optimizer.flush()`.
    """

    warmup_steps: int = 0
    _: KW_ONLY
    local_update: bool = True

    def __post_init__(self) -> None:
        checked_integer("warmup_steps", self.warmup_steps, 0)
        _require_boolean("local_update", self.local_update)


@dataclass(frozen=True)
class Async:
    """Hide the slow rank: vote in rounds that close once `quorum` ranks have cast.

    >>> optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Async())

    A ballot is discarded if, since the weights that it was computed from, other ranks have had
    `lagged_grad_discard_ratio * size` ballots accepted, or more. `quorum` is a majority by default.
    The others wait only for a rank that is `max_backlog` verdicts behind. Ranks may take different
    numbers of steps, and then all call `optimizer.flush()`; a straggler's ballots for steps that
    the others have finished by then are discarded too. It serves the `hs.optim` optimizers other
    than `SignAdamW`. `local_update` is as in `Delayed`.
    """

    lagged_grad_discard_ratio: float = 1.5
    _: KW_ONLY
    quorum: int | None = None
    max_backlog: int = 64
    local_update: bool = True

    def __post_init__(self) -> None:
        ratio: object = self.lagged_grad_discard_ratio
        if not isinstance(ratio, numbers.Real) or not float(ratio) > 0:
            raise ValueError(
                f"lagged_grad_discard_ratio is {ratio!r}; pass a number above 0, or math.inf to "
                "discard nothing"
            )
        if self.quorum is not None:
            checked_integer("quorum", self.quorum, 1)
        checked_integer("max_backlog", self.max_backlog, 1, MAX_BACKLOG)
        _require_boolean("local_update", self.local_update)


@dataclass(frozen=True)
class Local:
    """Send far less than a bit: step alone, and exchange each weight once in `steps` steps.

    >>> optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Local(16))

    It serves any optimizer. Each step sends, for one `steps`-th of the model, how far this rank has
    gone from the shared weights: in 80 bits for every 64, or whole if `bits` is 32.
    `delay` steps later the ranks' mean moves the shared weights, by a step of SGD with `outer_lr`
    and Nesterov's `outer_momentum`. The first `warmup_steps` steps are synchronous. Ranks may take
    different numbers of steps, and then all call `optimizer.flush()` or `hs.join()`.
    """

    steps: int
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    _: KW_ONLY
    delay: int = 1
    bits: int = 1
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        checked_integer("delay", self.delay, 0, checked_integer("steps", self.steps, 1))
        checked_integer("warmup_steps", self.warmup_steps, 0)
        lr: object = self.outer_lr
        momentum: object = self.outer_momentum
        if not isinstance(lr, numbers.Real) or not 0 < float(lr) < math.inf:
            raise ValueError(f"outer_lr is {lr!r}; pass a finite number above 0")
        if not isinstance(momentum, numbers.Real) or not 0 <= float(momentum) < 1:
            raise ValueError(f"outer_momentum is {momentum!r}; pass a number from 0 to below 1")
        if self.bits not in (1, 32):
            raise ValueError(f"bits is {self.bits!r}; pass 1, or 32 to send exact updates")


Choice = Delayed | Async | Local


class Round(NamedTuple):
    """One verdict of an `Async` optimizer."""

    number: int  # Of the verdicts before it.
    ballots: dict[int, int]  # For each rank that voted, which of its steps did, counting from 0.
    rates: list[tuple[float, float]]  # The learning rate and weight decay of each parameter group.
