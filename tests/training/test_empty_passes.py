"""Whatever reads `.grad` after backward sees the mean, even where no hook of a parameter runs."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import horosign as hs

pytestmark = pytest.mark.ranks(2)
STAND_INS = {
    "a leaf": lambda: torch.ones((), requires_grad=True),
    "zero": lambda: torch.ones(3, requires_grad=True).sum() * 0,
    "the mean of nothing": lambda: torch.ones(0, requires_grad=True).mean(),
}


def wrapped(device, **wrapping):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.zeros_(model.weight)
    return model, hs.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), **wrapping)


def loss(model, gradient):
    return model(model.weight.new_tensor([gradient])).sum()


def test_a_rank_with_an_empty_batch_has_the_mean_when_backward_returns(device):
    model, optimizer = wrapped(device)
    for step, stand_in in enumerate(STAND_INS.values()):
        optimizer.zero_grad()
        (stand_in() if hs.rank() == step % 2 else loss(model, 8)).backward()
        assert model.weight.grad.item() == 4
        nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()
    assert model.weight.item() == -3


@pytest.mark.parametrize("way", ["no_sync", "counted"])
def test_an_empty_batch_counts_in_an_accumulation(way, device):
    model, optimizer = wrapped(device, op=hs.Sum, backward_passes_per_step=1 + (way == "counted"))
    for empty in (0, 1):
        optimizer.zero_grad()
        for number in (0, 1):
            holds = way == "no_sync" and not number
            with optimizer.no_sync() if holds else contextlib.nullcontext():
                is_empty = hs.rank() and number == empty
                (STAND_INS["zero"]() if is_empty else loss(model, 1)).backward()
        assert model.weight.grad.item() == 3
        optimizer.step()


@pytest.mark.parametrize(("op", "expected"), [(hs.Average, -2), (hs.Sum, -4)])
def test_a_rank_that_skips_backward_takes_the_clipped_result(op, expected, device):
    model, optimizer = wrapped(device, op=op)
    for step in range(2):
        optimizer.zero_grad()
        if hs.rank() == step:
            loss(model, 8).backward()
            model.weight.grad /= 4
        optimizer.step()
    assert model.weight.item() == expected


def test_a_backward_of_one_ranks_own_is_no_pass(device):
    model, optimizer = wrapped(device)
    for _ in range(2):
        if hs.rank() == 0:
            (nn.Linear(1, 1)(torch.ones(1)).sum() * 0).backward()
            torch.ones(3, requires_grad=True).sum().backward()
            (loss(model, 1) * (x := torch.zeros((), requires_grad=True))).backward(inputs=[x])
        hs.barrier()
        optimizer.zero_grad()
        loss(model, 1 + 2 * hs.rank()).backward()
        optimizer.step()
    assert model.weight.item() == -4


def test_the_mean_is_there_after_torch_has_swapped_the_parameters(device):
    model, optimizer = wrapped(device)

    def load():
        model.load_state_dict({"weight": torch.zeros(1, 1)})

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for swap in (load, lambda: (load(), load()), model.double, model.float):
            optimizer.zero_grad()
            swap()
            loss(model, 1 - 4 * hs.rank()).backward()
            assert model.weight.grad.item() == -1
            optimizer.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_a_lazy_module_has_the_mean_after_its_first_backward(device):
    model = nn.LazyLinear(1, bias=False, device=device)
    optimizer = hs.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    model(torch.tensor([1.0 + 2 * hs.rank()], device=device)).sum().backward()
    assert model.weight.grad.item() == 2
    optimizer.zero_grad()


def hold_back(way, model, optimizer, scale=lambda loss: loss):
    """Passes with a mean of 3, after which some rank cannot know that no other will follow."""
    if way == "a short accumulation":
        optimizer.backward_passes_per_step = 2
        scale(loss(model, [10, -4][hs.rank()])).backward()
        return
    with optimizer.no_sync():
        scale(loss(model, [-6, 10][hs.rank()])).backward()
    if hs.rank() == 0:
        scale(loss(model, 2)).backward()


held_back = pytest.mark.parametrize("way", ["a short accumulation", "a skipped last pass"])


@held_back
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_acts_on_the_mean_of_passes_that_were_held_back(way, clip, device):
    model, optimizer = wrapped(device)
    for _ in range(2):
        optimizer.zero_grad()
        hold_back(way, model, optimizer)
        assert clip(model.parameters(), 1) in (3, None)
        optimizer.step()
    assert model.weight.item() == pytest.approx(-2)


@held_back
@pytest.mark.parametrize(("limit", "expected"), [(None, -3), (1, -1)])
def test_a_scaler_unscales_the_mean_of_passes_that_were_held_back(way, limit, expected, device):
    (model, optimizer), scaler = wrapped(device), torch.amp.GradScaler(torch.device(device).type)
    hold_back(way, model, optimizer, scaler.scale)
    scaler.unscale_(optimizer)
    if limit:
        clip_grad_value_(model.weight, limit)
    scaler.step(optimizer)
    assert model.weight.item() == expected


@held_back
def test_an_edit_that_misses_the_mean_is_refused_and_the_remedy_works(way, device):
    model, optimizer = wrapped(device)
    with pytest.raises(hs.MismatchError, match=r"'parameter.0' .* call optimizer.synchronize"):
        hold_back(way, model, optimizer)
        model.weight.grad.clamp_(-1, 1)
        optimizer.step()
    assert model.weight.item() == 0
    optimizer.zero_grad()
    hold_back(way, model, optimizer)
    optimizer.synchronize()
    model.weight.grad.clamp_(-1, 1)
    with optimizer.skip_synchronize():
        optimizer.step()
    assert model.weight.item() == -1


def test_clipping_that_misses_another_ranks_last_pass_is_refused(device):
    model, optimizer = wrapped(device)
    with pytest.raises(hs.MismatchError, match="rank 0 changed the gradient"):
        for _ in range(1 + hs.rank()):
            loss(model, 8).backward()
        clip_grad_value_(model.weight, 1)
        optimizer.step()
    optimizer.zero_grad()
    for _ in range(1 + hs.rank()):  # Here no clipping comes too early.
        loss(model, 8).backward()
        clip_grad_value_(model.weight, 1)
    optimizer.step()
    assert model.weight.item() == -1


def test_clipping_inside_no_sync_or_of_other_parameters_reduces_nothing(device):
    (model, optimizer), other = wrapped(device), nn.Linear(1, 1)
    with optimizer.no_sync():
        loss(model, [10, -4][hs.rank()]).backward()
        clip_grad_value_(model.weight, 6)
    clip_grad_norm_(other.parameters(), 1)
    assert model.weight.grad.item() == [6, -4][hs.rank()]
    optimizer.step()
    assert model.weight.item() == -1


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch cannot compile its own clipping")
def test_clipping_still_compiles_into_one_graph(device):
    gc.collect()  # Another test's optimizer may hold a pass back.
    model, optimizer = wrapped(device)
    loss(model, 8).backward()
    assert torch.compile(clip_grad_norm_, fullgraph=True, backend="eager")([model.weight], 1) == 8
    optimizer.zero_grad()
