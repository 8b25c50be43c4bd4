"""Checks each collective's arguments and hands its tensors to the engine.

Every function takes a list, of which a plain call's is one tensor long, and starts one operation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from horosign import _core, _kernels, _torch
from horosign._collectives import options
from horosign._collectives.options import Average, Exchange, MajorityVote, Sum
from horosign._errors import UsageError
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Kind, Name, Pending, once_copied

Tensors = Sequence[torch.Tensor]
Splits = torch.Tensor | Sequence[int] | None
_Setup = Callable[[_core.Operation], None]


class Reduce(NamedTuple):
    op: int
    prescale: float = 1.0
    postscale: float = 1.0


class Gathered(NamedTuple):
    tensor: torch.Tensor
    rows: list[int]  # From each member.


class _Call:
    """Checked tensors, as contiguous `inputs` on the device where the engine will work."""

    def __init__(
        self,
        kind: Kind,
        tensors: Tensors,
        name: Name,
        process_set: ProcessSet,
        wake: bool,
        quiet: bool = False,
    ) -> None:
        self.session, self.members = resolve(process_set)
        self.kind, self.tensors, self.name = kind, tensors, name
        self.wake, self.quiet = wake, quiet
        if not tensors:
            raise self.error("has no tensors; pass at least one")
        for tensor in tensors:
            self._check(tensor)
        self.given_device = tensors[0].device
        if len(tensors) > 1 and any(tensor.device != self.given_device for tensor in tensors):
            raise self.error("has tensors on different devices; group them by device", UsageError)
        self.device = self.session.device_for(self.given_device)
        self.inputs = [self._readable(tensor) for tensor in tensors]

    def error(self, cause: str, kind: type[ValueError] = ValueError) -> ValueError:
        named = f" {self.name!r}" if isinstance(self.name, str) else ""
        return kind(f"rank {self.session.rank}: {self.kind.name.lower()}{named} {cause}")

    def _check(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise self.error(f"was given a {type(tensor).__name__}; pass a tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self.error("needs a dense tensor; use to_dense(), or sparse_allreduce_async")
        if type(tensor) is not torch.Tensor and _torch.is_sharded(tensor):
            raise self.error("was given a sharded tensor; pass its local part")
        if not tensor.is_meta and not tensor.data_ptr() and tensor.numel():
            raise self.error("was given a tensor whose storage has been freed")
        reduces = self.kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER)
        if tensor.dtype not in _kernels.DTYPES or (reduces and tensor.dtype is torch.bool):
            raise self.error(
                f"does not support {tensor.dtype}; convert it to a float of 16, 32 or 64 bits, a "
                "signed integer or uint8"
            )
        if self.kind not in (Kind.ALLREDUCE, Kind.BROADCAST) and tensor.dim() == 0:
            raise self.error(
                "works along dimension 0, which a 0-d tensor does not have; use tensor.reshape(1)"
            )

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous() and not tensor.is_neg() and self.device == self.given_device:
            return tensor
        return self.empty(tensor).copy_(tensor.detach())

    def copy_overlapping_inputs(self) -> None:
        """Memory that is in a group twice, as tied weights are, must not be reduced twice."""
        end = 0
        for start, index in sorted((t.data_ptr(), i) for i, t in enumerate(self.inputs)):
            tensor = self.inputs[index]
            if start < end:
                self.inputs[index] = tensor.detach().clone()
            end = max(end, start + tensor.nbytes)

    def empty(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        return torch.empty(
            like.shape if shape is None else shape, dtype=like.dtype, device=self.device
        )

    def submit(
        self,
        outputs: Tensors,
        setup: _Setup | None,
        finish: Callable[[_core.Operation], Any],
        also_held: object = None,
    ) -> Pending:
        specs = [
            (_kernels.DTYPES[source.dtype], source.shape, source.data_ptr(), target.data_ptr())
            for source, target in zip(self.inputs, outputs, strict=True)
        ]
        # The storages, because a tensor can be given new data while the engine reads the old.
        held = [tensor.untyped_storage() for tensor in (*self.inputs, *outputs)]
        return self.session.submit(
            self.kind,
            self.members,
            self.name,
            specs,
            device=self.device,
            held=(held, also_held),
            setup=setup,
            finish=finish,
            quiet=self.quiet,
            wake=self.wake,
        )

    def into(self, outputs: Tensors, in_place: bool, setup: _Setup) -> Pending:
        """Submit an operation whose result is `outputs`, or the given tensors if `in_place`."""

        def finish(_: _core.Operation) -> Any:
            if not in_place:
                is_there = self.device == self.given_device
                return outputs if is_there else self._copying(self._moved_back(outputs))
            staged = [
                pair for pair in zip(self.tensors, outputs, strict=True) if pair[0] is not pair[1]
            ]
            for tensor, output in staged:
                tensor.data.copy_(output)
            _torch.mark_changed(self.tensors)
            return self._copying(self.tensors) if staged else self.tensors

        return self.submit(outputs, setup, finish)

    def gathered(self, setup: _Setup | None = None) -> Pending:
        """Submit an operation whose results the engine makes, once it knows their rows."""

        def finish(operation: _core.Operation) -> Any:
            rows = operation.rows()
            outputs = [
                self.empty(like, (sum(own), *like.shape[1:]))
                for like, own in zip(self.inputs, rows, strict=True)
            ]
            kernels, stream = _kernels.kernels(self.device), _kernels.stream(self.device)
            for index, output in enumerate(outputs):
                operation.copy_result(index, output.data_ptr(), output.nbytes, kernels, stream)
            return self._copying(list(map(Gathered, self._moved_back(outputs), rows)))

        return self.submit(self.inputs, setup, finish)

    def _moved_back(self, outputs: Tensors) -> Tensors:
        return [output.to(self.given_device) for output in outputs]

    def _copying(self, result: object) -> Any:
        return once_copied(result, self.device, self.given_device)

    def reducing(self, how: Reduce) -> _Setup:
        prescale, postscale = float(how.prescale), float(how.postscale)
        if not math.isfinite(prescale) or not math.isfinite(postscale):
            raise self.error(f"has the factors {prescale} and {postscale}; both must be finite")
        return lambda operation: operation.set_reduction(how.op, prescale, postscale)


def allreduce(
    tensors: Tensors,
    how: Reduce,
    name: Name,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
    wake: bool = True,
    quiet: bool = False,
) -> Pending:
    """Gives the list of results."""
    if how.op == MajorityVote:
        if how.prescale != 1 or how.postscale != 1:
            raise ValueError("a MajorityVote takes no prescale_factor or postscale_factor")
        return vote(tensors, name, process_set, in_place=in_place, wake=wake)
    call = _Call(Kind.ALLREDUCE, tensors, name, process_set, wake, quiet)
    return _reduced(call, in_place, call.reducing(how))


def _reduced(call: _Call, in_place: bool, setup: _Setup) -> Pending:
    if in_place and len(call.inputs) > 1:
        call.copy_overlapping_inputs()
    outputs = call.inputs if in_place else [call.empty(tensor) for tensor in call.inputs]
    pending = call.into(outputs, in_place, setup)
    call.session.count_fp32_allreduce(call.members, sum(map(torch.numel, outputs)))
    return pending


def vote(
    tensors: Tensors,
    name: Name,
    process_set: ProcessSet,
    exchange: Exchange = "auto",
    abstain: bool = True,
    step: int = 0,
    *,
    in_place: bool = False,
    wake: bool = True,
) -> Pending:
    """Gives the list of verdicts."""
    options.check_exchange(exchange)
    call = _Call(Kind.ALLREDUCE, tensors, name, process_set, wake)
    for tensor in tensors:
        if tensor.dtype not in _kernels.VOTING_DTYPES:
            raise call.error(f"cannot vote on {tensor.dtype}; convert it to a float")
    if not 0 <= operator.index(step) < 1 << 63:
        raise call.error(f"has step={step}; count steps from 0")
    members, abstain = call.members, bool(abstain)
    words = sum(_kernels.words_for(tensor.numel()) for tensor in tensors)

    def setup(operation: _core.Operation) -> None:
        operation.set_reduction(MajorityVote, 1.0, 1.0)
        operation.set_exchange(
            options.is_sharded(exchange, words, members.size, abstain, carries=False), abstain
        )
        if not abstain:
            negative = _kernels.zero_votes_negative(members.position, members.size, step)
            operation.set_zeros(step, bool(negative))

    return _reduced(call, in_place, setup)


def exchange(
    ballot: torch.Tensor,
    verdict: torch.Tensor,
    name: Name,
    process_set: ProcessSet,
    *,
    sharded: bool,
    carry: tuple[torch.Tensor, torch.Tensor] | None = None,
    wake: bool = True,
) -> Pending:
    """Tally ballots that are packed already, into `verdict`, and the first `carry` into the second.

    It is quiet, since optimizers may cast unequally often on different ranks, as in a GAN.
    """
    session, members = resolve(process_set)

    def setup(operation: _core.Operation) -> None:
        planes = _kernels.planes(ballot), _kernels.planes(verdict)
        carries = carry and (carry[0].data_ptr(), carry[1].data_ptr())
        operation.set_exchange(sharded, len(ballot) == 2)
        operation.set_bits(ballot.shape[1], *planes, carries)

    held, device = (ballot, verdict, carry), ballot.device
    return session.submit(
        Kind.CAST, members, name, device=device, held=held, setup=setup, quiet=True, wake=wake
    )


NOT_NEEDED = object()


def mean(
    ballot: torch.Tensor,
    name: Name,
    process_set: ProcessSet,
    *,
    is_optional: bool,
    quiet: bool,
    remainder: torch.Tensor | None = None,
) -> Pending:
    """Exchange a ballot of local steps. Gives, stacked, the ballots whose mean is the result.

    Those are all ranks', or only one if they are floats, or if this rank has the `remainder` of a
    shard. If it `is_optional` on all ranks, nothing is sent, and it gives `NOT_NEEDED`.
    """
    call = _Call(Kind.MEAN, [ballot], name, process_set, wake=True, quiet=quiet)
    gathers = remainder is None and not ballot.is_floating_point()
    output = call.empty(ballot, (call.members.size if gathers else 1, *ballot.shape))

    def setup(operation: _core.Operation) -> None:
        operation.set_mean(is_optional, None if remainder is None else remainder.data_ptr())

    def finish(operation: _core.Operation) -> object:
        return NOT_NEEDED if is_optional and operation.is_discarded() else output

    return call.submit([output], setup, finish, also_held=remainder)


def broadcast(
    tensors: Tensors,
    root_rank: int,
    name: Name,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
    wake: bool = True,
) -> Pending:
    """Gives the list of results."""
    call = _Call(Kind.BROADCAST, tensors, name, process_set, wake)
    if root_rank not in call.members.ranks:
        raise call.error(
            f"has root_rank={root_rank!r}; pass the global rank of one of {process_set!r}"
        )
    if in_place:
        outputs = call.inputs
    elif root_rank == call.session.rank:
        outputs = [tensor.detach().clone() for tensor in call.inputs]
    else:
        outputs = [call.empty(tensor) for tensor in call.inputs]
    return call.into(outputs, in_place, lambda operation: operation.set_root(int(root_rank)))


def allgather(
    tensors: Tensors,
    name: Name,
    process_set: ProcessSet,
    *,
    wake: bool = True,
    for_op: int | None = None,
) -> Pending:
    """Gives a `Gathered` for each tensor. Ranks that go on to reduce them must agree `for_op`."""
    call = _Call(Kind.ALLGATHER, tensors, name, process_set, wake)
    return call.gathered(None if for_op is None else call.reducing(Reduce(for_op)))


def alltoall(
    tensor: torch.Tensor, splits: Splits, name: Name, process_set: ProcessSet, *, wake: bool = True
) -> Pending:
    """Gives a list of one `Gathered`."""
    call = _Call(Kind.ALLTOALL, [tensor], name, process_set, wake)
    size, rows = call.members.size, len(tensor)
    if splits is None:
        if rows % size:
            raise call.error(f"cannot split {rows} rows equally among {size} ranks; pass splits")
        splits = [rows // size] * size
    given = splits.tolist() if isinstance(splits, torch.Tensor) else splits
    try:
        counts = [-1 if isinstance(count, bool) else operator.index(count) for count in given]
    except TypeError:
        counts = []
    if len(counts) != size or min(counts) < 0 or sum(counts) > rows:
        raise call.error(
            f"has splits={given}; pass {size} integers, none negative, that add up to no more "
            f"than the tensor's {rows} rows"
        )
    return call.gathered(lambda operation: operation.set_splits(counts))


def reducescatter(
    tensors: Tensors, how: Reduce, name: Name, process_set: ProcessSet, *, wake: bool = True
) -> Pending:
    """Gives the list of this rank's parts."""
    call = _Call(Kind.REDUCESCATTER, tensors, name, process_set, wake)
    if how.op not in (Average, Sum):
        raise call.error(f"has op={options.OP_NAMES[how.op]}; use Sum or Average", UsageError)
    size, position = call.members.size, call.members.position
    outputs = [
        call.empty(
            tensor, (len(tensor) // size + (position < len(tensor) % size), *tensor.shape[1:])
        )
        for tensor in tensors
    ]
    return call.into(outputs, False, call.reducing(how))
