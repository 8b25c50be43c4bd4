"""Spreading a rule's state over several ranks that have the same gradients and weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from horosign._kernels import WORD_BITS, Rule, words_for
from horosign.optim._bucket import Bucket, Pass, State, UpdateRule
from horosign.optim._parameters import HELD, Entry, Gradients, Groups

Cuts = dict[Entry, list[int]]  # The word at which each rank's span starts, and then the end.


def cut(entries: Sequence[Entry], rule: UpdateRule, ranks: int) -> Cuts:
    """Evenly, but one rank gets all of a tensor that the rule must see whole.

    Freezing a parameter or adding a group moves no cut, so state stays where it is.
    """
    cuts, loads = {}, [0] * ranks
    for entry in sorted(entries, key=lambda entry: (entry.group, -entry.numel)):
        words = words_for(entry.numel)
        if entry.matrix or rule._in_python:
            owner = loads.index(min(loads))
            loads[owner] += words
            cuts[entry] = [0] * (owner + 1) + [words] * (ranks - owner)
        else:
            cuts[entry] = [place * words // ranks for place in range(ranks + 1)]
    return cuts


class Span(Entry):
    """Some words of a parameter, in memory order. Unless they are all, its state is flat."""

    def __init__(self, entry: Entry, first_word: int, last_word: int) -> None:
        vars(self).update(vars(entry))
        first, last = (min(word * WORD_BITS, entry.numel) for word in (first_word, last_word))
        self._whole, self._held = entry, [first, last, *entry.order]
        if last - first < entry.numel:
            self.numel = last - first
            self.shape, self.stride, self.order = torch.Size([self.numel]), (1,), [0]
            self.is_dense = True

    def part_of(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        whole = self._whole
        if self.shape == whole.shape:
            return tensor
        flat = whole.conformed(tensor, tensor.dtype, what).detach().permute(whole.order).view(-1)
        return flat[self._held[0] : self._held[1]]

    def adopt(self, state: State, names: Sequence[str]) -> None:
        if state.get(HELD) == self._held:
            return
        self._whole.adopt(state, names)
        for name in state.keys() & names:
            state[name] = self.part_of(state[name], f"the {name}").clone()
        state[HELD] = list(self._held)


def joined(states: Sequence[State], shape: Sequence[int]) -> State:
    """The state of a parameter of `shape`, from that of all ranks which held a span of it."""
    whole = dict(states[0])
    if (held := whole.pop(HELD, None)) is None:
        return whole
    order, ordered = held[2:], sorted(states, key=lambda state: state[HELD])
    holders = [state for state in ordered if state[HELD][0] < state[HELD][1]]
    if not holders:
        return whole
    for name in holders[0].keys() - {"master", "step", HELD}:
        whole[name] = holders[0][name].clone()
        if len(holders) > 1:
            whole[name] = torch.empty_permuted(shape, order, dtype=whole[name].dtype, device="cpu")
            torch.cat([own[name] for own in holders], out=whole[name].permute(order).view(-1))
    return whole


class SplitBucket(Bucket):
    """It keeps state for this rank's spans alone, and casts only those. It moves all weights."""

    def __init__(
        self,
        entries: Sequence[Entry],
        rule: UpdateRule,
        abstain: bool,
        marks_zeros: bool,
        cuts: Cuts,
        place: int,
    ) -> None:
        super().__init__(entries, rule, abstain, marks_zeros)
        self._spans = [Span(entry, *cuts[entry][place : place + 2]) for entry in entries]
        self._held = [n for n, span in enumerate(self._spans) if span.numel]
        spans = [self._spans[n] for n in self._held]
        self._own = Bucket(spans, rule, abstain, marks_zeros) if spans else None
        bounds = np.array([cuts[entry] for entry in entries]) + self._starts[:-1, None]
        words = [
            np.arange(*pair)
            for firsts, lasts in itertools.pairwise(bounds.T)
            for pair in zip(firsts, lasts, strict=True)
        ]
        # For each word of the ballot, its place among those of all ranks, end to end.
        self._sources = torch.from_numpy(np.concatenate(words).argsort()).int().to(self.device)
        self._flagged = torch.tensor(self._held, dtype=torch.int64, device=self.device)

    @property
    def own_words(self) -> torch.Tensor:
        """Of the last cast, with a row for each word."""
        return (self.marked[:, :0] if self._own is None else self._own.marked).t()

    def assemble(self, words: torch.Tensor) -> None:
        """Make the ballot from the `own_words` of all ranks."""
        self.marked.copy_(words.index_select(0, self._sources).t())

    def cast(
        self,
        groups: Groups,
        gradients: Gradients,
        position: int,
        voters: int,
        ballot: torch.Tensor | None = None,
    ) -> None:
        self._states = [self._rule.state[entry.parameter] for entry in self.entries]
        for span, state in zip(self._spans, self._states, strict=True):
            span.adopt(state, self._rule.state_names)
            state.setdefault("step", 0)
        if (own := self._own) is not None:
            pairs = ((self._spans[n], gradients[n]) for n in self._held)
            parts = [None if g is None else span.part_of(g, "the gradient") for span, g in pairs]
            spare = None if ballot is None else torch.empty_like(own.marked)
            own.cast(groups, parts, position, voters, spare)
            self.flags.index_copy_(0, self._flagged, own.flags)

    @contextlib.contextmanager
    def committing(self, groups: Groups, verdict: torch.Tensor, used: int) -> Iterator[Pass]:
        chosen = self._used(used)
        self.commit_state(groups, used)
        with self._moving(groups, verdict, chosen, Rule.SIGN) as run:
            yield run

    def commit_state(self, groups: Groups, used: int) -> None:
        if self._own is not None and self._own.mask & used:
            self._own.commit_state(groups, used)
        places = self._used(used).places
        self._count_step([self._states[n] for n in places if not self._spans[n].numel])

    def release(self) -> None:
        super().release()
        if self._own is not None:
            self._own.release()
