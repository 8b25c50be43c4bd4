"""The public forms of the collectives that combine numbers: allreduce and reducescatter."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from horosign._collectives import gradients, handles, requests
from horosign._collectives.compression import Compression, Compressor
from horosign._collectives.options import Average, MajorityVote, resolve_op
from horosign._collectives.requests import Reduce, Tensors
from horosign._job.process_sets import ProcessSet, global_process_set
from horosign._job.session import Name


def _how(op: int | None, average: bool | None, prescale: float, postscale: float) -> Reduce:
    return Reduce(resolve_op(op, average), prescale, postscale)


def _compressed(
    collective: Callable[[Tensors, Reduce, Name, ProcessSet], list[torch.Tensor]],
    tensors: Iterable[torch.Tensor],
    compression: Compressor,
    how: Reduce,
    name: Name,
    process_set: ProcessSet,
) -> list[torch.Tensor]:
    # Narrowing could only cost a vote its small values' signs.
    if compression is Compression.none or how.op == MajorityVote:
        return collective(list(tensors), how, name, process_set)
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in pairs], how, name, process_set)
    return [
        compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs, strict=True)
    ]


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Combine `tensor` over the ranks, by default to its mean, and return the result.

    >>> mean_loss = hs.allreduce(loss, name="loss")

    Calls match by `name`, or in order if they have none. Ranks that differ in shape, dtype, op or
    factors all raise `MismatchError`. It is differentiable for `Average` and `Sum`.
    """
    how = _how(op, average, prescale_factor, postscale_factor)
    return _compressed(gradients.allreduce, [tensor], compression, how, name, process_set)[0]


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`allreduce` in place."""
    how = _how(op, average, prescale_factor, postscale_factor)
    pending = requests.allreduce([tensor], how, name, process_set, in_place=True, wake=False)
    pending.wait()
    return tensor


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce` and return a handle. Leave the input alone until it has ended."""
    how = _how(op, average, prescale_factor, postscale_factor)
    return handles.issue(requests.allreduce([tensor], how, name, process_set), handles.only)


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """`allreduce_async` in place."""
    how = _how(op, average, prescale_factor, postscale_factor)
    pending = requests.allreduce([tensor], how, name, process_set, in_place=True)
    return handles.issue(pending, handles.only)


def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`allreduce` of several tensors on one device, as one operation."""
    how = _how(op, average, prescale_factor, postscale_factor)
    return _compressed(gradients.allreduce, tensors, compression, how, name, process_set)


def grouped_allreduce_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`grouped_allreduce` in place."""
    how = _how(op, average, prescale_factor, postscale_factor)
    pending = requests.allreduce(list(tensors), how, name, process_set, in_place=True, wake=False)
    return list(pending.wait())


def grouped_allreduce_async(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce` and return a handle. Leave the input alone until it has ended."""
    how = _how(op, average, prescale_factor, postscale_factor)
    return handles.issue(requests.allreduce(list(tensors), how, name, process_set), list)


def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """`grouped_allreduce_async` in place."""
    how = _how(op, average, prescale_factor, postscale_factor)
    pending = requests.allreduce(list(tensors), how, name, process_set, in_place=True)
    return handles.issue(pending, list)


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Sum or average `tensor` over the ranks, and return this rank's rows of the result.

    Of R rows each of the N members gets R // N, and the first R % N get one more.
    """
    how = _how(op, None, prescale_factor, postscale_factor)
    return _compressed(gradients.reducescatter, [tensor], compression, how, name, process_set)[0]


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter` and return a handle."""
    how = _how(op, None, prescale_factor, postscale_factor)
    return handles.issue(requests.reducescatter([tensor], how, name, process_set), handles.only)


def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """`reducescatter` of several tensors on one device, as one operation."""
    how = _how(op, None, prescale_factor, postscale_factor)
    return _compressed(gradients.reducescatter, tensors, compression, how, name, process_set)


def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter` and return a handle."""
    how = _how(op, None, prescale_factor, postscale_factor)
    return handles.issue(requests.reducescatter(list(tensors), how, name, process_set), list)
