"""How a rank tells its launcher where it is: MPI cannot tell a late rank from one that has gone.

A stage is one line, of a word and perhaps ranks. The keeper passes it on.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator

VARIABLE = "HOROSIGNRUN_STAGES"

STARTING = "starting"  # in MPI_Init, which needs every rank to come
CONNECTING = "connecting"  # waiting for the init() of the ranks that follow, or else of all
RUNNING = "running"
EXITING = "exiting"  # for good, though MPI_Finalize keeps the process until all ranks are

_claimed = ""


def address(fd: int) -> str:
    """The variable's value for the keeper's pipe. A path works behind wrappers that close files."""
    return f"{os.fstat(fd).st_ino} /proc/{os.getpid()}/fd/{fd}"


def claim() -> None:
    """This process is the rank, so the programs that it starts must not report in its name."""
    global _claimed
    _claimed = os.environ.pop(VARIABLE, _claimed)


def _path() -> str | None:
    inode, _, path = os.environ.get(VARIABLE, _claimed).partition(" ")
    with contextlib.suppress(OSError):
        # In a container with process ids of its own, the path may lead to another's file.
        if str(os.stat(path).st_ino) == inode:
            return path
    return None


def are_heard() -> bool:
    return _path() is not None


def tell(stage: str, ranks: Iterable[int] = ()) -> None:
    if path := _path():
        with open(path, "w") as pipe:
            print(stage, *ranks, file=pipe)


@contextlib.contextmanager
def during(stage: str, ranks: Iterable[int] = ()) -> Iterator[None]:
    tell(stage, ranks)
    try:
        yield
    finally:
        tell(RUNNING)
