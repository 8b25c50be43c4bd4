"""Casting and committing some parameters of one dtype and device, each in one fused pass."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from horosign import _kernels, _torch
from horosign._kernels import Rule, zero_votes_negative
from horosign.optim._parameters import HELD, Entry, Gradients, Groups, Table, select

State = dict[str, Any]
Pass = Callable[[], None]  # A kernel with its arguments, which are valid within some block.


class UpdateRule:
    """What a bucket asks of an optimizer."""

    state: Any  # By parameter, as in torch.
    state_names: ClassVar[tuple[str, ...]] = ()
    _kernel: ClassVar[Rule] = Rule.SIGN
    _in_python: ClassVar[bool] = False
    # Python makes the kernel's `_inputs`, in the state's dtype, and has state of its own to update.
    _partly_in_python: ClassVar[bool] = False
    _moves_weights: ClassVar[bool] = True

    def _rule_for(self, entry: Entry) -> UpdateRule:
        """The rule of the bucket that has `entry`."""
        return self

    def _inputs(
        self, entries: Sequence[Entry], gradients: Gradients, states: list[State], groups: Groups
    ) -> Gradients:
        """What the kernels read of a bucket's gradients."""
        return gradients

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        """The kernel's beta1, beta2 and eps."""
        return 0.0, 0.0, 0.0

    def _persistence(self, group: dict[str, Any]) -> float:
        """From 0 to 1, how well a ballot foretells the next few."""
        return 0.0


class Flagged(Protocol):
    @property
    def entries(self) -> Sequence[Entry]: ...
    @property
    def flags(self) -> torch.Tensor: ...


def first_nonfinite(buckets: Sequence[Flagged], also: _kernels.Readout | None = None) -> str:
    """The name of the first parameter in which the last casts met a NaN or an infinity, or "".

    On a GPU this is where a step waits for the device, so it `also` reads what else is needed.
    """
    flags = _kernels.Readout(*(bucket.flags for bucket in buckets))
    _kernels.read(filter(None, (flags, also)))
    pairs = zip(buckets, flags.values, strict=True)
    return next((e.name for b, own in pairs for e in itertools.compress(b.entries, own)), "")


def step_factors(groups: Groups) -> list[tuple[float, float]]:
    """Each group's learning rate, and what its weights decay to."""
    return [(lr := float(group["lr"]), 1 - lr * float(group["weight_decay"])) for group in groups]


@contextlib.contextmanager
def writing(entries: Sequence[Entry]) -> Iterator[list[int]]:
    """The addresses at which a kernel may change these weights."""
    parameters = [entry.parameter for entry in entries]
    others = {n: entry for n, entry in enumerate(entries) if entry.is_shard or not entry.is_dense}
    weights = list(parameters)
    for place, entry in others.items():
        own = entry.weight
        weights[place] = own if entry.is_dense else entry.conformed(own, entry.dtype, "the weight")
    yield list(map(torch.Tensor.data_ptr, weights))
    for place, entry in others.items():
        if not entry.is_dense:
            entry.weight.data.copy_(weights[place])
    _torch.mark_changed(parameters)


class _Used(NamedTuple):
    """Those of a bucket's entries that a step moves."""

    places: list[int]
    entries: Sequence[Entry]
    states: list[State]


class Bucket:
    def __init__(
        self, entries: Sequence[Entry], rule: UpdateRule, abstain: bool, marks_zeros: bool = False
    ) -> None:
        """If it `marks_zeros`, `marked` tells which of a one-bit ballot's votes are of zeros."""
        for entry in entries:
            entry.require(takes_signs=True)
        self.entries = entries
        self.mask = sum(1 << entry.index for entry in entries)
        self.dtype, self.device = entries[0].dtype, entries[0].device
        self.name = entries[0].name + (f" and {len(entries) - 1} more" if len(entries) > 1 else "")
        self._rule = rule = rule._rule_for(entries[0])
        self._table = Table(entries)
        self.gradients, self._parameters = self._table.gradients, self._table.parameters
        self._state_dtype = entries[0].wide
        self._has_master = rule._moves_weights and self._state_dtype != self.dtype
        # Directions, and gradients of another dtype than their weights, are read in the state's.
        is_mixed = rule._partly_in_python or any(e.grad_dtype != self.dtype for e in entries)
        self._grad_dtype = self._state_dtype if is_mixed else self.dtype
        self._abstain = abstain
        self._kernels = _kernels.kernels(self.device)
        self._group_numbers = np.array([entry.group for entry in entries])

        self._last_group = max(entry.group for entry in entries)
        self._filled: dict[Sequence[str], object] = {}
        self._starts = np.cumsum([0] + [_kernels.words_for(entry.numel) for entry in entries])
        self._slots = self.table(_kernels.SLOT)
        self.words = int(self._starts[-1])
        self.numel = int(self._slots["numel"].sum())
        planes = 1 + (abstain or marks_zeros)
        self.marked = torch.zeros(planes, self.words, dtype=torch.int64, device=self.device)
        self.ballot = self.marked[: 1 + abstain]
        self.flags = torch.zeros(len(entries), dtype=torch.int32, device=self.device)

        # The forms of tensors that need no conforming, and the spans that their state was of.
        self._forms = _torch.Forms()
        self._spans_held: list[object] = []
        # What the last cast read. It is held for the commit, which reads it again.
        self._gradients: list[torch.Tensor | None] = []
        self._inputs: Gradients = []
        self._states: list[State] = []

    def table(self, fields: np.dtype[np.void]) -> _kernels.Slots:
        """A row for each entry, with its size and its place in the ballot filled in."""
        rows = np.zeros(len(self.entries), fields)
        rows["numel"] = [entry.numel for entry in self.entries]
        rows["first_word"] = self._starts[:-1]
        return rows

    def words_of(self, place: int) -> slice:
        return slice(int(self._starts[place]), int(self._starts[place + 1]))

    def fits(self, groups: Groups) -> bool:
        return self._last_group < len(groups) and self._table.still_fits()

    def _read(self, gradients: Gradients, states: Sequence[State]) -> list[torch.Tensor | None]:
        return [*gradients, *[own.get(name) for name in self._rule.state_names for own in states]]

    def fingerprint(
        self, groups: Groups, gradients: Gradients, *, of_last_cast: bool = False
    ) -> tuple[list[object], list[torch.Tensor]]:
        """Values that change with anything that a cast reads, and the tensors behind them.

        While those are held, no other tensor can get their ids.
        """
        rule, states = self._rule, self._states
        if not of_last_cast:
            states = [state or {} for state in map(rule.state.get, self._parameters)]
        read = self._read(gradients, states)
        values: list[object] = [state.get("step", 0) for state in states]
        values += map(id, read)
        tensors = [tensor for tensor in read if tensor is not None]
        if rule._in_python:
            tensors += self._parameters
            values += [repr({**group, "params": None}) for group in groups]
        values += map(rule._scalars, groups)
        values += map(_torch.version, tensors)
        try:
            values.append(list(map(torch.Tensor.data_ptr, tensors)))
        except RuntimeError:  # A sparse gradient has no address.
            values += [tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided]
        return values, tensors

    def _take(self, gradients: Gradients) -> None:
        """Hold gradients and state in forms that the kernels can walk."""
        states = self._states = list(map(self._rule.state.__getitem__, self._parameters))
        self._gradients = list(gradients)
        is_adopted = [state.get(HELD) for state in states] == self._spans_held
        if is_adopted and self._forms.knows(self._read(gradients, states)):
            return
        for place, (entry, gradient) in enumerate(zip(self.entries, gradients, strict=True)):
            if gradient is not None:
                # What Python reads is widened as it is read, so that no wide copy is held.
                dtype = gradient.dtype if self._rule._partly_in_python else self._grad_dtype
                self._gradients[place] = entry.conformed(gradient, dtype, "the gradient")
        for entry, state in zip(self.entries, states, strict=True):
            entry.adopt(state, self._rule.state_names)
            state.setdefault("step", 0)
            entry.conform_state(state, self._rule.state_names)
        self._forms.learn(self._read(self._gradients, states))
        self._spans_held = [state.get(HELD) for state in states]

    def _fill(self, fields: Sequence[str], by_group: object) -> None:
        if self._filled.get(fields) != by_group:
            values = np.array(by_group, np.float64)[self._group_numbers]
            for column, field in enumerate(fields):
                self._slots[field] = values[:, column]
            self._filled[fields] = by_group

    def _pack(self, dtype: torch.dtype, rule: Rule, ballot: torch.Tensor) -> None:
        self._kernels.cast(
            _kernels.table(self._slots, dtype, rule),
            _kernels.planes(ballot),
            self.flags.data_ptr(),
            _kernels.stream(self.device),
        )

    def cast(
        self,
        groups: Groups,
        gradients: Gradients,
        position: int,
        voters: int,
        ballot: torch.Tensor | None = None,
    ) -> None:
        """Pack this rank's ballot. No gradient or state changes, so it may be thrown away."""
        rule, slots = self._rule, self._slots
        ballot = self.marked if ballot is None else ballot
        self._take(gradients)
        self._inputs = rule._inputs(self.entries, self._gradients, self._states, groups)
        slots["gradient"] = [0 if g is None else g.data_ptr() for g in self._inputs]
        steps = [state.setdefault("step", 0) for state in self._states]
        self._fill(("beta1", "beta2", "eps"), [rule._scalars(group) for group in groups])
        if rule._kernel is Rule.ADAMW:
            # With Python's pow, whose last bit does not depend on NumPy's choice of vector code.
            for beta, bias in (("beta1", "bias1"), ("beta2", "bias2")):
                pairs = zip(slots[beta].tolist(), steps, strict=True)
                slots[bias] = [1 - value ** (int(step) + 1) for value, step in pairs]
        elif not self._abstain:
            sides = {step: zero_votes_negative(position, voters, int(step)) for step in set(steps)}
            slots["zero_negative"] = list(map(sides.get, steps))
        if not rule._in_python:
            for number, name in enumerate(rule.state_names):
                slots[f"state{number}"] = [state[name].data_ptr() for state in self._states]
        self.flags.zero_()
        # For a rule in Python this only looks for NaNs in the gradients, which the rule may hide.
        self._pack(self._grad_dtype, rule._kernel, ballot)
        if rule._in_python:
            directions = [
                entry.conformed(self._call("direction", groups, place), entry.wide, "the direction")
                for place, entry in enumerate(self.entries)
            ]
            slots["gradient"] = [direction.data_ptr() for direction in directions]
            self._pack(self._state_dtype, Rule.SIGN, ballot)
            slots["gradient"] = 0  # The directions are freed long before the commit.

    @torch.no_grad()
    def _call(self, method: str, groups: Groups, place: int) -> Any:
        """A method of a rule in Python, for one entry."""
        entry, gradient = self.entries[place], self._gradients[place]
        gradient = entry.empty(entry.wide).zero_() if gradient is None else gradient.to(entry.wide)
        call = getattr(self._rule, method)
        return call(entry.weight, gradient, self._states[place], groups[entry.group])

    def places(self, entries: Sequence[Entry]) -> list[int]:
        if len(entries) == len(self.entries):
            return list(range(len(entries)))
        chosen = set(entries)
        return [place for place, entry in enumerate(self.entries) if entry in chosen]

    def _used(self, mask: int) -> _Used:
        entries = self.entries if mask & self.mask == self.mask else select(self.entries, mask)
        places = self.places(entries)
        return _Used(places, entries, [self._states[place] for place in places])

    def commit(self, groups: Groups, verdict: torch.Tensor, used: int) -> None:
        """Store the state behind the last cast, and apply `verdict`, to the `used` parameters."""
        with self.committing(groups, verdict, used) as run:
            run()

    @contextlib.contextmanager
    def committing(self, groups: Groups, verdict: torch.Tensor, used: int) -> Iterator[Pass]:
        """As `commit`, but the block runs the pass over the weights.

        A pass empties the caches, after which Python is several times slower. So whoever has many
        buckets gets all their passes ready, and then runs those in a row.
        """
        chosen, rule = self._used(used), self._rule._kernel
        if self._grad_dtype is self.dtype:
            self._update_in_python(groups, chosen)
        else:  # A pass has one dtype, so the state takes one of its own.
            self._store_state(groups, chosen)
            rule = Rule.SIGN
        with self._moving(groups, verdict, chosen, rule) as run:
            yield run
        self._count_step(chosen.states)

    @contextlib.contextmanager
    def _moving(
        self, groups: Groups, verdict: torch.Tensor, used: _Used, rule: Rule
    ) -> Iterator[Pass]:
        """The pass over the weights, which stores the state of `rule` too."""
        self._fill(("lr", "decay"), step_factors(groups))
        slots = self._slots if used.entries is self.entries else self._slots[used.places]
        if self._has_master:
            masters = map(Entry.master_in, used.entries, used.states)
            slots["master"] = [master.data_ptr() for master in masters]
        with writing(used.entries) as addresses:
            slots["weight"] = addresses
            table, planes = _kernels.table(slots, self.dtype, rule), _kernels.planes(verdict)
            yield partial(self._kernels.commit, table, planes, _kernels.stream(self.device))

    def commit_state(self, groups: Groups, used: int) -> None:
        """The half of `commit` that needs no verdict."""
        chosen = self._used(used)
        self._store_state(groups, chosen)
        self._count_step(chosen.states)

    def _store_state(self, groups: Groups, used: _Used) -> None:
        slots = self._slots[used.places]
        slots["weight"] = 0
        self._update_in_python(groups, used)
        table = _kernels.table(slots, self._grad_dtype, self._rule._kernel)
        self._kernels.commit(table, (0, 0), _kernels.stream(self.device))

    def _update_in_python(self, groups: Groups, used: _Used) -> None:
        if self._rule._in_python or self._rule._partly_in_python:
            for place in used.places:
                self._call("update", groups, place)
        if self._rule._in_python:  # As the kernels do, it stores no denormal.
            tiny = torch.finfo(self._state_dtype).tiny
            for state, name in itertools.product(used.states, self._rule.state_names):
                state[name].masked_fill_(state[name].abs() < tiny, 0)

    def unpack(self, verdict: torch.Tensor, used: int) -> list[tuple[Entry, torch.Tensor]]:
        """`verdict` as gradients of the `used` parameters, in place of those that were cast."""
        places, entries, states = self._used(used)
        gradients = [
            self.entries[place].empty(self._grad_dtype)
            if (gradient := self._gradients[place]) is None
            else gradient
            for place in places
        ]
        slots = self._slots[places]
        slots["weight"] = [gradient.data_ptr() for gradient in gradients]
        table = _kernels.table(slots, self._grad_dtype)
        self._kernels.unpack(table, _kernels.planes(verdict), _kernels.stream(self.device))
        _torch.mark_changed(gradients)
        self._count_step(states)
        return [
            (e, g if g.dtype is e.grad_dtype else g.to(e.grad_dtype))
            for e, g in zip(entries, gradients, strict=True)
        ]

    def _count_step(self, states: Sequence[State]) -> None:
        for state in states:
            state["step"] += 1
        self.release()

    def release(self) -> None:
        """Let go of the gradients, which zero_grad() is about to free."""
        self._gradients, self._inputs, self._states = [], [], []
