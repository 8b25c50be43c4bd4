"""Training gives the bits that release 0.1.0 gave, step by step and through a checkpoint."""

import json
from pathlib import Path

import pytest

import horosign as hs
from saved import release

pytestmark = pytest.mark.ranks

SAVED = Path(release.__file__).parent / "0.1.0"


@pytest.mark.ranks(2, 3)
@pytest.mark.filterwarnings("ignore:horosign")
@pytest.mark.parametrize("run", release.RUNS)
def test_the_bits_are_those_of_the_release(run, tmp_path):
    recorded = json.loads((SAVED / f"bits_{hs.size()}.json").read_text())[run].split()
    assert release.bits_of(run, tmp_path / "c.pt") == recorded[hs.rank()]
