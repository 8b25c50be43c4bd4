"""torch.distributed's collectives in terms of the engine's, for tensors of any dtype.

Each works on flat tensors, and leaves its inputs as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from horosign import _kernels
from horosign._collectives import options, requests
from horosign._errors import UsageError
from horosign._job.process_sets import ProcessSet
from horosign._job.session import Label, Pending, current

Tensors = Sequence[torch.Tensor]

_ARITHMETIC = {
    "SUM": options.Sum,
    "AVG": options.Average,
    "PRODUCT": options.Product,
    "MIN": options.Min,
    "MAX": options.Max,
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Started(NamedTuple):
    """An operation in flight, and what turns its result into flat tensors."""

    pending: Pending
    parts: Callable[[Any], Tensors] = list


class Call(NamedTuple):
    """One collective of torch's."""

    function: str
    name: Label
    among: ProcessSet

    def refusal(self, cause: str) -> UsageError:
        return UsageError(f"rank {current().rank}: torch.distributed.{self.function} {cause}")

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self.refusal("needs a dense tensor on horosign's back end; use to_dense()")
        return tensor.detach().resolve_conj().contiguous().view(-1)

    def carried(self, tensor: torch.Tensor) -> torch.Tensor:
        """As bytes, if the engine lacks its dtype."""
        flat = self.flat(tensor)
        return flat if flat.dtype in _kernels.DTYPES else _viewed(flat, torch.uint8)


def _viewed(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch wants a stride of 1 for that, which one element or none need not have."""
    return flat.as_strided(flat.shape, (1,)).view(dtype)


def _by_rank(dtype: torch.dtype) -> Callable[[Any], Tensors]:
    return lambda got: [_viewed(part, dtype) for part in got[0].tensor.split(got[0].rows)]


def broadcast(call: Call, tensor: torch.Tensor, root: int) -> Started:
    pending = requests.broadcast([call.carried(tensor)], root, call.name, call.among)
    return Started(pending, lambda got: [_viewed(got[0], tensor.dtype)])


def allgather(call: Call, tensor: torch.Tensor) -> Started:
    """Gives a part from each member, in the order of the job's ranks."""
    pending = requests.allgather([call.carried(tensor)], call.name, call.among)
    return Started(pending, _by_rank(tensor.dtype))


def alltoall(call: Call, parts: Tensors) -> Started:
    """Takes a part for each member and gives one from each, in the order of the job's ranks."""
    carried = list(map(call.carried, parts))
    pending = requests.alltoall(torch.cat(carried), list(map(len, carried)), call.name, call.among)
    return Started(pending, _by_rank(parts[0].dtype))


def _computable(call: Call, flat: torch.Tensor, op: str) -> torch.Tensor:
    """In a dtype that the engine reduces, and from which the result can be converted."""
    if flat.is_complex() and op in ("SUM", "AVG"):
        return torch.view_as_real(flat).view(-1)
    # An integer of 64 bits adds and multiplies alike with a sign and without.
    if flat.is_complex() or (flat.dtype is torch.uint64 and op not in ("SUM", "PRODUCT")):
        raise call.refusal(f"cannot take the {op} of {flat.dtype}; convert it to a real dtype")
    if flat.is_floating_point():
        return flat if flat.dtype in _kernels.DTYPES else flat.float()
    if flat.dtype is torch.bool:
        return flat.to(torch.uint8)
    return flat if flat.dtype in _kernels.DTYPES and op != "AVG" else flat.long()


def allreduce(call: Call, tensor: torch.Tensor, op: str) -> Started:
    """`op` is the name of a `ReduceOp`."""
    flat, dtype = call.flat(tensor), tensor.dtype
    is_exact = not flat.is_floating_point() and not flat.is_complex()
    if op in _BITWISE and is_exact:
        pending, parts = allgather(call, _viewed(flat, torch.uint8))
        return Started(
            pending, lambda got: [_viewed(functools.reduce(_BITWISE[op], parts(got)), dtype)]
        )
    if op not in _ARITHMETIC:
        raise call.refusal(
            f"cannot take the {op} of {dtype} on horosign's back end; use "
            f"{', '.join(_ARITHMETIC)}, or for integers {', '.join(_BITWISE)}"
        )
    if dtype is torch.bool and op in ("SUM", "AVG"):  # As in torch, a sum of booleans is an "or".
        op = "MAX"
    divisor = len(call.among.ranks or ()) if op == "AVG" and is_exact else None
    how = requests.Reduce(_ARITHMETIC[op] if divisor is None else options.Sum)

    def converted(got: Tensors) -> Tensors:
        total = got[0] if divisor is None else got[0].div(divisor, rounding_mode="trunc")
        return [_viewed(total, dtype) if dtype.is_complex else total.to(dtype)]

    pending = requests.allreduce([_computable(call, flat, op)], how, call.name, call.among)
    return Started(pending, converted)


def reducescatter(call: Call, parts: Tensors, own: int, op: str) -> Started:
    """Takes a part for each member, in the order of the job's ranks. This rank's is `own`."""
    sizes, whole = [part.numel() for part in parts], torch.cat(list(map(call.flat, parts)))
    if len(set(sizes)) == 1 and op in ("SUM", "AVG") and whole.dtype in _kernels.VOTING_DTYPES:
        how = requests.Reduce(_ARITHMETIC[op])
        return Started(requests.reducescatter([whole], how, call.name, call.among))
    pending, reduced = allreduce(call, whole, op)
    return Started(pending, lambda got: [reduced(got)[0].split(sizes)[own]])
