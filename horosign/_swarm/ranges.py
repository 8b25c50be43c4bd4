"""Sets of places in a run's data, as sorted pairs of a first place and an end."""

from collections.abc import Iterable, Sequence

Ranges = Sequence[Sequence[int]]


def size(ranges: Ranges) -> int:
    return sum(end - first for first, end in ranges)


def union(*sets: Iterable[Sequence[int]]) -> Ranges:
    merged: list[list[int]] = []
    for first, end in sorted((pair[0], pair[1]) for ranges in sets for pair in ranges):
        if merged and first <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        elif first < end:
            merged.append([first, end])
    return merged


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    left = []
    for first, end in ranges:
        for cut, after in removed:
            if cut < end and after > first:
                left.append([first, cut])
                first = after
        left.append([first, end])
    return [pair for pair in left if pair[0] < pair[1]]


def within(ranges: Ranges, bounds: Ranges) -> Ranges:
    return without(ranges, without(ranges, bounds))


def take(ranges: Ranges, count: int) -> Ranges:
    """The first `count` places, or all if there are fewer."""
    taken = []
    for first, end in ranges:
        if count <= 0:
            break
        taken.append([first, min(end, first + count)])
        count -= end - first
    return taken
