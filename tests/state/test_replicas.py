"""Sending objects, weights and optimizer state."""

import collections
import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import horosign as hs
import horosign.torch as hvd
from support.samples import assert_job_is_usable
from support.training import Rig, push, weights

pytestmark = pytest.mark.ranks(2, 3)

EXACTLY = {"rtol": 0, "atol": 0}
Pair = collections.namedtuple("Pair", "first second")


def test_objects_arrive_whatever_the_other_ranks_pass():
    rank = hvd.rank()
    payload = {"closure": lambda x: x + rank, "tensor": torch.tensor([rank]), "big": bytes(10**6)}
    arrived = hvd.broadcast_object(payload if rank == 1 else None, root_rank=1)
    assert (arrived["closure"](1), arrived["tensor"], arrived["big"]) == (2, 1, bytes(10**6))
    assert hvd.broadcast_object(rank or None) is None
    expected = [None, "x" * 100_000, {2}][: hvd.size()]
    assert hvd.allgather_object(expected[rank]) == expected


@pytest.mark.parametrize("call", [hvd.allgather_object, lambda obj: hvd.broadcast_object(obj, 1)])
def test_an_object_that_cannot_be_pickled_leaves_nobody_waiting(call, device):
    is_culprit = hvd.rank() == 1
    with pytest.raises(TypeError if is_culprit else hvd.HorosignError, match="pickle"):
        call(threading.Lock() if is_culprit else 0)
    assert_job_is_usable(device)


def model_of(rank, device):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 2))
    model[2].bias = model[0].bias
    model.register_buffer("mask", torch.rand(9) > 0.5)
    model.register_buffer("phase", torch.randn(3, dtype=torch.complex64))
    model[1].num_batches_tracked += rank
    return model.to(device, memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "listed",
    [
        lambda model: model.state_dict(),
        lambda model: dict(sorted(model.state_dict().items(), reverse=hvd.rank() == 1)),
        lambda model: model.state_dict(keep_vars=True).items(),
        lambda model: (tensor for tensor in [*model.parameters(), *model.buffers()]),
    ],
    ids=["dict", "dict in another order", "pairs", "tensors"],
)
def test_broadcast_parameters_overwrites_in_place(listed, device):
    model = model_of(hvd.rank(), device)
    hvd.broadcast_parameters(listed(model), root_rank=1)
    assert_close(model.state_dict(), model_of(1, device).state_dict(), **EXACTLY)


def test_broadcast_parameters_names_what_differs_and_changes_nothing(device):
    mine = torch.full((3,), float(hvd.rank()), device=device)
    for odd, cause in [
        ({"a": mine, "b": mine[:2].clone()}, r"'b' is torch.float32 \[2\].* on rank 1"),
        ({"a": mine}, "'b' is missing on rank 1"),
    ]:
        with pytest.raises(hvd.MismatchError, match=cause):
            hvd.broadcast_parameters(odd if hvd.rank() == 1 else {"a": mine, "b": mine + 0}, 0)
    assert (mine == hvd.rank()).all()
    hvd.broadcast_parameters([], 0)


def trained(kind, rank, steps, device):
    """A model and its optimizer, whose options and state depend on `rank`."""
    model = model_of(rank, device)
    optimizer = kind(model.parameters(), lr=1e-3 * (rank + 1))
    batch = torch.randn(4, 2, 4, 4).to(device)

    def closure():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def assert_identical(a, b):
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert_close(a, b, **EXACTLY, check_stride=True)
    elif isinstance(a, dict):
        assert a.keys() == b.keys()
        assert_identical([a[key] for key in a], [b[key] for key in a])
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_identical(*pair)
    else:
        assert np.array_equal(a, b)


@pytest.mark.parametrize("name", ["SGD", "Adam", "NAdam", "Adagrad", "RMSprop", "ASGD", "LBFGS"])
def test_every_rank_gets_the_roots_state_and_options_without_a_step(name, device):
    kind = getattr(torch.optim, name)
    if name == "LBFGS":  # It cannot flatten channels_last.
        model = nn.Linear(2, 1).to(device)
        optimizer = kind(model.parameters(), lr=0.1 * (hvd.rank() + 1), max_iter=3)
        if hvd.rank() == 1:
            optimizer.step(lambda: (loss := model.weight.pow(4).sum(), loss.backward())[0])
    else:
        model, optimizer = trained(kind, hvd.rank(), [0, 2, 1][hvd.rank()], device)
    weights = copy.deepcopy(model.state_dict())
    expected = hvd.broadcast_object(copy.deepcopy(optimizer.state_dict()), 1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert_identical(optimizer.state_dict(), expected)
    assert_close(model.state_dict(), weights, **EXACTLY)


def test_state_keeps_its_python_types_and_dtypes(device):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    counts = torch.tensor([2**40 + 1], device=device)
    state = {"counts": counts, "fp32": torch.full((2,), 1 / 3, device=device), "flag": True}
    state |= {"text": "warm", "nested": [{"mode": "a"}, (counts,)], "none": None}
    state |= {"array": np.arange(3), "pair": Pair(1, 2.0)}
    options = {"lr": torch.tensor(0.5), "tag": "decay", "range": (1, 2.0), "flag": False}
    if hvd.rank() == 0:
        optimizer.state[weight] = dict(state)
        optimizer.param_groups[0].update(options)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_identical(optimizer.state[weight], state)
    assert_identical({key: optimizer.param_groups[0][key] for key in options}, options)


def test_an_empty_root_empties_all_and_gives_trainable_parameters_zero_gradients(device):
    model = nn.ModuleList([nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2)]).to(device)
    table, weight, frozen = model.parameters()
    frozen.requires_grad = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if hvd.rank() == 1:
        optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight)
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    assert not optimizer.state and frozen.grad is None
    assert table.grad.is_sparse and not table.grad.to_dense().any()
    assert not weight.grad.is_sparse and not weight.grad.any()
    table.grad = None
    hvd.broadcast_optimizer_state(torch.optim.SparseAdam([table]), 0)
    assert table.grad.is_sparse


@pytest.mark.filterwarnings("ignore:horosign. this job has")
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_sign_optimizer_at_the_roots_step_keeps_its_momentum_but_not_its_master(wrapped, device):
    def after(rank):
        weight = nn.Parameter(torch.full((3,), rank + 1.0, dtype=torch.bfloat16, device=device))
        optimizer = hvd.optim.Signum([weight], lr=1e-3)
        for _ in range([2, 2, 1][rank]):
            weight.grad = torch.full_like(weight, rank + 1)
            optimizer.step()
        return optimizer

    optimizer = hvd.DistributedOptimizer(after(hvd.rank())) if wrapped else after(hvd.rank())
    hvd.broadcast_optimizer_state(optimizer, 0)
    expected = after(1 if hvd.rank() == 1 else 0).state_dict()["state"][0]
    expected["master"] = after(0).state_dict()["state"][0]["master"]
    assert_identical(optimizer.state_dict()["state"][0], expected)


def test_optimizers_over_different_parameters_are_refused_everywhere(device):
    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(2 + (hvd.rank() == 1), device=device))])
    with pytest.raises(hvd.MismatchError, match=r"parameter 0 of group 0 is \[3\] on rank 1"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert_job_is_usable(device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["does not fit", "cannot be sent"])
def test_a_refused_broadcast_of_an_optimizer_leaves_state_and_carry_as_they_were(device, fault):
    rig = Rig(weights(device), ("SignAdamW", None))
    for step in range(3):
        rig.step(push(step))
    if hvd.rank() == 1:
        rig.optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
    else:
        lock = {"lock": threading.Lock()} if fault == "cannot be sent" else {}
        rig.optimizer.register_state_dict_post_hook(lambda _, state: state | lock)
    with pytest.raises(ValueError, match=rf"refused on rank \d: .*state {fault}"):
        hvd.broadcast_optimizer_state(rig.optimizer, 0)
    for step in range(3):
        rig.step(push(step))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "schedule",
    [None, hs.Local(2), hs.Local(2, warmup_steps=9), hs.Delayed(), hs.Delayed(9), hs.Async()],
    ids=str,
)
def test_replicas_that_have_parted_are_not_saved_until_they_are_mended(device, tmp_path, schedule):
    model, path = torch.nn.Linear(4, 2).to(device), tmp_path / "run.pt"
    hs.broadcast_parameters(model.state_dict(), 0)
    optimizer = hs.optim.Signum(model.parameters(), lr=0.01)
    optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=schedule)
    for _ in range(3):
        model(torch.full((4,), 1.0 + hs.rank(), device=device)).square().sum().backward()
        optimizer.step()
    optimizer.flush()
    model.bias.data += hs.rank()
    for end in (optimizer.flush, lambda: hs.save_checkpoint(path, model, optimizer)):
        with pytest.raises(hs.MismatchError, match=r"'bias'.*broadcast_parameters.*op=hs.Average"):
            end()
    assert not path.exists()
    hs.broadcast_parameters(model.state_dict(), 0)
    hs.save_checkpoint(path, model, optimizer)
    assert path.exists() == (hs.rank() == 0)
