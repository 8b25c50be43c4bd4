"""Which optimizer has charge of a gradient, and which gradients are the result of a reduction.

Optimizers of one process set share this, since they may share parameters: a backward serves only
the one that was last in use, and what one has reduced no other reduces again.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from horosign import _torch
from horosign._job.process_sets import ProcessSet
from horosign.optim._parameters import Entry, mask_of, select


def _version(gradient: torch.Tensor) -> int:
    """One that a step made in inference mode has none."""
    return 0 if gradient.is_inference() else _torch.version(gradient)


class _Result(NamedTuple):
    gradient: torch.Tensor
    version: int
    spent_by: Collection[object]  # The optimizers that have stepped with it.


@dataclass
class _Table:
    """By the id of a parameter."""

    holders: Counter[int] = field(default_factory=Counter)
    owners: dict[int, object] = field(default_factory=dict)
    results: dict[int, _Result] = field(default_factory=dict)

    def release(self, keys: Iterable[int]) -> None:
        """A parameter stays out of the charge of those that are left, until one is used again."""
        for key in keys:
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key], self.owners[key]
                self.results.pop(key, None)


_tables: weakref.WeakKeyDictionary[ProcessSet, _Table] = weakref.WeakKeyDictionary()


class Ownership:
    """One optimizer's view."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._table = _tables.setdefault(process_set, _Table())
        self._entries: Sequence[Entry] = ()
        self._token = object()
        self.noted: Sequence[tuple[torch.Tensor, torch.Tensor, int]] = ()
        self._claims: dict[int, object] = {}
        weakref.finalize(self, self._table.release, self._claims)

    def follow(self, entries: Sequence[Entry]) -> None:
        before, self._entries = list(self._claims), entries
        self._claims.clear()
        self._claims |= {id(entry.parameter): self._token for entry in entries}
        self._table.holders.update(self._claims.keys())
        self._table.release(before)
        self.claim()

    def claim(self) -> None:
        self._table.owners |= self._claims

    def owns(self, key: int) -> bool:
        """Whether it has charge of the parameter with that id."""
        return self._table.owners.get(key) is self._token

    def owned(self) -> int:
        if self._claims.items() <= self._table.owners.items():
            return -1
        return mask_of([self.owns(id(entry.parameter)) for entry in self._entries])

    def record(self, entries: Iterable[Entry]) -> None:
        """Their gradients are results now."""
        for parameter in (entry.parameter for entry in entries):
            if (gradient := parameter.grad) is not None:
                self._table.results[id(parameter)] = _Result(gradient, _version(gradient), ())

    def clear_results(self) -> None:
        """The gradients in this optimizer's charge count as this rank's own again."""
        table = self._table
        if self._is_alone():
            table.results.clear()
        for key in self._claims.keys() & table.results.keys():
            if table.owners[key] is self._token:
                del table.results[key]

    def spend(self) -> None:
        """After a step, its results count only for other optimizers, which may yet take theirs."""
        table = self._table
        if self._is_alone():
            table.results.clear()
        for key in self._claims.keys() & table.results.keys():
            result = table.results.pop(key)
            if table.holders[key] > 1:
                table.results[key] = result._replace(spent_by={*result.spent_by, self._token})

    def _is_alone(self) -> bool:
        return len(self._table.holders) == len(self._claims) == self._table.holders.total()

    def _results(self) -> list[_Result | None]:
        """For each entry."""
        found = (self._table.results.get(id(entry.parameter)) for entry in self._entries)
        return [None if r is None or self._token in r.spent_by else r for r in found]

    def reduced(self) -> int:
        """The parameters that were given a result, whatever has become of it since."""
        return mask_of([r is not None for r in self._results()]) if self._table.results else 0

    def touched(self) -> tuple[int, int]:
        """Those whose result has been replaced, and those whose result was changed in place."""
        replaced = changed = 0
        for entry, result in zip(self._entries, self._results(), strict=True):
            if result is None:
                continue
            if entry.parameter.grad is not result.gradient:
                replaced |= 1 << entry.index
            elif _version(result.gradient) != result.version:
                changed |= 1 << entry.index
        return replaced, changed

    def note_gradients(self) -> None:
        """As a pass has left them, for `edited`."""
        found = ((entry, entry.parameter.grad) for entry in self._entries)
        self.noted = [(e.parameter, g, _version(g)) for e, g in found if g is not None]

    def edited(self) -> int:
        """Those whose noted gradient or result has been changed in place, and not to zeros."""
        keys = {id(p) for p, g, version in self.noted if p.grad is g and _version(g) != version}
        mask = mask_of([id(e.parameter) in keys for e in self._entries]) | self.touched()[1]
        changed = ((e.index, e.gradient) for e in select(self._entries, mask & self.owned()))
        return sum(1 << index for index, g in changed if g is not None and g.any())

    def added_to(self) -> int:
        """After a pass: those whose result has changed just once, and so not been zeroed first."""
        pairs = ((e.parameter.grad, r) for e, r in zip(self._entries, self._results(), strict=True))
        return mask_of(
            [bool(r and g is r.gradient and _version(g) == r.version + 1) for g, r in pairs]
        )
