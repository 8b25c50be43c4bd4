"""How the process ends: in good order, or without waiting for any rank if it has failed."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import io
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NoReturn

from horosign import _core, _log
from horosign._errors import HorosignError
from horosign._job.bootstrap import Bootstrap
from horosign._job.settings import Settings
from horosignrun import _stages

# The first failing exit ends all ranks. Often all exit alike, and only one says why.
_GRACE_SECONDS = 1.0
# MPI takes about this long to start even if no rank is late.
_START_SECONDS = 2.0

_hooks: _ExitHooks | None = None


class _ExitHooks:
    """Tells the ways of ending apart. A forked child inherits its hooks, which then do nothing."""

    def __init__(
        self, bootstrap: Bootstrap, leave: Callable[[], None], abandon: Callable[[], None]
    ) -> None:
        self.bootstrap, self._leave, self._abandon = bootstrap, leave, abandon
        self._pid = os.getpid()
        self.has_failed = False
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._at_exit)
        if bootstrap.size > 1:
            # This patches SystemExit, as no hook of Python's is told the status of an exit.
            _core.on_system_exit(self._on_system_exit)

    @property
    def _has_peers(self) -> bool:
        return self.bootstrap.size > 1 and os.getpid() == self._pid

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if self._has_peers and isinstance(sys.stderr, io.StringIO):
            # A later hook, as torch.distributed's, collects the text to print it once this returns.
            sys.stderr = sys.__stderr__
        self._earlier_hook(kind, error, traceback)
        self._end_job_for(error)

    def _end_job_for(self, error: BaseException) -> None:
        if self._has_peers and not hasattr(sys, "ps1"):
            end_job(error)

    def _on_system_exit(self, code: object) -> None:
        if (status := exit_status(code)) and self._has_peers:
            self.has_failed = True
            self.bootstrap.abandon(status)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.has_failed:
            self._abandon()
            if not self.bootstrap.survives_deaths:
                time.sleep(_GRACE_SECONDS)
            return
        # The script may have replaced the excepthook.
        if (error := _uncaught_error()) is not None:
            self._end_job_for(error)
        self._leave()
        self.bootstrap.close()


def _uncaught_error() -> BaseException | None:
    """The one that has ended the script.

    pytest and consoles also set `sys.last_value`, but for an error that they have caught. Its
    traceback then starts in a frame that has a caller, or in a coroutine's, which forgets its own.
    """
    traceback: TracebackType | None = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None:
        return None
    resumable = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return None if traceback.tb_frame.f_code.co_flags & resumable else sys.last_value


def exit_status(code: object) -> int:
    """The status with which `sys.exit(code)` ends a process."""
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def is_watching(bootstrap: Bootstrap) -> bool:
    return _hooks is not None and _hooks.bootstrap is bootstrap


def watch(bootstrap: Bootstrap, leave: Callable[[], None], abandon: Callable[[], None]) -> None:
    """From now on, `leave` the job at a successful exit and `abandon` it at a failing one.

    An uncaught exception ends the job.
    """
    global _hooks
    _hooks = _ExitHooks(bootstrap, leave, abandon)


def _fatal_line(rank: int, error: BaseException) -> str:
    """horosignrun repeats this as its last word."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return f"horosign: fatal: rank {rank} on {socket.gethostname()}: {cause}\n"


def is_failing() -> bool:
    """Whether an error is under way, beside which a warning would be noise."""
    error = sys.exc_info()[1]
    is_raised = (
        bool(exit_status(error.code)) if isinstance(error, SystemExit) else error is not None
    )
    return is_raised or (_hooks is not None and _hooks.has_failed)


def end_job(error: BaseException) -> NoReturn:
    """Exiting in good order would wait for ranks that wait for this one."""
    assert _hooks is not None
    try:
        sys.stdout.flush()
        sys.stderr.write(_fatal_line(_hooks.bootstrap.rank, error))
        sys.stderr.flush()
        time.sleep(0.2)  # MPICH's mpirun drops the output that it has not read by an abort.
    finally:
        _hooks.bootstrap.abort(f"{type(error).__name__}: {error}")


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


@contextlib.contextmanager
def stall_checks_of_init(settings: Settings) -> Iterator[None]:
    """Before there is an engine, only horosignrun can tell a late rank from one that has exited."""
    rank = _log.job().rank

    def report(seconds: float) -> str:
        return (
            f"init() on rank {rank} has waited {seconds:g} s for other ranks. Every rank must call "
            "it; see whether one has exited"
        )

    alarms = []
    if settings.stall_warning_seconds and settings.log_warnings:
        seconds = max(settings.stall_warning_seconds, _START_SECONDS)
        alarms.append(_core.Alarm(seconds, f"horosign: stalled: {report(seconds)}\n", None))
    if settings.stall_shutdown_seconds and not _stages.are_heard():
        # A limit that suits a step may be less than ranks differ by in starting.
        seconds = max(settings.stall_shutdown_seconds, settings.timeout_seconds)
        text = f"stalled past HOROSIGN_STALL_SHUTDOWN_TIME_SECONDS: {report(seconds)}"
        alarms.append(_core.Alarm(seconds, _fatal_line(rank, HorosignError(text)), 1))
    try:
        yield
    finally:
        for alarm in alarms:
            alarm.cancel()
