"""Ranks find each other through torch's store, or say why they cannot."""

import json
import signal
import socket

import pytest
import torch

from support.forks import WAIT, until

LOOPBACK = "0100007F"  # As /proc/net/tcp writes 127.0.0.1.
SUM = "hs.init(); print(hs.allreduce(torch.tensor(hs.rank() + 1), op=hs.Sum).item())"
PLACE = f"""
hs.init()
print("up")
{WAIT}
places = hs.allgather_object([hs.local_rank(), hs.local_size(), hs.cross_rank()])
print(json.dumps(places))
"""
# As torchrun's agent does.
STORE = """
store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["PORT"]), is_master=True)
print("up")
time.sleep(600)
"""
AGENT = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": 0}
NO_MPI = "assert 'mpi4py' not in sys.modules and 'libmpi' not in open('/proc/self/maps').read()"


def places(job, ranks):
    """Where the ranks of `PLACE` listen, and what they take their places for."""
    for rank in ranks:
        rank.says("up")
    listening = [rank.listens_at() for rank in ranks]
    job.release()
    (answer,) = {rank.succeeds().splitlines()[-1] for rank in ranks}
    return listening, json.loads(answer)


def test_plain_python_is_a_world_of_one_with_no_library_and_no_port(job):
    alone = job.start(f"""
hs.init(comm=[0])
assert hs.mpi_threads_supported() and hs.majority_vote(torch.tensor([-2.0])).item() == -1
{NO_MPI}
assert "zmq" not in sys.modules
print("up")
{WAIT}
hs.shutdown()
from mpi4py import MPI
hs.init(comm=MPI.COMM_WORLD, process_sets=[hs.ProcessSet(MPI.COMM_SELF)])
print(hs.size(), hs.mpi_threads_supported())
""")
    alone.says("up")
    assert alone.listens_at() == []
    job.release()
    assert alone.succeeds() == "up\n1 True\n"


def test_one_host_listens_on_loopback_alone_and_never_loads_mpi(job):
    checks = f"assert not hs.mpi_enabled() and not hs.mpi_threads_supported()\n{NO_MPI}"
    variables = {"HOROSIGN_COMM_INFO": 1, "HOROSIGN_TIMELINE": "trace.json"}
    ranks = job.ranks(PLACE + checks, 2, MASTER_ADDR="localhost", **variables)
    listening, found = places(job, ranks)
    assert [[address for address, _ in each] for each in listening] == [[LOOPBACK] * 2, [LOOPBACK]]
    assert found == [[0, 2, 0], [1, 2, 0]]
    assert ranks[0].err.startswith("horosign: this rank's communication") and ranks[1].err == ""
    assert json.loads((job.folder / "trace.json").read_text())


def test_hosts_may_share_a_name_and_differ_in_ranks(job, hosts):
    hosts[1].shell("hostname host0")
    # On its own host the master's name often stands for loopback.
    (job.folder / "names").write_text("127.0.0.1 localhost\n127.0.1.1 host0\n")
    hosts[0].shell(f"mount --bind '{job.folder}/names' /etc/hosts")
    ranks = job.ranks(PLACE, [hosts[0], hosts[1], hosts[1]], HOROSIGN_PORTS="7000-7001")
    listening, found = places(job, ranks)
    assert ("01004D0A", 7000) in listening[0]
    assert sorted(listening[1] + listening[2]) == [("02004D0A", 7000), ("02004D0A", 7001)]
    assert found == [[0, 1, 0], [0, 2, 1], [1, 2, 0]]


def test_ipv6_works_with_no_ipv4(job, hosts):
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip address flush dev eth0; ip address add fd77::{number}/64 dev eth0 nodad")
    first = job.rank(SUM, 0, 2, hosts[0], MASTER_ADDR="fd77::1")
    second = job.rank(SUM, 1, 2, hosts[1], MASTER_ADDR="[fd77::1]", HOROSIGN_INTERFACE="eth0")
    assert first.succeeds() == second.succeeds() == "3\n"


@pytest.mark.parametrize("order", ["hs.init(); {}", "{}; hs.init()"])
@pytest.mark.parametrize("is_agents", [False, True])
def test_torch_distributed_may_start_before_or_after(job, order, is_agents):
    if is_agents:
        job.start(STORE, PORT=job.port).says("up")
    source = f"""
        {order.format("torch.distributed.init_process_group('gloo')")}
        total = hs.allreduce(torch.ones(1), op=hs.Sum)
        torch.distributed.all_reduce(total)
        torch.distributed.destroy_process_group()
        hs.shutdown()
        hs.init()
        print(hs.allreduce(total, op=hs.Sum).item())
    """
    ranks = job.ranks(source, 2, GLOO_SOCKET_IFNAME="lo", **AGENT if is_agents else {})
    assert [rank.succeeds() for rank in ranks] == ["8.0\n"] * 2


def test_a_process_group_is_enough_without_any_variable(job):
    source = """
        place = dict(rank=int(os.environ["NUMBER"]), world_size=2)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", **place)
    """
    ranks = [job.start(f"{source}    {SUM}", NUMBER=n, GLOO_SOCKET_IFNAME="lo") for n in (0, 1)]
    assert [rank.succeeds() for rank in ranks] == ["3\n"] * 2


def test_a_list_of_ranks_makes_a_job_of_those(job):
    source = """
        if os.environ["RANK"] != "1":
            hs.init(comm=list(torch.tensor([2, 0]).numpy()))
            print(hs.allgather_object(os.environ["RANK"]))
            hs.shutdown()
        hs.init()
        print(hs.size())
    """
    outputs = [rank.succeeds() for rank in job.ranks(source, 3)]
    assert outputs == ["['2', '0']\n3\n", "3\n", "['2', '0']\n3\n"]


def test_what_earlier_attempts_left_in_the_store_misleads_nobody(job):
    job.start(STORE, PORT=job.port).says("up")
    assert [rank.succeeds() for rank in job.ranks(SUM, 2, **AGENT)] == ["3\n"] * 2
    # The others come first and find the old entries, and the hosts' counts of restarts differ.
    later = [job.rank(f"print('up'); {SUM}", rank, 3, **AGENT) for rank in (1, 2)]
    later[1].says("up")
    first = job.rank(SUM, 0, 3, **AGENT | {"TORCHELASTIC_RESTART_COUNT": 1})
    assert [rank.succeeds()[-2:] for rank in (first, *later)] == ["6\n"] * 3


@pytest.mark.skipif(
    not hasattr(torch.distributed.Store, "list_keys"),
    reason="this torch cannot list a store's keys",
)
def test_the_store_is_never_unpickled_and_never_holds_the_secret(job):
    source = f"""
import pickle
class Planted:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)
store = torch.distributed.TCPStore("127.0.0.1", {job.port}, is_master=True)
store.set("horosign//all/hosts", pickle.dumps(Planted()))
store.set("horosign//all/ports", "[" * 100_000)
print("up")
{WAIT}
print(store.multi_get(store.list_keys()))
"""
    store = job.start(source)
    store.says("up")
    second = job.rank(f"print('up'); {SUM}", 1, 2, HOROSIGN_SECRET="open sesame", **AGENT)
    second.says("up")
    first = job.rank(SUM, 0, 2, HOROSIGN_SECRET="open sesame", **AGENT)
    assert (first.succeeds(), second.succeeds()) == ("3\n", "up\n3\n")
    job.release()
    assert "127.0.0.1" in store.succeeds() and "sesame" not in store.out
    assert not (job.folder / "unpickled").exists()


def test_32_ranks_vote_exactly(job):
    source = """
        hs.init()
        torch.manual_seed(0)
        values = torch.randn(32, 10_001)
        for exchange in ("allgather", "sharded"):
            verdict = hs.majority_vote(values[hs.rank()], exchange=exchange)
            assert torch.equal(verdict, values.sign().sum(0).sign())
        print(hs.size())
    """
    assert [rank.succeeds() for rank in job.ranks(source, 32)] == ["32\n"] * 32


@pytest.mark.parametrize(
    ("variables", "error"),
    [
        ({"MASTER_ADDR": None}, "2 ranks were started, but without MASTER_ADDR they cannot"),
        ({"RANK": None}, "without RANK they cannot find each other"),
        ({"RANK": 2}, "RANK is '2'; set it to a number from 0 to 1"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http'; set it to a number"),
        ({"HOROSIGN_SECRET": " "}, "HOROSIGN_SECRET is empty"),
        ({"HOROSIGN_SECRET": "sesame", "HOROSIGN_TRANSPORT": "mpi"}, "MPI, which encrypts nothing"),
    ],
)
def test_a_start_that_cannot_work_is_refused(job, variables, error):
    rank = job.rank("hs.init()", 0, 2, **variables)
    assert error in rank.fails() and "sesame" not in rank.err


def test_a_port_that_is_taken_is_named(job):
    with socket.create_server(("127.0.0.1", job.port)):
        assert (
            f"cannot serve the job's store at 127.0.0.1:{job.port}" in job.rank(SUM, 0, 2).fails()
        )


def test_a_rank_that_cannot_listen_tells_the_others_why(job):
    ranks = [job.rank(SUM, 0, 2), job.rank(SUM, 1, 2, HOROSIGN_INTERFACE="nonesuch")]
    for rank in ranks:
        assert f"rank 1 on {socket.gethostname()} cannot listen: HOROSIGN_INTERF" in rank.fails()


def test_ranks_that_count_differently_say_so(job):
    job.rank(SUM, 0, 2)
    assert "one of 3 ranks, but rank 0 as one of 2" in job.rank(SUM, 1, 3).fails()


def test_a_rank_that_never_comes_is_named_by_the_others(job):
    second = job.rank(SUM, 1, 3)
    first = job.rank(SUM, 0, 3, HOROSIGN_TIMEOUT_SECONDS=3)
    assert f"rank 2 did not connect to the store that rank 0 serves at 127.0.0.1:{job.port}" in (
        first.fails()
    )
    assert "while it was waiting for rank 2" in second.fails()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_store_that_is_absent_or_frozen_is_named_with_its_address(job, is_frozen):
    if is_frozen:
        first = job.rank(SUM, 0, 2)
        until(first.listens_at)
        first.signal(signal.SIGSTOP)
    error = job.rank(SUM, 1, 2, HOROSIGN_TIMEOUT_SECONDS=0.5).fails()
    assert f"could not reach the store that rank 0 serves at 127.0.0.1:{job.port}" in error
    assert ("does not answer" if is_frozen else "refused") in error


def test_a_rank_that_cannot_be_reached_is_named_with_the_address_tried(job, hosts):
    variables = {"HOROSIGN_TIMEOUT_SECONDS": 4, "HOROSIGN_PORTS": "7000-7001"}
    ranks = [job.rank(SUM, rank, 3, hosts[0], **variables) for rank in (0, 1)]
    job.rank(SUM, 2, 3, hosts[1], HOROSIGN_ADDRESS="10.77.0.9", **variables)
    for rank in ranks:
        assert "rank 2" in rank.fails() and "10.77.0.9:7000" in rank.fails()


def test_an_error_is_shown_though_torch_distributed_has_started_after_init(job):
    source = "hs.init(); torch.distributed.init_process_group('gloo'); hs.barrier(); {}['lost']"
    for rank in job.ranks(source, 2, GLOO_SOCKET_IFNAME="lo"):
        assert "KeyError: 'lost'" in rank.fails() and "Traceback" in rank.err
