"""Starting processes from tests, always under a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def environment(**extra):
    """This process's environment, with this Python's programs first on PATH."""
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **extra}


def with_torch(python=sys.executable):
    """The words that start `python` sooner, for a program that begins by importing torch."""
    folders = [str(ROOT / "tests/support/preload"), os.environ.get("PYTHONPATH")]
    return ["env", f"PYTHONPATH={os.pathsep.join(filter(None, folders))}", python]


def stop(process):
    """End a process that leads a session of its own, with its group."""
    # SIGTERM first: it lets mpirun take its ranks with it.
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def run(command, *, timeout=120, env=None, cwd=None):
    """Run `command` to its end and return it with its output. A hang fails the test."""
    command = [str(word) for word in command]
    with subprocess.Popen(
        command,
        env=environment(**(env or {})),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # SIGTERM first: it lets mpirun take its ranks with it.
            os.killpg(process.pid, signal.SIGTERM)
            try:
                out, err = process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out = err = "(no output: SIGTERM did not end it)"
            pytest.fail(f"{command} still ran after {timeout} s\n{out}\n{err}", pytrace=False)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_script(source, ranks, *, flags=(), python=(sys.executable,), **options):
    """Run Python `source` under horosignrun, or as a plain process if `ranks` is None."""
    launcher = [] if ranks is None else ["horosignrun", "-np", ranks, *flags]
    return run([*launcher, *python, "-c", textwrap.dedent(source)], **options)
