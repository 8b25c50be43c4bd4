"""`init()` and `shutdown()`, and what happens when the process ends or forks."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from types import TracebackType
from typing import TYPE_CHECKING, Literal, NoReturn

from horosign import _core, _log
from horosign._errors import HorosignError, MismatchError
from horosign._job import mpi as _mpi
from horosign._job import process_sets as _process_sets
from horosign._job import session as _session
from horosign._job import stats as _stats
from horosign._job import timeline as _timeline
from horosign._job.process_sets import ProcessSet
from horosign._job.session import Session
from horosign._job.settings import Settings, read_settings
from horosignrun.variables import ignored_variables

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__version__ = version("horosign")

_ABORT_SECONDS = 3

_lock = threading.RLock()
# After shutdown(), the last session still serves its peers until they have all left too.
_last: Session | None = None


def init(
    comm: Intracomm | Sequence[int] | None = None,
    process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None,
) -> None:
    """Start MPI and the engine. Every rank calls it; a repeat call does nothing.

    `comm` limits the job to some ranks: a list of MPI's world ranks, or an mpi4py communicator.
    Without a launcher the job is this process alone. Raises `HorosignError` if there is no MPI, or
    if a launcher started several processes that MPI does not see as one job.
    """
    with _lock:
        if _session.active is not None:
            return
        if _session.forked:
            _session.current()
        sets = [] if process_sets is None or process_sets == "dynamic" else list(process_sets)
        if not all(isinstance(process_set, ProcessSet) for process_set in sets):
            raise ValueError('process_sets must be a list of ProcessSet objects, or "dynamic"')
        settings = read_settings(os.environ)
        _mpi.start()
        _watch_process()
        if settings.min_np and not _mpi.survives_deaths():
            raise HorosignError(
                "HOROSIGN_MIN_NP is set, but MPI was started without ULFM, its fault tolerance, so "
                "no rank would outlive another; start the job with `horosignrun --min-np` on Open "
                "MPI 5, or unset the variable and use --max-restarts with checkpoints"
            )
        close_last_session()
        open_session(_mpi.communicator(comm), sets, settings)
        if ignored := ignored_variables(os.environ):
            _log.warn(f"these variables have no effect here: {', '.join(ignored)}")


def open_session(comm: Intracomm, process_sets: Sequence[ProcessSet], settings: Settings) -> None:
    """Build the engine on `comm`, which it takes over. Every rank of `comm` calls it."""
    global _last
    everyones = comm.allgather((socket.gethostname(), __version__, settings))
    hosts = [host for host, _, _ in everyones]
    _, first_version, first_settings = everyones[0]
    try:
        for rank, (host, their_version, _) in enumerate(everyones):
            if their_version != first_version:
                raise MismatchError(
                    f"rank {rank} on {host} runs horosign {their_version}, rank 0 on {hosts[0]} "
                    f"runs {first_version}; install one version on every host"
                )
        if comm.size > _core.MAX_VOTERS:
            raise ValueError(f"the job has {comm.size} ranks; the limit is {_core.MAX_VOTERS}")
        # Both ends of a message must fuse alike, and the trace is rank 0's to write.
        settings = dataclasses.replace(
            settings, fusion_bytes=first_settings.fusion_bytes, timeline=first_settings.timeline
        )
        _process_sets.register_at_init(
            comm, [given for given in process_sets if given is not _process_sets.global_process_set]
        )
    except BaseException:
        _process_sets.unregister(_process_sets.registered)
        raise
    comm.Barrier()  # The engines' clocks start together, which lines the ranks up on a timeline.
    _last = _session.active = Session(comm, hosts, settings)
    _log.running = _log.Job(comm.rank, comm.size, settings.log_warnings, settings.log_time)
    if settings.timeline:
        _timeline.start_timeline(settings.timeline)


def shutdown() -> None:
    """Leave the job, without waiting for the other ranks. It is repeatable, and runs at exit.

    A rank that waits for this one then raises `HorosignError`. `init()` may follow, on every rank.
    """
    with _lock:
        session, _session.active, _log.running = _session.active, None, None
        if session is None:
            return
        _process_sets.unregister(_process_sets.registered)
        session.engine.leave()
        if session.settings.comm_info and session.rank == 0:
            sys.stderr.write(f"{_stats.of(session).report()}\n")


def is_initialized() -> bool:
    """Whether `init()` has run, and `shutdown()` has not run since."""
    return _session.active is not None


def close_last_session() -> HorosignError | None:
    """Wait until every rank has left the last session. Returns the fault that ended it, if any."""
    global _last
    if _last is None:
        return None
    _last.engine.close()
    _last.collect()
    session, _last = _last, None
    if fault := session.fault():
        _keep_for_ever(session)
    else:
        session.comm.Free()
    return fault


@contextlib.contextmanager
def ending_job_after(seconds: float, error: HorosignError) -> Iterator[None]:
    """A deadline for MPI calls that nothing can interrupt."""
    assert _process is not None
    timer = threading.Timer(seconds, _process.end_job, [error])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _keep_for_ever(session: Session) -> None:
    """Never destroy `session`: MPI may still hold its buffers, or a fork lost its thread."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


class _Process:
    """What the first `init()` arranges for the rest of the process's life."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._world = MPI.COMM_WORLD
        self._rank, self._size = self._world.rank, self._world.size
        self._survivable = _mpi.survives_deaths()
        self._earlier_hook = sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_child)
        # MPI_Finalize deletes this attribute first, so a script may call it without shutdown().
        self._key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(self._key, True)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._earlier_hook(kind, error, traceback)
        if self._size > 1 and not _session.forked and not hasattr(sys, "ps1"):
            self.end_job(error)

    def end_job(self, error: BaseException) -> NoReturn:
        """Exiting the usual way would wait in MPI_Finalize for ranks that wait for this one."""
        from mpi4py import MPI

        try:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            sys.stdout.flush()
            # horosignrun repeats this line as its last word.
            sys.stderr.write(
                f"horosign: fatal: rank {self._rank} on {socket.gethostname()}: {cause}\n"
            )
            sys.stderr.flush()
            time.sleep(0.2)  # MPICH's mpirun drops the output that it has not read by an abort.
        finally:
            if self._survivable:
                # The survivors are told of a death by signal, and of no other.
                os.kill(os.getpid(), signal.SIGKILL)
            if not MPI.Is_finalized():
                # Behind a cut link, MPI_Abort would wait for mpirun's answer for ever. Unlike a
                # Timer, this exit can be arranged while the interpreter shuts down.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                faulthandler.dump_traceback_later(_ABORT_SECONDS, exit=True, file=nowhere)
                self._world.Abort(1)
            os._exit(1)

    def _leave(self) -> None:
        if _session.forked:
            return
        try:
            shutdown()
            session = _last
            fault: BaseException | None = close_last_session()
            if session is not None and session.dead_ranks():
                fault = None  # This rank has done its part; the launcher counts how many have.
        except KeyboardInterrupt as interrupt:
            fault = interrupt
        if fault is not None:
            self.end_job(fault)

    def _at_exit(self) -> None:
        from mpi4py import MPI

        if not _session.forked and not MPI.Is_finalized():
            MPI.COMM_SELF.Delete_attr(self._key)
            _mpi.finalize()

    @staticmethod
    def _in_child() -> None:
        global _last, _lock
        if _last is not None:
            _keep_for_ever(_last)
        _session.inherited = _session.active or _session.inherited
        _session.forked, _session.active, _last, _lock = True, None, None, threading.RLock()


_process: _Process | None = None


def _watch_process() -> None:
    global _process
    _process = _process or _Process()
