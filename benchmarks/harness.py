"""Starting a benchmark's ranks, timing contenders in turn, and printing tables."""

from __future__ import annotations

import functools
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import horosign as hs
from support.namespaces import Cluster, unused_port

RESULTS = Path(__file__).parent.parent / "build" / "bench"

_MARK = "RESULT "
_LIMIT_SECONDS = 1800


def run_ranks(script: str, where: int | Cluster, *arguments: str, slots: int = 1) -> list[Any]:
    """Run `script` on that many ranks here, or on `slots` a host. Returns what it emits."""
    program = [sys.executable, script, "--rank", *arguments]
    if isinstance(where, int):
        command = [sys.executable, "-m", "horosignrun", "-np", str(where), *program]
    else:
        command = where.horosignrun(program, slots=slots)
    return _results(command, {})


def run_without_mpi(
    script: str, where: int | Cluster, *arguments: str, has_secret: bool = False
) -> list[Any]:
    """As `run_ranks`, over ZeroMQ."""
    program = [sys.executable, script, "--rank", *arguments]
    if isinstance(where, int):
        commands, variables = [program] * where, {"MASTER_ADDR": "127.0.0.1"}
    else:
        commands, variables = [host.command(program) for host in where], where.environment()
    variables |= {"WORLD_SIZE": str(len(commands)), "MASTER_PORT": str(unused_port())}
    if has_secret:
        variables["HOROSIGN_SECRET"] = secrets.token_hex()
    each = [variables | {"RANK": str(rank)} for rank in range(len(commands))]
    with ThreadPoolExecutor(len(commands)) as pool:
        first, *_ = pool.map(_results, commands, each)
    return first


TRANSPORTS: dict[str, Callable[..., list[Any]]] = {
    "MPI": run_ranks,
    "ZeroMQ": run_without_mpi,
    "ZeroMQ with a secret": functools.partial(run_without_mpi, has_secret=True),
}


def _results(command: list[str], variables: dict[str, str]) -> list[Any]:
    job = subprocess.run(
        ["timeout", str(_LIMIT_SECONDS), *command],
        env={**os.environ, "OMP_NUM_THREADS": "1", "HOROSIGN_LOG_LEVEL": "ERROR", **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,  # Shown only on a failure, since torchft cannot be hushed.
        text=True,
    )
    if job.returncode:
        print(job.stdout, file=sys.stderr)
    job.check_returncode()
    lines = (line.partition(_MARK)[2] for line in job.stdout.splitlines())
    return [json.loads(line) for line in lines if line]


def emit(result: object) -> None:
    if hs.rank() == 0:
        print(_MARK + json.dumps(result), flush=True)


def start_gloo() -> None:
    """Give torch.distributed the same ranks."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address, size = os.environ.get("MASTER_ADDR", "127.0.0.1"), hs.size()
    tcp_store = torch.distributed.TCPStore  # type: ignore[attr-defined]
    if hs.rank() == 0:
        store = tcp_store(address, 0, size, is_master=True, wait_for_workers=False)
        hs.broadcast_object(store.port)
    else:
        store = tcp_store(address, hs.broadcast_object(None), size)
    torch.distributed.init_process_group("gloo", store=store, rank=hs.rank(), world_size=size)


def in_turns(contenders: Mapping[str, Callable[[], object]], turns: int) -> dict[str, list[float]]:
    """Each contender's seconds in each turn, on the slowest rank."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, work in contenders.items():
            hs.barrier()
            began = time.perf_counter()
            work()
            own = torch.tensor(time.perf_counter() - began, dtype=torch.float64)
            seconds[name].append(float(hs.allreduce(own, op=hs.Max)))
    return seconds


def require_equal_replicas(weights: Iterable[torch.Tensor]) -> None:
    sums = [int(weight.detach().view(torch.int32).sum(dtype=torch.int32)) for weight in weights]
    if any(theirs != sums for theirs in hs.allgather_object(sums)):
        raise RuntimeError("the replicas differ, so the steps that were timed are wrong")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    sys.stdout.flush()
