"""A flush under hs.Local leaves the mean of the ranks' weights, and loses no progress."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import horosign as hs
from support.scheduling import (
    assert_equal,
    assert_replicas_equal,
    parameters,
    take_steps,
    values,
    wrap,
)

pytestmark = pytest.mark.ranks

DISTANCES = {
    "ordinary": lambda rng, n: rng.standard_normal(n),
    "heavy-tailed": lambda rng, n: rng.standard_cauchy(n),
    "spiky": lambda rng, n: np.where(rng.random(n) < 1 / 40, 1, 1e-4) * rng.standard_normal(n),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", DISTANCES)
# All ranks must be given the same examples, and none may shrink one alone.
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    phases=["generate"],
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 2**32), st.integers(1, 700), st.integers(-20, 20), st.integers(1, 6))
def test_a_flush_is_within_a_fourteenth_of_each_blocks_largest_distance_of_the_mean(
    device, kind, seed, numel, exponent, steps
):
    weight = torch.zeros(numel, device=device, requires_grad=True)
    schedule, rng = hs.Local(4, 0.8, 0.6), np.random.default_rng([seed, hs.rank()])
    optimizer = hs.DistributedOptimizer(torch.optim.SGD([weight], lr=1), schedule=schedule)
    for _ in range(steps):
        weight.grad = torch.tensor(DISTANCES[kind](rng, numel) * 2.0**exponent).to(weight)
        optimizer.step()
    own = weight.detach().double()
    with optimizer.shared_weights():
        distance = (own - weight.detach()).abs()
    optimizer.flush()
    largest = torch.cat([block.max().expand(len(block)) for block in distance.split(64)])
    rounding = 2**-21 * (own.abs() + largest)
    bound = hs.allreduce(largest / 14 * 1.01 + rounding)
    assert ((weight.detach() - hs.allreduce(own)).abs() <= bound).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_regression_in_which_few_weights_matter_keeps_its_progress(device, name, exchange):
    truth, weight = (torch.zeros(1024, device=device) for _ in range(2))
    truth[::64] = 1
    inner = getattr(torch.optim, name)([weight.requires_grad_()], lr=0.02)
    optimizer = hs.DistributedOptimizer(inner, schedule=hs.Local(16), exchange=exchange)
    generator = torch.Generator().manual_seed(hs.rank())

    def loss(weight):
        return (weight.detach() - truth).square().sum().item()

    for _ in range(100):
        x = torch.randn(128, 1024, generator=generator).to(device)
        optimizer.zero_grad()
        (x @ (weight - truth)).square().mean().backward()
        optimizer.step()
    of_mean = loss(hs.allreduce(weight.detach()))
    with optimizer.shared_weights():
        assert loss(weight) < 1  # It starts at 16, and signs alone would leave 9.
    optimizer.flush()
    assert loss(weight) < 1.2 * of_mean < 0.5


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("schedule", [hs.Local(16), hs.Local(3, 0.8, 0.6, delay=3)], ids=str)
def test_with_one_voter_a_flush_changes_nothing(device, schedule, dtype):
    params = parameters(device, dtype)
    optimizer = wrap(params, schedule, "Muon")
    take_steps(optimizer, range(7))
    held = params + [state["master"] for state in optimizer.state.values() if "master" in state]
    before = values(held)
    optimizer.flush()
    assert_equal(held, before)


@pytest.mark.ranks(2)
def test_weights_that_all_ranks_have_loaded_come_through_a_flush_exactly(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(4), "SGD")
    take_steps(optimizer, range(6))
    params[1].data.copy_(parameters(device)[1] * 3)
    before = values(params)
    optimizer.flush()
    assert_equal(params[1:2], before[1:2])
    assert_replicas_equal(params)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("round_", [1, 16])
def test_a_flush_costs_less_than_four_rounds(device, exchange, round_):
    params = parameters(device, shapes=[(64, 64)] * 32)
    optimizer = wrap(params, hs.Local(round_, delay=0), "SGD", exchange=exchange)
    take_steps(optimizer, range(2))
    before = hs.comm_stats()
    optimizer.flush()
    take_steps(optimizer, [0])  # Which compares the ranks, as a first step does.
    copies = hs.size() - 1 if exchange == "allgather" else 2 * (hs.size() - 1) / hs.size()
    sent = hs.comm_stats() - before
    rounds = (sent.bytes_sent - sent.control_bytes_sent) / (copies * 32 * 64 * 64 * 1.25 / 8)
    assert rounds == pytest.approx(3.4 + 1 / round_)
    optimizer.flush()
    assert_replicas_equal(params)


@pytest.mark.ranks(2)
def test_the_step_after_a_flush_frees_the_old_shared_weights_without_the_collector(device):
    optimizer = wrap(parameters(device), hs.Local(4), "SGD")
    take_steps(optimizer, range(2))
    old = weakref.ref(optimizer._driver.schedule._turns.shared)
    gc.disable()
    try:
        optimizer.flush()
        take_steps(optimizer, [2])
        assert old() is None
    finally:
        gc.enable()
    optimizer.flush()
