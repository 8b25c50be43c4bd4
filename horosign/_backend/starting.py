"""Starting torch.distributed on horosign's back end, and choosing that of each later group."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import init_process_group

from horosign._backend import patches
from horosign._backend.group import NAME, Group
from horosign._job.reports import share
from horosign._job.session import Members, Session, current
from horosign._job.store import tcp_store

_LOOPBACK = "127.0.0.1"
_keeps_gloo = False


def is_up() -> bool:
    """Whether torch.distributed is up on horosign's back end."""
    return isinstance(dist.group.WORLD, Group)


def start() -> None:
    """With the ranks of the running session. It sends nothing, and opens no port."""
    _register()
    job = current()
    # That barrier would wait for the other ranks at a store which is this rank's alone.
    os.environ.pop("TORCH_DIST_INIT_BARRIER", None)
    store = dist.HashStore()  # type: ignore[attr-defined]
    init_process_group(NAME, store=store, rank=job.rank, world_size=job.everyone.size)


@contextlib.contextmanager
def variables(**values: object) -> Iterator[None]:
    """Set these in the environment, for a while."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def group_inside_a_host(ranks: Sequence[int], backend: str) -> Any:
    """`new_group` on torch's own `backend`. Gloo would else dial the host's name."""
    global _keeps_gloo
    _keeps_gloo = True
    try:
        with variables(GLOO_SOCKET_IFNAME="lo"):
            return dist.new_group(list(ranks), backend=backend)
    finally:
        _keeps_gloo = False


@functools.cache
def _register() -> None:
    dist.Backend.register_backend(NAME, _make, extended_api=True, devices=["cpu", "cuda"])
    patches.choose_backends(_choose)
    patches.pack_objects_as_horosign()


def _make(options: Any, _: object) -> Group:
    ranks = options.global_ranks_in_group or range(options.group_size)
    return Group(ranks, options.group_rank, options.group_id)


def _choose(ranks: Sequence[int], backend: str, store: Any) -> tuple[str, Any] | None:
    """The back end and store of a new group, or None for horosign's.

    Only a host's own groups may be torch's. Even those need no Gloo, which frameworks ask for
    when they want a barrier or tensors on the CPU.
    """
    world = dist.group.WORLD
    if not isinstance(world, Group) or backend == "fake":
        return backend, store
    job = world.session()
    is_one_host = len({job.hosts[rank] for rank in ranks}) == 1
    wanted = {pair.rpartition(":")[2] for pair in backend.split(",")}
    if not is_one_host or NAME in wanted or (wanted == {"gloo"} and not _keeps_gloo):
        return None
    return backend, _store_on_loopback(job, sorted(ranks)) if job.rank in ranks else store


def _store_on_loopback(job: Session, ranks: Sequence[int]) -> Any:
    """The first of the `ranks` serves it. They all call this."""
    seconds, members = job.settings.timeout_seconds, Members.of(ranks, job.rank)
    label = "torch.distributed.new_group inside a host"
    if job.rank != ranks[0]:
        return tcp_store(_LOOPBACK, share(job, members, label, None)[0].content, seconds)
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    server = tcp_store(_LOOPBACK, listener.getsockname()[1], seconds, listener)
    share(job, members, label, server.port)
    return server
