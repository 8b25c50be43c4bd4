"""`make gpu-check` goes on after a fault, and its report survives a kill."""

import os
import signal
import sys
import time

from gpu.steps import install, runner
from gpu.steps.report import Report
from gpu.steps.runner import Step
from support import jobs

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
from gpu.steps import report, runner

pytest = [sys.executable, "-m", "pytest", "--no-summary", "-p", "gpu.steps.failures_at_once"]
out = report.Report(Path("out"), "a machine", ["tests", "later"])
out.begin_log("part")
runner.run([runner.Step("tests", pytest)], out, cwd=".", deadline=math.inf)
"""


def shell(name, script, **options):
    return Step(name, ["sh", "-c", script], **options)


def run_steps(folder, steps, seconds=120, at_once=1):
    report = Report(folder, "a machine", [step.name for step in steps])
    report.begin_log("part")
    runner.run(steps, report, cwd=folder, deadline=time.monotonic() + seconds, at_once=at_once)
    return report


def run_shell(folder, seconds, **scripts):
    return run_steps(folder, [shell(*named) for named in scripts.items()], seconds)


def test_steps_go_on_after_a_failure(tmp_path):
    report = run_shell(tmp_path, 120, bad="printf why; exit 1", good="echo fine")
    assert report.has_passed(["good"]) and not report.has_passed(["bad", "good"])
    assert "bad: FAILED" in report.summary() and "\n    why\n" in report.summary()
    assert "good| fine\n" in (tmp_path / "part.log").read_text()


def test_a_step_that_ignores_the_deadline_is_killed_and_no_other_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    report = run_shell(tmp_path, 0.5, slow="trap '' INT; sleep 1000", later="true")
    assert "slow: TIMED OUT" in report.summary() and "later: NOT RUN" in report.summary()


def test_a_step_that_outlasts_its_own_limit_leaves_the_time_to_the_next(tmp_path):
    report = run_steps(tmp_path, [shell("slow", "sleep 1000", seconds=0.2), shell("next", "true")])
    assert "slow: TIMED OUT" in report.summary() and report.has_passed(["next"])


def test_no_step_runs_beside_one_that_must_be_alone(tmp_path):
    script = "echo {0} >> order; sleep 0.2; echo {0} >> order"
    steps = [shell(name, script.format(name), is_alone=name == "b") for name in "abc"]
    run_steps(tmp_path, steps, at_once=3)
    assert (tmp_path / "order").read_text().split() == list("aabbcc")


def test_the_kit_adds_what_is_missing_and_transformers_only_as_a_whole(tmp_path):
    (tmp_path / "transformers").mkdir()
    common = ["mpi4py", "sorted_things", "tqdm"]
    for name in (*common, "transformers/transformers", "transformers/hub", "transformers/tqdm"):
        (tmp_path / f"{name}-1.0-py3-none-any.whl").touch()

    def added(*installed):
        return [wheel.name.split("-")[0] for wheel in install.missing_wheels(tmp_path, installed)]

    assert added("transformers", "mpi4py", "Sorted-Things") == ["mpi4py", "tqdm"]
    assert added("hub", "sorted.things") == ["mpi4py", "hub", "tqdm", "transformers"]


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
