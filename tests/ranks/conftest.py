"""These tests run on every rank of a job at once.

`pytest tests/ranks -k "barrier and np3"` starts the jobs itself: see tests/rank_jobs.
`horosignrun -np 3 python -m pytest tests/ranks` is one job, which ends at its first failure.
A test marked `ranks(2, 3)` runs only in jobs of those sizes, and any other in all of them.
"""

import gc
import importlib
import os
from pathlib import Path

import pytest
import torch

import horosign as hs
import rank_jobs

DEVICE = os.environ.get("HOROSIGN_TEST_DEVICE", "cpu")


def pytest_configure(config):
    config.pluginmanager.register(rank_jobs.plugin(Path(__file__).parent))


def pytest_collection_finish():
    if rank_jobs.IN_JOB:
        hs.init()
        assert hs.mpi_enabled() == (os.getenv("HOROSIGN_TRANSPORT") != "zmq" or hs.size() == 1)
        if DEVICE == "cuda":
            torch.cuda.set_device(hs.local_rank() % torch.cuda.device_count())
            # The first operation also chooses the transport, in bytes that no test should count.
            hs.allreduce(torch.zeros(1, device=DEVICE))
        # Loads what torch's optimizers will, and spares every later collection the walk over it.
        importlib.import_module("torch._dynamo")
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _in_step():
    """Keeps one rank's failure from being blamed on the next test."""
    yield
    hs.barrier()


@pytest.fixture
def device():
    return DEVICE
