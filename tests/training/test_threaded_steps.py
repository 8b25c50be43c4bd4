"""Ranks with different numbers of threads take the steps of ranks with one."""

import pytest
import torch

import horosign as hs
from support.training import assert_same, awkward, build, push, snapshot, weights

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "schedule", [None, hs.Delayed(), hs.Local(2, 0.8, 0.6), hs.Local(2, bits=32)], ids=str
)
def test_every_schedule_has_the_same_bits(schedule, dtype, device):
    ends, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2 + hs.rank()):
            torch.set_num_threads(threads)
            model = weights(device, [(3, 50_001), (70,)], dtype)
            rule = build("SignAdamW", model.parameters())
            optimizer = hs.DistributedOptimizer(rule, schedule=schedule)
            for step in range(3):
                optimizer.zero_grad()
                push(step, make=awkward)(model)
                optimizer.step()
            optimizer.flush()
            ends.append(snapshot(model, optimizer))
    finally:
        torch.set_num_threads(usual)
    assert_same(*ends)
