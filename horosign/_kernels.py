"""How tensors are handed to the kernels: dtypes, tables of slots, planes of bits, devices."""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterable
from itertools import islice

import numpy as np
import numpy.typing as npt
import torch

from horosign import _core, _torch
from horosign._errors import HorosignError

# The numbers and fields below are those of csrc/kernels/types.h.
VOTING_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_OTHER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
DTYPES = {dtype: code for code, dtype in enumerate(VOTING_DTYPES + _OTHER_DTYPES)}
WORD_BITS = 64

SLOT = np.dtype(
    [(name, "u8") for name in ("gradient", "weight", "master", "state0", "state1", "state2")]
    + [(name, "i8") for name in ("numel", "first_word", "zero_negative")]
    + [(name, "f8") for name in ("beta1", "beta2", "eps", "bias1", "bias2", "lr", "decay")]
)
TRACK = np.dtype(
    [
        ("weight", "u8"),
        ("shared", "u8"),
        ("numel", "i8"),
        ("first_word", "i8"),
        ("moves", "f8", (3, 2)),
    ]
)
STRETCH = np.dtype(
    [(name, "u8") for name in ("weight", "master", "shared", "momentum")]
    + [(name, "i8") for name in ("numel", "first_word")]
)

Slots = npt.NDArray[np.void]


class Rule(enum.IntEnum):
    SIGN = 0
    MOMENTUM = 1
    ADAMW = 2
    CARRY = 3


def words_for(numel: int) -> int:
    return -(-numel // WORD_BITS)


def zero_votes_negative(position: int, voters: int, step: int) -> int:
    """1 if a zero votes -1 in a one-bit ballot, else 0.

    Half of the ranks take each side, they swap at every step, and the odd one out moves on every
    second step. So zeros cancel, and a rank that alone has a gradient still gets its way.
    """
    return ((position + step // 2) % voters + step) % 2


def table(slots: Slots, dtype: torch.dtype, rule: Rule = Rule.SIGN) -> tuple[int, int, int, int]:
    """Describe contiguous `slots` to a kernel. The caller holds them until the call returns."""
    return slots.ctypes.data, len(slots), DTYPES[dtype], rule


def planes(bits: torch.Tensor) -> tuple[int, int]:
    """The addresses of a ballot's or verdict's planes: the one or two rows of an int64 tensor."""
    first = bits.data_ptr()
    return first, first + 8 * bits.stride(0) if bits.shape[0] == 2 else 0


@functools.cache
def cpu_path() -> str:
    """The instruction set in use: the fastest, unless HOROSIGN_CPU_PATH names another."""
    paths = _core.cpu_paths()
    path = os.environ.get("HOROSIGN_CPU_PATH") or paths[0]
    if path not in paths:
        raise ValueError(f"HOROSIGN_CPU_PATH is {path!r}; on this processor use one of {paths}")
    return path


def cuda_built() -> bool:
    """Whether this installation holds the CUDA kernels."""
    return importlib.util.find_spec("horosign._cuda") is not None


@functools.cache
def gpu(index: int) -> _core.Gpu:
    if not cuda_built():
        raise HorosignError(
            f"a tensor is on cuda:{index}, but horosign was built without its CUDA kernels; "
            "install it again with `HOROSIGN_CUDA=1 pip install --force-reinstall --no-deps "
            "--no-cache-dir`, which fetches nvcc if need be, or keep the model on the CPU"
        )
    return _core.gpu_at(importlib.import_module("horosign._cuda").open(index))


def kernels(device: torch.device) -> _core.Kernels:
    if device.type == "cpu":
        return _core.cpu_kernels(cpu_path())
    if device.type == "cuda":
        return gpu(device.index).kernels()
    raise ValueError(f"a tensor is on the device '{device}'; move it to the CPU or to a CUDA GPU")


def stream(device: torch.device) -> int:
    """The stream on which torch is queueing this thread's work, or on the CPU torch's threads."""
    if device.type == "cuda":
        return int(torch.cuda.current_stream(device).cuda_stream)
    team = _team(torch.get_num_threads())
    return ctypes.addressof(team) if team[0] else 0


@functools.cache
def _team(threads: int) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * 2)(_torch.parallel_region(), threads)


class Readout:
    """Flat tensors of integers that kernels write, and their values as of the last `read`."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors
        self.values: list[list[int]] = []


def read(readouts: Iterable[Readout]) -> None:
    """All together, since the host waits for a GPU each time that it reads from one."""
    readouts = list(readouts)
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in (tensor for readout in readouts for tensor in readout.tensors):
        by_device.setdefault(tensor.device, []).append(tensor)
    values = {device: iter(torch.cat(own).tolist()) for device, own in by_device.items()}
    for readout in readouts:
        readout.values = [list(islice(values[t.device], t.numel())) for t in readout.tensors]
