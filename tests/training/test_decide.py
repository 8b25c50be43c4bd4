"""What follows from the ranks' reports of a step. No rank runs here."""

import json

import pytest

from horosign._job.reports import Report
from horosign._training.common.report import (
    ReductionReport,
    StepReport,
    absent,
    decide,
    pack,
    unpack,
)
from horosign.optim._nonfinite import Action


def decision(*by_rank, policy="skip", skipped=0, planned=0b111):
    reports = []
    for rank, own in enumerate(by_rank):
        places = {k: f"'{own[k]}' on rank {rank}" for k in own.keys() & {"nonfinite", "zeroed"}}
        reports.append(Report(StepReport(**own | places), [rank]))
    return decide(reports, policy, skipped, planned=planned)


def test_a_step_commits_for_the_gradients_of_any_rank():
    ruling, used, _ = decision({"used": 0b001}, {"used": 0b100}, {})
    assert (ruling, used) == ((Action.COMMIT, ""), 0b101)


@pytest.mark.parametrize(
    "odd", [{"stale": "clipped"}, {"outdated": True}, {"loaded": True}, {"used": 0b1000}]
)
def test_one_void_cast_makes_all_cast_again_before_a_nan_counts(odd):
    assert decision({"nonfinite": "w"}, odd).ruling.action is Action.CAST_AGAIN
    assert decision({}, odd, planned=None).ruling.action is Action.COMMIT


@pytest.mark.parametrize("policy", ["skip", "zero", "raise"])
def test_a_scalers_overflow_skips_in_silence_whatever_else_is_so(policy):
    reports = {"stale": "scaled", "nonfinite": "w"}, {"overflow": True}
    assert decision(*reports, policy=policy, skipped=99).ruling == (Action.SKIP, "")


@pytest.mark.parametrize(
    ("policy", "skipped", "action", "text"),
    [
        ("skip", 0, Action.SKIP, "skipped (1 in a row)"),
        ("skip", 48, Action.SKIP, "skipped (49 in a row)"),
        ("skip", 49, Action.RAISE, "50 steps in a row"),
        ("raise", 0, Action.RAISE, "nothing was changed"),
    ],
)
def test_a_nan_names_the_first_rank_that_has_one(policy, skipped, action, text):
    reports = {}, {"nonfinite": "a"}, {"nonfinite": "b"}
    ruling = decision(*reports, policy=policy, skipped=skipped).ruling
    assert ruling.action is action and text in ruling.message and "'a' on rank 1 " in ruling.message


def test_zeros_are_tried_once_and_only_where_the_nan_was():
    ruling, _, zeroing = decision({"nonfinite": "a"}, {}, {"nonfinite": "b"}, policy="zero")
    assert (ruling.action, zeroing) == (Action.CAST_ZEROS, [0, 2])
    ruling = decision({"zeroed": "a"}, {}, policy="zero").ruling
    assert ruling.action is Action.COMMIT and "'a' on rank 0" in ruling.message
    again = decision({"zeroed": "a", "nonfinite": "a"}, {}, policy="zero")
    assert again.ruling.action is Action.SKIP


def test_a_late_decision_says_which_step_it_is_about():
    assert "in the last step" in decision({"nonfinite": "a"}, planned=None).ruling.message


def test_a_rank_without_a_report_is_found():
    reports = [Report(None, [0, 3]), Report(None, [1])]
    assert (absent(reports, [0, 1, 3]), absent(reports, range(5))) == (None, 2)


@pytest.mark.parametrize(
    "record",
    [
        StepReport(used=1 << 100_000, sparse=[[3, 1]], digests={"model": "ab"}, edited=True),
        ReductionReport(dense=5, sparse=[], early=[0, 2], spoilt=1),
    ],
    ids=["step", "round"],
)
def test_a_report_survives_the_wire(record):
    (arrived,) = unpack(type(record), [Report(json.loads(json.dumps(pack(record))), [4])])
    assert arrived == Report(record, [4])
