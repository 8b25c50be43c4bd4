"""Both ends of `horosign.run`: a function goes out to the ranks, and their results come back.

The function reaches rank 0 on mpirun's stdin and the others by an MPI broadcast; results return
as frames. So it takes no shared disk and no port.
"""

import atexit
import contextlib
import os
import pickle
import socket
import sys
import time
import traceback
from typing import Any, BinaryIO, NoReturn

import cloudpickle

from horosignrun import _launched, _wire

# MPICH's mpirun aborts if stdin outruns the rank, so rank 0 asks for each piece with one byte.
_PIECE_BYTES = 32768
_MORE = b"?"
_RESULT = b"="


class Call:
    """The launcher's end."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The path goes first, as it is needed to find the modules that the function refers to.
        path = [os.path.abspath(entry) for entry in sys.path]
        request = pickle.dumps((path, cloudpickle.dumps((function, args, kwargs))))
        self._request = len(request).to_bytes(8, "little") + request
        self._sent = 0
        self._replies: dict[int, bytearray] = {}

    def receive(self, rank: int, data: bytes) -> bytes:
        if rank in self._replies:
            self._replies[rank] += data
        elif data.startswith(_RESULT):
            self._replies[rank] = bytearray(data[1:])
        else:
            self._sent += _PIECE_BYTES
            return self._request[self._sent - _PIECE_BYTES : self._sent]
        return b""

    def result(self, rank: int) -> Any:
        return pickle.loads(self._replies[rank])


def _fetch(reply: BinaryIO) -> bytes:
    def piece(size: int) -> bytes:
        data = sys.stdin.buffer.read(size)
        if len(data) < size:
            raise EOFError("mpirun did not pass the function on to rank 0's stdin")
        return data

    def ask() -> None:
        reply.write(_MORE)
        reply.flush()

    ask()
    left = int.from_bytes(piece(8), "little")
    pieces = [piece(min(left, _PIECE_BYTES - 8))]
    while left := left - len(pieces[-1]):
        ask()
        pieces.append(piece(min(left, _PIECE_BYTES)))
    return b"".join(pieces)


def _exit(code: int) -> NoReturn:
    """An orderly exit would wait in MPI_Finalize for the other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _await_others(pid: int) -> None:
    """Where ranks may die. A death during MPI_Finalize can keep the others there for ever."""
    from mpi4py import MPI

    if os.getpid() != pid or MPI.Is_finalized():
        return
    with contextlib.suppress(MPI.Exception):
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not MPI.COMM_WORLD.Get_failed().size:
            if barrier.Test():
                return
            time.sleep(0.01)
    _exit(0)


def main() -> None:
    """A rank's end."""
    fd = int(os.environ.pop(_wire.REPLY_FD))
    os.set_inheritable(fd, False)
    from mpi4py import MPI
    from mpi4py.util import pkl5  # for messages past 2 GiB

    rank = MPI.COMM_WORLD.rank
    if _launched.asks_for_ulfm():
        atexit.register(_await_others, os.getpid())  # The first handler runs last.
    try:
        with open(fd, "wb") as reply:
            request = pkl5.Intracomm(MPI.COMM_WORLD).bcast(_fetch(reply) if rank == 0 else None)
            path, call = pickle.loads(request)
            sys.path[:0] = [entry for entry in path if entry not in sys.path]
            function, args, kwargs = pickle.loads(call)
            del request, call
            reply.write(_RESULT + cloudpickle.dumps(function(*args, **kwargs)))
    except BaseException as error:
        traceback.print_exc()
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        print(f"horosign: fatal: rank {rank} on {socket.gethostname()}: {cause}", file=sys.stderr)
        _exit(1)


if __name__ == "__main__":
    main()
