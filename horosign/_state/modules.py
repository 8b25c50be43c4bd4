"""From a module to its `state_dict()` and back."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from horosign._state.tensors import assign, has_values, is_alias, takes_any_bits
from horosign._state.together import blaming
from horosign._state.trees import fingerprint


def is_extra_state(key: object) -> bool:
    return str(key).rpartition(".")[2] == "_extra_state"


def tensors_of(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers, a tied one under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def load_module(module: Module, state: Mapping[str, Any], strict: bool = True) -> list[str]:
    """As `module.load_state_dict`, which cannot write to every tensor that a module may hold.

    Returns the keys that the module did not expect.
    """
    awkward = {
        key: tensor
        for key, tensor in tensors_of(module)
        if isinstance(state.get(key), torch.Tensor)
        and has_values(tensor)
        and (tensor.is_inference() or not takes_any_bits(tensor))
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)  # A subclass may load otherwise.
    }
    if strict and not awkward:
        module.load_state_dict(state)
        return []
    rest: Any = copy.copy(state)  # With its attributes.
    for key, tensor in awkward.items():
        if not is_alias(tensor, value := rest.pop(key)):
            with blaming(repr(key)):
                assign(tensor, value)
    missing, unexpected = module.load_state_dict(rest, strict=False)
    missing = [key for key in missing if key not in awkward]
    if strict and (missing or unexpected):
        raise ValueError(f"the keys {missing} are missing, and {unexpected} unexpected")
    return list(unexpected)


def live_modules() -> list[Module]:
    """A `state_dict()` does not say whose it is, so only a scan of the heap finds its module."""
    found = (thing for thing in gc.get_objects() if issubclass(type(thing), Module))
    return [module for module in found if "_modules" in vars(module)]  # Not one half built.


def may_own(module: Module, state: Mapping[Any, Any]) -> bool:
    """Whether the names and memory of `module` fit `state`. It calls none of the user's code."""
    heads = {str(key).partition(".")[0] for key in state if "." in str(key)}
    children = vars(module)["_modules"]
    if not heads <= children.keys():
        return False
    pairs = ((tensor, state[key]) for key, tensor in tensors_of(module) if key in state)
    return all(is_alias(*pair) for pair in pairs)


def gives_only_copies(module: Module, fingerprints: Mapping[Any, str]) -> bool:
    """Whether `module` has no parameters, and a `state_dict()` with these `fingerprints`."""
    if next(module.parameters(), None) is not None:
        return False
    try:
        state = module.state_dict()
        return state.keys() == fingerprints.keys() and all(
            fingerprint(value) == fingerprints[key] for key, value in state.items()
        )
    except Exception:  # Then it is not the module that has just given one.
        return False
