"""Inside an MPI job only tests/ranks runs. Outside one, tests/test_ranks.py starts those jobs."""

import os
from pathlib import Path

RANKS = Path(__file__).parent / "ranks"
IN_JOB = "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ


def pytest_ignore_collect(collection_path):
    is_for_ranks = collection_path.is_relative_to(RANKS)
    return True if is_for_ranks != IN_JOB and collection_path != RANKS.parent else None
