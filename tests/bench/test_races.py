"""Each race runs from end to end, in its quick form."""

import importlib.util
import sys

import pytest

from support import jobs, minio, namespaces

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        importlib.util.find_spec("torchft") is None or minio.PROGRAM is None,
        reason="needs torchft and MinIO; run `make .venv/.requirements-bench minio`",
    ),
]


@pytest.mark.parametrize(
    ("words", "last_ratio"),
    [
        ("race times", "horosign ÷ Muon with no communication"),
        ("sites times --races unequal away", "DiLoCo ÷ Swarm"),
    ],
)
def test_a_race_ends_with_its_ratios(words, last_ratio):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    job = jobs.run(
        [sys.executable, jobs.ROOT / "benchmarks", *words.split(), "--quick"], timeout=600
    )
    assert job.returncode == 0, job.stderr
    assert last_ratio in job.stdout
