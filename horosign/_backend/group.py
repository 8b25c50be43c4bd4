"""A `ProcessGroup` of torch's whose collectives are horosign's.

It holds no session, and so lasts through `shutdown()` and `init()`. torch calls its methods with
lists that have one tensor, or one list of tensors.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from horosign._backend import operations
from horosign._backend.operations import Call, Started, Tensors
from horosign._backend.work import Work
from horosign._errors import HorosignError
from horosign._job import lifecycle
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Kind, Label, Members, Session, current

NAME = "horosign"

_Item = TypeVar("_Item")
_ProcessGroup: Any = dist.ProcessGroup  # Its annotations have overloads that torch never calls.


class _Ranks(ProcessSet):
    """It is in no register, so that torch's groups may have the ranks of any other set."""

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        super().__init__(ranks)
        self.process_set_id, self._members = -1, Members.of(sorted(ranks), own)


def _op(options: Any) -> str:
    return "SUM" if options is None else str(options.reduceOp.op.name)


class Group(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, ranks: Sequence[int], position: int, name: str) -> None:
        """`ranks` are the job's, in the group's order."""
        super().__init__(position, len(ranks))
        self.ranks, self._own, self._name = list(ranks), ranks[position], name
        self._job_size = current().everyone.size
        self._everyone = _Ranks(ranks, self._own)
        self._calls = 0
        self._lock = threading.RLock()  # Guards the next two.
        self._unwritten: deque[Work] = deque()
        # An older torch does not keep the Python half of a work that its C++ has yet to wait for.
        self._overtaken: deque[Work] = deque(maxlen=16)

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def group_desc(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def session(self) -> Session:
        """The one that serves this group. Where the script has shut down, it starts another."""
        lifecycle.init_provisionally()
        job = current()
        if (job.rank, job.everyone.size) != (self._own, self._job_size):
            raise HorosignError(
                f"torch.distributed was started for rank {self._own} of {self._job_size}, but this "
                f"process is now rank {job.rank} of {job.everyone.size}; after a job has lost "
                "ranks, or init(comm=...) has chosen some of them, use horosign's own collectives "
                "instead"
            )
        return job

    def _call(self, function: str, *inputs: torch.Tensor) -> Call:
        self.session()
        self._calls += 1
        # On NCCL an operation reads what an earlier one writes, with no wait between the two.
        addresses = {own.data_ptr() for own in inputs if own.layout == torch.strided} - {0}
        for work in self._unwritten_works():
            if work.writes_to(addresses):
                work.wait()
        label = f"torch.distributed.{function} in group {self._name}"
        return Call(function, Label(label, counted=True), self._everyone)

    def _unwritten_works(self) -> list[Work]:
        with self._lock:
            return list(self._unwritten)

    def _work(
        self, call: Call, started: Sequence[Started], outputs: Sequence[torch.Tensor | None]
    ) -> Work:
        work = Work(call, started, outputs)
        work.before_waiting = functools.partial(self._write_until, work)
        with self._lock:
            self._unwritten.append(work)
        return work

    def _write_until(self, last: Work) -> None:
        """Scripts count on a barrier, or any later collective, to have ended the earlier ones."""
        works = self._unwritten_works()
        if last not in works:
            return
        for work in works[: works.index(last) + 1]:
            with self._lock:
                if work in self._unwritten:
                    self._unwritten.remove(work)
                if work is not last:
                    self._overtaken.append(work)
            work.write()

    def _by_job_rank(self, call: Call, items: Sequence[_Item]) -> list[_Item]:
        """`items` has one for each member, in the group's order."""
        if len(items) != len(self.ranks):
            raise call.refusal(f"has a list of {len(items)} tensors; pass one for each rank")
        return [items[self.ranks.index(rank)] for rank in sorted(self.ranks)]

    def _cut(self, call: Call, whole: torch.Tensor, rows: Sequence[int] = ()) -> Tensors:
        """A view for each member: of these `rows`, or else of an equal share."""
        size = len(self.ranks)
        if rows and sum(rows) == len(whole):
            return torch.split(whole.detach(), list(rows))
        if not rows and whole.dim() and len(whole) % size == 0:
            return whole.detach().tensor_split(size)
        if not rows and whole.is_contiguous() and whole.numel() % size == 0:
            return whole.detach().view(-1).tensor_split(size)
        raise call.refusal(
            f"cannot cut a tensor of shape {list(whole.shape)} into {list(rows) or size} parts; "
            "give it a share of dimension 0 for each rank"
        )

    def _only_at(self, root: int, tensor: torch.Tensor) -> Tensors:
        return [tensor if at == root else tensor.new_empty(0) for at in range(len(self.ranks))]

    def barrier(self, opts: Any = None) -> Work:
        call = self._call("barrier")
        job, members = resolve(call.among)
        pending = job.submit(Kind.BARRIER, members, call.name)
        return self._work(call, [Started(pending, lambda _: [])], [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.barrier().wait(timeout or timedelta(0))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        call, root = self._call("broadcast", *tensors), self.ranks[opts.rootRank if opts else 0]
        started = [operations.broadcast(call, tensor, root) for tensor in tensors]
        return self._work(call, started, tensors)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        call = self._call("all_reduce", *tensors)
        started = [operations.allreduce(call, tensor, _op(opts)) for tensor in tensors]
        return self._work(call, started, tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call, is_root = self._call("reduce", *tensors), self.rank() == opts.rootRank
        started = [operations.allreduce(call, tensor, _op(opts)) for tensor in tensors]
        return self._work(call, started, [tensor if is_root else None for tensor in tensors])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        call = self._call("all_gather", *inputs)
        return self._gather_everywhere(call, outputs, inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = self._call("all_gather_into_tensor", *inputs)
        return self._gather_everywhere(call, [self._cut(call, own) for own in outputs], inputs)

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [input])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each member."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs)

    def _gather_everywhere(self, call: Call, outputs: Sequence[Tensors], inputs: Tensors) -> Work:
        targets = [part for parts in outputs for part in self._by_job_rank(call, parts)]
        return self._work(call, [operations.allgather(call, own) for own in inputs], targets)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        call = self._call("reduce_scatter", *(part for parts in inputs for part in parts))
        return self._scatter_reduced(call, outputs, inputs, _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = self._call("reduce_scatter_tensor", *inputs)
        parts = [self._cut(call, own) for own in inputs]
        return self._scatter_reduced(call, outputs, parts, _op(opts))

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _scatter_reduced(
        self, call: Call, outputs: Tensors, inputs: Sequence[Tensors], op: str
    ) -> Work:
        own = sorted(self.ranks).index(self._own)
        ordered = [self._by_job_rank(call, parts) for parts in inputs]
        started = [operations.reducescatter(call, parts, own, op) for parts in ordered]
        return self._work(call, started, outputs)

    def _exchange(self, call: Call, outputs: Tensors, inputs: Tensors) -> Work:
        targets = self._by_job_rank(call, outputs)
        started = operations.alltoall(call, self._by_job_rank(call, inputs))
        return self._work(call, [started], targets)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._exchange(self._call("all_to_all", *inputs), outputs, inputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call = self._call("all_to_all_single", input)
        outputs, inputs = self._cut(call, output, output_rows), self._cut(call, input, input_rows)
        return self._exchange(call, outputs, inputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        call, (own,) = self._call("gather", *inputs), inputs
        is_root = self.rank() == opts.rootRank
        targets = outputs[0] if is_root else [own.new_empty(0)] * len(self.ranks)
        return self._exchange(call, targets, self._only_at(opts.rootRank, own))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        (own,), is_root = outputs, self.rank() == opts.rootRank
        sources = inputs[0] if is_root else [own.new_empty(0)] * len(self.ranks)
        call = self._call("scatter", *sources)
        return self._exchange(call, self._only_at(opts.rootRank, own), sources)

    def _transfer(
        self, function: str, tensors: Tensors, source: int, target: int, tag: int
    ) -> Work:
        """A broadcast between two. It has no place in the order of the group's collectives."""
        call = self._call(function, *tensors)
        if source == target:
            raise call.refusal("has this same rank as its peer; copy the tensor instead")
        label = f"torch.distributed.send from rank {source} with tag {tag} in group {self._name}"
        call = Call(function, Label(label, counted=True), _Ranks([source, target], self._own))
        started = [operations.broadcast(call, tensor, source) for tensor in tensors]
        return Work(call, started, tensors if target == self._own else [None] * len(tensors))

    def send(self, tensors: Tensors, target: int, tag: int) -> Work:
        return self._transfer("send", tensors, self._own, self.ranks[target], tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._transfer("recv", tensors, self.ranks[source], self._own, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise self._call("recv").refusal(
            "cannot receive from an unspecified rank on horosign's back end; pass src"
        )

    # The private and the older names by which torch calls these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
