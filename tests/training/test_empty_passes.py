"""Whatever reads `.grad` after backward sees the mean, even where no hook of a parameter runs."""

import contextlib

import pytest
import torch
from torch import nn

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
