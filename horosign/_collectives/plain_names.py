"""The classes and functions that plain data may name. Finding one imports and calls nothing."""

from __future__ import annotations

import argparse
import builtins
import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import random
import sys
import types
import uuid
from typing import Any

import numpy as np
import torch


def name_of(thing: Any) -> str:
    if isinstance(thing, torch.dtype | torch.layout | torch.qscheme | torch.memory_format):
        return str(thing)
    return f"{getattr(thing, '__module__', None)}:{getattr(thing, '__qualname__', None)}"


def _classes_in(module: object, base: type) -> list[type]:
    return [own for own in vars(module).values() if isinstance(own, type) and issubclass(own, base)]


@functools.cache
def _makers() -> dict[str, Any]:
    """Whatever arguments and state these are given, they only hold them."""
    makers: list[Any] = [
        *(bool, int, float, complex, str, bytes, bytearray, range, slice),
        *(list, tuple, dict, set, frozenset),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
        *(argparse.Namespace, types.SimpleNamespace),
        *(pathlib.Path, pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
        *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
        *(torch.Size, torch.device, torch.torch_version.TorchVersion),
        *_classes_in(builtins, Exception),
        *_classes_in(torch.return_types, tuple),
    ]
    return {name_of(maker): maker for maker in makers}


@functools.cache
def _constants() -> dict[str, Any]:
    kinds = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
    constants = [own for own in vars(torch).values() if type(own) in kinds]
    # `numpy.void` can be made with a dtype that holds pointers.
    constants += [kind for kind in _classes_in(np, np.generic) if kind is not np.void]
    return {name_of(constant): constant for constant in constants}


def allowed() -> dict[str, Any]:
    """By name, with those that the script has given to `torch.serialization.add_safe_globals`."""
    added = [
        entry[0] if isinstance(entry, tuple) else entry
        for entry in torch.serialization.get_safe_globals()
    ]
    return {**{name_of(own): own for own in added}, **_constants(), **_makers()}


def loaded_class(name: str) -> type | None:
    """The class of that name, if this process has already imported it."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    return found if isinstance(found, type) else None
