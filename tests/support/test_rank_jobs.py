"""The harness of the tests that are marked `ranks`, on tests with faults planted in them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import jobs

CONFTEST = """
from support.rank_jobs import job, outside

def pytest_configure(config):
    if not job.FOLDER:
        config.pluginmanager.register(outside.Outside())
"""
PLANTED = """
import os, signal, time
import pytest
from mpi4py import MPI

world = MPI.COMM_WORLD
if MPI.Is_initialized() and "UNFIT" in os.environ:
    raise ImportError(os.environ["UNFIT"])

pytestmark = pytest.mark.ranks(2)

@pytest.fixture(autouse=True)
def _noted(request):
    with open(f"rank-{world.rank}", "a") as file:
        print(request.node.name, os.getpid(), file=file)

@pytest.mark.parametrize("number", [7])
def test_passes(number):
    print("an earlier test's words")

def test_skips():
    pytest.skip("for a reason")

def test_fails():
    print("words of rank", world.rank)
    assert world.rank != 1, "planted"

def test_crashes():
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)

def test_hangs():
    time.sleep(1000) if world.rank == 1 else world.Barrier()

def test_spoils_the_exit():
    import atexit
    atexit.register(os._exit, 3)
"""
PYTEST = [sys.executable, "-m", "pytest"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    # These three spare each job a second or two.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("PRTE_MCA_odls_base_sigkill_timeout", "0")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_planted.py").write_text(PLANTED)
    (tmp_path / "pytest.ini").write_text(
        f"[pytest]\npythonpath = {jobs.ROOT / 'tests'}\n"
        "markers =\n ranks\n long\n xdist_group\njunit_logging = all\n"
    )
    return tmp_path


def run_pytest(project, *arguments, **variables):
    """What pytest printed, and each test's faults and skips."""
    done = jobs.run([*PYTEST, "--junitxml=report", *arguments], cwd=project, env=variables)
    cases = ElementTree.parse(project / "report").iter("testcase")
    return done.stdout, {
        case.get("name"): {part.tag: part.text for part in case if "system" not in part.tag}
        for case in cases
    }


def started(project, rank=1):
    """The tests that a rank has begun, each with its process."""
    path = project / f"rank-{rank}"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def living(project):
    pids = {pid for rank in (0, 1) for _, pid in started(project, rank)}
    return [pid for pid in pids if Path("/proc", pid).exists()]


def test_each_fault_is_reported_under_its_test_and_the_rest_still_run(project):
    shown, tests = run_pytest(project, "-k", "np2", HOROSIGN_TEST_LIMIT_SECONDS="3")
    assert {name: list(parts) for name, parts in tests.items()} == {
        "test_passes[np2-7]": [],
        "test_skips[np2]": ["skipped"],
        "test_fails[np2]": ["failure"],
        "test_crashes[np2]": ["failure"],
        "test_hangs[np2]": ["failure"],
        "test_spoils_the_exit[np2]": ["error"],
    }, shown
    assert "for a reason" in tests["test_skips[np2]"]["skipped"]
    failure = tests["test_fails[np2]"]["failure"]
    assert "rank 1 failed: AssertionError: planted" in failure and "assert 1 != 1" in failure
    assert "\nwords of rank 1\n" in shown and "an earlier test's words" not in shown
    assert "SIGSEGV" in tests["test_crashes[np2]"]["failure"] and " in test_crashes\n" in shown
    assert "ranks [0, 1] still ran after 3 s" in tests["test_hangs[np2]"]["failure"]
    assert shown.count(" in test_hangs\n") == 2
    assert "the job ended with status" in tests["test_spoils_the_exit[np2]"]["error"]
    pids = [pid for _, pid in started(project)]
    assert pids[0] == pids[1] == pids[2] and len(set(pids)) == 4
    assert living(project) == []


def test_ranks_run_only_what_k_x_and_lf_leave(project):
    _, tests = run_pytest(project, "-x", "-k", "np2 and not skips")
    assert list(tests) == ["test_passes[np2-7]", "test_fails[np2]"]
    (project / "test_planted.py").write_text(PLANTED.replace("!= 1", "< 2"))
    _, tests = run_pytest(project, "--lf")
    assert tests == {"test_fails[np2]": {}}
    assert [name for name, _ in started(project)] == ["test_passes[7]", "test_fails", "test_fails"]


def test_a_job_that_cannot_start_says_why_under_each_test(project):
    ids = ["test_planted.py::test_passes[np2-7]", "test_planted.py::test_skips[np2]"]
    _, tests = run_pytest(project, *ids, UNFIT="pigeon")
    first, second = (parts["error"] for parts in tests.values())
    assert first == second and "pigeon" in first


def test_no_rank_outlives_a_pytest_that_is_killed(project, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))  # It cannot clear up.

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    command = [*PYTEST, "test_planted.py::test_hangs[np2]"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: started(project, 0) and started(project, 1))
            assert len(living(project)) == 2
        finally:
            os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not living(project))
