import shlex

import pytest

from frameworks.stock_scripts.runs import Runs
from support import jobs, namespaces


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


@pytest.fixture
def apart(tmp_path):
    """On two hosts, each with a folder `out` that the other cannot see.

    They have only the manual's ports open, names that resolve to loopback, and a secret.
    """
    jobs.need(namespaces.NFT)
    with jobs.cluster(2) as hosts:
        hosts.keep_packet_order()
        (tmp_path / "out").mkdir()
        for host in hosts:
            host.shell(f"mount -t tmpfs tmpfs {shlex.quote(str(tmp_path))}/out")
        yield Runs(tmp_path, list(hosts), hosts.follow_the_manual())
        assert hosts.blocked() == 0
