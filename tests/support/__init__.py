"""What the tests of several folders share: two ways to start ranks, hosts, and the reference."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEVICE = os.environ.get("HOROSIGN_TEST_DEVICE", "cpu")
