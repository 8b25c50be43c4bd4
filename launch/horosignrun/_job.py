"""Running a plan: start mpirun, follow what the ranks report, and end the job when it must end."""

import argparse
import collections
import contextlib
import json
import os
import selectors
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from horosignrun import _mpi, _plan, _ssh, _system, _wire
from horosignrun._console import Console
from horosignrun._errors import JobFailed, Refusal
from horosignrun._outcome import Outcome

_TICK_SECONDS = 0.05
# From a rank's failure until mpirun is told to stop, and from then until it is killed.
_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
# What mpirun says waits this long, and is dropped if it turns out to be about a rank's failure.
_HOLD_SECONDS = 2.0


class Call(Protocol):
    """The other party when a job runs a function."""

    def receive(self, rank: int, data: bytes) -> bytes:
        """Take a rank's reply, and return what to send to rank 0."""


class Signals:
    """The signals that the launcher has received and has yet to act on."""

    STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self) -> None:
        self.stop: int | None = None
        self.pending: list[int] = []

    def _note(self, number: int, _frame: object) -> None:
        if number in self.STOPPING:
            self.stop = self.stop or number
        else:
            self.pending.append(number)

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = {}
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            for number in (*self.STOPPING, *self.PASSED_ON):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Interrupted(JobFailed):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped all ranks on {signal.Signals(number).name}", 128 + number)
        self.number = number


def say(message: object) -> None:
    for line in str(message).splitlines():
        print(f"horosignrun: {line}", file=sys.stderr, flush=True)


class _Attempt:
    """One run of mpirun."""

    def __init__(self, plan: _plan.Plan, options: argparse.Namespace, call: Call | None) -> None:
        self._plan = plan
        self._options = options
        self._call = call
        self._console = Console(len(plan.hosts), options.timestamps)
        self._outcome = Outcome(plan.hosts, plan.min_ranks)
        self._held: collections.deque[tuple[float, bytes, bytes]] = collections.deque()
        self._dropped: collections.deque[bytes] = collections.deque(maxlen=1000)
        self._told: set[int] = set()  # lost ranks that the user knows of
        self._failed_at = -_HOLD_SECONDS
        self._stop_at: float | None = None
        self._terminated = False
        self._late: list[str] = []

    def _start(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        rank_variable, local_rank_variable, local_size_variable = self._plan.mpirun.rank_variables
        settings = {
            "rank_variable": rank_variable,
            "local_rank_variable": local_rank_variable,
            "ranks_by_host": list(collections.Counter(self._plan.hosts).values()),
            "local_size_variable": local_size_variable,
            "directory": os.getcwd(),
            "survivable": self._plan.min_ranks is not None,
            "call": self._call is not None,
            "stdout": self._console.terminal_size(_wire.STDOUT),
            "stderr": self._console.terminal_size(_wire.STDERR),
        }
        return subprocess.Popen(
            self._plan.arguments,
            env={**self._plan.environment, **variables, _wire.SETTINGS: json.dumps(settings)},
            stdin=subprocess.PIPE if self._call else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            preexec_fn=lambda: _system.signal_when_parent_dies(signal.SIGTERM),
        )

    def _take(self, mpirun: subprocess.Popen[bytes], source: bytes, line: bytes) -> None:
        frame = _wire.parse_frame(line)
        if frame is None or frame[0] >= len(self._outcome.ranks):
            self._held.append((time.monotonic(), source, line))
            return
        number, kind, data = frame
        rank = self._outcome.ranks[number]
        failures = len(self._outcome.failed)
        if kind == _wire.STARTED:
            rank.started, rank.host = True, os.fsdecode(data)
        elif kind == _wire.JOINED:
            self._outcome.joined = True
        elif kind == _wire.STAGE:
            rank.told(data)
        elif kind == _wire.ENDED:
            self._console.end(number)
            self._outcome.ended(rank, *json.loads(data))
        elif kind == _wire.REPLY:
            if self._call and mpirun.stdin and (answer := self._call.receive(number, data)):
                with contextlib.suppress(BrokenPipeError):
                    mpirun.stdin.write(answer)
        else:
            if self._options.output_filename:
                with _log_path(self._options.output_filename, number, kind).open("ab") as log:
                    log.write(data)
            for text in self._console.write(number, kind, data):
                if kind == _wire.STDERR:
                    self._outcome.wrote(rank, text)
        if len(self._outcome.failed) > failures:
            self._failed_at = time.monotonic()

    def _release(self, everything: bool = False) -> None:
        """Show what mpirun said itself, unless a rank has given a better account."""
        verbose = self._options.verbose
        due = time.monotonic() - (0 if everything or verbose else _HOLD_SECONDS)
        while self._held and self._held[0][0] <= due:
            at, source, line = self._held.popleft()
            is_explained = self._outcome.doomed or abs(at - self._failed_at) < _HOLD_SECONDS
            if verbose or not (is_explained or _mpi.FALSE_ALARM.search(line)):
                self._console.say(line, source)
            else:
                self._dropped.append(line)

    def _steer(self, mpirun: subprocess.Popen[bytes], signals: Signals, start_by: float) -> None:
        now = time.monotonic()
        while signals.pending:
            mpirun.send_signal(signals.pending.pop())
        if self._stop_at is None:
            self._outcome.look_for_a_vain_wait()
            if now > start_by:
                hosts = (rank.host for rank in self._outcome.ranks if not rank.started)
                self._late = list(dict.fromkeys(hosts))
            if signals.stop or self._late:
                self._stop_at = now
            elif self._outcome.doomed:
                self._stop_at = now + _GRACE_SECONDS
            elif self._outcome.joined and now > self._failed_at + _GRACE_SECONDS:
                self._tell_of_losses()
        if self._stop_at is not None and now >= self._stop_at:
            if not self._terminated:
                self._terminated = True
                mpirun.terminate()
                return
            # Open MPI 5 can deadlock while it aborts. With no rank left, waiting gains nothing.
            is_empty = all(rank.code is not None for rank in self._outcome.ranks)
            if now > self._stop_at + (_GRACE_SECONDS if is_empty else _PATIENCE_SECONDS):
                mpirun.kill()

    def _tell_of_losses(self) -> None:
        for rank in self._outcome.failed.values():
            if rank.number not in self._told:
                self._told.add(rank.number)
                left = f"{self._outcome.left} of {len(self._outcome.ranks)} ranks"
                self._console.say(f"horosignrun: {rank}; going on with {left}".encode())

    def _follow(self, mpirun: subprocess.Popen[bytes], signals: Signals) -> None:
        start_by = time.monotonic() + self._plan.start_seconds
        rest = {_wire.STDOUT: b"", _wire.STDERR: b""}
        with selectors.DefaultSelector() as selector:
            for pipe, source in ((mpirun.stdout, _wire.STDOUT), (mpirun.stderr, _wire.STDERR)):
                assert pipe is not None
                selector.register(pipe, selectors.EVENT_READ, source)
            while selector.get_map():
                # An ssh that outlives mpirun may hold the pipes open.
                gone = mpirun.poll() is not None
                ready = selector.select(_TICK_SECONDS)
                if gone and not ready:
                    break
                for key, _ in ready:
                    data = os.read(key.fd, 1 << 16)
                    if not data:
                        selector.unregister(key.fileobj)
                        data = b"\n" if rest[key.data] else b""
                    *lines, rest[key.data] = (rest[key.data] + data).split(b"\n")
                    for line in lines:
                        self._take(mpirun, key.data, line)
                self._steer(mpirun, signals, start_by)
                self._release()
                self._console.flush()

    def run(self, variables: dict[str, str]) -> list[int]:
        signals = Signals()
        with signals.caught(), self._start(variables) as mpirun:
            try:
                self._follow(mpirun, signals)
            except BaseException:  # such as a closed stdout or a full disk
                mpirun.terminate()
                raise
            finally:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    mpirun.wait(_PATIENCE_SECONDS)
                mpirun.kill()
        self._console.end()
        if signals.stop:
            raise Interrupted(signals.stop)
        try:
            self._conclude(mpirun.returncode)
        finally:
            self._console.flush()
        return [rank.number for rank in self._outcome.finished]

    def _conclude(self, code: int) -> None:
        said = b"\n".join([*self._dropped, *(line for _, _, line in self._held)])
        # Not judged by mpirun's status, which is 0 when Open MPI 5 loses a host.
        is_cut_off = not (self._outcome.succeeded(code) or self._terminated)
        if is_cut_off and (host := _mpi.lost_host(said)):
            self._release(everything=True)
            raise JobFailed(f"MPI lost {host}: the host or its network is down, or MPI died there")
        failure = None if self._late else self._outcome.failure(code, self._told)
        if failure:
            if self._outcome.is_unexplained:
                for banner in _mpi.explanations(said):
                    self._console.say(banner)
            raise failure
        self._release(everything=True)
        if self._late:
            raise JobFailed(
                f"no rank started on {', '.join(self._late)} within "
                f"{self._plan.start_seconds:g} s; check that the hosts can reach each other "
                "(--network-interface chooses how), or raise --start-timeout"
            )
        if not self._outcome.succeeded(code):
            if any(rank.started for rank in self._outcome.ranks):
                # MPICH does not say which host it has lost.
                _ssh.check_hosts(self._plan.ssh_hosts, self._plan.ssh, ["/"], _PATIENCE_SECONDS)
            silent = dict.fromkeys(rank.host for rank in self._outcome.ranks if rank.code is None)
            where = f", with no word from the ranks on {', '.join(silent)}" if silent else ""
            status = 128 - code if code < 0 else code or 1
            raise JobFailed(f"mpirun ended the job with status {status}{where}", status)
        self._outcome.count_the_silent_as_lost()
        self._tell_of_losses()


def _log_path(directory: str, rank: int, kind: bytes) -> Path:
    return Path(directory, f"rank.{rank}", "stdout" if kind == _wire.STDOUT else "stderr")


def _create_logs(directory: str, ranks: int) -> None:
    try:
        for rank in range(ranks):
            for kind in (_wire.STDOUT, _wire.STDERR):
                path = _log_path(directory, rank, kind)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
    except OSError as error:
        raise Refusal(
            f"--output-filename: cannot write {error.filename}: {error.strerror}"
        ) from None


@contextlib.contextmanager
def _agent(plan: _plan.Plan) -> Iterator[dict[str, str]]:
    """Give mpirun the ssh command as a script: no MPI's own setting can hold a quoted argument."""
    if not plan.ssh_hosts:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="horosignrun-") as directory:
        script = Path(directory, "ssh")
        # ssh makes its stderr non-blocking. Shared with it, mpirun's would then drop the last
        # output of the job, so ssh opens the pipe anew.
        reopen = "[ -p /dev/stderr ] && exec 2>>/dev/stderr"
        script.write_text(f'#!/bin/sh\n{reopen}\nexec {shlex.join(plan.ssh)} "$@"\n')
        script.chmod(0o700)
        if not os.access(script, os.X_OK):
            raise Refusal(f"programs cannot run from {directory}; set TMPDIR to another directory")
        yield plan.mpirun.agent(str(script))


def launch(options: argparse.Namespace, call: Call | None = None) -> list[int]:
    """Run the job that the flags describe, and return the ranks that finished it.

    Raises `Refusal` or `JobFailed`.
    """
    plan = _plan.make(options)
    if options.ignored:
        flags = ", ".join(dict.fromkeys(options.ignored))
        say(f"warning: ignoring {flags}: horosign always uses MPI and has no such settings")
    if options.dry_run:
        print(plan.line())
        return []
    if options.verbose:
        say(plan.line())
    if options.output_filename:
        _create_logs(options.output_filename, len(plan.hosts))
    needed = [sys.executable, _plan.KEEPER, plan.mpirun.path]
    with _agent(plan) as variables:
        restarts = 0
        while True:
            try:
                _ssh.check_hosts(plan.ssh_hosts, plan.ssh, needed, plan.start_seconds)
                variables[_plan.RESTART_COUNT] = str(restarts)
                return _Attempt(plan, options, call).run(variables)
            except JobFailed as failure:
                if isinstance(failure, Interrupted) or restarts == options.max_restarts:
                    raise
                restarts += 1
                say(f"{failure}\nrestart {restarts} of {options.max_restarts}")
