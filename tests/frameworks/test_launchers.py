"""One launcher for each framework. `make check-frameworks` tries every pair."""

import os
import sys

import pytest

import jobs
from stock_scripts import SAMPLES
from stock_scripts.runs import MODULES, assert_same_weights, assert_shared_out, launch

PAIRS = [("horosignrun", "trainer"), ("accelerate", "accelerate"), ("python", "lightning")]
if os.getenv("HOROSIGN_TEST_EVERY_LAUNCHER"):
    launchers = ("horosignrun", "mpirun", "torchrun", "accelerate")
    PAIRS = sorted({*PAIRS, *((one, other) for one in launchers for other in MODULES)})


@pytest.mark.parametrize(("launcher", "framework"), PAIRS)
def test_a_launcher_makes_one_job(tmp_path, launcher, framework):
    records, output = launch(launcher, framework, tmp_path, schedule="local")
    assert_shared_out(records, SAMPLES)
    assert_same_weights(*records)
    assert "Warning: horosign" not in output


def test_importing_horosign_imports_no_framework():
    source = "import sys, horosign, horosign.torch; print(*sys.modules)"
    modules = jobs.run([sys.executable, "-c", source]).stdout.split()
    assert "horosign" in modules
    assert not {"transformers", "accelerate", "lightning"} & set(modules)


def test_a_version_that_lacks_a_private_name_is_refused(run):
    source = """
        import transformers
        del transformers.Trainer._finalize_training
        hs._frameworks.private.require("transformers")
    """
    (line,) = run.source(source, lambda process: process.fails(), where=1)
    assert "has no transformers:Trainer._finalize_training" in line
