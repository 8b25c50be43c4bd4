"""Which transport and address, when to warn, and whom to drop. Nothing here sends a packet."""

import contextlib
import os
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from horosign import HorosignError, _core
from horosign._job import addresses, links
from horosign._job.choice import transport_for
from horosign._job.links import Presence
from horosign._job.quorum import Membership
from horosign._job.settings import read_settings
from horosign._job.zeromq import ZmqGroup

BY_HAND = "WORLD_SIZE=2 RANK=1"
TORCHRUN = f"{BY_HAND} LOCAL_RANK=1 TORCHELASTIC_RUN_ID=none"
MPIRUN = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 PMIX_RANK=1"
ONE_OF_MPI = "PMI_SIZE=1 PMI_RANK=0 MPI_LOCALNRANKS=1"
SRUN = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        pytest.param("", None, id="plain python"),
        pytest.param("WORLD_SIZE=1 RANK=0 TORCHELASTIC_RUN_ID=none", None, id="torchrun with one"),
        pytest.param(TORCHRUN, "zmq", id="torchrun"),
        pytest.param(BY_HAND, "zmq", id="by hand"),
        pytest.param("UP=1", "zmq", id="torch.distributed"),
        pytest.param(MPIRUN, "mpi", id="mpirun"),
        pytest.param("PALS_RANKID=3", "mpi", id="a launcher that gives no size"),
        pytest.param(f"{MPIRUN} {BY_HAND} LOCAL_RANK=1 UP=1", "mpi", id="mpirun's rank, copied"),
        pytest.param(f"{MPIRUN} {TORCHRUN}", "zmq", id="torchrun under mpirun"),
        pytest.param(f"{ONE_OF_MPI} {BY_HAND}", "mpi", id="mpirun in a pod"),
        pytest.param(f"{ONE_OF_MPI} {BY_HAND} LOCAL_RANK=1", "zmq", id="spawned under mpirun"),
        pytest.param(SRUN, "mpi", id="srun, which MPI may refuse"),
        pytest.param(f"{SRUN} {BY_HAND}", "zmq", id="srun without PMI"),
        pytest.param(f"{SRUN} PMIX_RANK=1 {BY_HAND}", "mpi", id="srun with PMI"),
        pytest.param(f"{SRUN} PMIX_RANK=1 {TORCHRUN}", "zmq", id="torchrun under srun"),
        pytest.param(f"{BY_HAND} HOROSIGNRUN_EXPORTED=1/2", None, id="a rank's child, without MPI"),
        pytest.param("MPI4PY=1", "mpi", id="a script that uses mpi4py"),
        pytest.param(f"{TORCHRUN} MPI4PY=1", "zmq", id="and under torchrun"),
        pytest.param(f"{TORCHRUN} WISH=mpi", "mpi", id="MPI by request"),
        pytest.param("WISH=mpi", "mpi", id="MPI for one"),
        pytest.param(f"{MPIRUN} WISH=zmq", "zmq", id="ZeroMQ by request"),
        pytest.param("WISH=zmq", None, id="ZeroMQ for one"),
    ],
)
def test_the_transport_follows_the_launcher(monkeypatch, variables, wanted):
    given = dict(word.split("=") for word in variables.split())
    monkeypatch.setattr(os, "environ", given)
    assert transport_for(given.get("WISH", "auto"), "UP" in given, "MPI4PY" in given) == wanted


@pytest.mark.parametrize(
    ("hosts", "is_public"),
    [
        ("11.0.0.1 12.0.0.1", True),
        ("10.0.0.1 11.0.0.1", True),
        ("2a00::1 2a00::2", True),
        ("::ffff:11.0.0.1 10.0.0.1", True),
        ("11.0.0.1 11.0.0.1", True),  # Two hosts behind one gateway.
        ("11.0.0.1", False),
        ("10.0.0.1 172.16.0.1 192.168.0.1 127.0.0.1", False),
        ("100.64.0.1 100.100.0.2", False),  # As a VPN hands them out.
        ("fd00::1 fd00::2 ::ffff:10.0.0.1", False),
    ],
)
def test_only_links_to_a_public_address_need_a_secret(hosts, is_public):
    assert bool(addresses.public_among(hosts.split())) is is_public


def test_hosts_that_share_a_name_get_numbers():
    first, second, third = (Presence("box", n, node, "") for n, node in ("a0", "b0", "b1"))
    everyone = [first, first, second, third, Presence("other", "c", "0", "")]
    assert links.host_names(everyone) == ["box#0", "box#0", "box#1", "box#2", "other"]


@pytest.mark.parametrize(
    ("text", "address", "port"),
    [
        ("gate.example", "gate.example", 0),
        ("10.0.0.1:7000", "10.0.0.1", 7000),
        ("fd00::1", "fd00::1", 0),
        ("[fd00::1]:7000", "fd00::1", 7000),
    ],
)
def test_an_address_may_name_the_mapped_port(text, address, port):
    settings = read_settings({"HOROSIGN_ADDRESS": text, "HOROSIGN_PORTS": "29600-29607"})
    assert (settings.address, settings.outer_port) == (address, port)
    assert settings.ports == (29600, 29607)


@pytest.mark.parametrize(
    "assignment",
    ["PORTS=9-8", "PORTS=0", "PORTS=1-65536", "ADDRESS=a:7000", "ADDRESS=a b", "TRANSPORT=gloo"],
)
def test_a_bad_setting_of_the_network_is_refused_by_name(assignment):
    name, text = f"HOROSIGN_{assignment}".split("=")
    with pytest.raises(ValueError, match=f"{name} is '{text}'; set it to"):
        read_settings({name: text})


def test_the_settings_do_not_hold_the_secret():
    assert read_settings({"HOROSIGN_SECRET": "open sesame"}) == read_settings({})


class MeshOfQueues:
    """In which the connection between ranks 0 and 1 has broken."""

    def __init__(self, own, queues):
        self._own, self._queues = own, queues

    def send(self, to, topic, value):
        self._queue(self._own, to, topic).put(value)

    def receive(self, sender, topic, timeout):
        if {sender, self._own} == {0, 1}:
            raise _core.LinkError(f"rank {sender} is lost")
        with contextlib.suppress(queue.Empty):
            return self._queue(sender, self._own, topic).get(timeout=timeout)

    def has_closed(self, rank):
        return False

    def _queue(self, *key):
        return self._queues.setdefault(key, queue.Queue())


@pytest.mark.parametrize("size", [3, 5])
def test_two_living_ranks_whose_connection_has_broken_are_both_dropped(size):
    queues = {}

    def kept_by(own):
        mesh, membership = MeshOfQueues(own, queues), Membership(list(range(size)))
        own_links = links.Links(mesh, None, ["here"] * size, True, membership)
        group = ZmqGroup(own_links, "init 1", range(size), own, 10)
        try:
            return group.regroup(drops_dead=True, is_broken=False)[1]
        except HorosignError as error:
            assert "go on without the two" in str(error)
            return None

    with ThreadPoolExecutor(size) as pool:
        kept = list(pool.map(kept_by, range(size)))
    assert kept == [None, None] + [list(range(2, size))] * (size - 2)
