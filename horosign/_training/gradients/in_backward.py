"""Averaging: a reduction as backward ends, as in DDP, and maybe one in `step()`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from horosign import _log, _torch
from horosign._collectives import requests
from horosign._collectives.checksums import checksums, quick_checksum
from horosign._collectives.options import OP_NAMES, Average, Sum
from horosign._errors import MismatchError
from horosign._job.reports import Report
from horosign._torch import Scaling
from horosign._training.common.checks import is_audited
from horosign._training.common.mending import mend
from horosign._training.common.report import (
    ReductionReport,
    StepReport,
    absent,
    require_same_call,
    union,
)
from horosign._training.gradients.reducers.average import Averaging, Copies
from horosign._training.gradients.synchronous import Synchronous
from horosign.optim._parameters import Entry, gradients_of, select


class InBackward(Synchronous[Averaging]):
    moves_weights, averages_in_backward = False, True

    def __init__(self, reducer: Averaging) -> None:
        super().__init__(reducer)
        self.replica.barrier.averagers[self.peers.number] = self
        self._was_synchronized = False
        self._was_reduced = 0  # The parameters that were, since the count of passes started.
        self._spoilt = 0  # Those of them to whose result a later pass may have added.
        self._only: int | None = None  # In step(): those to reduce besides the unreduced.
        self._always_compares = False
        # Those whose results have come while it waited in step(), and so were never clipped.
        self._unseen = 0
        self._has_news = False  # Whether a pass has come since the last reduction and edit.
        self._is_stepping = False

    def _send(self, bucket: Copies, quiet: bool = False) -> None:
        if bucket.pending is None:
            self.reducer.cast(bucket, gradients_of(bucket.entries))
            bucket.send(quiet)

    def bucket_ready(self, place: int) -> None:
        if all(map(Entry.still_fits, self.reducer.buckets[place].entries)):
            self._send(self.reducer.buckets[place], quiet=True)
        self.reducer.send_between_hosts(waits=False)

    def pass_ended(self, is_due: bool) -> None:
        ownership, self._was_synchronized = self.replica.ownership, False
        self._has_news, ownership.noted = True, ()
        if reduced := ownership.reduced():
            added_to = ownership.added_to()
            self._spoilt |= reduced & ownership.owned() & (self._was_reduced | added_to)
            self._has_news = not union(ownership.touched()) & ~added_to
        ownership.clear_results()
        if not is_due:
            ownership.note_gradients()

    def before_own_edit(self) -> None:
        self.replica.ownership.noted = ()

    def reset_passes(self) -> None:
        self._spoilt = self._was_reduced = 0
        self._was_synchronized = self._has_news = False
        self.replica.ownership.noted = ()

    def report(self) -> ReductionReport:
        self.attach()
        replica, buckets = self.replica, self.reducer.buckets
        replica.refresh()
        sparse, used = replica.parameters.sparse_gradients(), replica.parameters.with_gradients()
        early = [n for n, bucket in enumerate(buckets) if bucket.pending is not None]
        reduced, is_first = replica.ownership.reduced(), not self._was_reduced
        # After a pass, those in another optimizer's charge are left to that one.
        wanted = used & ~reduced & (replica.ownership.owned() if self._only is None else -1)
        edited = replica.ownership.edited() if self._is_stepping else 0
        return ReductionReport(
            digests={
                "model": replica.checks.digests["model"],
                **(replica.data_digest() if is_first else {}),
            },
            wanted=wanted | (self._only or 0),
            dense=used & ~union(1 << index for index, _ in sparse),
            sparse=sparse,
            early=early,
            stale=not all(buckets[n].holds(gradients_of(buckets[n].entries)) for n in early),
            outdated=self.reducer.is_outdated,
            spoilt=self._spoilt | reduced & ~(self._only or 0),
            edited=edited,
            has_news=self._has_news or bool(edited and replica.ownership.noted),
        )

    def _require_no_early_edit(self, reports: list[Report[ReductionReport]]) -> None:
        """The mean of clipped gradients is not the clipped mean."""
        early = next((report for report in reports if report.content.edited), None)
        if early is not None and any(report.content.has_news for report in reports):
            entry, *_ = select(self.replica.entries, early.content.edited)
            raise MismatchError(
                f"rank {early.ranks[0]} changed the gradient of '{entry.name}' before it held the "
                "result of all ranks' passes, as after a short accumulation, so no step was taken; "
                "call optimizer.synchronize() before the change, or after it if it is meant for "
                "each rank's own gradient, and step inside `with optimizer.skip_synchronize():`"
            )

    def reduce(self, reports: list[Report[ReductionReport]]) -> None:
        reducer, options = self.reducer, self.replica.options
        all_ranks = [report.content for report in reports]
        # What any rank has sent early, all must send, if only to throw it away.
        for place in sorted({place for rank in all_ranks for place in rank.early}):
            self._send(reducer.buckets[place])
        wanted = union(rank.wanted for rank in all_ranks)
        dense = union(rank.dense for rank in all_ranks) & wanted
        pairs = (pair for rank in all_ranks for pair in rank.sparse)
        sparse = {index: dims for index, dims in pairs if (wanted & ~dense) >> index & 1}
        used = dense | union(1 << index for index in sparse)
        bucketed = dense if options.op in (Average, Sum) and not options.sparse_as_dense else used
        digests = [rank.digests for rank in all_ranks]
        if absent(reports, self.peers.members.ranks) is not None:
            # The last rank to join would find that its data is the same as its own.
            digests = [{"model": own["model"]} for own in digests]
        try:
            self.replica.review(digests)
            if options.op != Average and any(rank.spoilt & used for rank in all_ranks):
                raise AssertionError(
                    f"gradients that op={OP_NAMES[options.op]} has already reduced would be "
                    "reduced again; set backward_passes_per_step, use no_sync(), or call the "
                    "optimizer's zero_grad() or step() before the next backward()"
                )
            self._require_no_early_edit(reports)
        except Exception:
            self._discard_early()
            raise
        self._has_news, self.replica.ownership.noted = False, ()
        if reducer.plan.admit(bucketed, any(rank.outdated for rank in all_ranks)):
            self._discard_early()
            reducer.make_buckets()
        elif any(rank.stale for rank in all_ranks):
            self._discard_early()
            self.stop_overlap("a gradient changed after it had been sent")
        self._exchange(used, sparse)
        if reducer.plan.prune(bucketed):
            reducer.make_buckets()
        self._was_reduced |= used
        self._unseen |= used
        self.replica.ownership.record(select(self.replica.entries, used))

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
        reducer.send_between_hosts(waits=True)
        unplanned = select(self.replica.entries, used & ~reducer.plan.mask) if sparse else ()
        waits = [(e, reducer.start_sparse(e, e.gradient, sparse[e.index])) for e in unplanned]
        for bucket in (bucket for bucket in reducer.buckets if bucket.pending is not None):
            gradients, results = [], []
            for entry, result in bucket.results(used):
                if entry.index in sparse:
                    entry.gradient = result.to(entry.grad_dtype).to_sparse(sparse[entry.index])
                    continue
                if (gradient := entry.gradient) is None or gradient.is_sparse:
                    gradient = entry.gradient = entry.empty(entry.grad_dtype)
                gradients.append(gradient)
                results.append(result)
            _torch.copy_all(gradients, results)
        for entry, wait in waits:
            entry.gradient = wait()

    def _own_report(self, own: StepReport) -> StepReport:
        """Clipping changes results alike on all ranks. Only a comparison tells it from an edit."""
        replica, ownership = self.replica, self.replica.ownership
        unreduced = bool(replica.parameters.with_gradients() & ~ownership.reduced())
        compares = self._always_compares or is_audited(replica.steps) or any(ownership.touched())
        if not compares or self.peers.members.size == 1:
            return own._replace(unreduced=unreduced)
        results = quick_checksum(gradients_of(select(replica.entries, ownership.reduced())))
        return own._replace(unreduced=unreduced, results=results)

    def _differing(self) -> int:
        """The parameters whose results have become different on different ranks."""
        replica = self.replica
        reduced, (replaced, changed) = replica.ownership.reduced(), replica.ownership.touched()
        held = {
            e.index: g for e in select(replica.entries, reduced) if (g := e.gradient) is not None
        }
        sums = list(zip(held, checksums(held.values()), strict=True))
        content = sums, f"{reduced & ~(replaced | changed):x}", f"{self._unseen:x}"
        reports = self.peers.share("check of the gradients", content)
        said = [report.content for report in reports]
        first, *others = (dict(own) for own, *_ in said)
        mask = union(1 << index for own in others for index, _ in own.items() ^ first.items())
        if absent(reports, self.peers.members.ranks) is None:
            mask &= ~self._adopt_edits(mask, reports)
        # A new tensor counts as a new gradient. An edit in place may have kept the result in it.
        self._spoilt |= changed & mask
        # An edit through .data leaves no trace on any rank, and a loop that made one makes more.
        traced = union(~int(untouched, 16) for _, untouched, _ in said)
        self._always_compares |= bool(mask & ~traced)
        return mask

    @torch.no_grad()
    def _adopt_edits(self, differing: int, reports: list[Report[Any]]) -> int:
        """A rank that made no pass takes the result as the others have all left it. Says which."""
        replica = self.replica
        said = [(dict(r.content[0]), int(r.content[2], 16), r.ranks[0]) for r in reports]
        sparse = union(1 << index for index, _ in replica.parameters.sparse_gradients())
        by_root: dict[tuple[int, torch.device], list[Entry]] = {}
        for entry in select(replica.entries, differing & ~sparse):
            index = entry.index
            seen = {sums.get(index): rank for sums, unseen, rank in said if not unseen >> index & 1}
            if len(seen) == 1 and None not in seen:
                (root,) = seen.values()
                by_root.setdefault((root, entry.device), []).append(entry)
        name = self.peers.label("edited gradients")
        for (root, _), entries in by_root.items():
            gradients = [own for own in gradients_of(entries) if own is not None]
            requests.broadcast(gradients, root, name, self.peers.process_set, in_place=True).wait()
            replica.ownership.record(entries)
        return union(1 << entry.index for entries in by_root.values() for entry in entries)

    def _wait(self, report: Callable[[], StepReport]) -> list[Report[StepReport]]:
        reports = self.replica.barrier.wait(self.peers.number, report)
        require_same_call(reports)
        return reports

    def _finish(self, overflow: bool) -> bool:
        """Wait for all ranks, reduce what is left, and say if any of them had overflowed."""
        replica = self.replica
        own, self._unseen = StepReport(digests=replica.step_digests(), overflow=overflow), 0
        reports = self._wait(lambda: self._own_report(own))
        if replica.review((report.content.digests for report in reports), can_mend=True):
            self._mend()
        differing = self._differing() if len({r.content.results for r in reports}) > 1 else 0
        try:
            if differing or any(report.content.unreduced for report in reports):
                self._only = differing
                replica.barrier.run_reduction(self)
        finally:
            self._only, replica.steps = None, replica.steps + 1
        return any(report.content.overflow for report in reports)

    def _mend(self) -> None:
        mend(self.replica)

    def synchronize(self) -> None:
        self.attach()
        try:
            self._finish(overflow=False)
        finally:
            self.reset_passes()
        self._was_synchronized = True

    def step(self, scaling: Scaling | None) -> bool:
        overflow = scaling is not None and scaling.overflowed()
        if not self.skips_synchronize:
            if self._was_synchronized:
                _log.warn_here(
                    "optimizer.step() called without optimizer.skip_synchronize() straight after "
                    "optimizer.synchronize(), so the ranks synchronize twice; step inside `with "
                    "optimizer.skip_synchronize():`"
                )
            with _torch.setting(self, "_is_stepping"):
                overflow = self._finish(overflow)
        self.replica.ownership.spend()
        self.reset_passes()
        if scaling is not None:
            # The gradients are the same on every rank by now, and so is what this finds.
            scaling.unscale()
            overflow = overflow or scaling.overflowed()
            scaling.settle(overflow)
        return not overflow
