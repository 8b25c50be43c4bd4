"""ULFM takes a cut for a death too, so the same rule decides there which part goes on."""

import sys

import pytest

from support import jobs

pytestmark = pytest.mark.long

TRAIN = """
import os, signal, sys, time, torch, horosign as hs
hs.init()
first = hs.rank()

@hs.elastic.run
def train(state):
    for step in range(50):
        hs.barrier()
        if step == 5 and first == 0:
            time.sleep(0.2)
            exec(sys.argv[1])
    time.sleep(2.5)  # Or the launcher would take an exit for a failure at the very end.

train(hs.elastic.TorchState())
hs.shutdown()
hs.init()
print("ended among", hs.allgather_object(first))
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    ("fault", "slots", "survivors"),
    [("raise KeyError", 1, [1]), ("sys.exit(3)", 1, [1]), (KILL, 2, [1, 2, 3]), (KILL, 1, None)],
)
def test_half_goes_on_without_rank_0_only_if_its_death_is_certain(fault, slots, survivors):
    with jobs.cluster(2) as hosts:
        program = [sys.executable, "-c", TRAIN, fault]
        done = jobs.run(hosts.horosignrun(program, slots=slots, flags=["--min-np", 1]), timeout=90)
    if survivors:
        assert done.returncode == 0 and f"ended among {survivors}" in done.stdout, done.stderr
    else:
        assert (
            done.returncode
            and "cannot tell whether they died or the network was cut" in done.stderr
        )
