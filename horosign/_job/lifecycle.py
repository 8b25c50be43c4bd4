"""`init()` and `shutdown()`: opening a session on a bootstrap, and closing it."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Literal

from horosign import _core, _log
from horosign._errors import HorosignError, MismatchError
from horosign._job import choice, exits, session, stats
from horosign._job.bootstrap import Group
from horosign._job.process_sets import ProcessSet, register_at_init, unregister_all
from horosign._job.session import Session
from horosign._job.settings import Settings, read_settings
from horosign._job.timeline import start_timeline
from horosignrun.variables import ignored_variables

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__version__ = version("horosign")

_lock = threading.RLock()
# After shutdown(), the last session still serves its peers until they have all left too.
_last: Session | None = None
_unreported: Session | None = None  # For --comm-info.
# Closed ones too, which a handle or an optimizer may hold. Each engine has a thread.
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_is_provisional = False  # Whether the running session was started without the script's asking.
before_shutdown: list[Callable[[], None]] = []  # For the layers above.


def init(
    comm: Intracomm | Sequence[int] | None = None,
    process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None,
) -> None:
    """Find the other ranks and start the engine. Every rank calls it; a repeat call does nothing.

    Under horosignrun or mpirun the job runs over MPI. Under torchrun, with its variables set, or
    with torch.distributed up, it runs over ZeroMQ. Without a launcher it is this process alone.
    `comm` limits the job to some ranks: a list of the launcher's ranks, or an mpi4py communicator.
    Raises `HorosignError` if a launcher started several processes that cannot find each other.
    """
    with _lock:
        if is_initialized():
            return
        session.refuse_forked_child()
        sets = [] if process_sets is None or process_sets == "dynamic" else list(process_sets)
        if not all(isinstance(process_set, ProcessSet) for process_set in sets):
            raise ValueError('process_sets must be a list of ProcessSet objects, or "dynamic"')
        _connect(comm, sets, read_settings(os.environ))
        if ignored := ignored_variables(os.environ):
            _log.warn(f"these variables have no effect here: {', '.join(ignored)}")


def init_provisionally() -> None:
    """Have an engine run for torch.distributed, and leave the next `init()` its full effect."""
    global _is_provisional
    if session.active is not None:
        return
    with _lock:
        session.refuse_forked_child()
        if session.active is None:
            # The trace and the report are those of the script's own session.
            settings = read_settings(os.environ)
            _connect(None, [], dataclasses.replace(settings, timeline=None, comm_info=False))
            _is_provisional = True


def _connect(
    comm: Intracomm | Sequence[int] | None, process_sets: Sequence[ProcessSet], settings: Settings
) -> None:
    shutdown()  # The last one may have been provisional, or interrupted.
    with exits.stall_checks_of_init(settings):
        bootstrap = choice.start(settings, _leave)
        if not exits.is_watching(bootstrap):
            exits.watch(bootstrap, _leave, _abandon)
            os.register_at_fork(after_in_child=_in_child)
        close_last_session()
        open_session(bootstrap.connect(comm, settings), process_sets, settings)


def open_session(group: Group, process_sets: Sequence[ProcessSet], settings: Settings) -> None:
    """Build the engine on `group`, which it takes over. Every rank of `group` calls it."""
    global _last
    hosts = group.hosts()
    everyones = group.exchange([__version__, settings.fusion_bytes, settings.timeline])
    first_version = everyones[0][0]
    for rank, (their_version, *_) in enumerate(everyones):
        if their_version != first_version:
            raise MismatchError(
                f"rank {rank} on {hosts[rank]} runs horosign {their_version}, rank 0 on "
                f"{hosts[0]} runs {first_version}; install one version on every host"
            )
    if group.size > _core.MAX_VOTERS:
        raise ValueError(f"the job has {group.size} ranks; the limit is {_core.MAX_VOTERS}")
    # Both ends of a message must fuse alike, and the trace is rank 0's to write.
    _, fusion_bytes, timeline = everyones[0]
    settings = dataclasses.replace(settings, fusion_bytes=fusion_bytes, timeline=timeline)
    try:
        register_at_init(group, process_sets)
        _last = session.active = Session(group, hosts, settings)
    except BaseException:
        unregister_all()
        raise
    _sessions.add(_last)
    _log.running = _log.Job(group.rank, group.size, settings.log_warnings, settings.log_time)
    if settings.timeline:
        start_timeline(settings.timeline)


def shutdown() -> None:
    """Leave the job, without waiting for the other ranks. It is repeatable, and runs at exit.

    A rank that waits for this one then raises `HorosignError`. `init()` may follow, on every rank.
    """
    global _unreported, _is_provisional
    with _lock:  # Each step can be repeated, so the next call finishes an interrupted one.
        if (ending := session.active) is not None:
            for call in before_shutdown:
                call()
            _unreported = ending if ending.settings.comm_info and ending.rank == 0 else None
        session.active = _log.running = None
        _is_provisional = False
        if _last is not None:
            _last.leave()
            unregister_all()
        if _unreported is not None:
            report, _unreported = stats.of(_unreported).report(), None
            sys.stderr.write(f"{report}\n")


def is_initialized() -> bool:
    """Whether `init()` has run, and `shutdown()` has not run since."""
    return session.active is not None and not _is_provisional


def close_last_session() -> HorosignError | None:
    """Wait until every rank has left the last session. Returns the fault that ended it, if any."""
    global _last
    if _last is None:
        return None
    _last.engine.close()
    _last.collect()
    closed, _last = _last, None
    if fault := closed.fault():
        _keep_for_ever(closed)
        return fault
    if (inner := closed.inner) is not None:
        inner.engine.close()
        inner.collect()
        if inner.engine.fault():  # All have left, so no more than a rank that was quick to go.
            _keep_for_ever(inner)
    closed.group.close()
    return None


def _leave() -> None:
    """Leave for good, once all have. A fault that the script has not mended ends the job."""
    if session.forked:
        return
    try:
        shutdown()
        if (last := _last) is not None:
            _wait_for_all_to_leave(last)
        fault: BaseException | None = close_last_session()
        if last is not None and choice.chosen().survives_deaths and last.dead_ranks():
            fault = None  # This rank has done its part; the launcher counts how many have.
    except BaseException as interrupt:
        fault = interrupt
    if fault is not None:
        exits.end_job(fault)


def _wait_for_all_to_leave(last: Session) -> None:
    """The script has succeeded, so a forgotten alarm must not fail it."""
    while True:
        try:
            return last.engine.close()
        except SystemExit as stop:
            if exits.exit_status(stop.code):
                raise
        except Exception:  # Only a signal's handler raises here. Python would print it and go on.
            traceback.print_exc()


def _abandon() -> None:
    """Let go without leaving, so that the others see this rank fail rather than shut down."""
    global _last
    if _last is not None:
        _keep_for_ever(_last)
    session.active = _last = None


def _in_child() -> None:
    global _last, _lock
    for kept in _sessions:
        _keep_for_ever(kept)
    session.inherited = session.active or session.inherited
    session.forked, session.active, _last, _lock = True, None, None, threading.RLock()


def _keep_for_ever(kept: Session) -> None:
    """Never destroy `kept`: the transport may still hold its buffers, or a fork lost its thread."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
