"""The Chrome trace."""

import json

import pytest
import torch

import horosign.torch as hvd
from support.samples import assert_job_is_usable

pytestmark = pytest.mark.ranks(2, 3)


def traced(path, names, device):
    """The ranks that the file shows under each event's name, on rank 0."""
    hvd.start_timeline(path, mark_cycles=True)
    for name in names:
        hvd.allreduce(torch.ones(2, device=device), name=name)
    hvd.barrier()
    hvd.stop_timeline()
    hvd.barrier()
    ranks = {}
    if hvd.rank() == 0:
        for event in json.loads(path.read_bytes())["traceEvents"]:
            if event["ph"] == "X":
                assert event["ts"] >= 0 and event["dur"] >= 0
                ranks.setdefault(event["name"], []).append(event["pid"])
    return {name: sorted(pids) for name, pids in ranks.items() if name.startswith("allreduce")}


def test_rank_0_writes_every_ranks_operations_and_names_stay_text(tmp_path, device):
    hostile = ['"}],"pid":9,"x":[{"', "back\\slash\\", "line\nbreak\t\0\x7f", "größe 🙂", "%s%n"]
    # The second trace overwrites the longer first, and the third goes to another file.
    for file, names in [("a b.json", hostile), ("a b.json", ["again"]), ("c.json", ["last"])]:
        shown = traced(tmp_path / file, names, device)
        if hvd.rank() == 0:
            events = [f"allreduce '{n}': {phase}" for n in names for phase in ("wait", "exchange")]
            assert shown == {event: list(range(hvd.size())) for event in events}
    assert hvd.rank() == 0 or not any(tmp_path.iterdir())


def test_rank_0_may_trace_alone_and_a_stopped_trace_stays_as_it_is(tmp_path, device):
    path = tmp_path / "trace.json"
    if hvd.rank() == 0:
        hvd.start_timeline(str(path))
    hvd.majority_vote(torch.ones(2, device=device), "inside")
    hvd.stop_timeline()
    hvd.stop_timeline()
    hvd.majority_vote(torch.ones(2, device=device), "after")
    if hvd.rank() == 0:
        names = {event["name"] for event in json.loads(path.read_bytes())["traceEvents"]}
        assert "majority_vote 'inside': exchange" in names
        assert not any("after" in name for name in names)


def test_a_file_that_cannot_be_written_is_named(tmp_path, device):
    if hvd.rank() == 0:
        with pytest.raises(OSError, match=r"missing/trace\.json: No such file"):
            hvd.start_timeline(tmp_path / "missing" / "trace.json")
    assert_job_is_usable(device)
