import re
import sys

import pytest

from support import jobs


@pytest.mark.long
def test_the_demo_of_a_swarm_ends_with_one_model_and_its_status():
    pytest.importorskip("obstore")
    demo = jobs.ROOT / "examples/swarm_demo.py"
    job = jobs.run([sys.executable, demo, "--epochs", "3"], timeout=400)
    assert job.returncode == 0, job.stdout + job.stderr
    desktop, laptop = re.findall(r"held-out loss ([\d.]+)", job.stdout)
    assert desktop == laptop and float(desktop) < 1.6
    assert "The run has finished" in job.stdout
    assert re.search(r"rented .* left out: it was silent", job.stdout)
