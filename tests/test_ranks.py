"""Starts the MPI jobs in which tests/ranks runs."""

import os
import re
import sys
from pathlib import Path

import pytest

from jobs import ROOT, run, with_torch

MPICH_PYTHON = ROOT / ".venv-mpich" / "bin" / "python"


def run_ranks(python, ranks, reports, *arguments):
    command = [python, "-m", "horosignrun", "-np", ranks, *with_torch(python), "-m", "pytest", "-q"]
    job = run(
        [
            *command,
            "-p",
            "no:cacheprovider",
            "-p",
            "no:hypothesispytest",
            "tests/ranks",
            *arguments,
        ],
        cwd=ROOT,
        timeout=420,
        env={
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
            "HOROSIGN_TEST_REPORTS": str(reports),
            "HOROSIGN_TIMEOUT_SECONDS": "60",
            "OMP_NUM_THREADS": "1",
        },
    )
    if job.returncode != 0:
        first = min(reports.iterdir(), default=None)
        pytest.fail(first.read_text() if first else job.stdout + job.stderr, pytrace=False)
    counts = re.findall(r"(\d+) passed", job.stdout)
    assert len(counts) == ranks and len(set(counts)) == 1, job.stdout


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_every_rank_passes(ranks, tmp_path):
    run_ranks(sys.executable, ranks, tmp_path)


@pytest.mark.skipif(not MPICH_PYTHON.exists(), reason="`make test` sets up MPICH")
def test_every_rank_passes_on_mpich(tmp_path):
    run_ranks(MPICH_PYTHON, 2, tmp_path)
