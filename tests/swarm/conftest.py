import pytest

from support import forks, minio
from swarm import sites


@pytest.fixture
def job(tmp_path):
    with sites.Sites(tmp_path) as job:
        yield job


@pytest.fixture
def alone(job):
    """Runs a function of the test's module in a process of its own, with a fresh folder."""

    def run(function, *arguments, **variables):
        return job.start(forks.calling(function, *arguments), **variables).succeeds()

    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if minio.PROGRAM is None:
        pytest.skip(minio.MISSING)
    with minio.Server(tmp_path_factory.mktemp("minio")) as server:
        yield server
