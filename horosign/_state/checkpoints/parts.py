"""A rank's part of a checkpoint. A tensor that equals the first rank's is stored only once."""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from horosign._job.session import CPU
from horosign._state.trees import leaves, map_leaves

Part = dict[str, Any]  # docs/maintainers/formats.md has the layout.


class Loaded(NamedTuple):
    own: Part
    is_resized: bool
    # These are for a checkpoint of hosts.
    folder: Path | None = None  # It has the sharded tensors.
    of_host: Sequence[Part] = ()  # Of all ranks that have saved there, mapped rather than read.


def plain_tensors(tree: Any) -> dict[str, torch.Tensor]:
    return {
        place: leaf
        for place, leaf in leaves(tree).items()
        if type(leaf) is torch.Tensor
        and leaf.layout is torch.strided
        and not (leaf.is_quantized or leaf.is_meta)
    }


def digests(tree: Any) -> set[tuple[str, str]]:
    """Of each plain tensor, with its place.

    Only a tensor in the same place may stand in for another: torch's optimizers adopt what they
    load, so equal tensors of one rank must not come back as one.
    """

    def digest(tensor: torch.Tensor) -> str:
        found = hashlib.sha256(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor.detach())
        found.update(flat.view(-1).view(torch.uint8).numpy().data)
        return found.hexdigest()

    return {(place, digest(tensor)) for place, tensor in plain_tensors(tree).items()}


def without(part: Part, places: Collection[str]) -> Part:
    """With None for the tensors at `places`, which it lists."""
    bare: Part = map_leaves(part, lambda place, leaf: None if place in places else leaf)
    return bare | {"as_first": sorted(places)}


def completed(part: Part, first: Part) -> Part:
    """Undoes `without`, with the tensors of the `first` rank's part."""
    places, tensors = set(part.pop("as_first")), plain_tensors(first)
    whole: Part = map_leaves(part, lambda place, leaf: tensors[place] if place in places else leaf)
    return whole


def dump(state: Any) -> bytes:
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def restore(data: Any) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


@contextlib.contextmanager
def storable(name: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{name}= holds something that torch.load(weights_only=True) would refuse; keep to "
            "tensors, Python's numbers, strings and None, in lists, tuples and dicts"
        ) from error
