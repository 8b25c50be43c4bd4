"""Which tests are left to `make test-long`. Inside an MPI job only tests/ranks runs."""

import gc
import re
from pathlib import Path

import pytest

from rank_jobs import IN_JOB

RANKS = Path(__file__).parent / "ranks"
# Patterns of ids. `make test` keeps a smaller case of most; NEON and ThreadSanitizer have none.
LONG = [
    r"ranks/.*\[(np5|zmq2|zmq4)",
    r"sanitizer\[thread",
    r"\[emulated-neon",
    r"hosts/.*\[(2\+2\+2|3\+3|1\+1\+1)",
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
]

if IN_JOB:
    gc.disable()  # Halves the time that a rank takes to start. ranks/conftest.py turns it back on.


def pytest_ignore_collect(collection_path):
    is_for_ranks = collection_path.is_relative_to(RANKS) or collection_path == RANKS.parent
    return True if IN_JOB and not is_for_ranks else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in () if IN_JOB else items:
        if any(re.search(pattern, item.nodeid) for pattern in LONG):
            item.add_marker(pytest.mark.long)
