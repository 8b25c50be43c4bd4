"""Inside an MPI job only tests/ranks runs."""

import gc
from pathlib import Path

from rank_jobs import IN_JOB

RANKS = Path(__file__).parent / "ranks"

if IN_JOB:
    gc.disable()  # Halves the time that a rank takes to start. ranks/conftest.py turns it back on.


def pytest_ignore_collect(collection_path):
    is_for_ranks = collection_path.is_relative_to(RANKS) or collection_path == RANKS.parent
    return True if IN_JOB and not is_for_ranks else None
