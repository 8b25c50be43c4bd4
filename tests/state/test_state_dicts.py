"""broadcast_parameters on the state_dict() of unusual models."""

import copy
import gc
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import horosign as hs
from support.training import normal

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:.*(beta|quantiz|prototype)")]

EXACTLY = {"rtol": 0, "atol": 0}


def holding(device="cpu", **buffers):
    model = nn.Module()
    model.weight = nn.Parameter(torch.full((2,), float(hs.rank()), device=device))
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


def in_inference_mode(grid):
    with torch.inference_mode():
        return grid.t().clone()


KINDS = {
    "coo": lambda grid: grid.to_sparse(),
    "uncoalesced": lambda grid: torch.cat([grid[:2].to_sparse(), grid[2:].to_sparse()]),
    "csr": lambda grid: grid.to_sparse_csr(),
    "csc": lambda grid: grid.to_sparse_csc(),
    "bsr": lambda grid: grid.to_sparse_bsr((2, 2)),
    "bsc": lambda grid: grid.to_sparse_bsc((2, 2)),
    "float8": lambda grid: grid.to(torch.float8_e5m2),
    "uint64": lambda grid: grid.abs().to(torch.uint64).t(),
    "expanded": lambda grid: grid[0].expand(3, 4),
    "windows": lambda grid: grid.flatten().unfold(0, 3, 1),
    "conj": lambda grid: (grid * 1j).conj() if hs.rank() else (grid * 1j).conj().resolve_conj(),
    "neg": lambda grid: (grid * 1j).conj().imag,
    "inference": in_inference_mode,
    "quantized": lambda grid: torch.quantize_per_tensor(grid, grid.max().item(), 0, torch.qint8),
}


@pytest.mark.parametrize("root", [0, 1])
def test_a_buffer_of_any_kind_takes_the_roots_value(device, root):
    def buffers(rank):
        grid = normal((4, 4), rank, device=device).tril(rank) * 9  # Each stores another number.
        return {f"a_{name}": make(grid.clone()) for name, make in KINDS.items()}

    model = holding(device, **buffers(hs.rank()))
    hs.broadcast_parameters(model.state_dict(), root)
    for name, expected in buffers(root).items():
        own = getattr(model, name)
        assert (own.layout, own.dtype) == (expected.layout, expected.dtype), name
        pair = (t.dequantize() if t.is_quantized else t.to_dense() for t in (own, expected))
        assert torch.equal(*(t.to(torch.complex128) for t in pair)), name


class Extra(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return copy.copy(self.value) if isinstance(self.value, dict) else self.value

    def set_extra_state(self, state):
        self.value = state
        if isinstance(state, str) and state == "bad":
            raise KeyError(state)


@pytest.mark.parametrize("listed", [lambda state: state, dict.items], ids=["dict", "pairs"])
@pytest.mark.parametrize("has_weights", [False, True])
def test_extra_state_reaches_its_module(device, listed, has_weights):
    def values(rank):
        ones = torch.ones(2 + rank, device=device)
        return [rank, {"seen": ones, "n": rank}, ones + rank, 1.5 if rank else None]

    model = holding(device) if has_weights else nn.Module()
    model.parts = nn.ModuleList(map(Extra, values(hs.rank())))
    state = model.state_dict()
    hs.broadcast_parameters(listed(state), 1)
    assert_close([part.value for part in model.parts], values(1), **EXACTLY)
    assert listed is dict.items or state["parts.0._extra_state"] == 1


def test_quantized_modules_take_the_roots_weights_and_scales():
    def quantized(rank):
        torch.manual_seed(rank)
        layers = nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4)])
        model = torch.ao.quantization.quantize_dynamic(layers, dtype=torch.qint8)
        model.append(torch.ao.nn.quantized.Conv1d(1, 1, 1))[2].scale = 1.0 + rank
        model[2].set_weight_bias(
            torch.quantize_per_tensor(torch.ones(1, 1, 1), 0.5, 0, torch.qint8), None
        )
        return model

    model, x = quantized(hs.rank()), torch.ones(1, 1, 4)
    hs.broadcast_parameters(model.state_dict(), 0)
    expected = quantized(0)
    assert_close((model[0](x), model[1](x)), (expected[0](x), expected[1](x)), **EXACTLY)
    assert model[2].scale == 1


def test_views_of_one_buffer_none_and_added_keys_are_taken(device):
    flat = torch.arange(6.0, device=device) + hs.rank()
    model, step = holding(device, a=flat[:4], b=flat[2:]), torch.tensor(hs.rank())
    state = model.state_dict()
    state.update(nothing=None, step=step, dtype=torch.int8)
    hs.broadcast_parameters(state, 0)
    assert flat.tolist() == list(range(6)) and step == 0


class ReadOnly(nn.Module):
    def get_extra_state(self):
        return hs.rank()


def rows(rank):
    return torch.ones(2).expand(2, 2) if rank else torch.eye(2)


def views(rank):
    flat = torch.zeros(3)
    return {"a": flat[:2], "b": flat[1:]} if rank else {"a": flat[:2] + 1, "b": flat[1:] + 2}


REFUSED = {
    "a setter that raises": (lambda r: Extra("good" if r else "bad"), "odd._extra_state.*bad"),
    "no setter": (lambda r: ReadOnly(), "does not restore 'odd._extra_state'"),
    "no pickle": (lambda r: Extra(r and threading.Lock()), "'odd._extra_state' cannot be compared"),
    "expanded on one rank": (lambda r: holding(t=rows(r)), "'odd.t' .* share memory"),
    "views on one rank": (lambda r: holding(**views(r)), "'odd.a' shares memory"),
    "lazy": (lambda r: nn.LazyLinear(2) if r else nn.Linear(2, 2), "'odd.bias' is not initialized"),
    "meta": (lambda r: nn.Linear(2, 2, device="meta" if r else "cpu"), "'odd.bias' is on 'meta'"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_names_the_key_on_every_rank_and_changes_nothing(fault):
    make, words = REFUSED[fault]
    model = holding(table=torch.ones(3, 3).tril(hs.rank()).to_sparse())
    model.extra, model.odd = Extra(hs.rank()), make(hs.rank())
    before = [buffer.clone() for buffer in model.buffers()]
    value = getattr(model.odd, "value", None)
    with pytest.raises(ValueError, match=f"on rank 1: .*{words}"):
        hs.broadcast_parameters(model.state_dict(), 0)
    assert (model.weight == hs.rank()).all() and model.extra.value == hs.rank()
    assert getattr(model.odd, "value", None) is value
    assert_close(list(model.buffers()), before, **EXACTLY)


@pytest.mark.parametrize("modules", [0, 2])
def test_extra_state_without_one_module_to_take_it_is_refused_only_if_it_differs(modules):
    hs.broadcast_parameters({"_extra_state": {"a", "b", "c"}}, 0)
    twins = [Extra(70 + hs.rank()) for _ in range(modules)]
    with pytest.raises(ValueError, match=r"'_extra_state' differs from the root's.*broadcast_obj"):
        hs.broadcast_parameters({"_extra_state": 70 + hs.rank()}, 0)
    assert all(twin.value == 70 + hs.rank() for twin in twins)


def test_only_the_scan_of_the_heap_leads_from_a_state_dict_to_its_module(monkeypatch):
    model = holding()
    model.extra = Extra(hs.rank())
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="cannot find that module"):
        patch.setattr(gc, "get_objects", list)
        hs.broadcast_parameters(model.state_dict(), 0)
    hs.broadcast_parameters(model.state_dict(), 0)
    assert model.extra.value == 0


def test_only_a_collection_tells_a_module_from_a_twin_that_is_garbage(monkeypatch):
    model, twin = Extra(80 + hs.rank()), Extra(80 + hs.rank())
    twin.cycle = [twin]
    gc.disable()
    try:
        del twin
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="2 modules fit"):
            patch.setattr(gc, "collect", int)
            hs.broadcast_parameters(model.state_dict(), 0)
        hs.broadcast_parameters(model.state_dict(), 0)
    finally:
        gc.enable()
    assert model.value == 80
