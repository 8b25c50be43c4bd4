"""Between a tensor that FSDP2 has sharded, this rank's shard of it, and the whole."""

from typing import Any

import torch

from horosign import _torch


def is_supported(tensor: Any) -> bool:
    """Whether it is cut along one dimension, as `torch.chunk` would, over a flat mesh."""
    from torch.distributed.tensor import Shard

    return [type(placement) for placement in tensor.placements] == [Shard]


def whole(tensor: Any) -> torch.Tensor:
    """Every rank of its mesh calls it."""
    found: torch.Tensor = tensor.full_tensor() if _torch.is_dtensor(tensor) else tensor
    return found


def own_shard(like: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Of a `tensor` that is whole or sharded, this rank's part of `like`. It sends nothing."""
    if _torch.is_dtensor(tensor) or not _torch.is_dtensor(like) or tensor.shape != like.shape:
        return _torch.local(tensor)
    mesh, dim = like.device_mesh, like.placements[0].dim
    first = min(-(-like.shape[dim] // mesh.size()) * mesh.get_local_rank(), like.shape[dim])
    return tensor.narrow(dim, first, _torch.local(like).shape[dim]).clone()
