"""Synchronous averaging: rounds that end with backward, as in DDP, and maybe one in `step()`."""

from collections.abc import Mapping

import torch

from horosign import _log, _torch
from horosign._collectives.options import OP_NAMES, Average, Sum
from horosign._job.reports import Report
from horosign._torch import Scaling
from horosign._training.reducers.average import Averaging, Copies
from horosign._training.report import RoundReport, StepReport, union
from horosign._training.schedules.base import Schedule
from horosign.optim._parameters import Entry, gradients_of, select


class InBackward(Schedule[Averaging]):
    moves_weights = False

    def __init__(self, reducer: Averaging) -> None:
        super().__init__(reducer)
        self.replica.barrier.averagers[self.replica.number] = self
        self._is_reduced = False  # A round has run since the last pass, step() and zero_grad().
        self._has_had_round = False  # Since the count of passes last started.
        self._was_synchronized = False

    def _send(self, bucket: Copies, quiet: bool = False) -> None:
        if bucket.pending is None:
            self.reducer.cast(bucket, gradients_of(bucket.entries))
            bucket.send(quiet)

    def bucket_ready(self, place: int) -> None:
        if all(map(Entry.still_fits, self.reducer.buckets[place].entries)):
            self._send(self.reducer.buckets[place], quiet=True)

    def pass_ended(self) -> bool:
        self._is_reduced = self._was_synchronized = False
        return True

    def restart(self) -> None:
        self._has_had_round = self._was_synchronized = False

    def gradients_cleared(self) -> None:
        self._is_reduced = False

    def report(self) -> RoundReport:
        self.attach()
        replica, buckets = self.replica, self.reducer.buckets
        replica.refresh()
        sparse = replica.parameters.sparse_gradients()
        early = [n for n, bucket in enumerate(buckets) if bucket.pending is not None]
        return RoundReport(
            digests={"model": replica.checks.digests["model"]},
            dense=replica.parameters.with_gradients() & ~union(1 << index for index, _ in sparse),
            sparse=sparse,
            early=early,
            stale=not all(buckets[n].holds(gradients_of(buckets[n].entries)) for n in early),
            outdated=self.reducer.is_outdated,
            again=self._has_had_round and replica.options.op != Average,
        )

    def round(self, reports: list[Report[RoundReport]]) -> None:
        reducer, options = self.reducer, self.replica.options
        all_ranks = [report.content for report in reports]
        # What any rank has sent early, all must send, if only to throw it away.
        for place in sorted({place for rank in all_ranks for place in rank.early}):
            self._send(reducer.buckets[place])
        dense = union(rank.dense for rank in all_ranks)
        sparse = {n: dims for rank in all_ranks for n, dims in rank.sparse if not dense >> n & 1}
        used = dense | union(1 << index for index in sparse)
        bucketed = dense if options.op in (Average, Sum) and not options.sparse_as_dense else used
        try:
            self.replica.review(rank.digests for rank in all_ranks)
            if any(rank.again for rank in all_ranks):
                raise AssertionError(
                    f"gradients that op={OP_NAMES[options.op]} has already reduced would be "
                    "reduced again; set backward_passes_per_step, use no_sync(), or call "
                    "zero_grad() or step() between backward passes"
                )
        except Exception:
            self._discard_early()
            raise
        if reducer.plan.admit(bucketed) or any(rank.outdated for rank in all_ranks):
            self._discard_early()
            reducer.make_buckets()
        elif any(rank.stale for rank in all_ranks):
            self._discard_early()
            self.stop_overlap("a gradient changed after it had been sent")
        self._exchange(used, sparse)
        if reducer.plan.prune(bucketed):
            reducer.make_buckets()
        self._is_reduced = self._has_had_round = True

    def _discard_early(self) -> None:
        for bucket in self.reducer.buckets:
            bucket.arrive()

    @torch.no_grad()
    def _exchange(self, used: int, sparse: Mapping[int, int]) -> None:
        """Reduce the gradients of the `used` parameters, and leave the results in `.grad`."""
        reducer = self.reducer
        for bucket in reducer.buckets:
            if bucket.mask & used:
                self._send(bucket)
        unplanned = select(self.replica.entries, used & ~reducer.plan.mask) if sparse else ()
        waits = [(e, reducer.start_sparse(e, e.parameter.grad, sparse[e.index])) for e in unplanned]
        for bucket in (bucket for bucket in reducer.buckets if bucket.pending is not None):
            gradients, results = [], []
            for entry, result in bucket.results(used):
                parameter = entry.parameter
                if entry.index in sparse:
                    parameter.grad = result.to(entry.dtype).to_sparse(sparse[entry.index])
                    continue
                if (gradient := parameter.grad) is None or gradient.is_sparse:
                    gradient = parameter.grad = entry.empty(entry.dtype)
                gradients.append(gradient)
                results.append(result)
            _torch.copy_all(gradients, results)
        for entry, wait in waits:
            entry.parameter.grad = wait()

    def _finish(self, overflow: bool) -> bool:
        """Serve rounds until all have come, run the last, and say if any rank had overflowed."""
        replica, wait = self.replica, self.replica.barrier.wait
        own = StepReport(digests=replica.step_digests(), overflow=overflow)
        reports = wait(replica.number, lambda: own._replace(unreduced=not self._is_reduced))
        replica.review(report.content.digests for report in reports)
        replica.steps += 1
        if any(report.content.unreduced for report in reports):
            replica.barrier.run_round(self)
        return any(report.content.overflow for report in reports)

    def synchronize(self) -> None:
        self.attach()
        try:
            self._finish(overflow=False)
        finally:
            self.restart()
        self._was_synchronized = True

    def step(self, scaling: Scaling | None) -> bool:
        overflow = scaling is not None and scaling.overflowed()
        if not self.skips_synchronize:
            if self._was_synchronized:
                _log.warn_here(
                    "optimizer.step() called without optimizer.skip_synchronize() straight after "
                    "optimizer.synchronize(), so the ranks meet once more than they need to; step "
                    "inside `with optimizer.skip_synchronize():`"
                )
            overflow = self._finish(overflow)
        self._is_reduced = False
        self.restart()
        if scaling is not None:
            # The gradients are the same on every rank by now, and so is what this finds.
            scaling.unscale()
            overflow = overflow or scaling.overflowed()
            scaling.settle(overflow)
        return not overflow
