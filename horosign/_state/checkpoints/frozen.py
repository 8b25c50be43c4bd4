"""Checkpoints that hold a checksum in place of each frozen parameter."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from horosign._state.tensors import fingerprints, is_alias, storage_of
from horosign.optim._shards import whole

Fingerprints = dict[str, str]  # By key of a module's state_dict().


def _fingerprints(tensors: Mapping[str, torch.Tensor]) -> Fingerprints:
    """A sharded tensor's is that of the whole, which is gathered for a moment."""
    return {key: fingerprints({key: whole(tensor)})[key] for key, tensor in tensors.items()}


def leave_out(
    things: Mapping[str, Any], states: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Fingerprints]]:
    """`states` without the modules' frozen parameters, and what stands for those, by keyword."""
    modules = {name: t for name, t in things.items() if isinstance(t, torch.nn.Module)}
    parameters = [p for module in modules.values() for p in module.parameters()]
    trained: list[torch.Tensor] = [p for p in parameters if p.requires_grad]
    # One that was frozen only after some steps is no longer what a new run would start with.
    for optimizer in (t for t in things.values() if isinstance(t, torch.optim.Optimizer)):
        trained += [p for p, state in optimizer.state.items() if state]
    # By memory, since a frozen parameter may be a view of a trained one, and a hook may rename it.
    changing = {id(storage_of(p)) for p in trained} | {id(None)}
    frozen: dict[int, list[torch.Tensor]] = {}
    for parameter in parameters:
        if (memory := id(storage_of(parameter))) not in changing:
            frozen.setdefault(memory, []).append(parameter)
    kept, left_out = dict(states), {}
    for name in modules:
        kept[name] = state = copy.copy(states[name])
        keys = [
            key
            for key, value in state.items()
            if any(is_alias(value, p) for p in frozen.get(id(storage_of(value)), ()))
        ]
        left_out[name] = _fingerprints({key: state.pop(key) for key in keys})
    return kept, left_out


def checked(name: str, module: torch.nn.Module, saved: Fingerprints) -> dict[str, torch.Tensor]:
    """The entries of `module` that a file left out, if they are what it was saved beside."""
    state = module.state_dict()
    tensors = {key: state[key] for key in saved if isinstance(state.get(key), torch.Tensor)}
    own = _fingerprints(tensors)
    if wrong := [key for key in saved if own.get(key) != saved[key]]:
        raise ValueError(
            f"its {name}= was saved with trainable_only=True, and {len(wrong)} of the {len(saved)} "
            f"frozen weights differ: {wrong[0]!r} was {saved[wrong[0]]}, and is "
            f"{own.get(wrong[0], 'missing')}; first load the base weights that it was trained on"
        )
    return tensors
