"""Jobs as users start them, on HOROSIGN_TEST_DEVICE. Each is a step of `make gpu-check`.

Their hosts are torchruns on loopback, which horosign tells apart by their `--node-rank`. So they
need no network namespaces. Each has a folder of its own for a disk.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from gpu.check import AS_HOSTS, JOB_SECONDS
from horosignrun._system import signal_when_parent_dies
from support import jobs
from support.hosted import DEVICE
from support.namespaces import unused_port

pytestmark = pytest.mark.long

GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 0
RANKS = "-m", "gpu.ranks"
MUON_UNDER_LOCAL = "--optimizer muon --local-steps 16 --outer-lr 0.8 --outer-momentum 0.6"


def layouts(*layouts):
    return pytest.mark.parametrize("layout", layouts, ids=lambda own: "+".join(map(str, own)))


def python(ranks):
    return [*AS_HOSTS * (ranks > GPUS), sys.executable]


def run_side_by_side(folder, hosts):
    """Run each host's command, with its variables, to a successful end. Returns all output."""
    log, processes = folder / "output", []
    deadline = time.monotonic() + JOB_SECONDS
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(log.read_text(errors="replace")))
        output = stack.enter_context(log.open("a"))
        for number, (command, variables) in enumerate(hosts):
            (disk := folder / f"host{number}").mkdir()
            (disk / "own").mkdir()
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=disk,
                env=jobs.environment(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", **variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
            )
            stack.callback(jobs.stop, process)
            processes.append(process)
        while None in (statuses := [p.poll() for p in processes]) and not any(statuses):
            assert time.monotonic() < deadline, f"the job still ran after {JOB_SECONDS} s"
            time.sleep(0.1)
    text = log.read_text(errors="replace")
    errors = re.findall(r"^(?:\[rank\d+\]: |horosign: fatal: ).*(?:Error|fatal).*", text, re.M)
    assert not any(statuses), errors[0] if errors else f"the hosts ended with {statuses}"
    return text


def torchrun(folder, layout, *program, **variables):
    """`layout` is the number of ranks on each host. Each has its own GPUs if there are enough."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", len(layout)]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", unused_port(), "--no-python"]
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(GPUS)))
    hosts = []
    for number, ranks in enumerate(layout):
        own = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **variables}
        own["PYTHONPATH"] = str(jobs.ROOT / "tests")
        if sum(layout) <= GPUS:
            own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[sum(layout[:number]) :][:ranks])
        place = "--node-rank", number, "--nproc-per-node", ranks
        hosts.append(([*launcher, *place, *python(sum(layout)), *program], own))
    return run_side_by_side(folder, hosts)


def held_out_loss(output, ending):
    found = re.search(rf"held-out loss ([\d.]+) nats per byte; {re.escape(ending)}", output)
    assert found, "the example did not print its last line"
    return float(found[1])


@pytest.mark.parametrize("launch", ["mpi", "one-host", "two-hosts"])
def test_the_language_model_learns(tmp_path, launch):
    program = [jobs.ROOT / "examples/language_model.py", "--device", DEVICE, "--steps", 200]
    if launch == "mpi":
        command = [sys.executable, "-m", "horosignrun", "-np", 2, *python(2), *program]
        output = run_side_by_side(tmp_path, [(command, {})])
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
