"""A script may put other weights into the model around a flush, and take them out again."""

import itertools
import math

import pytest
import torch

import horosign as hs
from support.scheduling import (
    assert_equal,
    assert_replicas_equal,
    leaves_a_wreck,
    parameters,
    take_steps,
    values,
    wrap,
    wreck_cleared,  # noqa: F401
)
from support.training import warns

pytestmark = pytest.mark.ranks(2)
# Under Async the default quorum of two ranks is both, so that a run can be repeated bit for bit.
KINDS = {
    "Delayed": (hs.Delayed(), "SignAdamW"),
    "Delayed-SGD": (hs.Delayed(), "SGD"),
    "Delayed-no-local-step": (hs.Delayed(local_update=False), "Signum"),
    "Async": (hs.Async(), "Signum"),
    "Async-no-local-step": (hs.Async(local_update=False), "Lion"),
    "Local": (hs.Local(2, 0.8, 0.6), "SignAdamW"),
    "Local-SGD": (hs.Local(2, delay=2), "SGD"),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_schedule = pytest.mark.parametrize("kind", ["Delayed", "Async", "Local"])


def trained(device, kind):
    """Of 32 and of 16 bits, and one strided, with verdicts outstanding."""
    params = parameters(device) + parameters(device, torch.bfloat16, [(70,)])
    params.append(torch.nn.Parameter(parameters(device, shapes=[(6, 8)])[0].data.t()[::2]))
    optimizer = wrap(params, *KINDS[kind])
    take_steps(optimizer, range(3))
    return params, optimizer


def copies(params):
    return [parameter.detach().clone() for parameter in params]


def put(params, tensors):
    for parameter, tensor in zip(params, tensors, strict=True):
        parameter.data.copy_(tensor)


def average(params):
    """It differs between ranks. As in 16 bits, some elements and a tensor equal the model's."""
    tensors = [tensor * 0.5 + hs.rank() for tensor in copies(params)]
    tensors[0][:5] = params[0].detach()[:5]
    return [*tensors[:2], params[2].detach().clone(), *tensors[3:]]


def assert_shown(params, tensors, kind):
    """The model that a flush makes of the `tensors` which each rank has put in."""
    if not kind.startswith("Local"):
        return assert_equal(params, hs.broadcast_object(values(tensors)))
    assert_replicas_equal(params)
    for parameter, tensor in zip(params, tensors, strict=True):
        # The shared weights are near twice these, so that is about the distance.
        bound = hs.allreduce(tensor.float().abs().max() + 2 * hs.rank()) / 12
        assert (parameter - hs.allreduce(tensor.float())).abs().max() <= bound


def swap_and_flush(params, optimizer, kind):
    """Returns what the model held before."""
    kept, tensors = copies(params), average(params)
    put(params, tensors)
    optimizer.flush()
    assert_shown(params, tensors, kind)
    return kept


def ending(params, optimizer):
    take_steps(optimizer, range(3, 5))
    optimizer.flush()
    return [*params, *(optimizer.state[p].get("master", p) for p in params)]


def plain_run(device, kind):
    """The weights after a flush with no swap, and at the end."""
    params, optimizer = trained(device, kind)
    optimizer.flush()
    return values(params), values(ending(params, optimizer))


@every_kind
@pytest.mark.parametrize("flushes_first", [False, True])
def test_ranks_hold_what_was_swapped_in_and_its_undoing_leaves_no_trace(
    device, kind, flushes_first
):
    flushed, end = plain_run(device, kind)
    for flushes_last in (True, False):
        params, optimizer = trained(device, kind)
        if flushes_first:
            optimizer.flush()
        kept = swap_and_flush(params, optimizer, kind)
        swap_and_flush(params, optimizer, kind)
        shown = values(params)
        optimizer.flush()
        assert_equal(params, shown)
        put(params, kept)
        if flushes_last:
            optimizer.flush()
            assert_equal(params, flushed)
        elif kind.startswith("Local") and not flushes_first:  # The flush leaves no trace either.
            end = values(ending(*trained(device, kind)))
        assert_equal(ending(params, optimizer), end)


# Under Local, the master of a 16-bit weight comes back only if that weight was swapped.
@pytest.mark.parametrize(
    ("kind", "swapped"),
    [*itertools.product(["Delayed", "Async"], [[], [1, 3]]), ("Local", [3]), ("Local", [1, 3])],
    ids=str,
)
def test_a_swap_that_changes_only_some_tensors_or_none_leaves_no_trace(device, kind, swapped):
    flushed, end = plain_run(device, kind)
    params, optimizer = trained(device, kind)
    kept, tensors = copies(params), average(params)
    put([params[n] for n in swapped], [tensors[n] for n in swapped])
    optimizer.flush()
    assert_replicas_equal(params)
    put(params, kept)
    optimizer.flush()
    assert_equal(params, flushed)
    assert_equal(ending(params, optimizer), end)


@every_schedule
def test_a_checkpoint_holds_what_was_swapped_in_and_training_can_go_on_from_it(
    device, kind, tmp_path
):
    path = hs.broadcast_object(tmp_path / "run.pt")
    (params, optimizer), (others, second) = trained(device, kind), trained(device, kind)
    put(params, tensors := average(params))
    hs.save_checkpoint(path, torch.nn.ParameterList(params), optimizer)
    hs.load_checkpoint(path, torch.nn.ParameterList(others), second)
    assert_shown(others, tensors, kind)
    assert_equal(ending(params, optimizer), values(ending(others, second)))


@every_schedule
@leaves_a_wreck
def test_a_second_flush_keeps_a_load_and_finds_a_change_on_one_rank(device, kind):
    params, optimizer = trained(device, kind)
    swap_and_flush(params, optimizer, kind)
    put(params, loaded := [torch.full_like(parameter, 3) for parameter in params])
    optimizer.flush()
    assert_equal(params, values(loaded))
    params[1].data += hs.rank()
    with pytest.raises(hs.MismatchError, match="checksum of 'p1'"):
        optimizer.flush()


@pytest.mark.parametrize("kind", ["Delayed-no-local-step", "Async-no-local-step"])
def test_going_back_to_the_weights_of_the_last_flush_is_a_load(device, kind):
    params, optimizer = trained(device, kind)
    optimizer.flush()
    kept = copies(params)
    take_steps(optimizer, [3])
    optimizer.flush()
    put(params, kept)
    optimizer.flush()
    assert_equal(params, values(kept))


@pytest.mark.parametrize("kind", ["Delayed", "Delayed-SGD"])
def test_the_last_verdict_moves_an_edit_of_a_few_elements_which_can_be_undone_too(device, kind):
    flushed, end = plain_run(device, kind)
    params, optimizer = trained(device, kind)
    kept = copies(params)
    params[1].data[0] = 7 + hs.rank()
    with warns("'p1'", "shared_weights()"):
        optimizer.flush()
    assert_replicas_equal(params)
    assert ((params[1][0] - 7).abs() < 0.2).all() and (params[1][0] != 7).all()
    assert_equal([params[1][1:]], [flushed[1][1:]])
    put(params, kept)
    assert_equal(ending(params, optimizer), end)


def test_a_rank_that_has_taken_no_step_since_the_last_flush_can_swap_or_load(device):
    ends = []
    for swaps in (False, True):
        params = parameters(device) + parameters(device, torch.bfloat16, [(70,)])
        optimizer = wrap(params, hs.Async(math.inf, quorum=1))
        optimizer.flush()
        take_steps(optimizer, range(3 * hs.rank()))
        if swaps:
            put(params, swap_and_flush(params, optimizer, "Async"))
        optimizer.flush()
        params[0].data.mul_(0.5)
        take_steps(optimizer, range(3 * hs.rank()))
        hs.barrier()  # The steps after a load do not wait for the other rank.
        optimizer.flush()
        ends.append(params)
    assert_equal(ends[1], values(ends[0]))


@every_schedule
def test_a_swap_with_no_step_since_a_load_or_another_swap_gives_one_model(device, kind, tmp_path):
    path = hs.broadcast_object(tmp_path / "run.pt")
    params, optimizer = trained(device, kind)
    hs.save_checkpoint(path, model := torch.nn.ParameterList(params), optimizer)
    saved = values(params)
    for loads in (False, False, True):
        if loads:
            hs.load_checkpoint(path, model, optimizer)
        kept = copies(params)
        put(params, average(params))
        optimizer.flush()
        assert_replicas_equal(params)
        put(params, kept)
        optimizer.flush()
        assert_equal(params, saved)


def test_under_local_a_parameter_may_be_frozen_straight_after_a_swap_is_undone(device):
    flushed, _ = plain_run(device, "Local")
    params, optimizer = trained(device, "Local")
    put(params, swap_and_flush(params, optimizer, "Local"))
    params[0].requires_grad_(False).grad = None
    optimizer.step()
    optimizer.flush()
    assert_equal(params[:1], flushed[:1])
    assert_replicas_equal(params)
