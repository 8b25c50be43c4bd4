"""Each runs a function of stock_scripts/uneven.py, which holds the assertions, on every rank."""

import pytest

long = pytest.mark.long


def call(function):
    return f"import frameworks.stock_scripts.uneven as uneven; uneven.{function}"


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=long)])
def test_any_stream_is_trained_on_whole_and_evaluated_once(run, ranks):
    run.source(call("streams()"), where=ranks)


@long
def test_the_same_holds_with_workers(run):
    run.source(call("streams_in_workers()"))


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_no_sample_of_a_ranks_own_stream_is_lost(run, framework):
    run.source(call(f"streams_under_{framework}()"))


@long
def test_streams_that_begin_alike_and_end_apart_are_an_error_and_no_hang(run):
    lines = run.source(call("streams_that_part()"), lambda process: process.fails())
    assert all("310 samples on rank 1 but 300 on rank 0" in line for line in lines)


def test_clipping_sees_the_mean_on_a_rank_with_no_loss(run):
    run.source(call("empty_batches()"))


@pytest.mark.parametrize(
    "schedules",
    [
        {1: ["vote", "local"]},
        pytest.param({1: ["delayed", "async"], 3: ["vote", "local"]}, marks=long),
    ],
)
def test_trainer_logs_the_mean_over_all_ranks_tokens(run, schedules):
    run.source(call(f"trainers_logs({schedules})"))


def test_lightning_logs_the_mean_of_all_ranks_and_the_last_on_time(run):
    run.source(call("lightnings_logs()"))


def test_lightning_evaluates_each_sample_once_on_ranks_with_unlike_batches(run):
    run.source(call("lightnings_evaluations()"))


def test_muon_as_a_class_splits_as_from_the_module_and_resumes(run):
    run.source(call("muon_as_a_class()"), where=1)
