"""Lightning leaves iterable data sets to the script, under DDP too."""

import pytest

from stock_scripts import HELD_OUT, SAMPLES, STEPS_AN_EPOCH
from stock_scripts.runs import assert_same_weights, assert_shared_out


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_a_stream_is_shared_out_with_no_traffic(run, framework):
    records = run(framework, stream=True, schedule="local")
    assert_shared_out(records, SAMPLES)
    assert_same_weights(*records)
    assert len(set(records[1]["collectives"][: 2 * STEPS_AN_EPOCH])) == 1
    assert records[0]["held_out"] == list(range(HELD_OUT))
