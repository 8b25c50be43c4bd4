"""What `broadcast_parameters` is given, and how each entry takes another rank's value.

A *direct* entry is a tensor into whose memory the root's bits can simply be received. Any other is
*indirect*: its value arrives apart, and is then written to it or loaded into its module. A
*shard* is of a tensor that FSDP2 has spread over a host.
"""

from __future__ import annotations

import functools
import gc
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from horosign import _torch
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._state import modules, tensors
from horosign._state.together import blaming
from horosign._state.trees import fingerprint, leaves, map_leaves
from horosign._state.undo import Undo, undo_for, undo_for_tensor

Parameters = Mapping[str, Any] | Iterable[torch.Tensor | tuple[str, Any]]

_ADVICE = "pass model.state_dict(), model.named_parameters() or a list of tensors"
_BY_HAND = "first call model.load_state_dict(hs.broadcast_object(model.state_dict(), root_rank))"


def _check(label: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{label} is not initialized; run the model once first")
    if _torch.is_sharded(tensor):
        raise ValueError(f"{label} is sharded by FSDP1; pass its local part, or use fully_shard")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{label} is on '{tensor.device}'; move it to the CPU or to a CUDA GPU")
    if tensors.is_dense(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{label} has had its storage freed; leave it out")


def _placed_like(own: Any, value: Any) -> Any:
    devices = {place: t.device for place, t in leaves(own).items() if isinstance(t, torch.Tensor)}

    def place(where: str, leaf: Any) -> Any:
        return leaf.to(devices.get(where, leaf.device)) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(value, place)


class Entries:
    """All by label, which is how messages name an entry."""

    def __init__(self, params: Parameters) -> None:
        if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
            raise ValueError(f"params is a {type(params).__name__}; {_ADVICE}")
        self._params = params
        self._loaded: dict[Any, Any] = {}
        self._is_state_dict = hasattr(params, "_metadata")
        self._keys: dict[str, Any] = {}
        self._tied: dict[str, str] = {}  # To the first with the same memory, which alone travels.
        values: dict[str, Any] = {}
        uses: Counter[str] = Counter()
        for place, item in enumerate(params.items() if isinstance(params, Mapping) else params):
            is_named = isinstance(item, tuple) and len(item) == 2
            key, value = item if is_named else (place, item)
            is_stray = isinstance(value, int | float | str | Module) or not is_named
            is_stray &= not (value is None or isinstance(value, torch.Tensor))
            if is_stray and not (self._is_state_dict or modules.is_extra_state(key)):
                raise ValueError(f"params has a {type(value).__name__} at {key!r}; {_ADVICE}")
            uses[label := f"entry {key!r}"] += 1
            label = label if uses[label] == 1 else f"{label} ({uses[label]})"
            self._keys[label], values[label] = key, value
        self.shards = {label: v for label, v in sorted(values.items()) if _torch.is_dtensor(v)}
        self.values = {label: v for label, v in sorted(values.items()) if label not in self.shards}
        # Extra state is the module's own affair, so even a tensor may differ in shape.
        self._tensors = {
            label: value
            for label, value in self.values.items()
            if isinstance(value, torch.Tensor) and not modules.is_extra_state(self._keys[label])
        }
        self._is_plain = all(tensors.is_dense(self._tensors.get(label)) for label in self.values)

    def describe(self) -> dict[str, str]:
        """What all ranks must have in common. Raises for a tensor that has no values to send."""
        description = dict.fromkeys(self.values, "an object")
        for label, t in self.shards.items():
            Hosts.of(global_process_set).require_own_mesh(label, t)
            _check(label, _torch.local(t))
            description[label] = f"{tensors.summary(t)} in shards {t.placements}"
        distinct: dict[object, str] = {}
        for label, t in self._tensors.items():
            _check(label, t)
            description[label] = f"{tensors.summary(t)} on {t.device.type}"
            if tensors.takes_any_bits(t) and t.numel():
                first = distinct.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), label)
                if first != label:
                    self._tied[label] = first
                    description[label] += f", tied to {first}"
        return description

    @functools.cached_property
    def _live(self) -> list[Module]:
        return [] if self._is_plain and not self._is_state_dict else modules.live_modules()

    @functools.cached_property
    def _owners(self) -> list[Module]:
        """The modules of which this may be the `state_dict()`, or a part of it."""
        state = {self._keys[label]: value for label, value in self.values.items()}
        fitting = [module for module in self._live if modules.may_own(module, state)]
        if sharing := [m for m in fitting if any(key in state for key, _ in modules.tensors_of(m))]:
            return sharing
        if self._is_plain:
            return []
        # With no memory in common, as when all is quantized, only keys and values can tell.
        own = {self._keys[label]: found for label, found in self.fingerprints(self.values).items()}
        return [module for module in fitting if modules.gives_only_copies(module, own)]

    @functools.cached_property
    def _copies(self) -> set[str]:
        """Those that reach their module only by a load, as it does not hold them as they are."""
        if not self._owners:
            return set()
        owner = self._owners[0]
        held = {id(tensors.storage_of(t)) for _, t in modules.tensors_of(owner)}
        loose = {
            label
            for label in self.values
            if (memory := tensors.storage_of(self._tensors.get(label))) is None
            or id(memory) not in held
        }
        keys = owner.state_dict().keys() if loose else ()  # The user may have added others.
        return {label for label in loose if self._keys[label] in keys}

    def indirect(self) -> list[str]:
        plain = {k: t for k, t in self._tensors.items() if tensors.takes_any_bits(t)}
        dense = {
            k: t for k, t in self._tensors.items() if tensors.is_dense(t) and k not in self._tied
        }
        return sorted(self.values.keys() - plain.keys() | tensors.overlapping(dense) | self._copies)

    def direct(self, but: Collection[str]) -> list[torch.Tensor]:
        others = {*but, *self._tied}
        return [tensor for label, tensor in self._tensors.items() if label not in others]

    def fingerprints(self, labels: Iterable[str]) -> dict[str, str]:
        found = {}
        for label in labels:
            with blaming(f"{label} cannot be compared, since pickle refuses it"):
                found[label] = fingerprint(self.values[label])
        return found

    def _aliases(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """A sparse or quantized tensor shares only part of itself with what `detach()` gives."""
        if tensors.is_dense(tensor):
            return []
        held = (t for m in self._live for t in (*m.parameters(False), *m.buffers(False)))
        return [t for t in held if tensors.is_alias(t, tensor)]

    def undos(self) -> list[Undo]:
        """For all that a broadcast may change."""
        given = [v for v in self.values.values() if isinstance(v, torch.Tensor)]
        undos = [undo_for_tensor(t) for own in given for t in (own, *self._aliases(own))]
        if self._copies and len(self._owners) > 1:
            # The scan has also found modules that nothing uses any more. Look again without them.
            del self._live, self._owners
            gc.collect()
        if self._copies and len(self._owners) == 1:
            keys = [self._keys[label] for label in self.values.keys() - self._copies]
            undos.append(undo_for(self._owners[0], untouched=keys))
        return undos

    def deliver(self, values: Mapping[str, Any], expected: Mapping[str, str]) -> None:
        """Give entries the root's `values`, and check the result against its fingerprints."""
        if not values:
            return
        loads = {}
        for label, value in values.items():
            with blaming(f"{label} differs from the root's, and cannot take its value"):
                if label not in self._copies:
                    self._write(self.values[label], value)
                elif len(self._owners) == 1:
                    loads[label] = _placed_like(self.values[label], value)
                else:
                    raise ValueError(
                        f"{len(self._owners)} modules fit this state_dict, so horosign cannot tell "
                        f"which one to load it into; {_BY_HAND}"
                    )
        if loads:
            self._loaded = {self._keys[label]: value for label, value in loads.items()}
            with blaming(f"the module cannot load the root's {', '.join(loads)}"):
                self._load(loads, expected)
        for label in sorted(expected.keys() - self._copies):
            if fingerprint(self.values[label]) != expected[label]:
                raise ValueError(
                    f"{label} shares memory with another entry in a way that the root's does not; "
                    "build the same model on every rank"
                )

    def refresh_copies(self) -> None:
        """Once all ranks have delivered, or loading the given dict would bring old values back."""
        if isinstance(self._params, dict):
            self._params.update(self._loaded)

    def _write(self, own: Any, value: Any) -> None:
        is_tensor = isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor)
        aliases = self._aliases(own) if is_tensor else []
        if not is_tensor or (self._is_state_dict and not (tensors.is_dense(own) or aliases)):
            raise ValueError(
                "it is a copy of a module's state, and horosign cannot find that module to update "
                f"it; {_BY_HAND}"
            )
        for target in (own, *aliases):
            tensors.assign(target, value)

    def _load(self, values: Mapping[str, Any], expected: Mapping[str, str]) -> None:
        (owner,) = self._owners
        state = owner.state_dict()
        for label, value in values.items():
            own = self.values[label]
            # It may be the module's own memory after all, under another name.
            is_dense = tensors.is_dense(own) and tensors.is_dense(value)
            if is_dense and tensors.summary(own) == tensors.summary(value):
                tensors.assign(own, value)
            state[self._keys[label]] = value
        ignored = modules.load_module(owner, state, strict=False)
        state = owner.state_dict()
        for label in values:
            key = self._keys[label]
            # What set_extra_state() makes of a value is up to the module.
            is_taken = modules.is_extra_state(key) and key not in ignored
            if not is_taken and fingerprint(state.get(key)) != expected[label]:
                raise ValueError(
                    f"load_state_dict() does not restore {key!r}; make it do so, as by "
                    "set_extra_state(), or leave that key out"
                )
