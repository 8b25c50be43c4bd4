"""Inputs that every rank can make for all ranks, so that each computes what to expect alone."""

import math
import os

import numpy as np
import torch

import horosign as hs
from support import reference

FLOATS = [getattr(torch, name) for name in reference.FLOATS]
NUMBERS = FLOATS + [getattr(torch, name) for name in reference.INTEGERS]


def of_rank(rank, shape, dtype=torch.float32, seed=0):
    values = np.random.default_rng([rank, seed]).standard_normal(shape) * 3
    tensor = torch.as_tensor(values, dtype=torch.float64)
    if dtype == torch.bool:
        return tensor > 0
    return (tensor.abs() if dtype == torch.uint8 else tensor).to(dtype)


def of_all(shape, dtype=torch.float32, seed=0):
    """A CPU tensor for each rank."""
    return [of_rank(rank, shape, dtype, seed) for rank in range(hs.size())]


def _in_rank_order(shape, device):
    """Whether horosign promises that of a sum or product. NCCL's allreduce takes the large ones."""
    is_staged = os.environ.get("HOROSIGN_GPU_TRANSPORT") == "mpi"
    return device == "cpu" or is_staged or np.prod(shape) < 1000


def terms(shape, device, dtype=torch.float32, seed=0):
    """As `of_all`, for an allreduce. Where its order is open, no order rounds these.

    They are then whole numbers from 1 to 3 of either sign, of which bfloat16 holds five's product.
    """
    tensors = of_all(shape, dtype, seed)
    if _in_rank_order(shape, device) or not dtype.is_floating_point:
        return tensors
    return [x.abs().round().clamp(1, 3).copysign(x) for x in tensors]


def prescale(factor, shape, device):
    """`factor`, or where the order is open the nearest power of two, which keeps `terms` exact."""
    return factor if _in_rank_order(shape, device) else 2.0 ** round(math.log2(factor))


def own(tensors, device):
    return tensors[hs.rank()].to(device, copy=True)


def reduced(tensors, op, prescale=1.0, postscale=1.0, device="cpu"):
    """What the reference gives for an allreduce of `tensors`."""
    kinds = {hs.Average: "sum", hs.Sum: "sum", hs.Min: "min", hs.Max: "max", hs.Product: "product"}
    result = reference.reduce(
        [reference.array(tensor) for tensor in tensors],
        kinds[op],
        prescale=prescale,
        postscale=postscale,
        divisor=len(tensors) if op == hs.Average else 1,
        dtype=tensors[0].dtype,
        gpu=device != "cpu",
    )
    return torch.as_tensor(np.asarray(result)).to(tensors[0].dtype)


def voted(tensors, abstain=True, step=0):
    verdict = reference.vote([reference.array(tensor) for tensor in tensors], abstain, step)
    return torch.as_tensor(np.asarray(verdict)).to(tensors[0].dtype)


def assert_same(result, expected, device):
    """Bit for bit, in the expected dtype and on `device`."""
    assert (result.dtype, result.device.type) == (expected.dtype, torch.device(device).type)
    assert reference.same_bits(reference.array(result), reference.array(expected)), (
        f"got {result}, expected {expected}"
    )


def assert_all_same(results, expected, device):
    assert type(results) is list
    for result, one in zip(results, expected, strict=True):
        assert_same(result, one, device)


def assert_job_is_usable(device):
    total = hs.allreduce(torch.tensor(hs.rank() + 1, device=device), op=hs.Sum)
    assert total == hs.size() * (hs.size() + 1) // 2
