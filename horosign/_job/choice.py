"""Which bootstrap fits the way that this process was started."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import torch

from horosign import _torch
from horosign._errors import HorosignError
from horosign._job import mpi
from horosign._job.alone import Alone
from horosign._job.bootstrap import Bootstrap
from horosign._job.settings import SECRET, Settings
from horosign._job.zeromq import ZmqBootstrap
from horosignrun import _launched

_ALONE = Alone()
_chosen: Bootstrap = _ALONE


def transport_for(wish: str, has_process_group: bool, uses_mpi4py: bool) -> str | None:
    """The value of HOROSIGN_TRANSPORT that applies, or None for a world of one."""
    launcher = _launched.innermost(has_process_group)
    has_peers = has_process_group or _launched.announced()[0] > 1
    if wish != "auto":
        return wish if has_peers or wish == "mpi" else None
    if launcher == "torch":
        return "zmq"
    # MPI may know of ranks that no variable shows, and refuses those that it cannot find.
    return "mpi" if launcher or has_peers or uses_mpi4py else None


def start(settings: Settings, leave: Callable[[], None]) -> Bootstrap:
    """The bootstrap for an `init()`. Once it is more than a world of one, it stays."""
    global _chosen
    for name in _launched.left_by_srun():  # MPI would wait for those tasks for ever
        os.environ.pop(name, None)
    if _chosen is _ALONE:
        is_up = _torch.default_store() is not None and torch.distributed.get_world_size() > 1
        transport = transport_for(settings.transport, is_up, "mpi4py.MPI" in sys.modules)
    else:
        transport = "zmq" if is_zeromq() else "mpi"
        if settings.transport not in ("auto", transport):
            raise HorosignError(
                f"HOROSIGN_TRANSPORT is {settings.transport}, but an earlier init() has chosen "
                f"{transport}, which holds until the process ends; set the variable before the "
                "first init()"
            )
    if transport == "mpi":
        if os.getenv(SECRET, "").strip():
            raise HorosignError(
                f"{SECRET} is set, but this job runs over MPI, which encrypts nothing; start it "
                "with torchrun, or unset the variable"
            )
        _chosen = mpi.start(leave)
        if settings.min_np and not _chosen.survives_deaths:
            raise HorosignError(
                "HOROSIGN_MIN_NP is set, but MPI was started without ULFM, its fault tolerance, so "
                "the death of one rank would end the whole job; start the job with `horosignrun "
                "--min-np` on Open MPI 5, or unset the variable and use --max-restarts with "
                "checkpoints"
            )
    elif transport == "zmq":
        # As after `$(cat file)` of a file that is not there.
        if not os.getenv(SECRET, "unset").strip():
            raise ValueError(f"{SECRET} is empty; set it to a long random string, or unset it")
        if _chosen is _ALONE:
            _chosen = ZmqBootstrap()
    return _chosen


def chosen() -> Bootstrap:
    return _chosen


def is_zeromq() -> bool:
    return isinstance(_chosen, ZmqBootstrap)
