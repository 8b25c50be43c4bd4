"""Which optimizer has charge of a gradient, and which gradients are the result of a round.

Optimizers of one process set share this, since they may share parameters: a backward serves only
the one that was last in use, and what one has reduced no other reduces again.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from horosign import _torch
from horosign._job.process_sets import ProcessSet
from horosign.optim._parameters import Entry, mask_of


@dataclass
class _Book:
    """By the id of a parameter."""

    holders: Counter[int] = field(default_factory=Counter)
    owners: dict[int, object] = field(default_factory=dict)
    results: dict[int, tuple[torch.Tensor, int]] = field(default_factory=dict)  # With its version.

    def release(self, keys: Iterable[int]) -> None:
        """A parameter stays out of the charge of those that are left, until one is used again."""
        for key in keys:
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key], self.owners[key]
                self.results.pop(key, None)


_books: weakref.WeakKeyDictionary[ProcessSet, _Book] = weakref.WeakKeyDictionary()


class Ledger:
    """One optimizer's view."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._book = _books.setdefault(process_set, _Book())
        self._entries: Sequence[Entry] = ()
        self._token = object()
        self._claims: dict[int, object] = {}
        weakref.finalize(self, self._book.release, self._claims)

    def follow(self, entries: Sequence[Entry]) -> None:
        before, self._entries = list(self._claims), entries
        self._claims.clear()
        self._claims |= {id(entry.parameter): self._token for entry in entries}
        self._book.holders.update(self._claims.keys())
        self._book.release(before)
        self.claim()

    def claim(self) -> None:
        self._book.owners |= self._claims

    def owns(self, parameter: torch.Tensor) -> bool:
        return self._book.owners.get(id(parameter)) is self._token

    def owned(self) -> int:
        if self._claims.items() <= self._book.owners.items():
            return -1
        return mask_of([self.owns(entry.parameter) for entry in self._entries])

    def record(self, entries: Iterable[Entry]) -> None:
        """Their gradients are results now."""
        for parameter in (entry.parameter for entry in entries):
            if (gradient := parameter.grad) is not None:
                self._book.results[id(parameter)] = gradient, _torch.version(gradient)

    def forget(self, *, spares_shared: bool = False) -> None:
        """The gradients in this optimizer's charge count as this rank's own again."""
        book = self._book
        if len(book.holders) == len(self._claims) == book.holders.total():
            book.results.clear()  # There is no other optimizer.
        for key in self._claims.keys() & book.results.keys():
            is_spared = spares_shared and book.holders[key] > 1
            if not is_spared and book.owners[key] is self._token:
                del book.results[key]

    def reduced(self) -> int:
        """The parameters that were given a result, whatever has become of it since."""
        if not (results := self._book.results):
            return 0
        return mask_of([id(entry.parameter) in results for entry in self._entries])

    def touched(self) -> tuple[list[Entry], list[Entry]]:
        """Those whose result has been replaced, and those whose result was changed in place."""
        replaced, changed, results = [], [], self._book.results
        for entry in self._entries:
            if (result := results.get(id(entry.parameter))) is not None:
                if entry.parameter.grad is not result[0]:
                    replaced.append(entry)
                elif _torch.version(result[0]) != result[1]:
                    changed.append(entry)
        return replaced, changed
