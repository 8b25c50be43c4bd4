import sys
from pathlib import Path

import pytest

from support import jobs, namespaces


@pytest.fixture(autouse=True)
def brisk_open_mpi(monkeypatch):
    """Spare each job the search for fast networks, and the second that precedes SIGKILL."""
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader,tcp")
    monkeypatch.setenv("PRTE_MCA_odls_base_sigkill_timeout", "0")


@pytest.fixture
def mpich():
    path = jobs.ROOT / ".venv-mpich/bin/python"
    if not path.exists():
        pytest.skip("needs MPICH's environment: run `make mpich`")
    return path


@pytest.fixture(params=["default", "mpich"])
def python(request):
    """A Python for each MPI. The launcher uses the mpirun beside it."""
    return Path(sys.executable) if request.param == "default" else request.getfixturevalue("mpich")


@pytest.fixture
def hosts():
    """Two hosts that are reached through a real sshd."""
    if reason := namespaces.sshd_unavailable():
        pytest.skip(reason)
    with namespaces.cluster(2) as cluster:
        cluster.start_sshd(port=2345)
        yield cluster
