"""These tests run on every rank of a job at once: `horosignrun -np 3 python -m pytest tests/ranks`.

A test marked `ranks(2, 3)` runs only in jobs of those sizes, and any other in all of them.
"""

import gc
import importlib
import os
import sys
import time
from pathlib import Path

import pytest

import horosign as hs


def pytest_collection_modifyitems(items):
    hs.init()
    marks = {item: item.get_closest_marker("ranks") for item in items}
    items[:] = [item for item, mark in marks.items() if mark is None or hs.size() in mark.args]


def pytest_collection_finish():
    """Loads what torch's optimizers will, and spares every later collection the walk over it."""
    gc.disable()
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
    return os.environ.get("HOROSIGN_TEST_DEVICE", "cpu")


def pytest_runtest_logreport(report):
    """The other ranks would wait for this one, so a failure ends the job with its report."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if not report.failed or world.size == 1:
        return
    text = f"rank {world.rank} failed {report.nodeid}\n{report.longreprtext}\n{report.capstderr}\n"
    if folder := os.environ.get("HOROSIGN_TEST_REPORTS"):
        (Path(folder) / f"{time.monotonic_ns():020}").write_text(text)
    else:
        print(f"\n{text}", file=sys.__stdout__, flush=True)
    time.sleep(0.5)
    world.Abort(1)
