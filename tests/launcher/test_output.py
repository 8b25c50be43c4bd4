"""Jobs on one host that succeed: what the ranks are given, and how their output is shown."""

import fcntl
import json
import os
import re
import select
import struct
import subprocess
import sys
import termios

import pytest

from horosignrun import _system
from support import jobs

AWKWARD = ["a b", "", ":", "--mca", "x", "y", '"q"', "'", "$HOME", "`id`;*", "\\", "é\n%20", "--"]


def launch(python, ranks, source, *arguments, flags=(), **options):
    command = [python, "-m", "horosignrun", "-np", ranks, *flags, "python", "-c", source]
    return jobs.run([*command, *arguments], timeout=60, **options)


def by_rank(output):
    lines = {}
    for line in output.splitlines():
        rank, text = re.fullmatch(r"\[(\d+)\] (.*)", line).groups()
        lines.setdefault(int(rank), []).append(text)
    return lines


def test_ranks_get_arguments_directory_and_cores_without_an_active_venv(python, tmp_path):
    source = """import json, os, sys
from mpi4py import MPI
print(json.dumps([MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, sys.argv[1:], os.getcwd(), sys.prefix,
                  sorted(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"]]))"""
    cores = sorted(os.sched_getaffinity(0))[:2]
    arguments = [*AWKWARD, *["many words"] * 15000]
    launcher = ["taskset", "-c", ",".join(map(str, cores)), python, "-m", "horosignrun", "-np", 3]
    env = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": ""}
    done = jobs.run([*launcher, "python", "-c", source, *arguments], env=env, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    rest = [3, arguments, str(tmp_path), str(python.parent.parent), cores, "1"]
    assert {r: json.loads(t) for r, (t,) in by_rank(done.stdout).items()} == {
        rank: [rank, *rest] for rank in range(3)
    }


def test_what_mpirun_says_is_shown_but_for_a_false_alarm():
    alarm = "[a:7] plm:ssh: Warning: setpgid(8,8) failed in parent with errno=Permission denied(13)"
    # mpirun takes the stderr of a rank's parent for its own.
    command = ["sh", "-c", 'printf "%s\\n" "$@" > /proc/$PPID/fd/2', "sh", alarm, "a real warning"]
    done = jobs.run(["horosignrun", "-np", 1, *command])
    assert (done.returncode, done.stderr) == (0, "a real warning\n")


def test_the_users_thread_count_is_kept_and_a_flag_beats_its_variable():
    env = {"OMP_NUM_THREADS": "7", "HOROSIGN_LOG_LEVEL": "ERROR"}
    command = ["sh", "-c", "echo $OMP_NUM_THREADS $HOROSIGN_LOG_LEVEL"]
    done = jobs.run(["horosignrun", "-np", 1, "--log-level", "info", *command], env=env)
    assert done.stdout == "[0] 7 INFO\n"


def test_a_lone_rank_gets_every_core_that_it_may_use(monkeypatch):
    command = ["horosignrun", "-np", 1, "printenv", "OMP_NUM_THREADS"]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert jobs.run(command).stdout == f"[0] {_system.threads_per_rank(1)}\n"


@pytest.mark.parametrize(
    ("ranks", "quota", "threads"),
    [(1, b"max 100000", 8), (3, b"max 100000", 2), (9, b"max 100000", 1), (2, b"400000 100000", 2)],
)
def test_ranks_share_the_physical_cores_within_the_quota(monkeypatch, ranks, quota, threads):
    def read(path):  # 8 cores of two hyper-threads
        cpu = re.search(r"cpu(\d+)/topology", path)
        return b"%d" % (int(cpu[1]) % 8) if cpu else quota

    monkeypatch.setattr(_system, "_read", read)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert _system.threads_per_rank(ranks) == threads


def test_a_flood_of_output_arrives_in_whole_lines_and_in_order(python, tmp_path):
    source = """import sys
for i in range(3000):
    print(i, "x" * (i % 700))
    print(i, file=sys.stderr)
print("no newline", end="")"""
    done = launch(python, 3, source, flags=["--output-filename", tmp_path])
    out = [f"{i} {'x' * (i % 700)}" for i in range(3000)] + ["no newline"]
    err = [str(i) for i in range(3000)]
    for rank in range(3):
        assert (tmp_path / f"rank.{rank}/stdout").read_text() == "\n".join(out)
        assert (tmp_path / f"rank.{rank}/stderr").read_text().split() == err
    assert by_rank(done.stdout) == dict.fromkeys(range(3), out)
    assert by_rank(done.stderr) == dict.fromkeys(range(3), err)


def test_timestamps_and_the_mpirun_line_are_shown_on_request():
    done = jobs.run(["horosignrun", "-np", 1, "--verbose", "-prefix-timestamp", "echo", "hello"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[0\] hello\n", done.stdout)
    assert "mpirun -np 1" in done.stderr


def test_mpiruns_own_complaint_is_shown_when_no_rank_is_to_blame(python):
    done = launch(python, 1, "", flags=["--mpi-args=--no-such-option"])
    assert done.returncode and "no-such-option" in done.stderr
    assert "mpirun ended the job" in done.stderr.splitlines()[-1]


def test_a_progress_bar_is_live_fits_the_terminal_and_steps_aside_for_other_ranks(python):
    # Each step waits for a line on stdin, which is sent only once the step is on the screen.
    source = """from mpi4py import MPI
from tqdm import tqdm
world = MPI.COMM_WORLD
if world.rank == 0:
    bar = tqdm(total=2, mininterval=0, disable=None)
    bar.update(); input()
    world.Barrier(); input()
    bar.update(); bar.close()
else:
    world.Barrier(); print("from one")"""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 70, 0, 0))
    command = [python, "-m", "horosignrun", "-np", "2", python, "-c", source]
    seen = b""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs) as job:
        try:
            for awaited in (rb"1/2", rb"from one\r\n.*1/2", rb"2/2.*\n"):
                while not re.search(awaited, seen):
                    assert select.select([ours], [], [], 30)[0], seen
                    seen += os.read(ours, 4096)
                if b"2/2" not in seen:
                    os.write(job.stdin.fileno(), b"\n")
            assert job.wait(30) == 0
        finally:
            job.terminate()
            os.close(ours)
            os.close(theirs)
    rows = [row.rpartition("\r")[2].replace("\x1b[K", "") for row in seen.decode().split("\r\n")]
    assert rows[0] == "[1] from one" and rows[2:] == [""]
    assert rows[1].startswith("[0] 100%|") and 60 < len(rows[1].rstrip()) <= 70


def test_a_job_can_be_started_from_a_rank_of_another(python):
    inner = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
    outer = [python, "-m", "horosignrun", "-np", 1]
    done = jobs.run([*outer, *outer[:-1], 2, python, "-c", inner])
    assert sorted(done.stdout.splitlines()) == ["[0] [0] 2", "[0] [1] 2"], done.stderr


def test_a_rank_has_torchs_variables_and_an_outer_torchrun_does_not_mislead_it(python):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR"
    source = f"""import os; from horosignrun._launched import innermost
print(*map(os.getenv, {names.split()}), os.environ["MASTER_PORT"] != "1", innermost(False))"""
    outer = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "outer"}
    done = jobs.run([python, "-m", "horosignrun", "-np", 2, python, "-c", source], env=outer)
    wanted = [f"[{rank}] {rank} 2 {rank} 2 0 127.0.0.1 True mpi" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == wanted, done.stderr


def test_a_secret_is_not_sent_to_other_hosts():
    command = ["horosignrun", "-np", 1, "-H", "far.invalid", "--dry-run", "true"]
    done = jobs.run(command, env={"HOROSIGN_SECRET": "sesame"})
    assert done.returncode == 2 and "MPI encrypts nothing" in done.stderr
    assert "sesame" not in done.stdout + done.stderr


@pytest.mark.parametrize("library", [None, "/no/such/libmpi.so"])
def test_check_build_reports_each_part_and_the_remedy(library):
    done = jobs.run(
        [sys.executable, "-m", "horosignrun", "-cb"], env=library and {"MPI4PY_LIBMPI": library}
    )
    for topic in (
        "PyTorch",
        "MPI library",
        "mpirun",
        "ULFM",
        "vector path",
        "CUDA kernels",
        "NCCL",
        "ZeroMQ",
    ):
        assert f"] {topic}" in done.stdout, done.stderr
    assert done.returncode == bool(library)
    assert done.stdout.endswith(f"with: python, torchrun{'' if library else ', horosignrun'}\n")
    if library:
        assert re.search(r"\[ \] MPI library .*\n +remedy +install one", done.stdout)
    else:
        assert "MPI_THREAD_MULTIPLE" in done.stdout and "mpirun matches" in done.stdout
