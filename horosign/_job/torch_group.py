"""Letting torch.distributed see the job that horosign sees, and a host's ranks as a mesh."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from horosign._errors import HorosignError
from horosign._job import lifecycle, queries
from horosign._job.hosts import Hosts
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
_meshes: dict[tuple[str, object], DeviceMesh] = {}  # By device type and torch's default group.


def _address() -> dict[str, str]:
    is_one_host = queries.local_size() == queries.size()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        host = "127.0.0.1" if is_one_host else socket.gethostname()
        return {"MASTER_ADDR": host, "MASTER_PORT": str(spare.getsockname()[1])}


def export_variables() -> None:
    """Set torch's where the launcher has not, as mpirun and srun. Every rank calls it."""
    own = _address() if queries.rank() == 0 else None
    variables = {
        "RANK": str(queries.rank()),
        "WORLD_SIZE": str(queries.size()),
        "LOCAL_RANK": str(queries.local_rank()),
        "LOCAL_WORLD_SIZE": str(queries.local_size()),
        **share(*resolve(global_process_set), "the address for torch.distributed", own)[0].content,
    }
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _start(backend: str) -> None:
    if queries.size() == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return
    export_variables()
    # The default group may never be used, and then gloo need not get from one host to another.
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    dist.init_process_group(backend)


def host_mesh(device_type: str) -> DeviceMesh:
    """The `DeviceMesh` of this host's ranks, on "cpu" or "cuda". Every rank calls it.

    >>> fully_shard(model, mesh=hs.host_mesh("cuda"))
    >>> optimizer = hs.optim.SignAdamW(model.parameters(), lr)
    >>> optimizer = hs.DistributedOptimizer(optimizer, voters="hosts")

    It calls `hs.init()`, starts torch.distributed unless that is up, and takes the GPU of
    `hs.local_rank()` unless CUDA is in use already. Raises `ValueError` if the hosts differ in
    their number of ranks.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if device_type not in _BACKENDS:
        raise ValueError(f'device_type is {device_type!r}; pass "cpu" or "cuda"')
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError('device_type is "cuda", but torch sees no GPU; pass "cpu"')
    lifecycle.init()
    (hosts := Hosts.of(global_process_set)).require_equal()
    if device_type == "cuda" and not torch.cuda.is_initialized():
        torch.cuda.set_device(hosts.place % torch.cuda.device_count())
    if not dist.is_initialized():
        _start(_BACKENDS[device_type])
    if (dist.get_rank(), dist.get_world_size()) != (queries.rank(), queries.size()):
        raise HorosignError(
            f"torch.distributed takes this process for rank {dist.get_rank()} of "
            f"{dist.get_world_size()}, but horosign for rank {queries.rank()} of {queries.size()}; "
            "give both all the job's ranks, and call host_mesh() before any is lost"
        )
    if (key := (device_type, dist.group.WORLD)) not in _meshes:
        groups = [dist.new_group(ranks, backend=_BACKENDS[device_type]) for ranks in hosts.ranks]
        _meshes[key] = DeviceMesh.from_group(groups[hosts.position], device_type)
    return _meshes[key]
