import pytest

import by_hand
import namespaces


@pytest.fixture
def job(tmp_path):
    with by_hand.Job(tmp_path) as job:
        yield job


@pytest.fixture
def hosts():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.cluster(2) as hosts:
        yield hosts
