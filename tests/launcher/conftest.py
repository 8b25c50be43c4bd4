import sys
from pathlib import Path

import pytest

from support import jobs, namespaces


@pytest.fixture(autouse=True)
def brisk_open_mpi(monkeypatch):
    """Spare each job the search for fast networks, and the second that precedes SIGKILL."""
    for name, value in jobs.NO_SEARCH.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PRTE_MCA_odls_base_sigkill_timeout", "0")


@pytest.fixture
def mpich():
    jobs.need(jobs.MPICH_PYTHON)
    return jobs.MPICH_PYTHON


@pytest.fixture(params=["default", "mpich"])
def python(request):
    """A Python for each MPI. The launcher uses the mpirun beside it."""
    return Path(sys.executable) if request.param == "default" else request.getfixturevalue("mpich")


@pytest.fixture
def hosts():
    """Two hosts that are reached through a real sshd."""
    jobs.need(namespaces.SSHD)
    with jobs.cluster(2) as cluster:
        cluster.start_sshd(port=2345)
        yield cluster
