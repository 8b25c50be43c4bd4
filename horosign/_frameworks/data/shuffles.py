"""Giving all ranks rank 0's `shuffle()` of the package `datasets`, which seeds it by chance."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from horosign._collectives.objects import broadcast_plain


def _random_stages(thing: object, seen: set[int]) -> Iterator[Any]:
    """The innermost come first. A script's own data set may hold one of that package."""
    is_theirs = type(thing).__module__.startswith("datasets.")
    if id(thing) in seen or (seen and not is_theirs):
        return
    seen.add(id(thing))
    parts = getattr(thing, "__dict__", {})
    for part in parts.values():
        for own in part if is_theirs and isinstance(part, list) else [part]:
            yield from _random_stages(own, seen)
    if is_theirs and isinstance(parts.get("generator"), np.random.Generator):
        yield thing


class _Unshuffler:
    """Its `shuffle` undoes the first one of a generator."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = copy.deepcopy(generator)

    def shuffle(self, items: list[Any]) -> None:
        copy.deepcopy(self._generator).shuffle(order := list(range(len(items))))
        items[:] = [items[place] for place in np.argsort(order)]


def _reshuffle_shards(stage: Any, undoing: _Unshuffler) -> None:
    """`shuffle()` has put the shards in order already, unless `skip` or `take` forbade it."""
    from datasets import iterable_dataset

    with contextlib.suppress(getattr(iterable_dataset, "DataSourcesShufflingDisallowed", ())):  # type: ignore[arg-type]
        unshuffled = stage.ex_iterable.shuffle_data_sources(undoing)
        stage.ex_iterable = unshuffled.shuffle_data_sources(stage.generator)


def agree(source: object) -> None:
    """Every rank calls it. Ranks and workers take their shards by their places in that order."""
    stages = list(_random_stages(source, set()))
    before = [(own.generator.bit_generator.state, _Unshuffler(own.generator)) for own in stages]
    states = broadcast_plain([state for state, _ in before], "the shuffling of a stream")
    for stage, (own, undoing), state in zip(stages, before, states, strict=False):
        if own["bit_generator"] == state["bit_generator"] and repr(own) != repr(state):
            stage.generator.bit_generator.state = state
            if hasattr(stage, "buffer_size"):
                _reshuffle_shards(stage, undoing)
