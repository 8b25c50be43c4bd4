"""A job of ranks that run the tests they are sent, one at a time."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from support import jobs

# Only in a rank. It holds the job's socket, and each rank's output.
FOLDER = os.environ.get("HOROSIGN_TEST_JOB")
START_SECONDS = 120
END_SECONDS = 30
STACK_SECONDS = 5
# Longer than horosign's own deadline, whose error says more than a stack does.
TEST_SECONDS = float(os.environ.get("HOROSIGN_TEST_LIMIT_SECONDS", 90))
# A command that each rank runs inside, such as a debugger.
WRAPPER = shlex.split(os.environ.get("HOROSIGN_TEST_RANK_WRAPPER", ""))


class Broken(Exception):
    """The ranks are out of step or gone, and have been stopped. Its text is the report."""


class Job(contextlib.ExitStack):
    def __init__(self, kind, arguments, cwd):
        """Start ranks that run `pytest *arguments`."""
        super().__init__()
        self.kind = kind
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
        self._ranks = {}  # By connection.
        self._pids = []
        self._listener = socket.create_server(f"{self._folder}/socket", family=socket.AF_UNIX)
        self.enter_context(self._listener)
        launcher = [kind.python, "-m", "horosignrun", "-np", kind.size, *WRAPPER]
        command = [
            *launcher,
            kind.python,
            "-m",
            "pytest",
            "-p",
            f"{__package__}.inside",
            *arguments,
        ]
        variables = {
            "PATH": f"{kind.python.parent}{os.pathsep}{os.environ['PATH']}",
            "HOROSIGN_TEST_JOB": str(self._folder),
            "HOROSIGN_TIMEOUT_SECONDS": "60",
            "OMP_NUM_THREADS": "1",
            "PYTEST_ADDOPTS": "",
            "PYTEST_DEBUG_TEMPROOT": str(self._folder),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self._log = self._folder / "launcher"
        self._launcher = self.enter_context(
            jobs.started(command, self._log, env=variables | kind.variables, cwd=cwd)
        )

    def connect(self):
        """Wait until every rank has collected its tests."""
        deadline = time.monotonic() + START_SECONDS
        while len(self._ranks) < self.kind.size:
            if wait([self._listener], 0.1):
                connection = Connection(self._listener.accept()[0].detach())
                self.enter_context(connection)
                self._ranks[connection], pid = self._receive(connection, "a rank")
                self._pids.append(pid)
            elif self._launcher.poll() is not None:
                self._give_up("the job ended before its first test")
            elif time.monotonic() > deadline:
                self._give_up(f"the job did not start within {START_SECONDS} s")

    def run(self, nodeid):
        """Run a test on every rank. Returns the outcome that they share, and its reason."""
        for connection, rank in self._ranks.items():
            os.truncate(self._folder / str(rank), 0)
            with contextlib.suppress(ConnectionError):  # `_receive` tells of a dead rank.
                connection.send(nodeid)
        deadline = time.monotonic() + TEST_SECONDS
        results = {}
        while running := [c for c, rank in self._ranks.items() if rank not in results]:
            ready = wait(running, deadline - time.monotonic())
            if not ready:
                late = sorted(self._ranks[connection] for connection in running)
                self._show_stacks()
                self._give_up(f"ranks {late} still ran after {TEST_SECONDS:g} s")
            for connection in ready:
                rank = self._ranks[connection]
                outcome, text = results[rank] = self._receive(connection, f"rank {rank}")
                if outcome == "failed":
                    jobs.stop(self._launcher)
                    raise Broken(f"rank {rank} failed: {text}")
        if len({outcome for outcome, _ in results.values()}) > 1:
            self._give_up(f"the ranks' outcomes differ: {dict(sorted(results.items()))}")
        return results[0]

    def outputs(self):
        """What each rank has written since the last test began."""
        paths = {rank: self._folder / str(rank) for rank in sorted(self._ranks.values())}
        return {rank: path.read_text(errors="replace") for rank, path in paths.items()}

    def finish(self):
        """Let the ranks exit as a script would, which must succeed too."""
        for connection in self._ranks:
            with contextlib.suppress(ConnectionError):
                connection.send(None)
        try:
            if status := self._launcher.wait(END_SECONDS):
                self._give_up(f"after its last test the job ended with status {status}")
        except subprocess.TimeoutExpired:
            self._show_stacks()
            self._give_up(f"the job still ran {END_SECONDS} s after its last test")

    def _receive(self, connection, sender):
        with contextlib.suppress(EOFError, ConnectionError):
            return connection.recv()
        # The launcher knows which rank went first, and how.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(END_SECONDS)
        self._give_up(f"{sender} died")

    def _show_stacks(self):
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        # On a busy machine the stop that follows could overtake the signal.
        deadline = time.monotonic() + STACK_SECONDS
        while time.monotonic() < deadline:
            if all("(most recent call first)" in text for text in self.outputs().values()):
                return
            time.sleep(0.05)

    def _give_up(self, reason):
        jobs.stop(self._launcher)
        raise Broken(f"{reason}\n\n{self._log.read_text(errors='replace')}")
