"""Jobs that go wrong: they end soon, leave nothing behind and name the cause."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import jobs

HOST = socket.gethostname()

# Every rank starts a daemon, notes both ids, and waits for ever unless `fault` ends it. `fatal` is
# what horosign does with an uncaught exception.
PROLOGUE = """import ctypes, os, signal, socket, subprocess, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
rank = world.rank
def fatal(text):
    print(f"horosign: fatal: rank {rank} on {socket.gethostname()}: {text}", file=sys.stderr)
    os.kill(os.getpid(), 9) if "HOROSIGN_MIN_NP" in os.environ else world.Abort(1)
daemon = subprocess.check_output("setsid env -i sleep 100 >/dev/null 2>&1 & echo $!", shell=True)
with open(f"{sys.argv[1]}/{rank}", "w") as file:
    print(os.getpid(), int(daemon), file=file)
world.Barrier()
"""


def command(python, directory, source, ranks=2, flags=()):
    launcher = [python, "-m", "horosignrun", "-np", str(ranks), *flags]
    return [*launcher, python, "-c", PROLOGUE + source, directory]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def assert_nothing_is_left(directory, ranks=2):
    pids = [int(pid) for r in range(ranks) for pid in (directory / str(r)).read_text().split()]
    deadline = time.monotonic() + 5
    while (left := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def seconds_since_the_ranks_met(directory):
    return time.time() - max(path.stat().st_mtime for path in directory.iterdir())


@pytest.mark.parametrize(
    ("victim", "fault", "status", "cause"),
    [
        (0, "fatal('KeyError: 7')", 1, "failed: KeyError: 7"),
        (1, "os._exit(3)", 3, "exited with status 3"),
        (1, "os._exit(0)", 1, "exited with status 0 without shutting MPI down"),
        (0, "os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        (1, "ctypes.string_at(0)", 139, "was killed by SIGSEGV"),
    ],
)
def test_a_failed_rank_ends_the_job_and_is_named_last(
    python, tmp_path, victim, fault, status, cause
):
    source = f"if rank == {victim}: {fault}\ntime.sleep(100)"
    done = jobs.run(command(python, tmp_path, source), timeout=40)
    assert seconds_since_the_ranks_met(tmp_path) < 10
    assert done.returncode == status, done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"horosignrun: rank {victim} on {HOST} {cause}")
    assert done.stderr.count(cause) == 1
    assert not any(word in done.stdout + done.stderr for word in ("-----", "=====", "mpiexec"))
    assert_nothing_is_left(tmp_path)


def test_a_rank_that_leaves_mpich_unnoticed_by_mpirun_ends_the_job(mpich, tmp_path):
    # With the process that mpirun watches frozen, mpirun learns nothing of the exit.
    source = """if rank == 1:
    watched = open(f"/proc/{os.getppid()}/stat").read().rpartition(") ")[2].split()[1]
    os.kill(int(watched), signal.SIGSTOP)
    os._exit(0)
time.sleep(100)"""
    done = jobs.run(command(mpich, tmp_path, source), timeout=40)
    assert done.returncode == 1
    assert done.stderr.endswith(f"1 on {HOST} exited with status 0 without shutting MPI down\n")
    assert_nothing_is_left(tmp_path)


def test_a_frozen_rank_is_killed_and_named_by_the_rank_that_noticed(python, tmp_path):
    source = """if rank == 0: os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(0.1)
fatal("RankLostError: rank 0 on a does not answer")"""
    done = jobs.run(command(python, tmp_path, source), timeout=40)
    assert done.returncode == 1
    assert done.stderr.endswith("horosignrun: rank 0 on a does not answer (reported by rank 1)\n")
    assert_nothing_is_left(tmp_path)


def test_the_original_cause_is_preferred_to_a_consequence_that_came_first(tmp_path):
    source = """if rank == 0:
    print("horosign: fatal: rank 0 on a: HorosignError: rank 1 on a has shut down", file=sys.stderr)
    time.sleep(100)
time.sleep(0.2)
fatal("OSError: disk full")"""
    done = jobs.run(command(sys.executable, tmp_path, source), timeout=40)
    assert done.stderr == f"horosignrun: rank 1 on {HOST} failed: OSError: disk full\n"


def test_a_rank_that_fails_before_mpi_starts_ends_the_job(python):
    source = """import os
if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")): import no_such
from mpi4py import MPI"""
    done = jobs.run([python, "-m", "horosignrun", "-np", 2, python, "-c", source], timeout=30)
    assert done.returncode == 1
    last = done.stderr.splitlines()[-1]
    assert f"rank 1 on {HOST} exited" in last and "No module named 'no_such'" in last


def test_mpis_own_reason_is_shown_when_it_cannot_start():
    # On a busy machine, Open MPI's abort can overtake the reason that it has sent to mpirun.
    flags = ["--mpi-args=--mca pml no_such --mca opal_abort_delay 1"]
    done = jobs.run_script("from mpi4py import MPI", 1, flags=flags)
    assert done.returncode and "no_such" in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"horosignrun: rank 0 on {HOST} exited")


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGKILL, os.kill)],
    ids=["ctrl-c", "sigterm", "sigkill"],
)
def test_a_signal_to_the_launcher_stops_even_ranks_that_ignore_it(python, tmp_path, number, send):
    source = """for number in signal.SIGINT, signal.SIGTERM: signal.signal(number, signal.SIG_IGN)
world.Barrier()
print("ready")
time.sleep(100)"""
    words = command(python, tmp_path, source, flags=["--max-restarts", "1"])
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, **pipes, text=True, start_new_session=True) as job:
        try:
            assert "ready" in job.stdout.readline()
            send(job.pid, number)
            _, err = job.communicate(timeout=10)
        finally:
            job.kill()
    if number != signal.SIGKILL:
        assert (job.returncode, err) == (
            128 + number,
            f"horosignrun: stopped all ranks on {number.name}\n",
        )
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(("restarts", "status"), [(1, 4), (5, 0)])
def test_a_failed_job_is_restarted_up_to_the_limit(python, restarts, status):
    script = "echo $HOROSIGN_RESTART_COUNT; [ $HOROSIGN_RESTART_COUNT = 2 ] || exit 4"
    flags = ["-np", 1, "--max-restarts", restarts]
    done = jobs.run([python, "-m", "horosignrun", *flags, "sh", "-c", script])
    assert done.returncode == status
    assert done.stdout.splitlines() == [f"[0] {count}" for count in range(min(restarts, 2) + 1)]


SHRINK = """
try:
    while True: world.Barrier()
except MPI.Exception:
    world.Revoke()
survivors = world.Shrink()
print("sum", survivors.allreduce(1))
"""


@pytest.mark.parametrize(
    ("victim", "fault", "then", "cause"),
    [
        (0, "os.kill(os.getpid(), 9)", "", "was killed by SIGKILL"),
        (2, "fatal('KeyError: 7')", "", "failed: KeyError: 7"),
        (1, "os._exit(9)", "time.sleep(2.5)", "exited with status 9"),
    ],
)
def test_survivors_carry_on_under_min_np(tmp_path, victim, fault, then, cause):
    source = f"if rank == {victim}: time.sleep(0.1); {fault}{SHRINK}{then}"
    done = jobs.run(command(sys.executable, tmp_path, source, 3, ["--min-np", 2]), timeout=40)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{r}] sum 2" for r in range(3) if r != victim]
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("["))
    assert f"rank {victim} on {HOST} {cause}" in line and "going on with 2 of 3" in line
    assert_nothing_is_left(tmp_path, 3)


def test_a_survivor_that_exits_badly_fails_the_job(tmp_path):
    source = "sys.exit(5 if rank == 1 else 0)"
    done = jobs.run(command(sys.executable, tmp_path, source, 2, ["--min-np", 1]), timeout=40)
    assert done.returncode == 5 and f"rank 1 on {HOST} exited" in done.stderr.splitlines()[-1]


def test_the_job_ends_when_fewer_than_min_np_are_left(tmp_path):
    source = "if rank == 1: os.kill(os.getpid(), 9)\ntime.sleep(100)"
    done = jobs.run(command(sys.executable, tmp_path, source, 2, ["--min-np", 2]), timeout=40)
    assert done.returncode == 137
    why, cause = done.stderr.splitlines()[-2:]
    assert (
        "too few ranks are left for --min-np 2" in why and f"rank 1 on {HOST} was killed" in cause
    )
    assert_nothing_is_left(tmp_path)


def test_min_np_does_not_wait_for_a_rank_that_never_joined():
    source = """import os
if os.environ["OMPI_COMM_WORLD_RANK"] == "1": import no_such
from mpi4py import MPI
import time; time.sleep(100)"""
    done = jobs.run_script(source, 2, flags=["--min-np", 1], timeout=30)
    why, cause = done.stderr.splitlines()[-2:]
    assert (
        done.returncode == 1 and "lost after init()" in why and "No module named 'no_such'" in cause
    )
