"""Making a framework, which knows only torch.distributed, see the job that horosign sees."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from horosign import _log, _torch
from horosign._backend import starting
from horosign._errors import HorosignError
from horosign._job import lifecycle, queries, session, torch_group
from horosign._job.settings import SECRET
from horosign._torch import setting
from horosignrun._launched import announced

has_joined = False  # Whether the script has made one of horosign's classes.
_replaced: Callable[[], None] | None = None  # The framework's own start of torch.distributed.


def _note_cpu() -> None:
    if not torch.cuda.is_available():  # Or Accelerate would take each rank for a job of its own.
        os.environ["ACCELERATE_USE_CPU"] = "true"


def _export() -> None:
    if queries.size() > 1:
        torch_group.export_variables()
        _note_cpu()


def _warn_of_a_second_network() -> None:
    settings = session.current().settings
    is_guarded = bool(SECRET in os.environ or settings.ports or settings.address)
    is_torchs = dist.is_initialized() and not starting.is_up()
    if is_torchs and is_guarded and queries.local_size() < queries.size():
        _log.warn(
            "torch.distributed was initialized before horosign, so the framework's own collectives "
            f"use torch's ports, and {SECRET} does not cover them. To send them over horosign's "
            "connections, remove your call of init_process_group, and import horosign's class "
            "before creating the training arguments"
        )


def find_job() -> None:
    """`init()`, and torch's variables where the launcher has set none, as mpirun and srun."""
    global has_joined
    lifecycle.init()
    has_joined = True
    _export()
    _warn_of_a_second_network()


def join() -> None:
    """`find_job()`, and torch.distributed on horosign's back end unless the script has its own."""
    find_job()
    if queries.size() > 1 and not dist.is_initialized():
        starting.start()


def show_job() -> None:
    """Let a framework find the job, without taking the first `init()` away from the script."""
    if (queries.size() if session.active else announced()[0]) == 1:
        return
    if "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ:
        _note_cpu()
    else:
        lifecycle.init_provisionally()
        _export()


@contextlib.contextmanager
def replacing_backend(framework: str, init: Callable[[], None]) -> Iterator[None]:
    """Around a framework's call of `init_process_group`, which then starts horosign's back end."""
    stock = dist.init_process_group

    def start(*args: Any, **how: Any) -> None:
        global _replaced
        rank, size = how.get("rank"), how.get("world_size")
        # Lightning's own launcher, and what it reads from Slurm, show in no variable of torch's.
        is_unsaid = size is not None and "RANK" not in os.environ
        with starting.variables(**{"RANK": rank, "WORLD_SIZE": size} if is_unsaid else {}):
            init()
        if rank is not None and size is not None:
            require_same_job(framework, rank, size)
        starting.start()
        _replaced = functools.partial(stock, *args, **how)

    # No argument reaches the calls that a framework makes before horosign's class exists.
    with setting(dist, "init_process_group", start):
        yield


def give_back() -> None:
    """Let a stock class have the back end that its framework had asked for. Every rank calls it."""
    global _replaced
    start, _replaced = _replaced, None
    # The script's further groups would end with the first.
    if start is not None and starting.is_up() and _torch.count_groups() == 1:
        dist.destroy_process_group()
        if not lifecycle.is_initialized():
            lifecycle.shutdown()
        start()


def require_same_job(framework: str, rank: int, size: int) -> None:
    if (rank, size) != (queries.rank(), queries.size()):
        raise HorosignError(
            f"{framework} takes this process for rank {rank} of {size}, but horosign for rank "
            f"{queries.rank()} of {queries.size()}, so the data would not be split correctly "
            f"between the ranks. Let horosign's class for {framework} call hs.init(), create that "
            "class before any other object of the framework, and start the script with torchrun or "
            "horosignrun"
        )
