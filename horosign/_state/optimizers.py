"""Loading an optimizer's state as it was: torch's own load changes types, dtypes and devices."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from horosign._job.session import CPU
from horosign._state.trees import leaves, map_leaves
from horosign.optim._parameters import HELD

# For each tensor that belongs to a parameter on a GPU, whether it is on the CPU all the same.
# Optimizers differ in that, and so do the settings of one: NAdam's step is, ASGD's is not.
OnCpu = Mapping[str, bool]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def states_in(
    state_dict: dict[str, Any], optimizer: torch.optim.Optimizer
) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    return [
        (parameter, state_dict["state"][key])
        for parameter, key in zip(parameters_of(optimizer), keys, strict=False)
        if key in state_dict["state"]
    ]


def _held_for_gpus(
    optimizer: torch.optim.Optimizer,
) -> Iterator[tuple[str, dict[str, Any], str, torch.device]]:
    """Each option and piece of state: its place, dict and key, and its parameter's device."""
    groups = [(group, group["params"][0]) for group in optimizer.param_groups if group["params"]]
    states = [(optimizer.state.get(p, {}), p) for p in parameters_of(optimizer)]
    for kind, holders in (("group", groups), ("state", states)):
        for number, (holder, parameter) in enumerate(holders):
            if parameter.device != CPU:
                for key in holder.keys() - {"params"}:
                    yield f"{kind} {number} {key}", holder, key, parameter.device


def on_cpu(optimizer: torch.optim.Optimizer) -> OnCpu:
    return {
        place + inner: leaf.device == CPU
        for place, holder, key, _ in _held_for_gpus(optimizer)
        for inner, leaf in leaves(holder[key]).items()
        if isinstance(leaf, torch.Tensor)
    }


def _placed(known: OnCpu, device: torch.device, place: str, leaf: Any) -> Any:
    return leaf.to(CPU if known[place] else device) if place in known else leaf


def _moved(device: torch.device, _: str, leaf: Any) -> Any:
    return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf


def load_unconverted(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], known: OnCpu
) -> None:
    """As `optimizer.load_state_dict`, but every value keeps its type, dtype and `known` device."""
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for key, value in group.items():
            if isinstance(value, torch.Tensor) and isinstance(saved.get(key), torch.Tensor):
                saved[key] = saved[key].to(value.device)
    # torch converts tensors to their parameter's dtype, and rebuilds whatever is iterable from its
    # items, which garbles strings and fails for arrays and named tuples.
    held_back = [
        (parameter, key, saved.pop(key))
        for parameter, saved in states_in(state_dict, optimizer)
        for key, value in list(saved.items())
        if isinstance(value, Iterable) and not isinstance(value, torch.Tensor) and key != HELD
    ]
    optimizer.load_state_dict(state_dict)
    for parameter, key, value in held_back:
        optimizer.state[parameter][key] = map_leaves(
            value, functools.partial(_moved, parameter.device)
        )
    for parameter, saved in states_in(state_dict, optimizer):
        own = optimizer.state[parameter]
        for key, value in saved.items():
            if (
                torch.is_tensor(value)
                and torch.is_tensor(own[key])
                and own[key].dtype != value.dtype
            ):
                own[key] = value.to(own[key].device)
    for place, holder, key, device in _held_for_gpus(optimizer):
        holder[key] = map_leaves(holder[key], functools.partial(_placed, known, device), place)
