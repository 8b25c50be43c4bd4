"""The sharded tensors of a rank's part, which torch.distributed.checkpoint stores and cuts anew."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from horosign import _torch
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set
from horosign._state.checkpoints import metadata
from horosign._state.checkpoints.parts import Part
from horosign._state.optimizers import states_in
from horosign._state.trees import leaves, map_leaves
from horosign._training.handle import Handle
from horosign.optim._shards import own_shard

Tensors = dict[str, Any]  # By their place in the part.


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    """It is slow to import. Its error wraps those of all ranks, and is no `Exception`."""
    dcp = importlib.import_module("torch.distributed.checkpoint")

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield dcp
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def set_aside(own: Part) -> tuple[Part, Tensors]:
    """A meta tensor stands in for each."""
    shards = {place: leaf for place, leaf in leaves(own).items() if _torch.is_dtensor(leaf)}
    for place, shard in shards.items():
        Hosts.of(global_process_set).require_own_mesh(place, shard)

    def bare(place: str, leaf: Any) -> Any:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if place in shards else leaf

    return map_leaves(own, bare) | {"sharded": list(shards)}, shards


def save(shards: Tensors, part: Path) -> None:
    """The ranks of the host call it together."""
    if shards:
        group = next(iter(shards.values())).device_mesh.get_group()
        with _library() as dcp, _torch.saving_in_any_group():
            dcp.save(shards, storage_writer=dcp.FileSystemWriter(part), process_group=group)


def _targets(things: Mapping[str, Any], own: Part) -> dict[int, torch.Tensor]:
    """By the id of a saved tensor, the sharded one of this job like which it must be cut."""
    pairs: list[tuple[object, object]] = []
    for name, thing in things.items():
        saved = own["state"][name]
        if isinstance(thing, torch.optim.Optimizer):
            states = states_in(saved, thing)
            pairs += [(leaf, p) for p, state in states for leaf in leaves(state).values()]
        elif not isinstance(thing, torch.Generator):
            present = leaves(thing.state_dict())
            pairs += [(leaf, present.get(place)) for place, leaf in leaves(saved).items()]
        if handle := Handle.of(thing):
            momenta = own["shared"][name].get("job", {}).get("outer_momenta", {})
            pairs += [(momenta.get(index), p) for index, p in enumerate(handle.parameters())]
    return {
        id(leaf): like
        for leaf, like in pairs
        if isinstance(leaf, torch.Tensor) and isinstance(like, torch.Tensor)
        if _torch.is_dtensor(like) and leaf.shape == like.shape
    }


def cut(things: Mapping[str, Any], own: Part, part: Path | None, is_sharded: bool) -> Part:
    """`own` with every tensor sharded as this job's is, or whole. Those set aside are in `part`."""
    set_aside, wanted = set(own.pop("sharded", ())), {}
    targets = _targets(things, own) if is_sharded else {}

    def placed(place: str, leaf: Any) -> Any:
        like = targets.get(id(leaf))
        if like is None and place not in set_aside:
            return leaf
        if like is None:
            wanted[place] = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        elif place in set_aside:
            wanted[place] = _torch.sharded_like(
                like, torch.empty_like(_torch.local(like), dtype=leaf.dtype)
            )
        else:
            return _torch.sharded_like(like, own_shard(like, leaf))
        return wanted[place]

    fitted: Part = map_leaves(own, placed)
    if wanted:
        if part is None:
            raise ValueError(
                "it lists sharded tensors, but it is a single file and sharded checkpoints are "
                "folders; use an unmodified copy of the checkpoint"
            )
        with _library() as dcp:
            reader, index = dcp.FileSystemReader(str(part)), metadata.read(part)
            reader.read_metadata = lambda *_, **__: index
            _torch.load_shards_alone(wanted, reader)
    return fitted
