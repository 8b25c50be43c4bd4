"""A rank dies, freezes or is cut off in a running job. The others name it, or go on without it."""

import json
import re
import signal

import pytest

from support.forks import WAIT

LOOP = """
hs.init()
hs.barrier()
print("up")
while True:
    if hs.rank() == int(os.getenv("VICTIM", -1)) and os.path.exists("go"):
        exec(os.environ["FAULT"])
    assert hs.allreduce(torch.ones(100_000), op=hs.Sum).eq(hs.size()).all()
"""
# A port mapping, from port 7000 of its host to 29600 on loopback.
MAPPING = """
import threading
def carry(source, target):
    while data := source.recv(65536):
        target.sendall(data)
server = socket.create_server(("", 7000))
print("up")
while True:
    ends = server.accept()[0], socket.create_connection(("127.0.0.1", 29600))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=carry, args=pair).start()
"""
MAPPED = {"HOROSIGN_INTERFACE": "lo", "HOROSIGN_PORTS": 29600, "HOROSIGN_ADDRESS": "host1:7000"}
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def running(ranks):
    for rank in ranks:
        rank.says("up")
    return ranks


@pytest.mark.parametrize(
    ("fault", "victim", "status", "cause"),
    [
        (KILL, 0, -signal.SIGKILL, r"127\.0\.0\.1:\d+"),
        (KILL, 2, -signal.SIGKILL, r"127\.0\.0\.1:\d+"),
        ("raise KeyError('lr')", 1, 1, "KeyError: 'lr'"),
        ("sys.exit(3)", 2, 3, "status 3"),
        ("sys.exit(0)", 1, None, "has shut down"),
    ],
)
def test_every_rank_names_one_that_ends(job, fault, victim, status, cause):
    ranks = running(job.ranks(LOOP, 3, FAULT=fault, VICTIM=victim))
    job.release()
    ended = ranks.pop(victim).wait()
    assert status in (None, ended)
    for rank in ranks:
        assert re.search(f"fatal: .*?: .*rank {victim} .*{cause}", rank.fails())


@pytest.mark.parametrize("victim", [0, 2])
def test_every_rank_names_one_that_is_frozen(job, victim):
    ranks = running(job.ranks(LOOP, 3, HOROSIGN_TIMEOUT_SECONDS=3))
    ranks.pop(victim).signal(signal.SIGSTOP)
    for rank in ranks:
        assert re.search(f"RankLostError: .*rank {victim} .*does not answer", rank.fails())


def test_each_side_of_a_cut_link_names_the_other(job, hosts):
    ranks = running(job.ranks(LOOP, hosts, HOROSIGN_TIMEOUT_SECONDS=3))
    hosts[1].set_link(up=False)
    for other, rank in zip((1, 0), ranks, strict=True):
        assert re.search(f"RankLostError: rank {other} on host{other}", rank.fails())


def test_a_job_runs_through_a_port_mapping_and_fails_when_that_drops_it(job, hosts):
    mapping = job.start(MAPPING, hosts[1])
    mapping.says("up")
    ranks = running([job.rank(LOOP, 0, 2, hosts[0]), job.rank(LOOP, 1, 2, hosts[1], **MAPPED)])
    mapping.signal(signal.SIGKILL)
    assert re.search(r"RankLostError: .*rank 1 .*10\.77\.0\.2:7000", ranks[0].fails())
    assert re.search(r"RankLostError: .*rank 0", ranks[1].fails())


def test_a_death_that_the_script_swallows_still_fails_it(job):
    source = f"""
        hs.init()
        try:
            hs.barrier()  # Or the death might come while rank 0 is still in init().
            {KILL} if hs.rank() else hs.barrier()
        except hs.RankLostError:
            print("caught")
    """
    first, _ = job.ranks(source, 2)
    assert "rank 1" in first.fails() and first.out == "caught\n"


ELASTIC = f"""
from horosign._job import zeromq
first = int(os.environ["RANK"])
hs.init()
if first == int(os.getenv("DIES_REGROUPING", -1)):
    def tell_some(self, topic, value):
        if topic.endswith("deaths"):  # So that the others differ on what they have heard.
            self._mesh.send(self._members[1], topic, value)
            time.sleep(0.1)
            {KILL}
    zeromq.ZmqGroup._tell = tell_some
torch.manual_seed(first)
model = torch.nn.Linear(8, 8)
optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW(model.parameters(), lr=0.01))

@hs.elastic.run
def train(state):
    for state.step in range(state.step, 12):
        state.commit()
        if (first, state.step) == (0, 3):
            {KILL}
        if (first, state.step) == (3, 7):
            raise KeyError("lr")
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

train(hs.elastic.TorchState(model, optimizer, step=0))
hs.shutdown()
hs.init()
print(json.dumps([hs.allgather_object(first), model.weight.tolist()]))
"""


def test_elastic_run_goes_on_without_rank_0_and_its_store_and_two_more(job):
    ranks = job.ranks(ELASTIC, 5, HOROSIGN_MIN_NP=2, DIES_REGROUPING=2, HOROSIGN_SECRET="sesame")
    assert ranks[1].succeeds() == ranks[4].succeeds()
    assert json.loads(ranks[1].out)[0] == [1, 4]
    assert [rank.wait() for rank in ranks] == [-signal.SIGKILL, 0, -signal.SIGKILL, 1, 0]
    assert ranks[1].err.count("going on from the last commit") == 2


@pytest.mark.parametrize(("least", "error"), [(None, "HOROSIGN_MIN_NP"), (3, "2 rank(s) are left")])
def test_elastic_run_ends_without_leave_to_shrink(job, least, error):
    for rank in job.ranks(ELASTIC, 3, HOROSIGN_MIN_NP=least)[1:]:
        assert "rank 0" in rank.fails() and error in rank.fails()


def test_a_forked_child_neither_hides_a_death_nor_causes_one(job):
    source = f"""
hs.init()
if os.fork() == 0:
    sys.exit(0)
os.wait()
hs.barrier()
print("up")
if hs.rank() == 1:
    if os.fork():
        {KILL}
    {WAIT}
    os._exit(0)
hs.barrier()
"""
    first, _ = running(job.ranks(source, 2))
    try:
        assert "RankLostError: rank 1" in first.fails()
    finally:
        job.release()
