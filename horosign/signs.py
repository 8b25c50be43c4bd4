"""Ballots without a job: pack a tensor's signs into bits, unpack them, and count votes.

These are the kernels that a vote uses. They are local, need neither `init()` nor MPI, and run on
the device that holds their input. Element `i` is bit `i % 8` of byte `i // 8`; 1 means negative.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
import torch

from horosign import _core, _kernels
from horosign._errors import NonFiniteError

__all__ = ["count", "pack", "unpack"]

_WORD_BYTES = _kernels.WORD_BITS // 8


def pack(tensor: torch.Tensor) -> torch.Tensor:
    """Return the signs of `tensor`, in row-major order, as a uint8 ballot. Zeros count as +1.

    >>> pack(torch.tensor([-2.0, 0.0, -0.5]))
    tensor([5], dtype=torch.uint8)

    Raises `NonFiniteError` for a NaN or an infinity, which a sign would hide, and `TypeError`
    unless the tensor is dense and float32, float16, bfloat16 or float64.
    """
    _check_dense(tensor, "the argument of pack()")
    _check_votes(tensor.dtype, "pack()")
    device = tensor.device
    kernels = _kernels.kernels(device)
    values = tensor.detach().resolve_neg().contiguous()
    words = torch.empty(
        _kernels.words_for(values.numel()) * _WORD_BYTES, dtype=torch.uint8, device=device
    )
    nonfinite = torch.zeros(1, dtype=torch.int32, device=device)
    slot = _slot("gradient", values)
    kernels.cast(
        _kernels.table(slot, values.dtype),
        (words.data_ptr(), 0),
        nonfinite.data_ptr(),
        _kernels.stream(device),
    )
    if nonfinite.item():
        index = tuple(torch.nonzero(~values.isfinite())[0].tolist())
        raise NonFiniteError(
            f"pack() found {values[index].item()} at index {index}, which a sign bit cannot "
            "represent; find its source, or replace it with torch.nan_to_num"
        )
    return words[: _ballot_bytes(values.numel())]


def unpack(ballot: torch.Tensor, numel: int, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return the `numel` votes of `ballot` as a flat tensor of -1 and +1.

    >>> unpack(torch.tensor([5], dtype=torch.uint8), 3)
    tensor([-1.,  1., -1.])

    Raises `TypeError` unless the ballot is a uint8 tensor, and `ValueError` unless it has exactly
    the `ceil(numel / 8)` bytes that `pack` gives.
    """
    numel = _checked_numel(numel)
    _check_votes(dtype, "unpack()")
    words = _as_words(ballot, numel, "the ballot")
    kernels = _kernels.kernels(words.device)
    votes = torch.empty(numel, dtype=dtype, device=words.device)
    slot = _slot("weight", votes)
    kernels.unpack(
        _kernels.table(slot, dtype), (words.data_ptr(), 0), _kernels.stream(words.device)
    )
    return votes


def count(ballots: Sequence[torch.Tensor] | torch.Tensor, numel: int) -> torch.Tensor:
    """Return each element's signed sum of votes, as int32. Its sign is the verdict.

    `ballots` is a list of ballots on one device, or a 2-d tensor with one in each row.

    >>> count([pack(torch.tensor([-1.0, 1.0])), pack(torch.tensor([-1.0, -1.0]))], 2)
    tensor([-2,  0], dtype=torch.int32)

    Raises as `unpack` does, and `ValueError` unless there are 1 to 65,535 ballots.
    """
    numel = _checked_numel(numel)
    if isinstance(ballots, torch.Tensor) and ballots.dim() != 2:
        raise ValueError(
            f"count() got a tensor of shape {tuple(ballots.shape)}; give a list of ballots, or a "
            "2-d tensor with one in each row"
        )
    if not 1 <= len(ballots) <= _core.MAX_VOTERS:
        raise ValueError(f"count() takes 1 to {_core.MAX_VOTERS} ballots, not {len(ballots)}")
    rows = [_as_words(ballot, numel, f"ballot {i}") for i, ballot in enumerate(ballots)]
    device = rows[0].device
    for i, row in enumerate(rows):
        if row.device != device:
            raise ValueError(
                f"ballot {i} is on {row.device}, ballot 0 on {device}; move them to one device"
            )
    kernels = _kernels.kernels(device)
    sums = torch.empty(numel, dtype=torch.int32, device=device)
    planes = [(row.data_ptr(), 0) for row in rows]
    kernels.count(planes, numel, sums.data_ptr(), _kernels.stream(device))
    return sums


def _ballot_bytes(numel: int) -> int:
    return -(-numel // 8)


def _slot(field: str, tensor: torch.Tensor) -> _kernels.Slots:
    slot = np.zeros(1, _kernels.SLOT)
    slot[field] = tensor.data_ptr()
    slot["numel"] = tensor.numel()
    return slot


def _check_dense(tensor: object, what: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{what} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{what} is sparse or nested; make it dense first")
    # A wrapper such as DTensor has a size but no memory of its own.
    if tensor.numel() and not tensor.is_meta and not tensor.data_ptr():
        raise TypeError(f"{what} is a {type(tensor).__name__} without data; give a plain tensor")


def _check_votes(dtype: torch.dtype, caller: str) -> None:
    if dtype not in _kernels.VOTING_DTYPES:
        raise TypeError(f"{caller} takes float32, float16, bfloat16 or float64, not {dtype}")


def _checked_numel(numel: int) -> int:
    numel = operator.index(numel)
    if numel < 0:
        raise ValueError(f"numel is {numel}; give the number of elements that were packed")
    return numel


def _as_words(ballot: torch.Tensor, numel: int, what: str) -> torch.Tensor:
    """The ballot as the kernels read it: whole, aligned words. Copies only if it must."""
    _check_dense(ballot, what)
    if ballot.dtype != torch.uint8:
        raise TypeError(f"{what} is {ballot.dtype}; give the uint8 tensor that pack() returns")
    size = _ballot_bytes(numel)
    if ballot.shape != (size,):
        raise ValueError(
            f"{what} has shape {tuple(ballot.shape)}, but {numel} elements pack into shape "
            f"({size},); give the number of elements that were packed"
        )
    if ballot.is_contiguous() and not size % _WORD_BYTES and not ballot.data_ptr() % _WORD_BYTES:
        return ballot
    words = ballot.new_zeros(_kernels.words_for(numel) * _WORD_BYTES)
    words[:size] = ballot
    return words
