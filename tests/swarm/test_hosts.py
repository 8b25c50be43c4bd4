"""Sites on hosts that accept no connection, and a real S3 server on another."""

import contextlib
import os
import random
import shlex
import signal
import time

import pytest

from support import forks, jobs, minio, namespaces
from swarm import sites

pytestmark = pytest.mark.skipif(
    minio.PROGRAM is None or not os.path.exists(namespaces.NFT), reason=f"{minio.MISSING}, and nft"
)


@contextlib.contextmanager
def network(folder, count, **links):
    """The server, whose disk is small, its host, and the sites' hosts."""
    with jobs.cluster(count + 1, **links) as hosts:
        (disk := folder / "disk").mkdir()
        hosts[0].shell(f"mount -t tmpfs -o size=400m tmpfs {shlex.quote(str(disk))}")
        for host in hosts[1:]:
            sites.accept_nothing(host)
        with minio.Server(disk, hosts[0]) as server:
            server.variables["HOROSIGN_SECRET"] = "open sesame"
            yield server, hosts[0], hosts[1:]


def test_four_unequal_hosts_with_latency_end_with_the_same_bits(job):
    with network(job.folder, 4, rate="20mbit", round_trip=0.05) as (server, _, hosts):
        url, pauses = f"{server.url}/run", {"a": 0.04, "b": 0.04, "c": 0.08, "d": 0.16}
        started = [
            job.site(
                sites.mark, url, name, 2400, pause, company=4, host=host, variables=server.variables
            )
            for (name, pause), host in zip(pauses.items(), hosts, strict=True)
        ]
        for site in started:
            site.succeeds()
            assert "Warning" not in site.err
        where = {"host": hosts[0], "variables": server.variables}
        assert job.final_weights(url, pauses, **where)["marks"][:, 0].min() > 0
        print(job.command("status", url, **where).succeeds())
    assert job.uses() == dict.fromkeys(range(2400), 1)
    job.assert_one_history()


class Soak:
    """One run on three hosts, and what can go wrong with it."""

    def __init__(self, job, server, store_host, hosts, url, samples, chance):
        self.job, self.server, self.store_host, self.hosts = job, server, store_host, hosts
        self.url, self.samples, self.chance = url, samples, chance
        self.variables = server.variables | {"HOROSIGN_SWARM_PATIENCE_SECONDS": 2}
        self.sites = [self.start(number) for number in range(len(hosts))]

    def start(self, number):
        arguments = self.url, f"s{number}", self.samples, 0.02 * (1 + number)
        return self.job.site(
            sites.mark, *arguments, host=self.hosts[number], variables=self.variables
        )

    def pause(self):
        """Now and then for longer than the run's patience."""
        time.sleep(self.chance.choice([0.05, 0.3, 0.6, 1.0, 3.0]))

    def kill(self, number):
        self.sites[number].signal(signal.SIGKILL)
        assert self.sites[number].wait() in (0, -signal.SIGKILL), self.sites[number].err
        self.sites[number] = self.start(number)

    def kill_all(self, _):
        for site in self.sites:
            site.signal(signal.SIGKILL)
        for number in range(len(self.sites)):
            self.kill(number)

    def freeze(self, number):
        self.sites[number].signal(signal.SIGSTOP)
        self.pause()
        self.sites[number].signal(signal.SIGCONT)

    def _block(self, number, action):
        rule = f"type filter hook output priority 0; oifname != lo meta l4proto tcp {action};"
        self.hosts[number].shell(
            f"{namespaces.NFT} 'table inet fault {{ chain out {{ {rule} }}; }}'"
        )
        self.pause()
        self.hosts[number].shell(f"{namespaces.NFT} delete table inet fault")

    def cut(self, number):
        self._block(number, "drop")

    def reset(self, number):
        self._block(number, "reject with tcp reset")

    def restart_store(self, _):
        self.server.kill()
        self.server.start()

    def fill_store(self, _):
        filler = shlex.quote(str(self.job.folder / "disk/filler"))
        self.store_host.shell(f"cat /dev/zero > {filler} 2>/dev/null || true")
        self.pause()
        self.store_host.shell(f"rm {filler}")

    FAULTS = kill, kill_all, freeze, cut, reset, restart_store, fill_store

    def finish(self):
        for site in self.sites:
            site.succeeds()
        where = {"host": self.hosts[0], "variables": self.variables}
        names = [f"s{number}" for number in range(len(self.sites))]
        marks = self.job.final_weights(self.url, names, **where)["marks"]
        assert marks[:, 0].min() > 0  # Every sample has reached the shared weights.
        self.job.assert_one_history()


def soak(folder, seed, faults, samples):
    """As many runs as it takes for that many faults, with each kind in every seven."""
    chance, plan = random.Random(seed), []
    while len(plan) < faults:
        plan += chance.sample(Soak.FAULTS, len(Soak.FAULTS))
    with network(folder, 3) as (server, store_host, hosts), sites.Sites(folder) as job:
        while plan:
            url = f"{server.url}/run{len(plan)}"
            run = Soak(job, server, store_host, hosts, url, samples, chance)
            forks.until(job.progress)
            while plan and job.progress() < 0.97:
                plan.pop()(run, chance.randrange(len(hosts)))
                time.sleep(chance.uniform(0, 1.5))
            run.finish()
            print(f"{len(plan)} faults to go; {job.uses().total() / samples:.2f} uses a sample")
            for path in [*folder.glob("*.log"), *folder.glob("progress.*")]:
                path.unlink()


def test_each_kind_of_fault_loses_no_sample_and_parts_no_weights(tmp_path):
    soak(tmp_path, seed=0, faults=7, samples=2000)


@pytest.mark.long
def test_a_soak_of_two_hundred_faults(tmp_path):
    soak(tmp_path, int(os.environ.get("SEED", 1)), faults=200, samples=6000)
