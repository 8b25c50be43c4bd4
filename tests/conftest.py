"""The fixtures of all folders, and which tests are left to `make test-long`."""

import gc
import importlib
import os
import re
import shlex

import pytest

from support import DEVICE, forks, jobs
from support.rank_jobs.job import FOLDER
from support.rank_jobs.outside import Outside

IN_JOB = FOLDER is not None
# Patterns of ids. `make test` keeps a smaller case of most; NEON and ThreadSanitizer have none.
LONG = [
    r"\[(np5|zmq2|zmq4)",
    r"sanitizer\[thread",
    r"\[emulated-neon",
    r"test_host_.*\[(2\+2\+2|3\+3|1\+1\+1)",
    r"sends_what_one_rank_would\[(4|1-True)",
    r"test_the_same_holds_over_mpi",
    r"test_host_example",
    r"a_launcher_makes_one_job\[(accelerate|python)",
    r"hosts_vote_and_resume_exactly_or_on_other_ranks\[(accelerate|lightning)",
    r"the_other_schedules_end_with_identical_replicas\[(async|delayed)-(accelerate|lightning)",
    r"(a_rank_without_its_file_stops_all_and_is_named|on_another_number_of_ranks)\[accelerate",
    r"test_rank_jobs",
    r"across_hosts_it_measures_the_link",
    r"test_the_language_model_(ends_with_the_bits|trains_across)",
    r"names_one_that_is_frozen\[2",
    r"an_interrupt_at_any_bytecode",
    r"plain_mpirun_ends_the_job_as_fast",
    r"(raises|vanishes|crashes)-rank0-horosignrun|cut-rank1-hosts",
    r"the_bits_are_those_of_the_release\[np3",
    r"every_recipe_equals_that_of_one_rank_for_each_host\[3\+1",
    r"it_loads_on_other_ranks_hosts_and_voters.*\(3, 3\)",
    r"a_signal_has_the_work_counted.*\[(2-1-fit|15-2-trainer|15-2-accelerate)",
]
# A folder's tests go to one worker, since they share builds, jobs and the process that ranks are
# forked from. These few but slow ones go file by file, or one worker would be left with them.
BY_FILE = {"failures", "hosts", "state", "swarm"}

gc.disable()  # Until the tests are collected, which then takes half as long.


def pytest_configure(config):
    if not IN_JOB:
        config.pluginmanager.register(Outside())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not IN_JOB and any(re.search(pattern, item.nodeid) for pattern in LONG):
            item.add_marker("long")
        if not item.get_closest_marker("xdist_group"):
            folder = item.path.parent.name
            group = f"{folder}.{item.path.stem}" if folder in BY_FILE else folder
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    if IN_JOB:
        import torch

        import horosign as hs

        hs.init()
        assert hs.mpi_enabled() == (os.getenv("HOROSIGN_TRANSPORT") != "zmq" or hs.size() == 1)
        if DEVICE == "cuda":
            torch.cuda.set_device(hs.local_rank() % torch.cuda.device_count())
            # The first operation also chooses the transport, in bytes that no test should count.
            hs.allreduce(torch.zeros(1, device=DEVICE))
        importlib.import_module("torch._dynamo")  # Which torch's optimizers load.
    gc.freeze()  # Spares every later collection the walk over what has been imported.
    gc.enable()


@pytest.fixture(autouse=IN_JOB)
def _in_step():
    """Keeps one rank's failure from being blamed on the next test."""
    import horosign as hs

    yield
    hs.barrier()


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def job(tmp_path):
    with forks.Job(tmp_path) as job:
        yield job


@pytest.fixture
def hosts():
    with jobs.cluster(2) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def _three_hosts():
    with jobs.cluster(3) as hosts:
        hosts.keep_packet_order()
        yield hosts


@pytest.fixture
def cluster(_three_hosts, tmp_path):
    from support import hosted

    own = shlex.quote(str(tmp_path / "own"))
    (tmp_path / "own").mkdir()
    for host in _three_hosts:
        host.shell(f"mount -t tmpfs tmpfs {own}")
    with forks.Job(tmp_path, hosted.PRELOAD) as job:
        yield hosted.Cluster(_three_hosts, job)
    for host in _three_hosts:
        host.shell(f"umount -l {own}")
