"""`optimizer.metrics()`, and the broadcast that leaves out what the ranks have in common."""

import warnings

import pytest
import torch

import horosign as hs

pytestmark = pytest.mark.ranks(2, 3)
WEIGHTS = 1 << 18


def trained(device, schedule=None):
    weight = torch.nn.Parameter(torch.zeros(WEIGHTS, device=device))
    optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW([weight]), schedule=schedule)

    def step(seed, factor=1.0):
        values = torch.randn(WEIGHTS, generator=torch.Generator().manual_seed(seed))
        weight.grad = factor * values.to(device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()

    return optimizer, step


def test_metrics_cover_the_steps_since_the_last_call(device):
    optimizer, step = trained(device)
    hs.allreduce(torch.zeros(WEIGHTS))
    nothing = {"steps": 0, "skipped_steps": 0, "bytes_sent": 0, "wait_seconds": 0, "same_data": 0}
    assert optimizer.metrics() == nothing | {"ranks": hs.size()}
    for number in range(8):
        step(10 * number + hs.rank())
    found = optimizer.metrics()
    assert (found["steps"], found["skipped_steps"], found["same_data"]) == (8, 0, 0)
    assert 20 < found["saving"] < 32 and 0.5 < found["agreement"] < 1 and found["wait_seconds"] > 0
    step(hs.rank(), factor=torch.nan if hs.rank() == 1 else 1.0)
    found = optimizer.metrics()
    assert (found["steps"], found["skipped_steps"]) == (1, 1)


@pytest.mark.parametrize("schedule", [None, hs.Local(2)])
def test_metrics_tell_that_all_ranks_read_the_same_data(device, schedule):
    optimizer, step = trained(device, schedule)
    for number in range(10):
        step(number)
    optimizer.flush()
    assert optimizer.metrics()["same_data"] == 1


def test_a_broadcast_sends_only_the_tensors_that_differ(device):
    same, differing = torch.ones(WEIGHTS, device=device), torch.ones(WEIGHTS // 16, device=device)
    differing[-1] = hs.rank() == hs.size() - 1
    before = hs.comm_stats().bytes_sent
    hs.broadcast_parameters([same, differing], root_rank=0)
    assert hs.comm_stats().bytes_sent - before < same.nbytes / 4
    assert differing[-1] == 0 and same.eq(1).all()
