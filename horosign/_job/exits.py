"""How the process ends: in good order, or at once and with the job if it has failed."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NoReturn

from horosign._errors import HorosignError
from horosign._job.bootstrap import Bootstrap

_bootstrap: Bootstrap | None = None


def is_watching() -> bool:
    return _bootstrap is not None


def watch(bootstrap: Bootstrap, leave: Callable[[], None]) -> None:
    """From now on, end the job at an uncaught exception, and `leave` it at any other exit."""
    global _bootstrap
    _bootstrap = bootstrap
    pid, earlier_hook = os.getpid(), sys.excepthook  # A forked child inherits both hooks.

    def on_exception(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        earlier_hook(kind, error, traceback)
        if bootstrap.size > 1 and os.getpid() == pid and not hasattr(sys, "ps1"):
            end_job(error)

    def at_exit() -> None:
        if os.getpid() == pid:
            leave()
            bootstrap.close()

    sys.excepthook = on_exception
    atexit.register(at_exit)


def end_job(error: BaseException) -> NoReturn:
    """Exiting in good order would wait for ranks that wait for this one."""
    assert _bootstrap is not None
    try:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        sys.stdout.flush()
        # horosignrun repeats this line as its last word.
        sys.stderr.write(
            f"horosign: fatal: rank {_bootstrap.rank} on {socket.gethostname()}: {cause}\n"
        )
        sys.stderr.flush()
        time.sleep(0.2)  # MPICH's mpirun drops the output that it has not read by an abort.
    finally:
        _bootstrap.abort()


@contextlib.contextmanager
def ending_job_after(seconds: float, error: HorosignError) -> Iterator[None]:
    """A deadline for calls of the bootstrap that nothing can interrupt."""
    timer = threading.Timer(seconds, end_job, [error])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
