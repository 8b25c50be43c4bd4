"""Three ranks that start and stop horosign in every way. tests/job/test_init.py runs it.

Its arguments are a folder and the checks to run. Rank 0 prints each that has passed on all ranks.
"""

import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from mpi4py import MPI

import horosign.torch as hvd
from support.samples import assert_all_same, of_all, reduced, voted

WORLD = MPI.COMM_WORLD
ME = WORLD.rank


def world_ranks(**within):
    return hvd.allgather(torch.tensor([ME]), **within).tolist()


def queries():
    with mock.patch.object(socket, "gethostname", lambda: "aab"[ME]):
        hvd.init(process_sets="dynamic")
    hvd.init(comm=[ME])  # A repeat call does nothing.
    assert (hvd.is_initialized(), hvd.rank(), hvd.size()) == (True, ME, 3)
    place = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert place == [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)][ME]
    assert hvd.is_homogeneous() is False and hvd.mpi_threads_supported() is True


def init_after_shutdown():
    hvd.init()
    added = hvd.add_process_set([1])
    handle = hvd.allreduce_async(torch.ones(1), name="x", op=hvd.Sum)
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized() and added.process_set_id is None
    with pytest.raises(ValueError, match="init"):
        hvd.rank()
    hvd.init(process_sets=[added])
    assert hvd.is_homogeneous() and added.process_set_id == 1
    assert world_ranks(name="x") == [0, 1, 2]
    assert hvd.synchronize(handle) == 3


def waiting_on_a_rank_that_has_shut_down():
    hvd.init(process_sets=[staying := hvd.ProcessSet([1, 2])])
    if ME != 0:
        with pytest.raises(hvd.HorosignError, match=r"rank 0 on .* has shut down"):
            hvd.allreduce(torch.ones(1))
        assert world_ranks(process_set=staying) == [1, 2]


def a_list_of_ranks():
    if ME == 1:
        with pytest.raises(ValueError, match=r"rank 1 is not in comm=\[2, 0\]"):
            hvd.init(comm=[2, 0])
        return
    hvd.init(comm=[2, 0])
    assert (hvd.size(), hvd.local_size(), world_ranks()) == (2, 2, [2, 0])


def a_communicator():
    comm = WORLD.Split(ME % 2)
    hvd.init(comm=comm)
    comm.Free()  # horosign has a duplicate.
    assert world_ranks() == ([1] if ME == 1 else [0, 2])


def process_sets():
    pair, side = hvd.ProcessSet([2, 1]), hvd.ProcessSet(WORLD.Split(ME % 2))
    hvd.init(process_sets=[pair, hvd.global_process_set, side])
    assert (pair.process_set_id, side.process_set_id) == (1, 2 + ME % 2)
    assert world_ranks(process_set=side) == side.ranks == ([1] if ME == 1 else [0, 2])
    assert side.rank() == side.mpi_comm.rank
    assert hvd.remove_process_set(side)
    assert [hvd.add_process_set(ranks).process_set_id for ranks in ([1], [0, 2])] == [2, 3]


def a_refused_init_can_be_repeated():
    for kind, arguments in [
        (ValueError, {"comm": [0, 7]}),
        (ValueError, {"comm": "world"}),
        (ValueError, {"process_sets": [[0, 1]]}),
        (ValueError, {"process_sets": [hvd.ProcessSet([0]), hvd.ProcessSet([3])]}),
        (hvd.MismatchError, {"process_sets": [hvd.ProcessSet([ME])]}),
    ]:
        with pytest.raises(kind):
            hvd.init(**arguments)
        assert not hvd.is_initialized()
    hvd.init()
    assert hvd.add_process_set([0]).process_set_id == 1


def every_fusion_threshold():
    for threshold in (0, 100, 1 << 20):
        # Only rank 0's value counts.
        with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=str(threshold + ME)):
            hvd.init()
        inputs = [of_all(n, dtype) for n in (1, 7, 9000) for dtype in (torch.half, torch.double)]
        group = [x[ME] for x in inputs]
        means = [reduced(x, hvd.Average) for x in inputs]
        assert_all_same(hvd.grouped_allreduce(group), means, "cpu")
        assert_all_same(hvd.grouped_allgather(group), [*map(torch.cat, inputs)], "cpu")
        handles = [*map(hvd.majority_vote_async, group)]
        assert_all_same([*map(hvd.synchronize, handles)], [*map(voted, inputs)], "cpu")
        hvd.shutdown()


def a_timeline_from_the_environment():
    path = Path(sys.argv[1], "trace.json")
    with mock.patch.dict(os.environ, HOROVOD_TIMELINE=str(path)):
        hvd.init()
    world_ranks(name="traced")
    hvd.shutdown()
    hvd.init()
    events = json.loads(path.read_bytes())["traceEvents"]
    assert {e["pid"] for e in events if e["name"] == "allgather 'traced': exchange"} == {0, 1, 2}


def the_report():
    with mock.patch.dict(os.environ, HOROSIGN_COMM_INFO="1"):
        hvd.init()
    hvd.majority_vote(torch.ones(8_000_000), exchange="allgather", abstain=False)


for name in sys.argv[2:]:
    globals()[name]()
    hvd.shutdown()
    WORLD.Barrier()
    if ME == 0:
        print(name, flush=True)
