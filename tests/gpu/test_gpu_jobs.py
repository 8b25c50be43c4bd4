"""Jobs as users start them, on HOROSIGN_TEST_DEVICE. Each is a step of `make gpu-check`.

Their hosts are torchruns on loopback, which horosign tells apart by their `--node-rank`. So they
need no network namespaces. Each has a folder of its own for a disk.
"""

import os
import re
import sys

import pytest
import torch

from gpu.check import AS_HOSTS, JOB_SECONDS
from support import DEVICE, jobs
from support.namespaces import unused_port

pytestmark = pytest.mark.long

GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 0
RANKS = "-m", "gpu.ranks"
MUON_UNDER_LOCAL = "--optimizer muon --local-steps 16 --outer-lr 0.8 --outer-momentum 0.6"


def layouts(*layouts):
    return pytest.mark.parametrize("layout", layouts, ids=lambda own: "+".join(map(str, own)))


def python(ranks):
    return [*AS_HOSTS * (ranks > GPUS), sys.executable]


def run_hosts(folder, commands, **variables):
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(jobs.ROOT / "tests")}
    print(output := jobs.run_together(commands, folder, timeout=JOB_SECONDS, env=env | variables))
    return output


def torchrun(folder, layout, *program, **variables):
    """`layout` is the number of ranks on each host. Each has its own GPUs if there are enough."""
    launcher = [*jobs.TORCHRUN, "--nnodes", len(layout), "--no-python"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", unused_port()]
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(GPUS)))
    commands = []
    for number, ranks in enumerate(layout):
        (folder / f"host{number}/own").mkdir(parents=True)
        host = ["env", "-C", f"host{number}", "GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=lo"]
        if sum(layout) <= GPUS:
            host.append("CUDA_VISIBLE_DEVICES=" + ",".join(gpus[sum(layout[:number]) :][:ranks]))
        place = "--node-rank", number, "--nproc-per-node", ranks
        commands.append([*host, *launcher, *place, *python(sum(layout)), *program])
    return run_hosts(folder, commands, **variables)


def held_out_loss(output, ending):
    found = re.search(rf"held-out loss ([\d.]+) nats per byte; {re.escape(ending)}", output)
    assert found, "the example did not print its last line"
    return float(found[1])


@pytest.mark.parametrize("launch", ["mpi", "one-host", "two-hosts"])
def test_the_language_model_learns(tmp_path, launch):
    program = [jobs.ROOT / "examples/language_model.py", "--device", DEVICE, "--steps", 200]
    if launch == "mpi":
        command = [sys.executable, "-m", "horosignrun", "-np", 2, *python(2), *program]
        output = run_hosts(tmp_path, [command])
    elif launch == "one-host":
        output = torchrun(tmp_path, (2,), *program, "--optimizer", "signmuon")
    else:
        program += MUON_UNDER_LOCAL.split()
        output = torchrun(tmp_path, (1, 1), *program, HOROSIGN_SECRET="open sesame")
    assert held_out_loss(output, "2 replicas bit-identical") < 2.4


def test_the_sharded_example_learns(tmp_path):
    program = jobs.ROOT / "examples/sharded.py", "--device", DEVICE, "--steps", 30, "--bf16"
    output = torchrun(tmp_path, (2, 2), *program, "--checkpoint", "run")
    assert held_out_loss(output, "4 ranks on 2 host(s)") < 3.2
    assert len(list(tmp_path.glob("host?/run/*/host-?/*.distcp"))) == 4


@layouts((2, 2), (2,))
def test_hosts_vote(tmp_path, layout):
    torchrun(tmp_path, layout, *RANKS, "vote", *layout)


@layouts((2, 2), (1, 1))
def test_shards_train_as_whole_replicas(tmp_path, layout):
    torchrun(tmp_path, layout, *RANKS, "shard", *layout)


@layouts((1, 1), (2,))
def test_trainer_learns_and_resumes(tmp_path, layout):
    if 0 < GPUS < max(layout):
        pytest.skip("Accelerate needs a GPU for each rank of a host")
    torchrun(tmp_path, layout, *RANKS, "trainer", *layout)
