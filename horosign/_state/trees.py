"""Walking the nested dicts, lists and tuples of a `state_dict()`."""

from __future__ import annotations

import copy
import hashlib
import io
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from horosign._state.tensors import fingerprints


def map_leaves(tree: Any, change: Callable[[str, Any], Any], place: str = "") -> Any:
    """A copy of `tree` with `change(place, leaf)` for each leaf. A place reads "['state'][0]"."""
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # A module's state_dict() has attributes too.
        for key, value in tree.items():
            changed[key] = map_leaves(value, change, f"{place}[{key!r}]")
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(v, change, f"{place}[{i}]") for i, v in enumerate(tree))
    return change(place, tree)


def leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(tree, found.setdefault)
    return found


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between processes for equal values: addresses, and a set's order."""

    def persistent_id(self, obj: object) -> str | None:
        if isinstance(obj, torch.Tensor):
            return fingerprints({"": obj})[""]
        if isinstance(obj, set | frozenset):
            return repr(sorted(map(fingerprint, obj)))
        return None


def fingerprint(tree: Any) -> str:
    """Equal for trees of equal values, on any rank."""
    file = io.BytesIO()
    for place, leaf in sorted(leaves(tree).items()):
        _ByValue(file).dump((place, leaf))
    return hashlib.blake2b(file.getbuffer(), digest_size=8).hexdigest()
