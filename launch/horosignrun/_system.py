"""What the launcher and the keepers need from Linux: process trees, cores and interfaces."""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import signal
import socket
import struct
import time

_prctl = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIOCGIFCONF = 0x8912
_IFREQ = struct.Struct("16s4x4s16x")  # a name and its IPv4 address


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _read(path: str) -> bytes:
    """A file of /proc or /sys; empty if it is absent."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _children() -> list[int]:
    me = [b"%d" % os.getpid()]
    pids = filter(str.isdigit, os.listdir("/proc"))
    return [int(p) for p in pids if _read(f"/proc/{p}/stat").rpartition(b")")[2].split()[1:2] == me]


def kill_descendants() -> None:
    """After `adopt_orphans`: kill all that this process started, generation by generation."""
    deadline = time.monotonic() + 5  # a process stuck in the kernel cannot be waited for
    while time.monotonic() < deadline:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _physical_cores(pid: int) -> int:
    # Hyper-threads of one core count once, as they do in torch's own default.
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(pid)})


def threads_per_rank(local_size: int) -> int:
    """This rank's share of the cores that mpirun's daemon, the parent process, may use."""
    cores = _physical_cores(os.getppid())
    quota = _read("/sys/fs/cgroup/cpu.max").split() or [
        _read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if quota[0].isdigit():  # a container that sees more cores than it is given time on
        cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, min(cores // local_size, _physical_cores(0)))


def interfaces_in(subnet: str) -> list[str]:
    """This host's interfaces with an address in an IPv4 subnet; none if `subnet` is not one."""
    try:
        network = ipaddress.IPv4Network(subnet, strict=False)
    except ValueError:
        return []
    table = ctypes.create_string_buffer(4096 * _IFREQ.size)
    with socket.socket() as handle:
        request = struct.pack("iP", len(table), ctypes.addressof(table))
        used = struct.unpack("iP", fcntl.ioctl(handle, _SIOCGIFCONF, request))[0]
    return [
        os.fsdecode(name.partition(b"\0")[0])
        for name, address in _IFREQ.iter_unpack(table.raw[:used])
        if ipaddress.IPv4Address(address) in network
    ]
