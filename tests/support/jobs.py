"""Starts real programs, such as a launcher with its ranks, always under a time limit."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from horosignrun._system import signal_when_parent_dies
from support import ROOT, namespaces

PRELOAD = ROOT / "tests/support/preload"
MPICH_PYTHON = ROOT / ".venv-mpich/bin/python"
# The Python that starts without MPI. `make check-torchrun` names one that has none.
PYTHON = os.environ.get("HOROSIGN_TEST_PYTHON", sys.executable)
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
# Naming its transports spares Open MPI the search for fast networks.
NO_SEARCH = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader,tcp"}


def environment(**extra):
    """This process's environment, with this Python's programs first on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **extra}


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=environment()["PATH"]):
            pytest.skip(f"{program} is not installed")


def cluster(count, **links):
    """As `namespaces.cluster`, but the test is skipped on a machine that cannot make one."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    return namespaces.cluster(count, **links)


def with_torch(python=sys.executable):
    """The words that start `python` sooner, for a program that begins by importing torch."""
    folders = [str(PRELOAD), os.environ.get("PYTHONPATH")]
    return ["env", f"PYTHONPATH={os.pathsep.join(filter(None, folders))}", python]


@contextlib.contextmanager
def started(command, log=None, *, env=None, cwd=None):
    """A process that ends with the block, or with this one. It writes to `log`, or to pipes."""
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("a")) if log else subprocess.PIPE
        process = subprocess.Popen(
            [str(word) for word in command],
            env=environment(**(env or {})),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
        )
        stack.enter_context(process)
        stack.callback(stop, process)
        yield process


def stop(process):
    # SIGTERM first: it lets a launcher take its ranks with it.
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def run(command, *, timeout=120, **options):
    """Run `command` to its end and return it with its output. A hang fails the test."""
    with started(command, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            stop(process)
            out, err = process.communicate(timeout=10)
            pytest.fail(f"{process.args} still ran after {timeout} s\n{out}\n{err}", pytrace=False)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_script(source, ranks, *, flags=(), python=(sys.executable,), **options):
    """Run Python `source` under horosignrun, or as a plain process if `ranks` is None."""
    launcher = [] if ranks is None else ["horosignrun", "-np", ranks, *flags]
    return run([*launcher, *python, "-c", textwrap.dedent(source)], **options)


def run_together(commands, folder, *, timeout=600, env=None):
    """Run one command for each host, until all succeed. Returns what they wrote in `folder`."""
    logs = [Path(folder, f"host{number}.log") for number in range(len(commands))]
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started(command, log, env=env, cwd=folder))
            for command, log in zip(commands, logs, strict=True)
        ]
        while None in (statuses := [process.poll() for process in processes]):
            if any(statuses) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    output = "".join(log.read_text(errors="replace") for log in logs)
    error = re.search(r"^(\[rank\d+\]: .*Error|horosign: fatal: ).*", output, re.MULTILINE)
    cause = error[0] if error else f"the statuses are {statuses}, where None is a host that ran on"
    assert set(statuses) == {0}, f"{cause}\n{output}"
    return output


def torchrun(hosts, folder, *arguments, **variables):
    """Run a job as docs/guides/two-machines.md does, with a torchrun on each of `hosts`."""
    launcher = [*TORCHRUN, "--nnodes", len(hosts), "--master-addr", hosts[0].address]
    launcher += ["--master-port", namespaces.STORE_PORT, "--node-rank"]
    commands = [host.command([*launcher, n, *arguments]) for n, host in enumerate(hosts)]
    return run_together(commands, folder, env={"OMP_NUM_THREADS": "1", **variables})
