"""The benchmarks behind the figures in docs/. `python -m benchmarks --help` lists them."""

import sys
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build" / "bench"
# Read here, since sizes are constants. The harness passes the flag on to every rank.
QUICK = "--quick" in sys.argv

# The benchmarks train the examples' models, on the hosts that the tests make.
sys.path += [str(ROOT / "examples"), str(ROOT / "tests")]

T = TypeVar("T")


class LeftOut(Exception):
    """This machine cannot run a part of a benchmark."""


def sized(full: T, *, quick: T) -> T:
    return quick if QUICK else full
