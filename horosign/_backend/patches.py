"""Replacements for private functions of torch.distributed's, where a back end has no hook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from horosign._backend.group import NAME, Group
from horosign._collectives.objects import Codec

_c10d: Any = dist.distributed_c10d
_CODEC = Codec("torch.distributed")


def choose_backends(choose: Callable[[Sequence[int], str, Any], tuple[str, Any] | None]) -> None:
    """Let `choose` replace the back end and the store of each new group, given its ranks.

    Where it gives None, the group takes horosign's back end, and none of the other's options.
    """
    # Lightning asks for Gloo by name, and a registered back end is not asked about such a group.
    stock = _c10d._new_process_group_helper

    def make(
        size: int, rank: int, ranks: Sequence[int], backend: str, store: Any, *args: Any, **how: Any
    ) -> Any:
        if (chosen := choose(ranks, backend, store)) is None:
            chosen = NAME, store
            how |= {"backend_options": None, "device_id": None}
        return stock(size, rank, ranks, *chosen, *args, **how)

    _c10d._new_process_group_helper = make


def pack_objects_as_horosign() -> None:
    """In horosign's groups, have torch's object collectives take what `broadcast_object` takes."""
    # A back end sees only bytes, so it cannot keep torch from unpickling a stranger's.
    stock_dumps, stock_loads = _c10d._object_to_tensor, _c10d._tensor_to_object

    def to_tensor(value: object, device: Any, group: Any) -> Any:
        if not isinstance(own := group or dist.group.WORLD, Group):
            return stock_dumps(value, device, group)
        own.session()
        message = _CODEC.message(value)
        # A copy, since torch goes on to resize it.
        return message.to(device, copy=True), torch.tensor([len(message)], device=device)

    def to_object(tensor: torch.Tensor, size: Any, group: Any) -> object:
        if not isinstance(own := group or dist.group.WORLD, Group):
            return stock_loads(tensor, size, group)
        own.session()
        message = tensor[: int(size)].cpu()
        _CODEC.check(message, "a rank")
        return _CODEC.read(message, "a rank")

    _c10d._object_to_tensor, _c10d._tensor_to_object = to_tensor, to_object
