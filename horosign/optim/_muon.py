"""Muon for the hidden matrices and Adam for the rest: as whole steps, or as one-bit votes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from horosign import _log
from horosign._kernels import Rule
from horosign.optim._base import OptimizerBase, Params, SignOptimizerBase, require, require_adams
from horosign.optim._bucket import State, UpdateRule, step_factors
from horosign.optim._matrices import directions, split
from horosign.optim._parameters import Entry, Gradients, Groups, Parameters, select
from horosign.optim._stacks import places_of_stacks

_MOST_STACKED_ELEMENTS = 1 << 24  # A stack and its products take about four times as many floats.


class _MuonBase(OptimizerBase):
    _has_told_split = False

    def __init__(
        self,
        module_or_params: torch.nn.Module | Params,
        lr: float | torch.Tensor,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        gain: float = 0.2,
    ) -> None:
        params = module_or_params
        if isinstance(params, torch.nn.Module):
            params = split([{"params": list(params.parameters())}], params)
        options = {"momentum": momentum, "betas": betas, "eps": eps, "gain": gain, "muon": None}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group.get("stacked") is None and (places := places_of_stacks(group["params"])):
            group["stacked"] = places

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. A saved group that says nothing of its stacks keeps those that it has."""
        before = self.param_groups
        super().load_state_dict(state_dict)
        for old, new in zip(before, self.param_groups, strict=True):
            if "stacked" in old:
                new.setdefault("stacked", old["stacked"])

    def _split_as(self, module: torch.nn.Module) -> None:
        """Before the first step: split the groups that leave it open, as for `module` itself."""
        groups, self.param_groups = self.param_groups, []
        for group in groups:
            if group["muon"] is not None:
                self.param_groups.append(group)
                continue
            if not isinstance(group.get("stacked", False), bool):
                del group["stacked"]  # The places change.
            for part in split([group], module):
                self.add_param_group(part)

    def _check(self, options: dict[str, Any]) -> None:
        require("momentum", options["momentum"], below=1)
        require("gain", options["gain"])
        require_adams(options)
        if options["muon"] not in (True, False, None):
            raise ValueError(f'a group\'s "muon" is {options["muon"]!r}; pass True or False')
        if not isinstance(stacked := options.get("stacked"), bool | list | None):
            raise ValueError(f'a group\'s "stacked" is {stacked!r}; pass True or False')

    def _tell_split(self) -> None:
        """In the first step, by when lazy parameters have their shapes."""
        if self._has_told_split:
            return
        self._has_told_split = True
        parameters = Parameters()
        parameters.refresh(self.param_groups)
        trained = [entry for entry in parameters.entries if entry.parameter.requires_grad]
        matrices = [entry for entry in trained if entry.matrix]
        rest = [entry for entry in trained if not entry.matrix]
        text = (
            f"uses the Muon update for {_counted(matrices)}, and the Adam update for "
            f"{_counted(rest)}"
        )
        if any(self.param_groups[entry.group]["muon"] is None for entry in matrices):
            text += (
                "; pass the model itself instead of its parameters, so that embeddings and the "
                "output layer get the Adam update too"
            )
        _log.say(f"{type(self).__name__} {text}")


def _counted(entries: Sequence[Entry]) -> str:
    return f"{len(entries)} tensor(s) of {sum(entry.whole_numel for entry in entries):,} weights"


class Muon(_MuonBase):
    """Orthogonalised momentum for hidden matrices, and AdamW for the rest (Jordan et al., 2024).

    >>> optimizer = hs.optim.Muon(model, lr=4e-3)
    >>> optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Local(16, 0.8, 0.6))

    From a module, the weights of linear layers and convolutions get Muon's direction, unless they
    are tied or the output layer's. Of bare parameters, all with two dimensions or more do. A
    group's `"muon": True` or `False` decides for all of its own. Stacked experts are
    orthogonalised one by one, and a convolution's kernel as one matrix; a group's `"stacked": True`
    or `False` overrides which is which. `gain` is about the size of an element's step, in units of
    `lr`, so that one rate of AdamW's size serves both parts. `momentum` is Muon's, and `betas` and
    `eps` are Adam's. Wrapped, it averages gradients.
    """

    state_names = ("exp_avg", "exp_avg_sq")
    _stepped: Parameters | None = None  # Class-level, as torch pickles no other attributes.

    @torch.no_grad()
    def _take_step(self) -> None:
        self._tell_split()
        parameters = self._stepped = self._stepped or Parameters()
        parameters.refresh(self.param_groups)
        alike: dict[object, list[Entry]] = {}
        for entry in select(parameters.entries, parameters.with_gradients()):
            entry.require(takes_signs=True)
            kind = entry.matrix or entry.group, entry.device, entry.dtype
            alike.setdefault(kind, []).append(entry)
        for entries in alike.values():
            at_once = len(entries)
            if entries[0].matrix:
                at_once = max(_MOST_STACKED_ELEMENTS // entries[0].whole_numel, 1)
            for first in range(0, len(entries), at_once):
                self._update(entries[first : first + at_once])

    def _update(self, entries: Sequence[Entry]) -> None:
        dtype = entries[0].wide
        states: list[State] = [self.state[entry.parameter] for entry in entries]
        for entry, state in zip(entries, states, strict=True):
            entry.conform_state(state, ("exp_avg",) if entry.matrix else self.state_names)
        weights = list(map(Entry.exact_in, entries, states))
        gradients = [
            entry.conformed(gradient, dtype, "the gradient")
            for entry in entries
            if (gradient := entry.gradient) is not None
        ]
        momenta, groups = [state["exp_avg"] for state in states], self.param_groups
        if entries[0].matrix:
            steps, factors = directions(entries, gradients, momenta, groups), step_factors(groups)
            for place, entry in enumerate(entries):
                lr, decay = factors[entry.group]
                momenta[place].lerp_(gradients[place], 1 - float(groups[entry.group]["momentum"]))
                weights[place].mul_(decay).sub_(steps[place], alpha=lr)
        else:
            group = groups[entries[0].group]
            adamw(
                weights,
                gradients,
                momenta,
                [state["exp_avg_sq"] for state in states],
                [],
                [
                    torch.tensor(state.get("step", 0), dtype=torch.float64, device="cpu")
                    for state in states
                ],
                amsgrad=False,
                maximize=False,
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                lr=float(group["lr"]),
                weight_decay=float(group["weight_decay"]),
                eps=float(group["eps"]),
            )
        for entry, state, weight in zip(entries, states, weights, strict=True):
            state["step"] = state.get("step", 0) + 1
            if weight.dtype != entry.dtype:
                entry.weight.copy_(weight)


class _CarriedDirection(UpdateRule):
    """SignMuon's rule for a bucket of matrices. The kernels keep the carry."""

    state_names = ("carry", "exp_avg")
    _kernel = Rule.CARRY
    _partly_in_python = True

    def __init__(self, optimizer: SignMuon) -> None:
        self._optimizer = optimizer

    @property
    def state(self) -> Any:
        return self._optimizer.state  # A load replaces it.

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        """The kernel reads none, but a change of these shows that a cast is stale."""
        return float(group["momentum"]), float(group["gain"]), 0.0

    def _inputs(
        self, entries: Sequence[Entry], gradients: Gradients, states: list[State], groups: Groups
    ) -> list[torch.Tensor]:
        found = directions(entries, gradients, [state["exp_avg"] for state in states], groups)
        return [
            e.conformed(d, d.dtype, "the direction") for e, d in zip(entries, found, strict=True)
        ]

    def update(
        self, param: torch.Tensor, grad: torch.Tensor, state: State, group: dict[str, Any]
    ) -> None:
        state["exp_avg"].lerp_(grad, 1 - float(group["momentum"]))


class SignMuon(_MuonBase, SignOptimizerBase):
    """`Muon`'s direction, rounded to one bit and carried as `SignAdamW` carries Adam's.

    >>> optimizer = hs.DistributedOptimizer(hs.optim.SignMuon(model, lr=4e-3))

    Each rank orthogonalises its own momentum. The mean of such directions is shorter than any of
    them, which the larger `gain` makes up for. The other arguments are `Muon`'s.
    """

    state_names = ("exp_avg", "exp_avg_sq", "carry")
    _kernel = Rule.ADAMW

    def __init__(
        self,
        module_or_params: torch.nn.Module | Params,
        lr: float | torch.Tensor,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        gain: float = 0.4,
    ) -> None:
        super().__init__(module_or_params, lr, momentum, betas, eps, weight_decay, gain)

    def _take_step(self) -> None:
        self._tell_split()
        super()._take_step()

    def _rule_for(self, entry: Entry) -> UpdateRule:
        return _CarriedDirection(self) if entry.matrix else self

    def _scalars(self, group: dict[str, Any]) -> tuple[float, float, float]:
        return float(group["betas"][0]), float(group["betas"][1]), float(group["eps"])
