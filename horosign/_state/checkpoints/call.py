"""What a save and a load have in common, wherever the state goes."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from horosign._collectives.objects import broadcast_plain
from horosign._errors import MismatchError
from horosign._job import session as _session
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._job.reports import difference
from horosign._job.session import CPU
from horosign._state.together import together
from horosign._state.trees import leaves

VALUE = "a plain value"


class Call:
    """One collective call, in which whatever fails on one rank is raised on all."""

    def __init__(
        self,
        verb: str,
        path: str | os.PathLike[str],
        kinds: dict[str, str],
        ways: Mapping[str, str],
    ) -> None:
        """The ranks must agree on the `kinds` of the keywords, and on the `ways` to treat them."""
        self.session, self.path, self.kinds = _session.current(), Path(path), kinds
        self.rank, self.size = self.session.rank, self.session.everyone.size
        self.label, self.hosts = f"{verb}_checkpoint", Hosts.of(global_process_set)
        roots = Path(self.from_root(str(self.path)))
        self._failure = f"cannot {verb} the checkpoint '{roots}'"
        # Folders may differ between hosts, but a file of another name is another checkpoint.
        self.has_roots_name = self.path.name == roots.name
        if text := difference(self.session, self.session.everyone, self.label, {**kinds, **ways}):
            raise MismatchError(f"in {self.label}, {text}; pass the same keywords on every rank")

    def together(self) -> contextlib.AbstractContextManager[None]:
        return together(self.label, self._failure)

    def from_root(self, value: Any) -> Any:
        return broadcast_plain(value, self.label)

    def choose(self, saved: Mapping[str, str]) -> list[str]:
        """The names to load: those asked for, and all plain values."""
        for name, kind in self.kinds.items():
            if kind == VALUE:
                raise ValueError(
                    f"{name}= has no load_state_dict(); plain values are returned instead"
                )
            if name not in saved:
                raise ValueError(f"it has no {name}=, only {sorted(saved)}; use the same keywords")
            if saved[name] != kind:
                raise ValueError(f"its {name}= is {saved[name]}, not {kind}; build what was saved")
        return [name for name, kind in saved.items() if name in self.kinds or kind == VALUE]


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
