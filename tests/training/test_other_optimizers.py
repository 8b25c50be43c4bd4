"""What steps in plain torch steps when wrapped, through the wrapped optimizer's own interface."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import horosign as hs

pytestmark = pytest.mark.ranks(2)


class Picky(torch.optim.SGD):
    def zero_grad(self):
        super().zero_grad()
        return "cleared"

    def step(self, scale=1, *, closure=None):
        loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= scale * parameter.grad
        return loss

    def add_param_group(self, group, tag=None):
        super().add_param_group({**group, "tag": tag})


class Lookahead(torch.optim.Optimizer):
    """As is usual, it does not run torch's constructor."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


def own_loss(weight):
    return weight.sum() * (1 + 2 * hs.rank())


def test_arguments_and_results_are_those_of_the_wrapped_optimizer(device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = hs.DistributedOptimizer(Picky([weight], lr=1), backward_passes_per_step=9)
    assert optimizer.zero_grad() == "cleared"
    assert not inspect.signature(optimizer.zero_grad).parameters
    assert optimizer.step(3, closure=lambda: own_loss(weight).backward() or "loss") == "loss"
    optimizer.step(scale=10)
    assert weight.item() == -2 * 13
    optimizer.add_param_group({"params": [torch.zeros(1)]}, tag="new")
    assert optimizer.param_groups[1]["tag"] == "new"


def frozen(make):
    return lambda: {"params": [nn.Parameter(make(), requires_grad=False)]}


ODD_GROUPS = {
    "sparse": frozen(lambda: torch.eye(2).to_sparse()),
    "compressed rows": frozen(lambda: torch.eye(2).to_sparse_csr()),
    "inference": torch.inference_mode()(frozen(lambda: torch.ones(2))),
    "integers": frozen(lambda: torch.ones(2, dtype=torch.int8)),
    "float8": frozen(lambda: torch.ones(2).to(torch.float8_e4m3fn)),
    "complex": frozen(lambda: torch.ones(2, dtype=torch.cfloat)),
    "lazy": lambda: {"params": [nn.UninitializedParameter()]},
    "options": lambda: {
        "params": [],
        "a": np.ones(3),
        "b": torch.ones(99, 9),
        "c": np.int8(1),
        4: 1j,
    },
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("group", ODD_GROUPS)
@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda groups: torch.optim.SGD(groups, lr=1), 2),
        (lambda groups: Lookahead(torch.optim.SGD(groups, lr=1)), 2),
        (lambda groups: hs.optim.Signum(groups, lr=2**-7), 2**-7),
    ],
    ids=["SGD", "Lookahead", "Signum"],
)
def test_whatever_else_an_optimizer_holds_it_steps(group, make, step, device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = hs.DistributedOptimizer(make([ODD_GROUPS[group](), {"params": [weight]}]))
    for _ in range(2):
        optimizer.zero_grad()
        own_loss(weight).backward()
        optimizer.step()
    assert weight.item() == -2 * step


def test_a_lazy_module_may_be_wrapped_before_its_first_forward(device):
    layer = nn.LazyLinear(1, bias=False, device=device)
    optimizer = hs.DistributedOptimizer(torch.optim.SGD(layer.parameters(), lr=1))
    for _ in range(2):
        optimizer.zero_grad()
        loss = own_loss(layer(torch.ones(3, device=device)))
        nn.init.zeros_(layer.weight.data)
        loss.backward()
        optimizer.step()
        assert layer.weight.tolist() == [[-2, -2, -2]]


@pytest.mark.parametrize("compression", [hs.Compression.none, hs.Compression.fp16], ids=str)
def test_complex_gradients_are_averaged(compression, device):
    weight = nn.Parameter(torch.zeros(3, dtype=torch.cfloat, device=device))
    optimizer = hs.DistributedOptimizer(torch.optim.SGD([weight], lr=1), compression=compression)
    for _ in range(2):
        optimizer.zero_grad()
        own_loss(weight.real + 3 * weight.imag).backward()
        optimizer.step()
    assert weight.tolist() == [-4 - 12j] * 3


def test_a_refused_group_is_not_added(device):
    optimizer = hs.DistributedOptimizer(hs.optim.Lion([torch.ones(1, device=device)], lr=1e-3))
    with pytest.raises(ValueError, match="complex64"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1, dtype=torch.cfloat))]})
    assert len(optimizer.param_groups) == 1
    optimizer.step()
