"""Lightning leaves it to the script to share out an iterable data set, under DDP too."""

import pytest

from frameworks.stock_scripts import ACCUMULATION, HELD_OUT, SAMPLES, STEPS_AN_EPOCH
from frameworks.stock_scripts.runs import assert_same_weights, assert_shared_out
from horosign._frameworks.data.cursor import digest_of


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_a_stream_is_shared_out_with_no_traffic(run, framework):
    records = run(framework, stream=True, schedule="local")
    assert_shared_out(records, SAMPLES)
    assert_same_weights(*records)
    assert len(set(records[1]["collectives"][: 2 * STEPS_AN_EPOCH])) == 1
    assert records[0]["held_out"] == list(range(HELD_OUT))


@pytest.mark.long
def test_a_stream_resumes_exactly_in_the_middle_of_an_epoch(run):
    settings = {"stream": True, "save_strategy": "steps", "save_steps": 4, "eval_strategy": "no"}
    whole = run("trainer", **settings)
    resumed = run("trainer", resume="out/checkpoint-4", **settings)
    assert resumed[1]["samples"] == whole[1]["samples"][4 * ACCUMULATION :]
    assert_same_weights(whole[0], resumed[1])


@pytest.mark.parametrize(
    "kind", ["with_a_state", "in_workers", "long_evaluations", "that_end_apart", "under_trainer"]
)
def test_odd_streams_lose_no_sample_unseen(run, kind):
    run.source(f"import frameworks.stock_scripts.odd_streams as streams; streams.{kind}()")


def test_equal_sets_have_one_digest():
    first, second = set(iter([0, 8])), set(iter([8, 0]))
    assert list(first) != list(second) and digest_of([first]) == digest_of([second])
    assert digest_of({0, 8}) != digest_of({0, 9})
