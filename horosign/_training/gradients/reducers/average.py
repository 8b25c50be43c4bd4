"""Reducing whole gradients."""

from collections.abc import Callable, Sequence

import torch

from horosign import _torch
from horosign._collectives import sparse
from horosign._collectives.compression import Conversion
from horosign._collectives.options import OP_NAMES, Average, Sum
from horosign._collectives.requests import Reduce
from horosign._job.session import Label
from horosign._training.common.chain import Chain
from horosign._training.common.replica import Options, Replica
from horosign._training.common.voters import Voters
from horosign._training.gradients.reducers.base import Move, Reducer, Transfer
from horosign.optim._parameters import Entry, Gradients, Groups, select


class Copies(Transfer):
    """Of a bucket's gradients, so that backward may go on adding to the originals."""

    def __init__(
        self,
        entries: Sequence[Entry],
        options: Options,
        voters: Voters,
        label: Label,
        keeps_memory: bool,
    ) -> None:
        """Unless it `keeps_memory`, it holds none from one reduction to the next."""
        super().__init__(entries)
        self._options = options
        self._voters, self._label, self._keeps_memory = voters, label, keeps_memory
        # Another compressor may look at a tensor's shape, so it gets each on its own.
        self._converts = isinstance(options.compression, Conversion) or entries[0].dtype.is_complex
        narrow = getattr(options.compression, "dtype", None) if self._converts else None
        dtype = entries[0].grad_dtype
        if dtype.is_complex and options.op not in (Average, Sum):
            raise ValueError(f"parameter '{entries[0].name}' is complex; use op=Average or op=Sum")
        dtype = dtype if dtype.is_complex else narrow or dtype
        self._flat = torch.empty(0, dtype=dtype, device=entries[0].device)
        self._views: list[torch.Tensor] = []
        self._contexts: list[object] = []
        self.gradients: Gradients = []  # The originals,
        self._versions: list[int] = []  # and theirs when they were copied.

    @torch.inference_mode(False)
    def _allocate(self) -> None:
        sizes = [entry.numel for entry in self.entries]
        self._flat = self._flat.new_empty(sum(sizes))
        pairs = zip(self._flat.split(sizes), self.entries, strict=True)
        self._views = [part.view(entry.shape) for part, entry in pairs]

    @torch.no_grad()
    def fill(self, gradients: Gradients) -> None:
        if not self._views:
            self._allocate()
        self.gradients = gradients
        self._versions = [0 if g is None else _torch.version(g) for g in gradients]
        views, sources = [], []
        for view, gradient in zip(self._views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                views.append(view)
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
        _torch.copy_all(views, sources)

    def total(self) -> torch.Tensor:
        return self._flat.sum(dtype=self.entries[0].wide)

    def holds(self, gradients: Gradients) -> bool:
        """Whether these are still the gradients that it has copied."""
        triples = zip(self.gradients, self._versions, gradients, strict=True)
        return all(a is b and (b is None or _torch.version(b) == v) for a, v, b in triples)

    @property
    def flags(self) -> torch.Tensor:
        fine = self._flat.new_ones((), dtype=torch.bool)
        each = [fine if g is None else g.to_dense().isfinite().all() for g in self.gradients]
        return ~torch.stack(each)

    @torch.no_grad()
    def send(self, quiet: bool = False) -> None:
        options, tensors = self._options, [self._flat]
        if self._flat.is_complex():
            tensors = [torch.view_as_real(self._flat)]
        elif not self._converts:
            pairs = [options.compression.compress(view) for view in self._views]
            tensors, self._contexts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        how = Reduce(options.op, 1 / options.predivide, options.predivide)
        self.pending = self._voters.allreduce(tensors, how, self._label, quiet)

    @torch.no_grad()
    def results(self, used: int) -> list[tuple[Entry, torch.Tensor]]:
        """Wait for those of the `used` parameters. The next cast overwrites them."""
        reduced, results, self.gradients = self.arrive(), self._views, []
        if not self._keeps_memory:
            self._flat, self._views = self._flat.new_empty(0), []
        if not self._converts:
            results = list(map(self._options.compression.decompress, reduced, self._contexts))
        pairs = list(zip(self.entries, results, strict=True))
        if used & self.mask == self.mask:
            return pairs
        wanted = set(select(self.entries, used))
        return [pair for pair in pairs if pair[0] in wanted]


class Averaging(Reducer[Copies]):
    """With any op but the vote."""

    _subject, _keeps_memory = "gradients", True

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        options, compression = replica.options, replica.options.compression
        replica.description |= {
            "compression": str(compression.dtype) if isinstance(compression, Conversion) else "own",
            "gradient_predivide_factor": options.predivide,
            "sparse_as_dense": options.sparse_as_dense,
        }

    def mode(self) -> str:
        op = self.replica.options.op
        verb = "averages" if op == Average else f"takes the {OP_NAMES[op]} of"
        return f"{verb} whole gradients over {self.replica.voters}"

    def _make_bucket(self, number: int, entries: Sequence[Entry]) -> Copies:
        replica, label = self.replica, self.peers.label(f"{self._subject} in bucket {number}")
        return Copies(entries, replica.options, replica.voters, label, self._keeps_memory)

    def after_join(self) -> None:
        """A rank that has joined has missed reductions, and with them changes of the plan."""
        self.finish_exchanges()
        self.reset()

    def cast(self, bucket: Copies, gradients: Gradients) -> None:
        bucket.fill(gradients)

    def send_between_hosts(self, waits: bool) -> None:
        """Send between hosts what has been reduced inside this one, or if it `waits` all."""
        for bucket in self.buckets:
            if isinstance(bucket.pending, Chain):
                bucket.pending.start_second(waits)

    def start_sparse(
        self, entry: Entry, gradient: torch.Tensor | None, dims: int
    ) -> Callable[[], torch.Tensor]:
        """For a gradient that is dense on no rank, and so in no bucket."""
        if gradient is None:
            gradient = entry.parameter.new_empty(
                entry.shape, dtype=entry.grad_dtype, layout=torch.sparse_coo
            )
            gradient.sparse_resize_and_clear_(entry.shape, dims, len(entry.shape) - dims)
        name = self.peers.label(f"sparse gradient for '{entry.name}'")
        return sparse.start(gradient, name, self.replica.options.op, self.peers.process_set)

    def send_all(self, groups: Groups, used: int) -> Move:
        for bucket in self.buckets:
            bucket.send(quiet=True)
        self.send_between_hosts(waits=True)
        own = [dict(zip(b.entries, b.gradients, strict=True)) for b in self.buckets]
        return Move(own, groups, used)

    def release(self) -> None:
        for bucket in self.buckets:
            bucket.gradients = []

    def receive(self, own: Move, agreed: int, zeroes_carry: bool) -> Move:
        means = [
            {e: e.empty(e.grad_dtype).copy_(mean) for e, mean in b.results(agreed)}
            for b in self.buckets
        ]
        return Move(means, own.groups, agreed)
