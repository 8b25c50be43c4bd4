"""Jobs across two hosts, which are network namespaces."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from support import jobs, namespaces


def test_a_remote_rank_gets_arguments_directory_and_environment_as_typed(hosts, python, tmp_path):
    source = """import glob, json, os, socket, sys
from mpi4py import MPI
token = os.environ["API_TOKEN"]
def read(path):
    try: return open(path, "rb").read()
    except OSError: return b""
exposed = any(token[:12].encode() in read(path) for path in glob.glob("/proc/*/cmdline"))
names = "CUDA_VISIBLE_DEVICES", "BASH_FUNC_f%%", "HOROSIGN_COMM_INFO"
facts = [socket.gethostname(), sys.argv[1:], os.getcwd(), token, exposed, *map(os.getenv, names)]
everyone = MPI.COMM_WORLD.gather(facts)
if everyone: print(json.dumps(everyone))"""
    arguments = ["a b", "", ":", "--mca", '"q"', "'", "$HOME", "`id`;*", "é\n"]
    token = f"{os.urandom(6).hex()} $x 'y' \"z\";,=\n"
    env = {"API_TOKEN": token, "CUDA_VISIBLE_DEVICES": "3", "BASH_FUNC_f%%": "() { :; }"}
    directory = tmp_path / "my work"
    directory.mkdir()
    flags = ["--comm-info", "--tcp", "--network-interface", namespaces.INTERFACE]
    command = hosts.horosignrun(["python", "-c", source, *arguments], flags=flags, python=python)
    done = jobs.run(command, env=env, cwd=directory, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    near, far = json.loads(done.stdout.removeprefix("[0] "))
    common = [arguments, str(directory), token, False]
    assert near[:6] == ["host0", *common, "3"]
    assert far == ["host1", *common, None, None, "1"]


def test_a_remote_failure_is_named_and_leaves_nothing_on_any_host(hosts, python):
    source = """import os, signal, subprocess, time
from mpi4py import MPI
subprocess.Popen(["sleep", "100"], start_new_session=True)
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 3:
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
os.kill(os.getpid(), signal.SIGSTOP)"""
    before = [host.processes() for host in hosts]
    done = jobs.run(hosts.horosignrun([python, "-c", source], slots=2, python=python), timeout=40)
    assert done.returncode == 137
    assert done.stderr.splitlines()[-1].startswith("horosignrun: rank 3 on host1 was killed")
    deadline = time.monotonic() + 8
    while [host.processes() for host in hosts] != before:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_host_that_dies_is_named(hosts, python):
    source = "from mpi4py import MPI; import time; print('met'); time.sleep(100)"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = hosts.horosignrun([python, "-c", source], python=python)
    with subprocess.Popen(command, **pipes, text=True) as job:
        try:
            assert "met" in job.stdout.readline()
            hosts[1].crash()
            _, err = job.communicate(timeout=10)
        finally:
            job.kill()
    assert (
        job.returncode and "host1" in err.splitlines()[-1] and "host0" not in err.splitlines()[-1]
    )


def test_an_unreachable_host_is_named_and_nothing_starts(hosts, tmp_path):
    hosts[1].set_link(up=False)
    command = hosts.horosignrun(["touch", tmp_path / "started"], flags=["--start-timeout", 1])
    done = jobs.run(command, timeout=10)
    assert done.returncode == 1 and done.stderr.startswith("horosignrun: cannot reach host1: ")
    assert not (tmp_path / "started").exists()


def test_a_host_without_the_working_directory_is_named(hosts, tmp_path):
    (tmp_path / "work").mkdir()
    hosts[1].shell(f"mount -t tmpfs tmpfs {tmp_path}")
    done = jobs.run(hosts.horosignrun(["sleep", 100]), cwd=tmp_path / "work", timeout=30)
    last = done.stderr.splitlines()[-1]
    assert done.returncode and "rank 1 on host1" in last and "working directory" in last


def test_a_function_runs_on_hosts_that_share_no_disk(hosts, python, tmp_path):
    (tmp_path / "work").mkdir()
    hosts[1].shell(f"mount -t tmpfs tmpfs {tmp_path}")
    source = f"""import os, socket
from horosign.runner import run
ballast = os.urandom(3_000_000)
results = run(lambda n: (socket.gethostname(), ballast * n), args=[2], num_proc=2,
              hosts="host0,host1", ssh_port={hosts.ssh_port}, ssh_identity_file="{hosts.ssh_key}")
assert results == [("host0", ballast * 2), ("host1", ballast * 2)]"""
    command = hosts[0].command([python, "-c", source])
    done = jobs.run(command, env=hosts.environment(), cwd=tmp_path / "work", timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_hosts_counter_sees_what_its_rank_sends():
    source = "from mpi4py import MPI; MPI.COMM_WORLD.Bcast(bytearray(8_000_000), root=1)"
    with jobs.cluster(2, rate="1gbit") as hosts:
        hosts.keep_packet_order()
        assert jobs.run(hosts.horosignrun([sys.executable, "-c", source])).returncode == 0
        assert hosts[0].tx_bytes() < 400_000 and 8_000_000 < hosts[1].tx_bytes() < 8_800_000


@pytest.mark.parametrize(
    ("site", "interfaces"),
    [
        ("pml=ucx pml_ucx_tls=any pml_ucx_devices=any", "side0"),
        ("pml=cm mtl=ofi mtl_ofi_provider_include=tcp", "10.78.0.0/24"),
    ],
)
def test_traffic_keeps_to_the_interface_whatever_layer_the_site_prefers(site, interfaces):
    source = """import os
from mpi4py import MPI
MPI.COMM_WORLD.Bcast(bytearray(8_000_000), root=1)
print(os.environ["NCCL_SOCKET_IFNAME"])"""
    with jobs.cluster(2) as hosts:
        hosts[0].shell(f"ip link add side0 type veth peer side0 netns {hosts[1]._holder}")
        for number, host in enumerate(hosts, 1):
            host.shell(f"ip address add 10.78.0.{number}/24 dev side0; ip link set side0 up")
        flags = ["--network-interface", interfaces]
        command = hosts.horosignrun([sys.executable, "-c", source], flags=flags)
        at = command.index("OMPI_MCA_pml=ob1")
        command[at : at + 1] = [f"OMPI_MCA_{setting}" for setting in site.split()]
        done = jobs.run(command, env={"FI_TCP_IFACE": namespaces.INTERFACE}, timeout=60)
        assert done.returncode == 0, done.stderr
        assert hosts[1].tx_bytes() < 400_000
    assert sorted(done.stdout.splitlines()) == ["[0] =side0", "[1] =side0"]


def test_ranks_of_one_host_share_memory_whatever_the_interface():
    # Only the broadcast is counted, since what MPI sends at start-up depends on the hardware.
    source = """from pathlib import Path
from mpi4py import MPI
def sent():
    MPI.COMM_WORLD.Barrier()
    count = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
    MPI.COMM_WORLD.Barrier()
    return count
before = sent()
MPI.COMM_WORLD.Bcast(bytearray(8_000_000))
print(sent() - before)"""
    # A user's own choice of a layer must not collide with the launcher's.
    flags = ["--network-interface", "lo", "--mpi-args=--mca pml ob1"]
    with jobs.cluster(1) as hosts:
        command = hosts.horosignrun([sys.executable, "-c", source], slots=2, flags=flags)
        done = jobs.run(command, timeout=60)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[1]) < 400_000


def test_the_language_model_trains_across_hosts(hosts):
    example = [jobs.ROOT / "examples/language_model.py", "--steps", 40, "--batch-size", 4]
    done = jobs.run(hosts.horosignrun(["python", *example]))
    assert done.returncode == 0, done.stderr
    result = re.search(r"held-out loss ([\d.]+) .*; 2 replicas bit-identical", done.stdout)
    assert result and float(result[1]) < 3.2  # Guessing gives 5.5.
