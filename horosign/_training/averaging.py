"""Reducing whole gradients, finished by the end of backward as in DDP."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Mapping, Sequence

import torch

from horosign import _torch
from horosign._collectives import requests, sparse
from horosign._collectives.compression import Conversion
from horosign._collectives.options import OP_NAMES, Average, Sum
from horosign._collectives.requests import Reduce
from horosign._job.reports import Note
from horosign._job.session import Own
from horosign._torch import Scaling
from horosign._training.checks import Checks
from horosign._training.driver import Driver, Options, Parcel
from horosign._training.team import Report
from horosign.optim._parameters import Entry, mask_of, select


class _Gradients(Parcel):
    """Copies of a bucket's gradients, so that backward may go on adding to the originals."""

    def __init__(self, entries: Sequence[Entry], options: Options, label: str) -> None:
        super().__init__(entries)
        self._options, self._label = options, label
        # Another compressor may look at a tensor's shape, so it gets each on its own.
        self._converts = isinstance(options.compression, Conversion)
        dtype = getattr(options.compression, "dtype", None) if self._converts else None
        sizes = [entry.numel for entry in entries]
        self._flat = torch.empty(
            sum(sizes), dtype=dtype or entries[0].dtype, device=entries[0].device
        )
        self._views = [
            part.view(entry.shape)
            for part, entry in zip(self._flat.split(sizes), entries, strict=True)
        ]
        self._contexts: list[object] = []
        self._sent: list[tuple[torch.Tensor | None, int]] = []

    def _gradients(self) -> list[tuple[torch.Tensor | None, int]]:
        gradients = (entry.parameter.grad for entry in self.entries)
        return [(g, 0 if g is None else _torch.version(g)) for g in gradients]

    def is_stale(self) -> bool:
        pairs = zip(self._sent, self._gradients(), strict=True)
        return any(old[0] is not new[0] or old[1] != new[1] for old, new in pairs)

    @torch.no_grad()
    def send(self, quiet: bool = False) -> None:
        self._sent = self._gradients()
        views, gradients = [], []
        for view, (gradient, _) in zip(self._views, self._sent, strict=True):
            if gradient is None:
                view.zero_()
            else:
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        _torch.copy_all(views, gradients)
        options, tensors = self._options, [self._flat]
        if not self._converts:
            pairs = [options.compression.compress(view) for view in self._views]
            tensors, self._contexts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        how = Reduce(options.op, 1 / options.predivide, options.predivide)
        self.pending = requests.allreduce(
            tensors, how, Own(self._label), options.process_set, in_place=True, quiet=quiet
        )

    @torch.no_grad()
    def deliver(self, used: int, sparse_dims: Mapping[int, int]) -> None:
        """Wait for the result, and make it the gradient of the `used` parameters."""
        reduced, results = self.arrive(), self._views
        self._sent = []
        if not self._converts:
            results = list(map(self._options.compression.decompress, reduced, self._contexts))
        wanted = None if used & self.mask == self.mask else set(select(self.entries, used))
        gradients, sources = [], []
        for entry, result in zip(self.entries, results, strict=True):
            if wanted is not None and entry not in wanted:
                continue
            parameter = entry.parameter
            if entry.index in sparse_dims:
                parameter.grad = result.to(entry.dtype).to_sparse(sparse_dims[entry.index])
                continue
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                gradient = parameter.grad = entry.empty(entry.dtype)
            gradients.append(gradient)
            sources.append(result)
        _torch.copy_all(gradients, sources)


class Averaging(Driver[_Gradients]):
    def __init__(
        self, optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str], options: Options
    ) -> None:
        super().__init__(optimizer, names, options, Checks(lenient=("options", "weights")))
        self.team.averagers[self.number] = self
        self._is_reduced = False  # A round has run since the last pass, step() and zero_grad().
        self._has_had_round = False  # Since the count of passes last started.
        self._was_synchronized = False

    def mode(self) -> str:
        verb = (
            "averages"
            if self.options.op == Average
            else f"takes the {OP_NAMES[self.options.op]} of"
        )
        return f"{verb} whole gradients over {self.members.size} rank(s)"

    def description(self) -> dict[str, object]:
        compression = self.options.compression
        return {
            **super().description(),
            "compression": str(compression.dtype) if isinstance(compression, Conversion) else "own",
            "gradient_predivide_factor": self.options.predivide,
            "sparse_as_dense": self.options.sparse_as_dense,
        }

    def send_early(self, parcel: _Gradients) -> None:
        if all(map(Entry.still_fits, parcel.entries)):
            parcel.send(quiet=True)

    def end_pass(self) -> bool:
        self._is_reduced = self._was_synchronized = False
        return super().end_pass()

    def restart(self) -> None:
        super().restart()
        self._has_had_round = self._was_synchronized = False

    def gradients_cleared(self) -> None:
        self._is_reduced = False
        self.restart()

    def census(self) -> Report:
        self.attach()
        self.refresh()
        gradients = [entry.parameter.grad for entry in self.parameters.entries]
        is_dense = [gradient is not None and not gradient.is_sparse for gradient in gradients]
        early = [n for n, parcel in enumerate(self.parcels) if parcel.pending is not None]
        return {
            "digests": {"model": self.checks.digests["model"]},
            "dense": f"{mask_of(is_dense):x}",
            "sparse": [
                (index, gradient.sparse_dim())
                for index, gradient in enumerate(gradients)
                if gradient is not None and not is_dense[index]
            ],
            "early": early,
            "stale": any(self.parcels[n].is_stale() for n in early),
            "outdated": self.parcels_are_outdated,
            "again": self._has_had_round and self.options.op != Average,
        }

    def round(self, censuses: list[Note]) -> None:
        def anyone(key: str) -> bool:
            return any(note.content[key] for note in censuses)

        # What any rank has sent early, all must send, if only to throw it away.
        for number in sorted({n for note in censuses for n in note.content["early"]}):
            if self.parcels[number].pending is None:
                self.parcels[number].send()
        dense = functools.reduce(operator.or_, (int(n.content["dense"], 16) for n in censuses))
        sparse_dims = {
            index: dims
            for note in censuses
            for index, dims in note.content["sparse"]
            if not dense >> index & 1
        }
        used = dense | sum(1 << index for index in sparse_dims)
        gathers = self.options.op in (Average, Sum) and not self.options.sparse_as_dense
        bucketed = dense if gathers else used
        try:
            self.checks.review(self.session, self.members, censuses)
            if anyone("again"):
                raise AssertionError(
                    f"gradients that op={OP_NAMES[self.options.op]} has already reduced would be "
                    "reduced again; set backward_passes_per_step, use no_sync(), or call "
                    "zero_grad() or step() between backward passes"
                )
        except Exception:
            self._discard_early()
            raise
        if self.plan.admit(bucketed) or anyone("outdated"):
            self._discard_early()
            self._make_parcels()
        elif anyone("stale"):
            self._discard_early()
            self.stop_overlap("a gradient changed after it had been sent")
        self._exchange(used, sparse_dims)
        if self.plan.prune(bucketed):
            self._make_parcels()
        self._is_reduced = self._has_had_round = True

    def _discard_early(self) -> None:
        for parcel in self.parcels:
            parcel.arrive()

    def _make_parcels(self) -> None:
        self.use_parcels([])  # Frees the old buffers first.
        self.use_parcels(
            [
                _Gradients(bucket, self.options, f"bucket {n} of optimizer {self.number}")
                for n, bucket in enumerate(self.plan.buckets(self.parameters.entries))
            ]
        )

    def _exchange(self, used: int, sparse_dims: Mapping[int, int]) -> None:
        for parcel in self.parcels:
            if parcel.pending is None and parcel.mask & used:
                parcel.send()
        waits = []
        for entry in select(self.parameters.entries, used & ~self.plan.mask) if sparse_dims else ():
            gradient, dims = entry.parameter.grad, sparse_dims[entry.index]
            if gradient is None:
                gradient = torch.sparse_coo_tensor(
                    torch.empty(dims, 0, dtype=torch.int64, device=entry.device),
                    entry.parameter.new_empty(0, *entry.shape[dims:]),
                    entry.shape,
                    check_invariants=False,
                )
            name = Own(f"the sparse gradient of '{entry.name}' in optimizer {self.number}")
            waits.append(
                (entry, sparse.start(gradient, name, self.options.op, self.options.process_set))
            )
        for parcel in self.parcels:
            if parcel.pending is not None:
                parcel.deliver(used, sparse_dims)
        for entry, wait in waits:
            entry.parameter.grad = wait()

    def _meet(self, overflowed: bool) -> bool:
        """Serve rounds until all have come, run the last, and say if any rank had overflowed."""
        self.describe_step()
        notes = self.team.wait(
            self.number,
            lambda: {
                "digests": self.checks.digests,
                "reduced": self._is_reduced,
                "overflow": overflowed,
            },
        )
        self.checks.review(self.session, self.members, notes)
        self.meetings += 1
        if not all(note.content["reduced"] for note in notes):
            self.round(self.team.meet(self.census()))
        return any(note.content["overflow"] for note in notes)

    def synchronize(self) -> None:
        if self.is_member:
            self.attach()
            try:
                self._meet(overflowed=False)
            finally:
                self.restart()
            self._was_synchronized = True

    def before_step(self, scaling: Scaling | None) -> bool:
        overflowed = scaling is not None and scaling.overflowed()
        if not self.skips_synchronize:
            if self._was_synchronized:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() straight after "
                    "optimizer.synchronize(), so the ranks meet once more than they need to; step "
                    "inside `with optimizer.skip_synchronize():`",
                    stacklevel=2,
                )
            overflowed = self._meet(overflowed)
        self.gradients_cleared()
        if scaling is not None:
            # The gradients are the same on every rank by now, and so is what this finds.
            scaling.unscale()
            overflowed = overflowed or scaling.overflowed()
            scaling.settle(overflowed)
        return not overflowed
