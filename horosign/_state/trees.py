"""Walking the nested dicts, lists and tuples of a `state_dict()`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any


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
