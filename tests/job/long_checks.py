"""What takes minutes under the real torchrun. `make check-torchrun` runs it, from the wheel."""

import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from support import jobs
from support.forks import until
from support.jobs import PYTHON

LIMIT_SECONDS = 600
LANGUAGE_MODEL = jobs.ROOT / "tests/job/language_model_digest.py"
KILLS = 4
# It saves every tenth step, and does not end before it is released.
RESUMING = """
import contextlib, hashlib, os, pathlib, time, torch, horosign as hs

hs.init()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 32))
optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW(model.parameters(), lr=1e-3))
torch.manual_seed(hs.rank())
first = 0
with contextlib.suppress(FileNotFoundError):
    first = hs.load_checkpoint("run.pt", model, optimizer)["step"]
if hs.rank() == 0:
    print(f"resumed at {first} with {hs.size()}", flush=True)
for step in range(first, 400):
    x = torch.randn(16, 32)
    optimizer.zero_grad()
    (model(x) - x.roll(1, 1).sin()).square().mean().backward()
    optimizer.step()
    if step % 10 == 9:
        hs.save_checkpoint("run.pt", model, optimizer, step=step + 1)
    if step == first + 10:
        pathlib.Path(f"{os.getpid()}.pid").touch()
    if not os.path.exists("go"):
        time.sleep(0.02 if step < 390 else 600)
weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
(digest,) = set(hs.allgather_object(hashlib.sha256(weights).hexdigest()))
if hs.rank() == 0:
    print("ended:", hs.size(), digest, "-", flush=True)
"""
SHRINKING = """
import os, signal, torch, horosign as hs

@hs.elastic.run
def train(state):
    while hs.size() > 3:
        hs.barrier()
        if os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()
    return hs.allgather(torch.tensor([float(os.environ["RANK"])])).tolist()

hs.init()
left = train(hs.elastic.TorchState())
if hs.rank() == 0:
    print("ended:", hs.size(), left[0], left[-1], flush=True)
"""


def ending(output):
    assert "ended: " in output, output
    return output.rpartition("ended: ")[2].split()[:3]


def agent(host, folder, *arguments, **variables):
    command, log = host.command([*jobs.TORCHRUN, *arguments]), folder / f"{host.name}.log"
    return jobs.started(command, log, env={"OMP_NUM_THREADS": "1", **variables}, cwd=folder)


def training(folder, count):
    """The processes of the attempt that next gets to train."""
    until(lambda: len(list(folder.glob("*.pid"))) >= count, (folder / "host0.log").read_text)
    paths = list(folder.glob("*.pid"))
    for path in paths:
        path.unlink()
    return [int(path.stem) for path in paths]


def test_the_report_does_not_fail_for_lack_of_mpi(tmp_path):
    done = jobs.run([PYTHON, "-m", "horosign"], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert done.returncode == 0 and done.stdout.endswith("with: python, torchrun\n"), done.stdout


def test_the_language_model_trains_under_plain_python(tmp_path):
    program = [LANGUAGE_MODEL, "--steps", 100]
    options = {"cwd": tmp_path, "env": {"OMP_NUM_THREADS": "1"}, "timeout": LIMIT_SECONDS}
    plain = jobs.run([PYTHON, *program], **options)
    launched = jobs.run(["horosignrun", "-np", 1, "python", *program], **options)
    assert ending(plain.stdout) == ["1", ending(launched.stdout)[1], "False"]


def test_kills_at_random_leave_the_bits_of_a_job_that_was_never_stopped(hosts, tmp_path):
    calm, troubled = tmp_path / "calm", tmp_path / "troubled"
    for folder in (calm, troubled):
        folder.mkdir()
        (folder / "train.py").write_text(RESUMING)
        (folder / "host0.log").touch()
    (calm / "go").touch()
    arguments = ["--nproc-per-node", 2, "--max-restarts", KILLS, "train.py"]
    wanted = ending(jobs.torchrun(hosts, calm, *arguments))
    with ThreadPoolExecutor() as pool:
        output = pool.submit(jobs.torchrun, hosts, troubled, *arguments)
        try:
            for _ in range(KILLS):
                victim = random.choice(training(troubled, 4))
                time.sleep(random.uniform(0, 1))
                os.kill(victim, signal.SIGKILL)
        finally:
            (troubled / "go").touch()
    starts = [int(step) for step in re.findall(r"resumed at (\d+)", output.result())]
    print("resumed at", starts)
    assert len(set(starts)) == KILLS + 1 and starts == sorted(starts)
    assert ending(output.result()) == wanted


def test_a_job_that_comes_back_with_one_host_more_trains_on(hosts, tmp_path):
    (tmp_path / "train.py").write_text(RESUMING)
    arguments = ["--nnodes", "1:2", "--nproc-per-node", 2, "--max-restarts", 1]
    arguments += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "host0:29400", "--rdzv-id", "job"]
    arguments += ["--rdzv-conf", "last_call_timeout=1", "train.py"]
    # With a shared store, torchrun 2.13 never tells a host that joins later where that store is.
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with agent(hosts[0], tmp_path, *arguments, **unshared) as first:
        training(tmp_path, 2)
        with agent(hosts[1], tmp_path, *arguments, **unshared) as second:
            until(lambda: "with 4" in (tmp_path / "host0.log").read_text())
            (tmp_path / "go").touch()
            statuses = [first.wait(LIMIT_SECONDS), second.wait(LIMIT_SECONDS)]
    output = (tmp_path / "host0.log").read_text()
    assert statuses == [0, 0] and ending(output)[0] == "4", output
    assert re.search(r"(?s)resumed at 0 with 2.*resumed at [1-9]\d+ with 4", output)


def test_one_host_goes_on_when_torchrun_has_ended_the_other_and_the_store(hosts, tmp_path):
    (tmp_path / "train.py").write_text(SHRINKING)
    place = ["--nnodes", 2, "--master-addr", "host0", "--node-rank"]
    # The second host has a majority, as torchrun may end the witness of the kill before it speaks.
    small, large = ([*place, node, "--nproc-per-node", 2 + node, "train.py"] for node in (0, 1))
    with (
        agent(hosts[0], tmp_path, *small, HOROSIGN_MIN_NP="3") as first,
        agent(hosts[1], tmp_path, *large, HOROSIGN_MIN_NP="3") as second,
    ):
        statuses = [first.wait(LIMIT_SECONDS), second.wait(LIMIT_SECONDS)]
    output = (tmp_path / "host1.log").read_text()
    assert statuses == [1, 0] and ending(output) == ["3", "2.0", "4.0"], output
