"""The plugin of a pytest that is one rank of a job. It runs each test that it is sent."""

import faulthandler
import functools
import os
import signal
import sys
from multiprocessing.connection import Client
from pathlib import Path

import pytest

from support.rank_jobs.job import FOLDER

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
_outcomes = []


@functools.cache
def _outside():
    return Client(f"{FOLDER}/socket")


def pytest_runtestloop(session):
    if session.testsfailed:
        return None  # pytest's own loop reports the errors of collection.
    # A file, unlike pytest's capture, can still be read after a crash.
    output = os.open(Path(FOLDER, str(RANK)), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(output, stream.fileno())
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    items = {item.nodeid: item for item in session.items}
    _outside().send((RANK, os.getpid()))
    while nodeid := _outside().recv():
        _outcomes.append(("passed", ""))
        session.config.hook.pytest_runtest_protocol(item=items[nodeid], nextitem=None)
        _outside().send(_outcomes[-1])
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus():
    """Keeps pytest's dots out of the rank's output."""
    return "", "", ""


def pytest_runtest_logreport(report):
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        headline = crash.message.partition("\n")[0] if crash else f"in {report.when}"
        _outside().send(("failed", f"{headline}\n\n{report.longreprtext}"))
        # Wait to be stopped: a teardown would meet the others' operations and fail them too.
        _outside().recv()
    elif hasattr(report, "wasxfail") and report.skipped:
        _outcomes.append(("xfailed", report.wasxfail))
    elif report.skipped:
        _outcomes.append(("skipped", report.longrepr[2].removeprefix("Skipped: ")))
