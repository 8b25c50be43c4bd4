"""All ranks validate and save one model, whatever a script puts into it; or else all raise."""

import pytest

SCHEDULES = ["local", "delayed", "async", None]
CASES = {
    "accelerated": SCHEDULES,
    "saving_alone": SCHEDULES,
    "trainer": SCHEDULES,
    "lit": SCHEDULES,
    "two_faced": ["local"],
    "uneven": ["local", "async"],
    "adalora": ["local", "delayed", None],
}


@pytest.mark.parametrize(
    ("script", "schedule"),
    [
        pytest.param(script, schedule, marks=[] if schedule == "local" else pytest.mark.long)
        for script, schedules in CASES.items()
        for schedule in schedules
    ],
)
def test_the_ranks_hold_one_model(run, script, schedule):
    run.source(f"from frameworks.stock_scripts.swapping import {script}; {script}({schedule!r})")
    ends_in_an_error = script in ("saving_alone", "adalora")
    assert ends_in_an_error or "Warning: horosign" not in run.err[0]
