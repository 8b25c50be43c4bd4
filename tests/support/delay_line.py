"""Cables that take their time, for a kernel without netem. `namespaces` runs this as a program.

    delay_line.py SECONDS PID:DEVICE PID:DEVICE ...

Each two arguments are the ends of a cable: tap devices, in the network namespaces of those
processes. It prints a line once they exist. Python keeps up with about 100 Mbit/s.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def tap(end: str) -> int:
    pid, name = end.split(":")
    if ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY), 0):
        raise OSError(f"cannot enter the namespace of process {pid}")
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    return descriptor


def carry(seconds: float, ends: list[int]) -> None:
    """Until standard input closes."""
    other = {end: ends[place ^ 1] for place, end in enumerate(ends)}
    frames: deque[tuple[float, int, bytes]] = deque()
    while True:
        pause = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for end in select.select([0, *ends], [], [], pause)[0]:
            if end == 0:
                return
            with contextlib.suppress(BlockingIOError):
                while True:
                    frames.append((time.monotonic() + seconds, other[end], os.read(end, 2048)))
        while frames and frames[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is down.
                os.write(*frames.popleft()[1:])


if __name__ == "__main__":
    taps = list(map(tap, sys.argv[2:]))
    print(flush=True)
    carry(float(sys.argv[1]), taps)
