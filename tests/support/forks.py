"""Starts ranks with no launcher: RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set by hand.

    with forks.Job(tmp_path) as job:
        first, second = job.ranks("hs.init(); print(hs.size())", 2)
        assert first.succeeds() == "2\\n"

They are forks of one process that has imported torch, and so start in a moment. Run as a program,
this file is that process.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support import ROOT
from support.namespaces import unused_port

LIMIT_SECONDS = 90
IMPORTS = "import json, os, pathlib, signal, socket, sys, time, torch, horosign as hs\n"
WAIT = "while not os.path.exists('go'): time.sleep(0.01)"
_numbers = itertools.count()


def calling(function, /, *arguments, **options):
    """The source with which a rank joins its job and calls `function`, which a test has defined."""
    module = function.__module__.removeprefix("tests.")
    call = f"inspect.unwrap(tests.{function.__name__})(*{arguments!r}, **{options!r})"
    return f"import inspect, horosign as hs, {module} as tests; hs.init(); {call}"


def until(condition, describe=str):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"in vain for {LIMIT_SECONDS} s: {describe()}"
        time.sleep(0.01)
    return result


class Process:
    def __init__(self, stem):
        self._stem = stem
        self.pid = int(until(lambda: self._read("pid")))

    def _read(self, suffix):
        path = Path(f"{self._stem}.{suffix}")
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def out(self):
        return self._read("out")

    @property
    def err(self):
        return self._read("err")

    def wait(self):
        return int(until(lambda: self._read("status"), lambda: self.out + self.err))

    def says(self, text):
        until(lambda: text in self.out or self._read("status"), lambda: self.out + self.err)
        assert text in self.out, self.err

    def succeeds(self):
        assert self.wait() == 0, self.err
        return self.out

    def fails(self):
        """Its last line."""
        assert self.wait() == 1, self.out + self.err
        return self.err.splitlines()[-1]

    def signal(self, number):
        if not self._read("status"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def listens_at(self):
        """Each address and port of this process's own, in the hexadecimal of /proc/net/tcp."""
        here = Path(f"/proc/{self.pid}")
        own = set()
        for descriptor in (here / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(descriptor))
        tables = [(here / "net" / name).read_text() for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        found = [r[1].split(":") for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own]
        return sorted((address, int(port, 16)) for address, port in found)


class Job(contextlib.AbstractContextManager):
    """Processes that run in `folder`. Those that outlast the job are killed.

    They find the modules in `preload` imported.
    """

    def __init__(self, folder, preload=()):
        self.folder, self.port, self._preload = folder, unused_port(), preload
        self._processes = []

    def __exit__(self, *_):
        for process in self._processes:
            process.signal(signal.SIGKILL)
            process.wait()

    def start(self, source, host=None, **variables):
        """Run Python `source`, on a host of `namespaces` or here."""
        request = {
            "source": IMPORTS + textwrap.dedent(source),
            "variables": {name: str(v) for name, v in variables.items() if v is not None},
            "namespaces": host.namespaces() if host else [],
            "stem": str(self.folder / f"process{next(_numbers)}"),
        }
        print(json.dumps(request), file=_parent(self._preload).stdin, flush=True)
        self._processes.append(Process(request["stem"]))
        return self._processes[-1]

    def rank(self, source, rank, size, host=None, **variables):
        address = "host0" if host else "127.0.0.1"
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": self.port}
        return self.start(source, host, **place | variables)

    def ranks(self, source, where, **variables):
        """That many ranks here, or one on each host of a list."""
        hosts = [None] * where if isinstance(where, int) else where
        return [self.rank(source, r, len(hosts), h, **variables) for r, h in enumerate(hosts)]

    def release(self):
        """Let the ranks go on from `WAIT`."""
        (self.folder / "go").touch()


@functools.cache
def _parent(preload):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", __name__, *preload]
    parent = subprocess.Popen(
        command, cwd=ROOT / "tests", stdin=subprocess.PIPE, text=True, env=variables
    )
    atexit.register(parent.communicate)
    return parent


def _serve():
    """Fork for each request. Returns only in a rank, with the source that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (line := sys.stdin.readline()) and os.fork():
        pass
    if not line:
        os._exit(0)
    request = json.loads(line)
    stem = request["stem"]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        Path(f"{stem}.pid").write_text(str(pid))
        Path(f"{stem}.status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        os._exit(0)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{stem}.{suffix}", os.O_WRONLY | os.O_CREAT), descriptor)
    for descriptor in [os.open(path, os.O_RDONLY) for path in request["namespaces"]]:
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    os.chdir(Path(stem).parent)
    os.environ.update(request["variables"])
    return request["source"]


if __name__ == "__main__":
    import gc

    gc.disable()
    import torch._dynamo  # noqa: F401  Which torch's optimizers load.

    import horosign  # noqa: F401
    from support import fsdp_on_cpu

    fsdp_on_cpu.allow()
    for name in sys.argv[1:]:
        __import__(name)
    gc.freeze()
    gc.enable()
    exec(_serve(), {"__name__": "__main__"})
    # To tear the interpreter down, a fork would first copy most of its parent's memory.
    atexit._run_exitfuncs()
    os._exit(0)
