"""Putting objects back as they were, since only loading tells whether a state fits."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from horosign._errors import HorosignError
from horosign._job.session import CPU
from horosign._state.modules import load_module, tensors_of
from horosign._state.optimizers import load_unconverted, on_cpu
from horosign._state.tensors import assign, has_values
from horosign._state.trees import fingerprint, map_leaves
from horosign._training.handle import Handle

Undo = Callable[[], object]


def get_state(thing: Any) -> Any:
    return thing.get_state() if isinstance(thing, torch.Generator) else thing.state_dict()


def put_state(thing: Any, state: Any) -> None:
    if isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, torch.nn.Module):
        load_module(thing, state)
    else:
        thing.load_state_dict(state)


@dataclass
class _OnHost:
    """A GPU may have no room for a second copy."""

    tensor: torch.Tensor
    device: torch.device


def _copied(_: str, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return copy.deepcopy(leaf)
    return _OnHost(leaf.detach().to(CPU, copy=True), leaf.device) if has_values(leaf) else leaf


def _moved_back(_: str, leaf: Any) -> Any:
    return leaf.tensor.to(leaf.device) if isinstance(leaf, _OnHost) else leaf


def _loaded_with(thing: object, found: dict[int, object]) -> dict[int, object]:
    """`thing` and the objects in it that its load may change, such as an inner optimizer."""
    if id(thing) in found or not hasattr(thing, "__dict__"):
        return found
    found[id(thing)] = thing
    values = thing.children() if isinstance(thing, torch.nn.Module) else vars(thing).values()
    for value in values:
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(type(item), "load_state_dict"):
                _loaded_with(item, found)
    return found


def undo_for(thing: Any, untouched: Collection[str] = ()) -> Undo:
    """Puts `thing` back as it is now. The `untouched` keys of a module are not copied."""
    state = copy.copy(get_state(thing))
    uncopied = {key: state.pop(key) for key in untouched if key in state}
    state = map_leaves(state, _copied)
    places = on_cpu(thing) if isinstance(thing, torch.optim.Optimizer) else None
    loaded = _loaded_with(thing, {}).values()
    attributes = [(own, dict(vars(own))) for own in loaded]
    carries = [handle.undo_for_load() for handle in map(Handle.of, loaded) if handle]
    held = tensors_of(thing) if isinstance(thing, torch.nn.Module) else ()
    lazy = [(t, type(t), t.data) for _, t in held if torch.nn.parameter.is_lazy(t)]

    def before() -> Any:
        whole = map_leaves(state, _moved_back)
        if uncopied:
            whole.update(uncopied)
        return whole

    def undo() -> None:
        failure = None
        for tensor, kind, data in lazy:
            # A load has swapped its class, and torch has no public way to make it lazy again.
            tensor.data, tensor.__class__ = data, kind
        try:
            if places is None:
                put_state(thing, before())
            else:
                load_unconverted(thing, before(), places)
        except Exception as error:
            failure = error
        # That restores what a load overwrites, and this what it adds or replaces.
        for own, values in attributes:
            vars(own).clear()
            vars(own).update(values)
        for keep_carry in carries:
            keep_carry()
        # A load that refuses every state, its own too, has mostly changed nothing.
        if failure is not None and fingerprint(get_state(thing)) != fingerprint(before()):
            raise HorosignError(
                f"a {type(thing).__name__} could not be put back as it was, because it refuses its "
                f"own state_dict(): {failure}; create that object again before using it"
            ) from failure

    return undo


def undo_for_tensor(tensor: torch.Tensor) -> Undo:
    before = tensor.detach().to(CPU, copy=True)
    return lambda: assign(tensor, before)


@contextlib.contextmanager
def all_or_nothing(undos: Iterable[Undo]) -> Iterator[None]:
    """If its block raises, runs every one of `undos`, the last first, even if some of them fail."""
    with contextlib.ExitStack() as stack:
        for undo in undos:
            stack.callback(undo)
        yield
        stack.pop_all()
