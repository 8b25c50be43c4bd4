import shlex

import pytest

import by_hand
import hosted
import namespaces


class Cluster:
    def __init__(self, hosts, job):
        self.hosts, self.job = hosts, job

    def start(self, layout, function, /, variables=None, **arguments):
        """A job of its own, on the same disks as the last."""
        self.job.port = namespaces.unused_port()
        where = [
            host for host, ranks in zip(self.hosts, layout, strict=False) for _ in range(ranks)
        ]
        variables = {"GLOO_SOCKET_IFNAME": namespaces.INTERFACE, **(variables or {})}
        return self.job.ranks(hosted.source(function, **arguments), where, **variables)

    def run(self, layout, function, /, **arguments):
        ranks = self.start(layout, function, **arguments)
        failures = [rank.err for rank in ranks if rank.wait()]
        assert not failures, "\n".join(sorted(failures, key=lambda text: "is lost" in text)[:2])
        return ranks


@pytest.fixture(scope="package")
def hosts():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.cluster(3) as hosts:
        hosts.keep_packet_order()
        yield hosts


@pytest.fixture
def cluster(hosts, tmp_path):
    own = shlex.quote(str(tmp_path / "own"))
    (tmp_path / "own").mkdir()
    for host in hosts:
        host.shell(f"mount -t tmpfs tmpfs {own}")
    with by_hand.Job(tmp_path, hosted.PRELOAD) as job:
        yield Cluster(hosts, job)
    for host in hosts:
        host.shell(f"umount -l {own}")
