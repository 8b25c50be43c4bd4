"""Running one of scripts/ as a job, and reading what it left behind."""

import json
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import jobs

SCRIPTS = Path(__file__).parent / "scripts"
HOST = socket.gethostname()
# The shell becomes the launcher, so that a rank knows where to send a signal.
TELL_PID = ("sh", "-c", 'export LAUNCHER_PID=$$; exec "$@"', "sh")
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")


@dataclass(frozen=True)
class Job:
    script: str
    fault: str = ""
    victim: int = 0
    ranks: int = 2
    flags: str = ""
    launcher: str = "horosignrun"  # Or "mpirun", "mpich", or "hosts": one rank in each namespace.

    def __str__(self):
        name = f"{self.fault}-rank{self.victim}" if self.fault else self.script
        return f"{name}-{self.launcher}"

    def run(self, folder):
        script = SCRIPTS / f"{self.script}.py"
        python = jobs.MPICH_PYTHON if self.launcher == "mpich" else Path(sys.executable)
        jobs.need(python)
        program = [*jobs.with_torch(python), script, folder, self.fault, self.victim]
        if self.launcher != "hosts":
            launcher = MPIRUN if self.launcher == "mpirun" else [python.with_name("horosignrun")]
            return self._run([*launcher, "-np", self.ranks, *self.flags.split(), *program], folder)
        with jobs.cluster(self.ranks) as hosts:
            return self._run(hosts.horosignrun(program, flags=self.flags.split()), folder)

    def _run(self, command, folder):
        variables = {"OMP_NUM_THREADS": "1", **jobs.NO_SEARCH}
        done = jobs.run([*TELL_PID, *command], env=variables, timeout=240)
        ended_at = time.monotonic()
        return Ended(self, folder, done.returncode, done.stderr, ended_at, _survivors(folder))


def _survivors(folder):
    """The ranks' processes that are still there. One that was killed may take a moment to go."""

    def lives(pid):
        try:
            return str(folder).encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    deadline = time.monotonic() + 5
    pids = [path.stem for path in folder.glob("*.pid")]
    while (pids := list(filter(lives, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pids


@dataclass(frozen=True, repr=False)
class Ended:
    asked: Job
    folder: Path
    status: int
    stderr: str
    ended_at: float
    left_over: list

    def __repr__(self):
        return f"status {self.status} after:\n{self.stderr}"

    @property
    def last_line(self):
        return self.stderr.splitlines()[-1]

    def noted(self, name, rank):
        path = self.folder / f"{name}.{rank}.json"
        assert path.exists(), self.stderr
        return json.loads(path.read_text())

    def check_that_it_failed_fast(self, after_seconds=0):
        assert self.status != 0, self.stderr
        assert self.ended_at - self.noted("struck", self.asked.victim) < after_seconds + 10
        assert not self.left_over


def on(*wanted):
    return pytest.mark.parametrize("job", wanted, indirect=True, ids=str)
