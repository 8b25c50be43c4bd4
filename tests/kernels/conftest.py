"""Every kernel equals the reference, bit for bit, on every target.

The targets are this processor's paths; NEON under an emulator; the CUDA bodies, run on the host
over their launch grid under AddressSanitizer; and a GPU if HOROSIGN_TEST_DEVICE names one.
"""

import numpy as np
import pytest

from horosign import _core
from support import DEVICE
from support.kernel_server import Server

TARGETS = [*_core.cpu_paths(), "cuda-on-host"]
TARGETS += [] if "neon" in TARGETS else ["emulated-neon"]
TARGETS += [] if DEVICE == "cpu" else ["cuda"]


@pytest.fixture(scope="session", params=TARGETS)
def server(request):
    server = Server(request.param)
    yield server
    server.close()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
