"""One launcher for each framework. `make check-frameworks` tries every pair, and two hosts."""

import os
import sys

import pytest

from frameworks.stock_scripts import SAMPLES
from frameworks.stock_scripts.runs import (
    FIRST_CHECKPOINT,
    MODULES,
    assert_same_weights,
    assert_shared_out,
    launch,
    launch_apart,
)
from support import jobs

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


@pytest.mark.long
@pytest.mark.parametrize("framework", MODULES)
def test_torchrun_trains_evaluates_saves_and_resumes_as_the_manual_says(apart, framework):
    whole = launch_apart(apart, framework)
    assert_shared_out(whole, SAMPLES)
    assert_same_weights(*whole)
    assert whole[0]["evaluated"] == whole[1]["evaluated"] != []
    for resumed in launch_apart(apart, framework, resume=FIRST_CHECKPOINT[framework]):
        assert 0 < len(resumed["samples"]) < len(whole[0]["samples"])
        assert_same_weights(whole[0], resumed)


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
