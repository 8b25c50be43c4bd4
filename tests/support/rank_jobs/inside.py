"""The plugins of a pytest that is one rank of a job."""

import faulthandler
import os
import signal
import sys
import time
from multiprocessing.connection import Client

import pytest

from support.rank_jobs.kinds import runs_at


def _from_launcher(word):
    text = os.environ.get(f"OMPI_COMM_WORLD_{word}") or os.environ.get(f"PMI_{word}")
    return int(text) if text else None


RANK, SIZE = _from_launcher("RANK"), _from_launcher("SIZE")


class Unattended:
    """For a job that was started by hand, which nothing would start again."""

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if runs_at(item, SIZE)]

    def pytest_runtest_logreport(self, report):
        """The other ranks would wait for this one, so a failure ends the job with its report."""
        from mpi4py import MPI

        if not report.failed or SIZE == 1:
            return
        text = f"rank {RANK} failed {report.nodeid}\n{report.longreprtext}"
        print(f"\n{text}\n{report.capstderr}\n", file=sys.__stdout__, flush=True)
        time.sleep(0.5)  # mpirun drops the output that it has not read by an abort.
        MPI.COMM_WORLD.Abort(1)


class Attended:
    """For a rank of a `Job`: runs each test that it is sent, and answers with the outcome."""

    def __init__(self, folder):
        self._folder = folder

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            return None  # pytest's own loop reports the errors of collection.
        # A file, unlike pytest's capture, can still be read after a crash.
        output = os.open(self._folder / str(RANK), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(output, stream.fileno())
        faulthandler.enable(output)
        faulthandler.register(signal.SIGUSR1, output)
        items = {item.nodeid: item for item in session.items}
        with Client(str(self._folder / "socket")) as self._connection:
            self._connection.send((RANK, os.getpid()))
            while nodeid := self._connection.recv():
                self._result = ("passed", "")
                session.config.hook.pytest_runtest_protocol(item=items[nodeid], nextitem=None)
                self._connection.send(self._result)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self):
        """Keeps pytest's dots out of the rank's output."""
        return "", "", ""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            headline = crash.message.partition("\n")[0] if crash else f"in {report.when}"
            self._connection.send(("failed", f"{headline}\n\n{report.longreprtext}"))
            # Wait to be stopped: a teardown would meet the others' operations and fail them too.
            self._connection.recv()
        elif hasattr(report, "wasxfail") and report.skipped:
            self._result = ("xfailed", report.wasxfail)
        elif report.skipped:
            self._result = ("skipped", report.longrepr[2].removeprefix("Skipped: "))
