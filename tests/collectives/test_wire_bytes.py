"""Between hosts, the kernel's byte counters agree with `comm_stats()` and with the cost table."""

import json

import pytest

from support import forks, jobs, namespaces
from support.jobs import run, with_torch

ELEMENTS = 12_000_000

SCRIPT = f"""
import json, os, pathlib, torch, horosign as hs

def counts():
    hs.barrier()
    counter = pathlib.Path("/sys/class/net/{namespaces.INTERFACE}/statistics/tx_bytes")
    now = int(counter.read_text()), hs.comm_stats().bytes_sent
    hs.barrier()
    return now

hs.init()
sets = {{2: hs.add_process_set([0, 1]), 3: hs.global_process_set}}
tensor, spent = torch.ones({ELEMENTS}), {{}}
hs.allgather(tensor[:100_000])  # Opens every connection.
for size, exchange, abstain, _ in json.loads(os.environ["COSTS"]):
    before, within = counts(), dict(process_set=sets[size])
    if sets[size].included() and exchange == "fp32":
        hs.allreduce_(tensor, **within)
    elif sets[size].included():
        hs.majority_vote_(tensor, exchange=exchange, abstain=abstain, **within)
    spent[str((size, exchange, abstain))] = [b - a for a, b in zip(before, counts())]
pathlib.Path(str(hs.rank())).write_text(json.dumps(spent))
"""

# Ranks, exchange, abstain, and the bits that a rank sends for an element.
COSTS = [
    (2, "allgather", False, 1),
    (2, "sharded", False, 3 * (2 - 1) / 2),
    (3, "allgather", False, 3 - 1),
    (3, "sharded", False, 2 * (3 - 1) / 3),
    (3, "allgather", True, 2 * (3 - 1)),
    (3, "sharded", True, 4 * (3 - 1) / 3),
    (3, "fp32", False, 64 * (3 - 1) / 3),
]


@pytest.fixture(scope="module", params=["mpi", "zmq", "zmq with a secret"])
def spent_by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    with jobs.cluster(3) as hosts, forks.Job(folder) as job:
        hosts.keep_packet_order()
        if request.param == "mpi":
            command = ["env", f"COSTS={json.dumps(COSTS)}", *with_torch(), "-c", SCRIPT]
            done = run(hosts.horosignrun(command, flags=["--comm-info"]), cwd=folder)
            assert done.returncode == 0, done.stderr
            assert done.stderr.count("this rank's communication") == 1
        else:
            secret = "open sesame" if "secret" in request.param else None
            for rank in job.ranks(SCRIPT, hosts, COSTS=json.dumps(COSTS), HOROSIGN_SECRET=secret):
                rank.succeeds()
    return [json.loads((folder / str(rank)).read_text()) for rank in range(3)]


@pytest.mark.parametrize(("size", "exchange", "abstain", "bits"), COSTS)
def test_the_kernel_counts_the_promised_bytes(size, exchange, abstain, bits, spent_by_rank):
    for spent in spent_by_rank[:size]:
        by_kernel, by_horosign = spent[str((size, exchange, abstain))]
        print(f"{by_kernel=} {by_horosign=} promised={bits * ELEMENTS / 8:.0f}")
        assert by_kernel == pytest.approx(by_horosign, rel=0.05)
        assert by_kernel == pytest.approx(bits * ELEMENTS / 8, rel=0.05)
        assert by_horosign == pytest.approx(bits * ELEMENTS / 8, rel=0.001)
