"""A host's ranks as a mesh for FSDP2."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from horosign._errors import HorosignError
from horosign._job import lifecycle, queries
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
_meshes: dict[tuple[str, object], DeviceMesh] = {}  # By device type and torch's default group.


def host_mesh(device_type: str) -> DeviceMesh:
    """The `DeviceMesh` of this host's ranks, on "cpu" or "cuda". Every rank calls it.

    >>> fully_shard(model, mesh=hs.host_mesh("cuda"))
    >>> optimizer = hs.optim.SignAdamW(model.parameters(), lr)
    >>> optimizer = hs.DistributedOptimizer(optimizer, voters="hosts")

    It calls `hs.init()`, starts torch.distributed on horosign's back end unless that is up, and
    takes the GPU of `hs.local_rank()` unless CUDA is in use already. The mesh itself runs on Gloo
    and NCCL. Raises `ValueError` if the hosts differ in their number of ranks.
    """
    from torch.distributed.device_mesh import DeviceMesh

    from horosign._backend import starting  # Only here, as torch may lack torch.distributed.

    if device_type not in _BACKENDS:
        raise ValueError(f'device_type is {device_type!r}; pass "cpu" or "cuda"')
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError('device_type is "cuda", but torch sees no GPU; pass "cpu"')
    lifecycle.init()
    (hosts := Hosts.of(global_process_set)).require_equal()
    if device_type == "cuda" and not torch.cuda.is_initialized():
        torch.cuda.set_device(hosts.place % torch.cuda.device_count())
    if not dist.is_initialized():
        starting.start()
    if (dist.get_rank(), dist.get_world_size()) != (queries.rank(), queries.size()):
        raise HorosignError(
            f"torch.distributed takes this process for rank {dist.get_rank()} of "
            f"{dist.get_world_size()}, but horosign for rank {queries.rank()} of {queries.size()}; "
            "initialize both with all of the job's ranks, and call host_mesh() before any rank is "
            "lost"
        )
    if (key := (device_type, dist.group.WORLD)) not in _meshes:
        groups = [starting.group_inside_a_host(own, _BACKENDS[device_type]) for own in hosts.ranks]
        _meshes[key] = DeviceMesh.from_group(groups[hosts.position], device_type)
    return _meshes[key]
