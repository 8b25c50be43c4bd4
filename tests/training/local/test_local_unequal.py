"""Under hs.Local, ranks may take different numbers of steps."""

import math

import pytest
import torch

import horosign as hs
from support.scheduling import (
    Twins,
    assert_equal,
    assert_replicas_equal,
    leaves_a_wreck,
    parameters,
    take_steps,
    values,
    wrap,
    wreck_cleared,  # noqa: F401
)

pytestmark = pytest.mark.ranks

two = pytest.mark.ranks(2)


def steps(*counts):
    return range(counts[hs.rank()])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("end", [None, hs.join], ids=["flush", "join"])
@pytest.mark.parametrize(
    ("schedule", "exchange"),
    [
        (hs.Local(1), "sharded"),
        (hs.Local(4, delay=0), "allgather"),
        (hs.Local(3, 0.8, 0.6, delay=3), "allgather"),
        (hs.Local(5, 0.8, 0.6, delay=2), "sharded"),
    ],
    ids=lambda value: getattr(value, "steps", value),
)
def test_a_rank_that_has_finished_serves_the_others_as_the_reference_does(
    device, schedule, exchange, end
):
    params = parameters(device) + parameters(device, torch.bfloat16)
    counts = [[0, 1, 0], [3, 4, 9], [0, 0, 0], [7, 0, 2], [2, 2, 2]]
    Twins(params, schedule, exchange).run(*(own[: hs.size()] for own in counts), end=end)


@two
def test_unequal_ranks_can_save_load_and_broadcast(device, tmp_path):
    """The shared weights are compared after 100 turns, of which one rank only serves the last."""
    first, second = (torch.nn.ParameterList(parameters(device)) for _ in range(2))
    optimizers = [wrap(model.parameters(), hs.Local(16), "SGD") for model in (first, second)]
    take_steps(optimizers[0], steps(98, 104))
    hs.save_checkpoint(tmp_path / "run.pt", first, optimizers[0])
    assert_replicas_equal(first)
    take_steps(optimizers[1], steps(3, 0))
    hs.load_checkpoint(tmp_path / "run.pt", second, optimizers[1])
    assert_equal(second, values(first))
    take_steps(optimizers[1], steps(0, 5))
    hs.broadcast_parameters(second.state_dict(), 0)
    assert_replicas_equal(second)
    assert not torch.equal(first[0], second[0])


@two
def test_a_joined_rank_serves_turns_flushes_and_averages_of_the_others(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(4), "SGD")
    for step in steps(2, 9):
        take_steps(optimizer, [step])
        assert hs.allreduce(torch.ones(1), op=hs.Sum).item() == (2 if step < 2 else 1)
        if step in (4, 5):
            optimizer.flush()
    assert hs.join() == 1
    assert_replicas_equal(params)


@two
@pytest.mark.parametrize("joins", [False, True])
def test_a_rank_that_flushes_one_optimizer_serves_the_others_too(device, joins):
    alone, models = parameters(device), [parameters(device) for _ in range(2)]
    optimizer = wrap(alone, hs.Local(4), "SGD")
    take_steps(optimizer, steps(2, 7))
    optimizer.flush()
    optimizers = [wrap(params, hs.Local(4), "SGD") for params in models]
    for step in steps(2, 7):
        for optimizer in optimizers:
            take_steps(optimizer, [step])
    for end in [hs.join] if joins else [own.flush for own in optimizers]:
        end()
    for params in models:
        assert_equal(params, values(alone))


@two
def test_a_flush_does_not_wait_for_an_optimizer_that_only_one_rank_still_has(device):
    kept = [wrap(parameters(device), hs.Local(2))]
    take_steps(kept[0], range(2))
    kept[0].flush()
    del kept[: hs.rank()]
    params = parameters(device)
    optimizer = wrap(params, hs.Local(2))
    take_steps(optimizer, steps(1, 3))
    optimizer.flush()
    assert_replicas_equal(params)


@two
def test_a_rank_may_thaw_a_parameter_after_another_has_finished(device):
    params = parameters(device)
    start = values([params[0].requires_grad_(False)])
    optimizer = wrap(params, hs.Local(3), "SGD")
    for step in steps(2, 8):
        params[0].requires_grad_(step >= 4)
        optimizer.zero_grad()
        sum(p.square().sum() * (1 + hs.rank()) for p in params).backward()
        optimizer.step()
    optimizer.flush()
    assert_replicas_equal(params)
    assert (values(params)[0] != start[0]).all()


@two
@leaves_a_wreck
@pytest.mark.parametrize("rule", ["SGD", "Signum"])
def test_a_rank_that_stops_in_the_warm_up_is_told_and_the_run_can_be_saved(device, tmp_path, rule):
    model = torch.nn.ParameterList(parameters(device))
    optimizer = wrap(model.parameters(), hs.Local(4, warmup_steps=5), rule)
    with pytest.raises(hs.MismatchError, match=r"rank 1 steps where rank 0 flushes.*synchronous"):
        take_steps(optimizer, steps(2, 3))
        optimizer.flush()
    hs.save_checkpoint(tmp_path / "run.pt", model, optimizer)
    assert_replicas_equal(model)
    hs.shutdown()  # A vote's ballots have left, and will never be answered.
    hs.init()


@two
@leaves_a_wreck
def test_a_nan_that_a_flush_finds_is_raised_on_all_ranks_and_the_run_can_be_saved(device, tmp_path):
    model = torch.nn.ParameterList(parameters(device))
    optimizer = wrap(model.parameters(), hs.Local(4), "SGD", on_nonfinite="raise")
    take_steps(optimizer, range(2))
    model[1].data[0, 0] = math.nan if hs.rank() else 0
    with pytest.raises(hs.NonFiniteError, match="'p1' on rank 1"):
        hs.save_checkpoint(tmp_path / "run.pt", model, optimizer)
    hs.save_checkpoint(tmp_path / "run.pt", model, optimizer)
    assert_replicas_equal(model)
    assert all(p.isfinite().all() for p in model)


@two
@leaves_a_wreck
def test_ranks_that_began_with_other_weights_can_still_be_saved(device, tmp_path):
    model = torch.nn.ParameterList(parameters(device))
    model[0].data += hs.rank()
    optimizer = wrap(model.parameters(), hs.Local(4), "SGD")
    with pytest.raises(hs.MismatchError, match="checksum of 'p0'"):
        take_steps(optimizer, steps(1, 1))
        optimizer.flush()
    hs.broadcast_parameters(model.state_dict(), 0)
    hs.save_checkpoint(tmp_path / "run.pt", model, optimizer)
    assert_replicas_equal(model)


@two
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("flushes_again", [True, False])
def test_a_rank_that_serves_with_swapped_weights_loses_no_progress(device, dtype, flushes_again):
    ends = []
    for swaps in (False, True):
        weight = torch.zeros(200, device=device, dtype=dtype, requires_grad=True)
        optimizer = wrap([weight], hs.Local(4), "SignSGD", lr=2**-6, weight_decay=0)
        for _ in steps(60, 4):
            weight.grad = torch.full_like(weight, -1 - hs.rank())
            optimizer.step()
        if swaps:
            kept = weight.detach().clone()
            weight.data.fill_(-hs.rank())
            optimizer.flush()
            assert (weight + 0.5).abs().max() < 0.01
            weight.data.copy_(kept)
        if flushes_again or not swaps:
            optimizer.flush()
        optimizer.step()
        optimizer.flush()
        ends.append(weight.detach())
    assert all(((end - (60 + 4 + 2) / 2 * 2**-6).abs() < 0.01).all() for end in ends)


@two
def test_the_scheduler_of_a_rank_without_steps_is_not_compared(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(4), "SGD")
    take_steps(optimizer, steps(3, 0))
    optimizer.param_groups[0]["lr"] /= 10
    optimizer.flush()
    assert_replicas_equal(params)


@two
def test_after_a_join_a_rank_without_steps_serves_optimizers_that_had_a_warm_up(device):
    models = [parameters(device) for _ in range(2)]
    optimizers = [wrap(params, hs.Local(4, warmup_steps=2), "SGD") for params in models]
    for counts, ends in (((3, 3), [hs.join]), ((3, 0), [own.flush for own in optimizers])):
        for step in steps(*counts):
            for optimizer in optimizers:
                take_steps(optimizer, [step])
        for end in ends:
            end()
    assert_replicas_equal(models[0] + models[1])


@two
@leaves_a_wreck
def test_a_join_that_raises_has_ended_and_the_run_can_be_saved(device, tmp_path):
    model = torch.nn.ParameterList(parameters(device))
    optimizer = wrap(model.parameters(), hs.Local(4), "SGD", on_nonfinite="raise")
    for step in steps(2, 1):
        take_steps(optimizer, [step])
        hs.allreduce(torch.ones(1))
    model[1].data[0, 0] = math.nan if hs.rank() else 0
    with pytest.raises(hs.NonFiniteError, match="'p1' on rank 1"):
        hs.join()
    assert hs.allreduce(torch.ones(1), op=hs.Sum).item() == 2
    hs.save_checkpoint(tmp_path / "run.pt", model, optimizer)
    assert_replicas_equal(model)
