"""`make gpu-check` goes on after a fault, and its report survives a kill."""

import os
import signal
import sys
import time

import jobs
from gpu_steps import runner
from gpu_steps.report import Report
from gpu_steps.runner import Step

KILLS_THE_CHECK = """
import os, time
from pathlib import Path

def test_first():
    print("its output")
    assert 1 == 2

def test_second():
    while "test_first" not in Path("out/summary.txt").read_text():
        time.sleep(0.01)
    while "its output" not in Path("out/part.log").read_text():
        time.sleep(0.01)
    os.kill(os.getppid(), 9)
    time.sleep(1000)
"""
CHECK = """
import math, sys
from pathlib import Path
from gpu_steps import report, runner

pytest = [sys.executable, "-m", "pytest", "--no-summary", "-p", "gpu_steps.failures_at_once"]
out = report.Report(Path("out"), "a machine", ["tests", "later"])
out.begin_log("part")
runner.run([runner.Step("tests", pytest)], out, cwd=".", deadline=math.inf)
"""


def run_shell(folder, seconds, **scripts):
    report = Report(folder, "a machine", scripts)
    report.begin_log("part")
    steps = [Step(name, ["sh", "-c", script]) for name, script in scripts.items()]
    runner.run(steps, report, cwd=folder, deadline=time.monotonic() + seconds)
    return report


def test_steps_go_on_after_a_failure(tmp_path):
    report = run_shell(tmp_path, 120, bad="printf why; exit 1", good="echo fine")
    assert report.has_passed(["good"]) and not report.has_passed(["bad", "good"])
    assert "bad: FAILED" in report.summary() and "\n    why\n" in report.summary()
    assert "good| fine\n" in (tmp_path / "part.log").read_text()


def test_a_step_that_ignores_the_deadline_is_killed_and_no_other_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    report = run_shell(tmp_path, 0.5, slow="trap '' INT; sleep 1000", later="true")
    assert "slow: TIMED OUT" in report.summary() and "later: NOT RUN" in report.summary()


def test_a_check_that_is_killed_has_reported_the_failures_so_far(tmp_path):
    (tmp_path / "test_planted.py").write_text(KILLS_THE_CHECK)
    variables = {
        "PYTHONPATH": os.fspath(jobs.ROOT / "tests"),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = jobs.run([sys.executable, "-c", CHECK], cwd=tmp_path, env=variables)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert (tmp_path / "out/summary.txt").read_text().splitlines() == [
        "a machine",
        "tests: UNFINISHED",
        "    test_planted.py::test_first: assert 1 == 2",
        "later: NOT RUN",
    ]
