"""The program that mpirun starts for each rank. It runs the rank, relays it and clears up after it.

It is two processes. The outer one is what mpirun sees: it passes signals in and ends as the rank
did. The inner one is the rank's parent, in a session of its own, so that it outlives mpirun's
SIGKILL for long enough to kill whatever the rank has started.
"""

import contextlib
import fcntl
import itertools
import json
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
import tty
from typing import Any

if __name__ == "__main__":  # started by path, without `site`, which halves the start-up
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))

from horosignrun import _launched, _stages, _system, _wire

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)
# How long the helpers of a rank that succeeded (a `tee`, a log uploader) get to finish.
_LINGER_SECONDS = 2.0
# From a signal that tells a rank to stop until it is killed. Open MPI itself allows as much.
_STOP_SECONDS = 1
# For a rank's last words to reach the launcher before MPICH ends the job.
_DELIVERY_SECONDS = 0.2


def _channel(size: list[int] | None) -> tuple[int, int]:
    """A pipe, or a terminal of this size, so that a progress bar fits the user's own."""
    if size:
        with contextlib.suppress(OSError):  # a host without /dev/pts
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
            return ours, theirs
    return os.pipe()


class _Keeper:
    def __init__(self, rank: int, lifeline: int) -> None:
        self._rank = rank
        self._lifeline = lifeline  # reads as closed once the outer process is gone
        self._kinds: dict[int, bytes] = {}  # the rank's open outputs
        self._given: list[int] = []  # its ends of them, to close here once it has started
        self._pmi: dict[int, int] = {}  # each side of its connection to MPICH's mpirun
        # MPICH's mpirun now and then overlooks a rank that exits with 0 in the middle of MPI.
        self._is_in_mpi = False
        self._stopped = False
        self._stage = b""  # the last that the rank has told of

    def _send(self, kind: bytes, payload: bytes) -> None:
        frames = _wire.frames(self._rank, kind, payload)
        at_once = select.PIPE_BUF // _wire.FRAME_BYTES
        with contextlib.suppress(OSError):  # mpirun is gone, which the lifeline will tell
            for at in range(0, len(frames), at_once):
                os.write(2, b"".join(frames[at : at + at_once]))

    def _relay(self, seconds: float | None, *others: int) -> list[int]:
        """Pass on what the rank has written. Returns the descriptors that were readable."""
        ready = select.select([*self._kinds, *others], [], [], seconds)[0]
        for fd in [fd for fd in self._kinds if fd in ready]:
            try:
                data = os.read(fd, 65536)
            except OSError:  # how a terminal says that it is closed
                data = b""
            self._send(self._kinds[fd], data)
            if self._kinds[fd] == _wire.STAGE:
                self._stage = data
            if not data:
                del self._kinds[fd]
        return ready

    def _drain(self) -> None:
        """Relay what is waiting, but not all that a surviving child may yet write."""
        for _ in range(64):
            if not self._relay(0):
                break

    def _open(self, kind: bytes, size: list[int] | None = None) -> int:
        """A descriptor for the rank to write to. What it writes becomes frames of this kind."""
        ours, theirs = _channel(size)
        self._kinds[ours] = kind
        self._given.append(theirs)
        return theirs

    def _give(self, variable: str, fd: int) -> None:
        os.set_inheritable(fd, True)
        os.environ[variable] = str(fd)

    def _watch_mpi(self, settings: dict[str, Any]) -> None:
        stages = self._open(_wire.STAGE)
        self._given.remove(stages)
        os.environ[_stages.VARIABLE] = _stages.address(stages)
        if "PMI_FD" in os.environ:
            # MPICH's mpirun drops all unsent output at MPI_Abort, so that request comes this way.
            hydra = int(os.environ["PMI_FD"])
            ours, theirs = (end.detach() for end in socket.socketpair())
            os.set_inheritable(hydra, False)
            self._pmi = {ours: hydra, hydra: ours}
            self._given.append(theirs)
            self._give("PMI_FD", theirs)
        if settings["survivable"] and self._rank == 0:
            # Open MPI's rank 0 writes this file once all ranks have met in MPI_Init.
            fd = self._open(_wire.JOINED)
            self._given.remove(fd)
            name = "OMPI_MCA_mpi_show_mca_params"
            os.environ.update({name: "api", f"{name}_file": f"/proc/{os.getpid()}/fd/{fd}"})

    def _pass_pmi(self, source: int) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(source, 65536)
            if b"cmd=init" in data or b"cmd=finalize" in data:
                self._is_in_mpi = b"cmd=finalize" not in data
            if b"cmd=abort" in data:
                self._drain()
                time.sleep(_DELIVERY_SECONDS)
            os.write(self._pmi[source], data)
        if not data:
            self._pmi = {}

    def _start(self, command: list[bytes], settings: dict[str, Any]) -> int:
        stdout = self._open(_wire.STDOUT, settings["stdout"])
        stderr = self._open(_wire.STDERR, settings["stderr"])
        if settings["call"]:
            self._give(_wire.REPLY_FD, self._open(_wire.REPLY))
        self._watch_mpi(settings)
        try:
            try:
                os.chdir(settings["directory"])
            except OSError:
                if not settings["call"]:  # a function needs no files
                    raise
                os.chdir(os.path.expanduser("~"))
            os.environ["PWD"] = os.getcwd()
            self._process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, close_fds=False, preexec_fn=_prepare_rank
            )
            return self._process.pid
        finally:
            for fd in self._given:
                os.close(fd)

    def _wait(self, pid: int, signals: int) -> int:
        ready: list[int] = []
        while True:
            numbers = os.read(signals, 256) if signals in ready else b""
            # Look first: a rank that had already died when the order to stop came is a cause.
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == pid:
                    return os.waitstatus_to_exitcode(child[1])
            if self._lifeline in ready or signal.SIGALRM in numbers:
                self._stopped = True
                return -signal.SIGKILL
            for number in set(numbers).intersection(_PASSED_ON):
                os.kill(pid, number)
                if number in _STOPPING and not self._stopped:
                    self._stopped = True
                    os.kill(pid, signal.SIGCONT)
                    signal.alarm(_STOP_SECONDS)
            for fd in ready:
                if fd in self._pmi:
                    self._pass_pmi(fd)
            ready = self._relay(None, signals, self._lifeline, *self._pmi)

    def keep(self, command: list[bytes], settings: dict[str, Any]) -> int:
        """Run the rank to its end, and return its code: negative for a signal."""
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (*_PASSED_ON, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._send(_wire.STARTED, os.fsencode(os.uname().nodename))
        try:
            pid = self._start(command, settings)
        except OSError as error:
            name = os.fsdecode(error.filename or command[0])
            verb = "enter the working directory" if name == settings["directory"] else "run"
            self._send(_wire.STDERR, os.fsencode(f"cannot {verb} {name!r}: {error.strerror}\n"))
            code = 127 if isinstance(error, FileNotFoundError) else 126
        else:
            code = self._wait(pid, signals)
        deadline = time.monotonic() + (0 if code else _LINGER_SECONDS)
        outputs = {_wire.STDOUT, _wire.STDERR}
        while outputs & set(self._kinds.values()) and (left := deadline - time.monotonic()) > 0:
            self._relay(left)
        self._drain()
        self._send(_wire.ENDED, json.dumps([code, self._stopped, self._is_in_mpi]).encode())
        _system.kill_descendants()
        if (code or self._is_in_mpi) and "PMI_FD" in os.environ:
            time.sleep(_DELIVERY_SECONDS)
        # After an os._exit(0), too, the survivors must be told.
        has_vanished = self._stage.endswith(f"{_stages.RUNNING}\n".encode())
        return code or int(has_vanished and settings["survivable"])


def _prepare_rank() -> None:
    _system.signal_when_parent_dies(signal.SIGKILL)


def _name_subnets() -> None:
    """Open MPI takes a subnet for an interface, but NCCL needs the name that it has here."""
    listing = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if listing.startswith("=") and "/" in listing:
        # A subnet that this host is not in stays, so that NCCL fails rather than choose freely.
        found = (_system.interfaces_in(entry) or [entry] for entry in listing[1:].split(","))
        os.environ["NCCL_SOCKET_IFNAME"] = "=" + ",".join(n for names in found for n in names)


def _export_for_torch(rank: int, settings: dict[str, Any]) -> None:
    """As torchrun does, so that libraries which read these see the job."""
    ends = list(itertools.accumulate(settings["ranks_by_host"]))
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(ends[-1]),
        LOCAL_RANK=os.environ[settings["local_rank_variable"]],
        LOCAL_WORLD_SIZE=os.environ[settings["local_size_variable"]],
        GROUP_RANK=str(sum(end <= rank for end in ends)),
    )
    os.environ[_launched.EXPORTED] = _launched.torch_place()


def _end_as(code: int) -> None:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # only the rank's core is of use
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main() -> None:
    settings = json.loads(os.environ.pop(_wire.SETTINGS))
    # Chosen by the launcher, as a job started inside another inherits that one's variables.
    rank = int(os.environ[settings["rank_variable"]])
    if not os.environ.get("OMP_NUM_THREADS"):
        local_size = int(os.environ[settings["local_size_variable"]])
        os.environ["OMP_NUM_THREADS"] = str(_system.threads_per_rank(local_size))
    _name_subnets()
    _export_for_torch(rank, settings)
    _system.signal_when_parent_dies(signal.SIGKILL)
    _system.adopt_orphans()
    lifeline, _held = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # until each side has its handlers
    inner = os.fork()
    if inner == 0:
        os.close(_held)
        os.setsid()
        _system.adopt_orphans()
        _end_as(_Keeper(rank, lifeline).keep(_wire.take_command(sys.argv[1]), settings))

    def pass_on(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(inner, number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    code = os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1])
    _system.kill_descendants()
    # Open MPI tells the survivors only of a death by signal.
    _end_as(-signal.SIGKILL if code and settings["survivable"] else code)


if __name__ == "__main__":
    main()
