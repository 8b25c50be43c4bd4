"""Plain data and tensors as bytes, in a format whose reading runs none of the writer's code.

It is a tree in JSON, followed by the raw bytes that the tree refers to. None, booleans, numbers and
strings stand for themselves, and any other value is a list that starts with its kind. Those are
numbered in the order of their first appearance, so that an object which occurs twice stays one.
"""

from __future__ import annotations

import copyreg
import enum
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from horosign._collectives import plain_names
from horosign._collectives.plain_names import loaded_class, name_of
from horosign._errors import NotPlainError

# Takes a tensor that travels by other means and gives its number, or else gives None.
Aside = Callable[[torch.Tensor], int | None]

_SCALARS = (type(None), bool, float, str)
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_LENGTH_BYTES = 8
_NEW_OBJECT = vars(copyreg)["__newobj__"]


def dumps(value: object, aside: Aside | None = None) -> bytes:
    """Raises `NotPlainError`, with the type at fault, for a value that `loads` could not read."""
    writer = _Writer(aside)
    try:
        tree = writer.write(value)
        blobs = [*writer.blobs, _saved(writer.tensors) if writer.tensors else b""]
        text = json.dumps([tree, list(map(len, blobs))], ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise NotPlainError("it is nested too deeply") from None
    head = text.encode(errors="surrogatepass")
    return b"".join([len(head).to_bytes(_LENGTH_BYTES, "little"), head, *blobs])


def loads(data: Any, aside: Sequence[torch.Tensor] = ()) -> Any:
    """`data` is any buffer. Raises `NotPlainError` for all that `dumps` would not have written."""
    view = memoryview(data).cast("B")
    try:
        end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
        if end > len(view):
            raise NotPlainError("it is not in horosign's format for plain data")
        tree, lengths = json.loads(str(view[_LENGTH_BYTES:end], "utf-8", "surrogatepass"))
        blobs = []
        for length in lengths:
            blobs.append(view[end : end + length])
            end += length
        if end != len(view):
            raise NotPlainError("it is cut short, or has bytes left over")
        return _Reader(blobs, _loaded(blobs[-1]) if blobs[-1] else [], aside).read(tree)
    except NotPlainError:
        raise
    except Exception as error:
        raise NotPlainError(f"it cannot be read as plain data: {error!r}") from error


def _saved(tensors: list[torch.Tensor]) -> bytes:
    """All in one, so that views of one storage stay that."""
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


def _loaded(data: bytes | memoryview, device: str | None = None) -> list[torch.Tensor]:
    return list(torch.load(io.BytesIO(data), map_location=device, weights_only=True))


def _is_named_tuple(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _refusal(value: object) -> NotPlainError:
    if callable(value) and hasattr(value, "__qualname__"):
        return NotPlainError(f"it holds the class or function {name_of(value).replace(':', '.')}")
    return NotPlainError(f"it holds an object of type {name_of(type(value)).replace(':', '.')}")


class _Writer:
    def __init__(self, aside: Aside | None) -> None:
        self.blobs: list[bytes] = []
        self.tensors: list[torch.Tensor] = []
        self._aside = aside
        self._allowed = plain_names.allowed()
        self._seen: dict[int, tuple[int, object]] = {}  # It holds each, so that no id is reused.
        self._unmade: set[int] = set()  # Those that a reader would not have yet at this point.

    def write(self, value: Any) -> Any:
        if type(value) in _SCALARS or (type(value) is int and value.bit_length() <= 64):
            return value
        if id(value) in self._unmade:
            raise NotPlainError(f"{_refusal(value)} that contains itself")
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        if type(value) is list:
            return ["list", self._each(value)]
        if type(value) is dict:
            return ["dict", self._pairs(value.items())]
        self._unmade.add(id(value))
        node = self._other(value)
        self._unmade.discard(id(value))
        return node

    def _each(self, values: Any) -> list[Any]:
        return [self.write(value) for value in values]

    def _pairs(self, pairs: Any) -> list[Any]:
        return [[self.write(key), self.write(value)] for key, value in pairs]

    def _blob(self, data: bytes) -> int:
        self.blobs.append(data)
        return len(self.blobs) - 1

    def _is_allowed(self, thing: object) -> bool:
        return self._allowed.get(name_of(thing), self) is thing

    def _other(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _COLLECTIONS.values():
            return ["collection", kind.__name__, self._each(value)]
        if kind is int:
            return ["integer", hex(value)]
        if kind is bytes:
            return ["bytes", self._blob(value)]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind is np.ndarray and value.dtype == object:
            return ["objects", value.shape, self._each(value.flat)]
        if kind in (np.ndarray, np.memmap):
            return ["array", self._array(value)]
        if isinstance(value, np.generic) and self._is_allowed(kind):
            return ["scalar", self._array(np.asarray(value))]
        if isinstance(value, np.dtype):
            return ["dtype", None if value.kind == "O" else self._array(np.empty(0, value))]
        if self._is_allowed(value):
            return ["name", name_of(value)]
        if loaded_class(name_of(kind)) is kind:
            if isinstance(value, enum.Enum) and value.name in kind.__members__:
                return ["member", name_of(kind), value.name]
            if _is_named_tuple(kind) and not getattr(value, "__dict__", None):
                return ["named_tuple", name_of(kind), self._each(value)]
        return self._object(value)

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if self._aside is not None and (number := self._aside(tensor)) is not None:
            return ["aside", number]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or vars(tensor):
            try:
                _loaded(_saved([tensor]), "cpu")
            except Exception as error:
                raise NotPlainError(
                    f"{_refusal(tensor)} that torch.load(weights_only=True) refuses"
                ) from error
        self.tensors.append(tensor)
        return ["tensor", len(self.tensors) - 1]

    def _array(self, array: Any) -> int:
        if array.dtype.hasobject:
            raise NotPlainError(f"it holds an array of dtype {array.dtype}")
        file = io.BytesIO()
        np.lib.format.write_array(file, array, allow_pickle=False)
        return self._blob(file.getvalue())

    def _object(self, value: Any) -> list[Any]:
        """By pickle's protocol, of which only the allowed classes and functions may make use."""
        if not self._is_allowed(type(value)):
            raise _refusal(value)
        reduced: Any = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            raise _refusal(value)
        parts: list[Any] = [*reduced, None, None, None, None]
        maker, arguments, state, items, pairs, setter = parts[:6]
        if is_bare := maker is _NEW_OBJECT:
            maker, *arguments = arguments
        if setter is not None or not self._is_allowed(maker):
            raise _refusal(setter or maker)
        made = ["object", name_of(maker), is_bare, self._each(arguments)]
        self._unmade.discard(id(value))
        return [*made, self._each(items or ()), self._pairs(pairs or ()), self.write(state)]


class _Reader:
    def __init__(
        self,
        blobs: Sequence[memoryview],
        tensors: Sequence[torch.Tensor],
        aside: Sequence[torch.Tensor],
    ) -> None:
        self._blobs, self._tensors, self._aside = blobs, tensors, aside
        self._allowed = plain_names.allowed()
        self._made: list[Any] = []

    def read(self, node: Any) -> Any:
        if type(node) in _SCALARS or type(node) is int:
            return node
        if node[0] == "again":
            return self._made[node[1]]
        number = len(self._made)
        self._made.append(None)
        # These may contain themselves, so they are made first and filled afterwards.
        match node:
            case ["list", items]:
                value: Any = []
                self._made[number] = value
                value.extend(self._each(items))
            case ["dict", pairs]:
                value = self._made[number] = {}
                self._fill(value, [], pairs, None)
            case ["object", name, is_bare, arguments, items, pairs, state]:
                maker, arguments = self._named(name), self._each(arguments)
                value = maker.__new__(maker, *arguments) if is_bare else maker(*arguments)
                self._made[number] = value
                self._fill(value, items, pairs, state)
            case _:
                value = self._made[number] = self._whole(node)
        return value

    def _each(self, nodes: Any) -> list[Any]:
        return [self.read(node) for node in nodes]

    def _named(self, name: str) -> Any:
        if name not in self._allowed:
            raise NotPlainError(f"it names {name.replace(':', '.')}, which is not allowed here")
        return self._allowed[name]

    def _array(self, blob: int) -> Any:
        return np.lib.format.read_array(io.BytesIO(self._blobs[blob]), allow_pickle=False)

    def _whole(self, node: Any) -> Any:
        match node:
            case ["collection", kind, items]:
                return _COLLECTIONS[kind](self._each(items))
            case ["integer", digits]:
                return int(digits, 16)
            case ["bytes", blob]:
                return bytes(self._blobs[blob])
            case ["tensor", number]:
                return self._tensors[number]
            case ["aside", number]:
                return self._aside[number]
            case ["array", blob]:
                return self._array(blob)
            case ["scalar", blob]:
                return self._array(blob)[()]
            case ["dtype", blob]:
                return np.dtype(object) if blob is None else self._array(blob).dtype
            case ["objects", shape, items]:
                return np.fromiter(self._each(items), object, len(items)).reshape(shape)
            case ["name", name]:
                return self._named(name)
            case ["member", name, member] if isinstance(kind := loaded_class(name), enum.EnumMeta):
                return kind.__members__[member]
            case ["named_tuple", name, items] if _is_named_tuple(kind := loaded_class(name)):
                return tuple.__new__(kind, self._each(items))  # type: ignore[arg-type]
        raise NotPlainError(f"it holds {str(node[:2])[:200]}, which this rank does not know")

    def _fill(self, value: Any, items: Any, pairs: Any, state: Any) -> None:
        for item in self._each(items):
            value.append(item)
        for key, item in map(self._each, pairs):
            value[key] = item
        if (state := self.read(state)) is None:
            return
        if hasattr(type(value), "__setstate__"):
            type(value).__setstate__(value, state)
            return
        attributes, slots = state if type(state) is tuple else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, item in slots.items():
            setattr(value, name, item)
