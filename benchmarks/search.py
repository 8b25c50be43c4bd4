"""The search by which every contender is tuned, ours and the peers alike."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
MOST_MOVES = 8


def descend(
    start: T, neighbours: Callable[[T], Iterable[T]], cost: Callable[[T], float]
) -> list[T]:
    """Move to the first neighbour that costs less, until none does.

    Returns all that it tried, the best first.
    """
    best, costs = start, {start: cost(start)}
    for _ in range(MOST_MOVES):
        for other in neighbours(best):
            costs[other] = cost(other)
            if costs[other] < costs[best]:
                best = other
                break
        else:
            return sorted(costs, key=costs.__getitem__)
    raise RuntimeError(f"{best} still improves after {MOST_MOVES} moves; start nearer to it")
