import sys
from pathlib import Path

import pytest

import jobs
import namespaces


@pytest.fixture(params=["default", "mpich"])
def python(request):
    """A Python for each MPI. The launcher uses the mpirun beside it."""
    if request.param == "default":
        return Path(sys.executable)
    path = jobs.ROOT / ".venv-mpich/bin/python"
    if not path.exists():
        pytest.skip("needs MPICH's environment: run `make mpich`")
    return path


@pytest.fixture
def hosts():
    """Two hosts that are reached through a real sshd."""
    if reason := namespaces.sshd_unavailable():
        pytest.skip(reason)
    with namespaces.cluster(2) as cluster:
        cluster.start_sshd(port=2345)
        yield cluster
