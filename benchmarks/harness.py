"""Calling a function on every rank of a new job, and what the ranks there measure with."""

import contextlib
import ctypes
import functools
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import torch

import horosign as hs
from benchmarks import QUICK, ROOT, LeftOut, sized
from support import namespaces

P = ParamSpec("P")
T = TypeVar("T")
Steps = Mapping[str, Callable[[], object]]  # By contender.
Seconds = dict[str, list[float]]  # By contender, one for each turn.

TRANSPORTS = MPI, ZEROMQ, WITH_SECRET = "MPI", "ZeroMQ", "ZeroMQ with a secret"
_LIMIT_SECONDS = 3600


@dataclass(frozen=True)
class Hosts:
    """Where a job runs. One host is this machine, and several are network namespaces."""

    count: int = 1
    slots: int = 1  # Ranks a host, each of one thread.
    mbit: float = 0  # The rate of every link, unless it is 0.
    burst: str = "128kb"  # What may pass a link at once, without delay.
    round_trip: float = 0
    transport: str = MPI
    flags: tuple[str, ...] = ()  # For horosignrun.

    @contextlib.contextmanager
    def cluster(self) -> Iterator[namespaces.Cluster]:
        if why_not := namespaces.unavailable():
            raise LeftOut(why_not)
        with namespaces.cluster(self.count, round_trip=self.round_trip) as cluster:
            if self.mbit:
                _shape(cluster.shaping("RATE", self.burst), self.mbit)
            yield cluster


def run(hosts: Hosts, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work` on every rank of a new job, and return rank 0's result. All must pickle."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        program = _program(folder, functools.partial(work, *args, **kwargs))
        cluster = stack.enter_context(hosts.cluster()) if hosts.count > 1 else None
        if cluster:
            (folder / "shaping").write_text(cluster.shaping("RATE", hosts.burst))
        if hosts.transport != MPI:
            _start_by_hand(hosts, cluster, program)
        elif cluster:
            _execute(cluster.horosignrun(program, slots=hosts.slots, flags=hosts.flags), {})
        else:
            launcher = [sys.executable, "-m", "horosignrun", "-np", str(hosts.slots), *hosts.flags]
            _execute([*launcher, *program], {})
        return cast(T, pickle.loads((folder / "result").read_bytes()))


def run_apart(
    calls: Sequence[tuple[namespaces.Host, Callable[[], T]]], variables: dict[str, str]
) -> list[T]:
    """Make each call in a job of one rank on its host, all at once. If one fails, all end."""
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(len(calls)) as pool:
        folders = [Path(tempfile.mkdtemp(dir=parent)) for _ in calls]
        jobs = [
            pool.submit(_execute, host.command(_program(folder, call)), variables)
            for (host, call), folder in zip(calls, folders, strict=True)
        ]
        try:
            for job in as_completed(jobs):
                job.result()
        finally:
            for host, _ in calls:
                host.crash()
        return [pickle.loads((folder / "result").read_bytes()) for folder in folders]


def _program(folder: Path, call: Callable[[], object]) -> list[str]:
    (folder / "call").write_bytes(pickle.dumps(call))
    program = [sys.executable, "-c", "from benchmarks.harness import serve; serve()", str(folder)]
    return program + ["--quick"] * QUICK


def _start_by_hand(hosts: Hosts, cluster: namespaces.Cluster | None, program: list[str]) -> None:
    """With torchrun's variables, under which the ranks talk over ZeroMQ."""
    commands, variables = [program] * hosts.slots, {"MASTER_ADDR": "127.0.0.1"}
    if cluster:
        commands = [host.command(command) for host in cluster for command in commands]
        variables = cluster.environment()
    variables |= {"WORLD_SIZE": str(len(commands)), "MASTER_PORT": str(namespaces.unused_port())}
    if hosts.transport == WITH_SECRET:
        variables["HOROSIGN_SECRET"] = secrets.token_hex()
    each = [variables | {"RANK": str(rank)} for rank in range(len(commands))]
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(_execute, commands, each))


def _execute(command: list[str], variables: dict[str, str]) -> None:
    job = subprocess.run(
        ["timeout", "--foreground", str(_LIMIT_SECONDS), *command],  # So that Ctrl-C reaches it.
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,  # Shown only on a failure, since torchft cannot be hushed.
        text=True,
    )
    if job.returncode:
        sys.exit(f"{job.stdout}\nthe job ended with status {job.returncode}")


def _shape(script: str, mbit: float) -> None:
    subprocess.run(["sh", "-ec", script.replace("RATE", f"{mbit * 1e6:.0f}bit")], check=True)


def serve() -> None:
    """A rank's side of `run`."""
    folder = Path(sys.argv[1])
    call = pickle.loads((folder / "call").read_bytes())
    hs.init()
    result = call()
    if hs.rank() == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def set_links(mbit: float) -> None:
    """Change the rate of this job's links. Every rank calls it."""
    if hs.rank() == 0:
        _shape(Path(sys.argv[1], "shaping").read_text(), mbit)
    hs.barrier()


def start_gloo() -> None:
    """Give torch.distributed the same ranks, unless it has them."""
    if torch.distributed.is_initialized():
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address, size = os.environ.get("MASTER_ADDR", "127.0.0.1"), hs.size()
    tcp_store = torch.distributed.TCPStore  # type: ignore[attr-defined]
    if hs.rank() == 0:
        store = tcp_store(address, 0, size, is_master=True, wait_for_workers=False)
        hs.broadcast_object(store.port)
    else:
        store = tcp_store(address, hs.broadcast_object(None), size)
    torch.distributed.init_process_group("gloo", store=store, rank=hs.rank(), world_size=size)


def largest(own: float) -> float:
    """Among all ranks."""
    return float(hs.allreduce(torch.tensor(own, dtype=torch.float64), op=hs.Max))


def seconds_of(work: Callable[[], object], times: int = 1) -> float:
    """The mean of that many calls in a row, on the slowest rank."""
    began = time.perf_counter()
    for _ in range(times):
        work()
    return largest((time.perf_counter() - began) / times)


def in_turns(steps: Steps, turns: int) -> Seconds:
    """The contenders alternate, so that other load on the machine falls on all alike."""
    seconds: Seconds = {name: [] for name in steps}
    for _ in range(sized(turns, quick=1)):
        for name, step in steps.items():
            hs.barrier()
            seconds[name].append(seconds_of(step))
    return seconds


def require_equal_replicas(weights: Iterable[torch.Tensor]) -> None:
    sums = [int(weight.detach().view(torch.int32).sum(dtype=torch.int32)) for weight in weights]
    if any(theirs != sums for theirs in hs.allgather_object(sums)):
        raise RuntimeError("the replicas differ, so the steps that were timed are wrong")


def _megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) * 1024 / 1e6


def resident_mb() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS:")


def peak_mb() -> float:
    """The most that was resident since the last call."""
    peak = _megabytes("VmHWM:")
    Path("/proc/self/clear_refs").write_text("5")
    return peak
