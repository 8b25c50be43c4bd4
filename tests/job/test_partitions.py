"""When a job's network is cut, at most one part goes on. A certain death is not held against it."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from horosign._job import processes, quorum
from support import jobs

long = pytest.mark.long
TRAIN = """
first = int(os.environ["RANK"])
hs.init()

@hs.elastic.run
def train(state):
    print("among", hs.allgather_object(first))
    while not hs.allreduce(torch.tensor(int(os.path.exists("go"))), op=hs.Sum):
        if os.path.exists(f"raise{first}"):
            raise KeyError("lr")
        time.sleep(0.01)

try:
    train(hs.elastic.TorchState())
except hs.RankLostError:
    pass  # Starting over is no way round the rule.
hs.shutdown()
hs.init()
print("ended among", hs.allgather_object(first))
"""


@pytest.fixture(scope="module")
def five_hosts():
    with jobs.cluster(5) as hosts:
        yield hosts


class Network:
    def __init__(self, job, hosts):
        self.job, self.hosts, self.ranks = job, hosts, []

    def start(self, layout, **variables):
        """`layout` has each rank's host."""
        where = [self.hosts[host] for host in layout]
        self.ranks = self.job.ranks(TRAIN, where, HOROSIGN_MIN_NP=1, **variables)
        self.go_on(range(len(layout)))

    def cut(self, *parts, how="reject with tcp reset"):
        """Between these sets of hosts. The ranks are paused, so that all of it comes at once."""
        for rank in self.ranks:
            rank.signal(signal.SIGSTOP)
        for part in parts:
            others = [self.hosts[n].address for other in parts if other != part for n in other]
            rule = f"ip daddr {{ {', '.join(others)} }} tcp flags != rst {how}"
            for host in part:
                chain = f"chain out {{ type filter hook output priority 0; {rule}; }}"
                self.hosts[host].shell(f"nft 'table inet cut {{ {chain}; }}'")
        for rank in self.ranks:
            rank.signal(signal.SIGCONT)

    def go_on(self, numbers):
        for number in numbers:
            self.ranks[number].says(f"among {list(numbers)}")

    def stop(self, numbers, cause="cannot tell whether they died or the network was cut"):
        for number in numbers:
            assert cause in self.ranks[number].fails()

    def finish(self, numbers):
        self.go_on(numbers)
        self.job.release()
        for number in numbers:
            assert self.ranks[number].succeeds().endswith(f"ended among {numbers}\n")


@pytest.fixture
def network(job, five_hosts):
    yield Network(job, five_hosts)
    for host in five_hosts:
        host.shell("nft flush ruleset")


def test_no_two_parts_both_have_a_quorum_whatever_deaths_each_knows_of():
    # A rank is in the first part, in the second, or gone and known to be by neither, one or both.
    for fates in itertools.product(["A", "B", "", "a", "b", "ab"], repeat=5):
        verdicts = []
        for own in "AB":
            part = [rank for rank, fate in enumerate(fates) if fate == own]
            rivals = [rank for rank, fate in enumerate(fates) if own not in fate.upper()]
            verdicts.append(bool(part) and quorum.has_quorum(part, rivals))
        assert verdicts != [True, True], fates


def test_a_process_has_ended_before_its_parent_has_asked_after_it():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert not processes.has_ended(child.pid)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert processes.has_ended(child.pid)
    assert processes.has_ended(child.pid)


def test_of_two_halves_only_that_with_rank_0_goes_on(network):
    network.start([0, 0, 1, 1])
    network.cut([0], [1])
    network.stop([2, 3])
    network.finish([0, 1])


@long
def test_a_majority_goes_on_without_rank_0_and_is_the_measure_of_the_next_cut(network):
    network.start(range(5), HOROSIGN_SECRET="sesame")
    network.cut([0, 1], [2, 3, 4])
    network.stop([0, 1])
    network.go_on([2, 3, 4])
    network.cut([2], [3, 4])
    network.stop([2])
    network.go_on([3, 4])
    network.cut([3], [4])
    network.stop([4])
    network.finish([3])


@long
def test_no_part_of_three_goes_on_without_a_majority(network):
    network.start([0, 0, 1, 1, 2])
    network.cut([0], [1], [2])
    network.stop(range(5))


@long
def test_ranks_that_reach_both_ends_of_a_broken_link_go_on_without_them(network):
    network.start(range(3))
    network.cut([0], [1])
    network.stop([0, 1], "go on without the two")
    network.finish([2])


@long
def test_no_part_goes_on_behind_a_cut_that_is_silent(network):
    network.start([0, 0, 1, 1], HOROSIGN_TIMEOUT_SECONDS=4)
    network.cut([0], [1], how="drop")
    assert [rank.wait() for rank in network.ranks] == [1] * 4
    assert [rank.out.count("among") for rank in network.ranks] == [1] * 4


def test_a_minority_goes_on_after_deaths_that_are_certain(network):
    network.start([0, 1, 2, 2])
    (network.job.folder / "raise0").touch()  # It says goodbye.
    network.go_on([1, 2, 3])
    network.ranks[2].signal(signal.SIGKILL)
    network.go_on([1, 3])
    (network.job.folder / "raise1").touch()
    network.finish([3])


@long
def test_a_witness_on_the_host_vouches_for_its_deaths(network):
    network.start([0, 0, 0, 0, 1])
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for rank in network.ranks[:3]:
            rank.signal(number)
    network.finish([3, 4])


@long
def test_a_kill_that_nobody_has_witnessed_might_be_a_cut(network):
    network.start([0, 1])
    network.ranks[0].signal(signal.SIGKILL)
    network.stop([1])
