"""Under the real torchrun, across two hosts. long_checks.py has more of the kind."""

import re
import sys

import pytest

from job.long_checks import LANGUAGE_MODEL, ending
from support import jobs

ROUND_TRIP_SECONDS = 0.05
TIME_A_CONNECTION = """
import socket, sys, time
began = time.monotonic()
socket.socket().connect_ex((sys.argv[1], 9))
print(time.monotonic() - began)
"""


def test_the_language_model_learns_across_a_slow_link_with_latency(tmp_path):
    flags = "--steps 40 --batch-size 4 --optimizer muon --local-steps 4 --outer-lr 0.8"
    program = jobs.ROOT / "examples/language_model.py", *flags.split(), "--outer-momentum", 0.6
    with jobs.cluster(2, rate="20mbit", round_trip=ROUND_TRIP_SECONDS) as hosts:
        timing = hosts[0].command([sys.executable, "-c", TIME_A_CONNECTION, hosts[1].address])
        assert float(jobs.run(timing).stdout) >= ROUND_TRIP_SECONDS
        variables = {"HOROSIGN_SECRET": "open sesame", "PYTHONPATH": str(jobs.PRELOAD)}
        output = jobs.torchrun(hosts, tmp_path, *program, **variables)
        on_the_link = hosts[1].tx_bytes()
    last_line = r"loss ([\d.]+) nats per byte; 2 replicas bit-identical; rank 0 sent ([\d.]+) MB"
    found = re.search(rf"{last_line}, fp32 allreduce sends ([\d.]+) MB", output)
    assert found, output
    loss, sent, fp32 = map(float, found.groups())
    assert loss < 3.2  # Guessing gives 5.5.
    # The link has carried the second host's share, which is a small part of what fp32 needs.
    assert 0.9 * sent < on_the_link / 1e6 < fp32 / 40, (on_the_link, output)


@pytest.mark.parametrize(("ranks_each", "steps"), [(1, 5), (2, 100)])
def test_the_language_model_ends_with_the_bits_of_horosignrun(hosts, tmp_path, ranks_each, steps):
    program, size = [LANGUAGE_MODEL, "--steps", steps], 2 * ranks_each
    arguments = "--nproc-per-node", ranks_each, *program
    ours = jobs.torchrun(hosts, tmp_path, *arguments, HOROSIGN_SECRET="sesame")
    command = ["horosignrun", "-np", size, *jobs.with_torch(), *program]
    done = jobs.run(command, env={"OMP_NUM_THREADS": "1"}, timeout=600)
    _, digest, has_mpi = ending(done.stdout + done.stderr)
    assert (ending(ours), has_mpi) == ([str(size), digest, "False"], "True")
