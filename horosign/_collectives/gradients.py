"""The blocking collectives, with autograd. Their scales are Horovod's, not always the adjoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horosign._collectives import requests
from horosign._collectives.options import OP_NAMES, Average, MajorityVote, Sum
from horosign._collectives.requests import Gathered, Reduce, Splits, Tensors
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Name

# From the gradients of the floating-point outputs, and their places, to those of the inputs.
_Backward = Callable[[Tensors, list[int]], Tensors]


class _Attach(torch.autograd.Function):
    """Makes results that are already there depend on the inputs.

    It saves no tensor, so the outputs of a group can be backpropagated one after the other.
    """

    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, results: list[torch.Tensor], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.backward_of_floats = backward
        ctx.floats = [i for i, tensor in enumerate(inputs) if tensor.is_floating_point()]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results = ctx.backward_of_floats([gradients[i] for i in ctx.floats], ctx.floats)
        by_place = dict(zip(ctx.floats, results, strict=True))
        return None, None, *map(by_place.get, range(len(gradients)))


def _attach(inputs: Tensors, results: Tensors, backward: _Backward) -> list[torch.Tensor]:
    if any(tensor.requires_grad for tensor in inputs) and torch.is_grad_enabled():
        return list(_Attach.apply(backward, list(results), *inputs))  # type: ignore[no-untyped-call]
    return list(results)


def allreduce(
    tensors: Tensors, how: Reduce, name: Name, process_set: ProcessSet
) -> list[torch.Tensor]:
    results = requests.allreduce(tensors, how, name, process_set, wake=False).wait()

    def backward(gradients: Tensors, _: list[int]) -> Tensors:
        if how.op not in (Average, Sum):
            raise RuntimeError(
                f"allreduce with op={OP_NAMES[how.op]} has no gradient; detach its input"
            )
        return allreduce(gradients, how, None, process_set)

    return list(results) if how.op == MajorityVote else _attach(tensors, results, backward)


def allgather(tensors: Tensors, name: Name, process_set: ProcessSet) -> list[torch.Tensor]:
    gathered: Sequence[Gathered] = requests.allgather(tensors, name, process_set, wake=False).wait()
    rows = [result.rows for result in gathered]

    def backward(gradients: Tensors, places: list[int]) -> Tensors:
        position = resolve(process_set)[1].position
        means = allreduce(gradients, Reduce(Average), None, process_set)
        return [mean.split(rows[i])[position] for mean, i in zip(means, places, strict=True)]

    return _attach(tensors, [result.tensor for result in gathered], backward)


def broadcast(
    tensor: torch.Tensor, root_rank: int, name: Name, process_set: ProcessSet
) -> torch.Tensor:
    results = requests.broadcast([tensor], root_rank, name, process_set, wake=False).wait()

    def backward(gradients: Tensors, _: list[int]) -> Tensors:
        (mean,) = allreduce(gradients, Reduce(Average), None, process_set)
        return [mean if resolve(process_set)[0].rank == root_rank else torch.zeros_like(mean)]

    return _attach([tensor], results, backward)[0]


def alltoall(tensor: torch.Tensor, splits: Splits, name: Name, process_set: ProcessSet) -> Gathered:
    ((result, received),) = requests.alltoall(tensor, splits, name, process_set, wake=False).wait()
    shape = tensor.shape

    def backward(gradients: Tensors, _: list[int]) -> Tensors:
        of_sent = alltoall(gradients[0], received, None, process_set).tensor
        return [torch.cat([of_sent, of_sent.new_zeros(shape[0] - len(of_sent), *shape[1:])])]

    return Gathered(_attach([tensor], [result], backward)[0], received)


def reducescatter(
    tensors: Tensors, how: Reduce, name: Name, process_set: ProcessSet
) -> list[torch.Tensor]:
    results = requests.reducescatter(tensors, how, name, process_set, wake=False).wait()

    def backward(gradients: Tensors, _: list[int]) -> Tensors:
        size = resolve(process_set)[1].size
        factor = how.prescale * how.postscale * (size if how.op == Sum else 1)
        return [whole * factor for whole in allgather(gradients, None, process_set)]

    return _attach(tensors, results, backward)
