"""Casting and committing some parameters of one dtype and device, each in one fused pass."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from horosign import _kernels, _torch
from horosign._kernels import Rule, zero_votes_negative
from horosign.optim._parameters import Entry, Groups, select

State = dict[str, Any]

_gradient_of = operator.attrgetter("grad")


class UpdateRule:
    """What a bucket asks of an optimizer."""

    state: Any  # By parameter, as in torch.
    state_names: ClassVar[tuple[str, ...]] = ()
    _kernel: ClassVar[Rule] = Rule.SIGN
    _in_python: ClassVar[bool] = False
    _moves_weights: ClassVar[bool] = True

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        """The kernel's beta1, beta2 and eps."""
        return 0.0, 0.0, 0.0

    def _persistence(self, group: dict[str, Any]) -> float:
        """From 0 to 1, how well a ballot foretells the next few."""
        return 0.0


class Bucket:
    def __init__(self, entries: Sequence[Entry], rule: UpdateRule, abstain: bool) -> None:
        self.entries = entries
        self.mask = sum(1 << entry.index for entry in entries)
        self.dtype, self.device = entries[0].dtype, entries[0].device
        self.name = entries[0].name + (f" and {len(entries) - 1} more" if len(entries) > 1 else "")
        self._rule = rule
        self._parameters = [entry.parameter for entry in entries]
        self._state_dtype = torch.promote_types(self.dtype, torch.float32)
        self._has_master = rule._moves_weights and self._state_dtype != self.dtype
        self._kernels = _kernels.kernels(self.device)
        self._group_numbers = np.array([entry.group for entry in entries])

        self._slots = np.zeros(len(entries), _kernels.SLOT)
        self._filled: dict[Sequence[str], object] = {}
        self._slots["numel"] = [entry.numel for entry in entries]
        # Entry i has the words from starts[i] to starts[i + 1].
        self.starts = np.cumsum([0] + [_kernels.words_for(entry.numel) for entry in entries])
        self._slots["first_word"] = self.starts[:-1]
        self.words = int(self.starts[-1])
        self.numel = int(self._slots["numel"].sum())
        self.ballot = torch.zeros(1 + abstain, self.words, dtype=torch.int64, device=self.device)
        self._flags = torch.zeros(len(entries), dtype=torch.int32, device=self.device)

        # What the last cast read. It is held for the commit, which reads it again.
        self._gradients: list[torch.Tensor | None] = []
        self._states: list[State] = []

    def fits(self) -> bool:
        return all(map(Entry.still_fits, self.entries))

    def fingerprint(self, groups: Groups) -> tuple[list[object], list[torch.Tensor]]:
        """Marks that change with anything that a cast reads, and the tensors behind them.

        While those are held, no other tensor can get their ids.
        """
        rule = self._rule
        states = [state or {} for state in map(rule.state.get, self._parameters)]
        read = list(map(_gradient_of, self._parameters))
        for name in rule.state_names:
            read += [state.get(name) for state in states]
        marks: list[object] = [state.get("step", 0) for state in states]
        marks += map(id, read)
        tensors = [tensor for tensor in read if tensor is not None]
        if rule._in_python:
            tensors += self._parameters
            marks += [repr({**group, "params": None}) for group in groups]
        marks += map(rule._scalars, groups)
        marks += map(_torch.version, tensors)
        marks += [tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided]
        return marks, tensors

    def _state_of(self, entry: Entry) -> State:
        state: State = self._rule.state[entry.parameter]
        state.setdefault("step", 0)
        for name in self._rule.state_names:
            if name in state:
                state[name] = entry.conformed(state[name], self._state_dtype, f"the {name}")
            else:
                state[name] = entry.empty(self._state_dtype).zero_()
        return state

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
            self._flags.data_ptr(),
            _kernels.stream(self.device),
        )

    def cast(
        self,
        groups: Groups,
        position: int,
        voters: int,
        *,
        as_zeros: bool = False,
        ballot: torch.Tensor | None = None,
    ) -> None:
        """Pack this rank's ballot. No gradient or state changes, so it may be thrown away."""
        rule, slots = self._rule, self._slots
        ballot = self.ballot if ballot is None else ballot
        self._gradients = [
            None
            if as_zeros or (gradient := entry.parameter.grad) is None
            else entry.conformed(gradient, self.dtype, "the gradient")
            for entry in self.entries
        ]
        self._states = list(map(self._state_of, self.entries))
        slots["gradient"] = [0 if g is None else g.data_ptr() for g in self._gradients]
        steps = [int(state["step"]) for state in self._states]
        self._fill(("beta1", "beta2", "eps"), [rule._scalars(group) for group in groups])
        if rule._kernel is Rule.ADAMW:
            # With Python's pow, whose last bit does not depend on NumPy's choice of vector code.
            for beta, bias in (("beta1", "bias1"), ("beta2", "bias2")):
                pairs = zip(slots[beta].tolist(), steps, strict=True)
                slots[bias] = [1 - value ** (step + 1) for value, step in pairs]
        else:
            sides = {step: zero_votes_negative(position, voters, step) for step in set(steps)}
            slots["zero_negative"] = list(map(sides.get, steps))
        for number, name in enumerate(() if rule._in_python else rule.state_names):
            slots[f"state{number}"] = [state[name].data_ptr() for state in self._states]
        self._flags.zero_()
        # For a rule in Python this only looks for NaNs in the gradients, which the rule may hide.
        self._pack(self.dtype, rule._kernel, ballot)
        if rule._in_python:
            directions = [
                entry.conformed(direction, self._state_dtype, "the direction")
                for entry, direction in zip(
                    self.entries, self._call("direction", groups, self.entries), strict=True
                )
            ]
            slots["gradient"] = [direction.data_ptr() for direction in directions]
            self._pack(self._state_dtype, Rule.SIGN, ballot)
            slots["gradient"] = 0  # The directions are freed long before the commit.

    @torch.no_grad()
    def _call(self, method: str, groups: Groups, entries: Sequence[Entry]) -> list[Any]:
        results = []
        for place in self._places(entries):
            entry, gradient = self.entries[place], self._gradients[place]
            if gradient is None:
                gradient = entry.empty(self._state_dtype).zero_()
            arguments = gradient.to(self._state_dtype), self._states[place], groups[entry.group]
            results.append(getattr(self._rule, method)(entry.parameter, *arguments))
        return results

    def _places(self, entries: Sequence[Entry]) -> Sequence[int]:
        if len(entries) == len(self.entries):
            return range(len(entries))
        chosen = set(entries)
        return [place for place, entry in enumerate(self.entries) if entry in chosen]

    def nonfinite(self) -> Entry | None:
        """The first parameter in which the last cast met a NaN or an infinity."""
        flags = self._flags.tolist()
        return self.entries[flags.index(1)] if 1 in flags else None

    def _used(self, used: int) -> Sequence[Entry]:
        return self.entries if used & self.mask == self.mask else select(self.entries, used)

    def _master(self, entry: Entry, state: State) -> int:
        master = state.get("master", entry.parameter)
        state["master"] = entry.conformed(master, torch.float32, "the master")
        return int(state["master"].data_ptr())

    def commit(self, groups: Groups, verdict: torch.Tensor, used: int) -> None:
        """Store the state behind the last cast, and apply `verdict`, to the `used` parameters."""
        entries = self._used(used)
        places = self._places(entries)
        states = [self._states[place] for place in places]
        self._fill(
            ("lr", "decay"),
            [(lr := float(group["lr"]), 1 - lr * float(group["weight_decay"])) for group in groups],
        )
        slots = self._slots if entries is self.entries else self._slots[places]
        weights = [
            entry.parameter
            if entry.is_dense
            else entry.conformed(entry.parameter, self.dtype, "the weight")
            for entry in entries
        ]
        slots["weight"] = [weight.data_ptr() for weight in weights]
        if self._has_master:
            slots["master"] = list(map(self._master, entries, states))
        self._update_in_python(groups, entries, states)
        self._kernels.commit(
            _kernels.table(slots, self.dtype, self._rule._kernel),
            _kernels.planes(verdict),
            _kernels.stream(self.device),
        )
        for entry, weight in zip(entries, weights, strict=True):
            if not entry.is_dense:
                entry.parameter.data.copy_(weight)
        _torch.mark_changed([entry.parameter for entry in entries])
        self._count_step(states)

    def commit_state(self, groups: Groups, used: int) -> None:
        """The half of `commit` that needs no verdict."""
        entries = self._used(used)
        places = self._places(entries)
        states, slots = [self._states[place] for place in places], self._slots[places]
        slots["weight"] = 0
        self._update_in_python(groups, entries, states)
        table = _kernels.table(slots, self.dtype, self._rule._kernel)
        self._kernels.commit(table, (0, 0), _kernels.stream(self.device))
        self._count_step(states)

    def _update_in_python(
        self, groups: Groups, entries: Sequence[Entry], states: Sequence[State]
    ) -> None:
        if self._rule._in_python:
            self._call("update", groups, entries)
            tiny = torch.finfo(self._state_dtype).tiny
            for tensor in (state[name] for state in states for name in self._rule.state_names):
                tensor.masked_fill_(tensor.abs() < tiny, 0)

    def replace_gradients(self, verdict: torch.Tensor, used: int) -> None:
        """Make `verdict` the gradient of the `used` parameters."""
        entries = self._used(used)
        places = self._places(entries)
        gradients = [
            self.entries[place].empty(self.dtype)
            if (gradient := self._gradients[place]) is None
            else gradient
            for place in places
        ]
        slots = self._slots[places]
        slots["weight"] = [gradient.data_ptr() for gradient in gradients]
        self._kernels.unpack(
            _kernels.table(slots, self.dtype),
            _kernels.planes(verdict),
            _kernels.stream(self.device),
        )
        _torch.mark_changed(gradients)
        for entry, gradient in zip(entries, gradients, strict=True):
            entry.parameter.grad = gradient
        self._count_step([self._states[place] for place in places])

    def _count_step(self, states: Sequence[State]) -> None:
        for state in states:
            state["step"] += 1
        self.release()

    def release(self) -> None:
        """Let go of the gradients, which zero_grad() is about to free."""
        self._gradients, self._states = [], []
