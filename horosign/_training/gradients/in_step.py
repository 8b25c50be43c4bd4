"""The synchronous vote: casts that can be thrown away, a decision in `step()`, then the commit."""

import torch

from horosign._errors import HorosignError
from horosign._job.reports import Report
from horosign._torch import Scaling
from horosign._training.common.checks import is_audited
from horosign._training.common.report import StepReport, absent, decide, require_same_call
from horosign._training.gradients.reducers.ballots import Ballots
from horosign._training.gradients.reducers.vote import Vote
from horosign._training.gradients.synchronous import Synchronous
from horosign.optim._base import warns_of_lr
from horosign.optim._bucket import first_nonfinite
from horosign.optim._nonfinite import Action


class InStep(Synchronous[Vote]):
    def __init__(self, reducer: Vote) -> None:
        super().__init__(reducer)
        self.moves_weights = reducer.rule._moves_weights
        # Other optimizers scale their steps in ways of their own, so no one limit fits them.
        self._watches_lr = isinstance(self.replica.optimizer, torch.optim.SGD)

    def bucket_ready(self, place: int) -> None:
        ballots, groups = self.reducer.buckets[place], self.replica.groups
        if ballots.pending is None and (bucket := ballots.bucket).fits(groups):
            gradients = bucket.gradients()
            self.reducer.cast(ballots, gradients)
            ballots.fingerprint = bucket.fingerprint(groups, gradients, of_last_cast=True)
            ballots.send()

    def step(self, scaling: Scaling | None) -> bool:
        if self._watches_lr:
            self._watches_lr = not warns_of_lr(self.replica.optimizer, "SGD with op=MajorityVote")
        try:
            return self._vote(scaling) and not self.moves_weights
        finally:
            self.reducer.release()

    def _vote(self, scaling: Scaling | None) -> bool:
        replica, vote, skips = self.replica, self.reducer, self.replica.skips
        own = self._finish_casting(scaling)
        reports = self._exchange(own)
        replica.review(report.content.digests for report in reports)
        replica.steps += 1
        for report in (report for report in reports if report.content.stale):
            self.stop_overlap(f"on rank {report.ranks[0]} {report.content.stale}")
        if any(report.content.loaded for report in reports):
            vote.set_carries({})
        if scaling is not None:
            scaling.settle(any(report.content.overflow for report in reports))
        sparse = {index: dims for report in reports for index, dims in report.content.sparse}
        while True:
            decision = decide(reports, skips.policy, skips.in_a_row, planned=vote.plan.mask)
            if decision.ruling.action not in (Action.CAST_AGAIN, Action.CAST_ZEROS):
                break
            if vote.plan.admit(decision.used, any(r.content.outdated for r in reports)):
                vote.make_buckets()
            zeroed = own.nonfinite if self.peers.session.rank in decision.zeroing else ""
            vote.cast_all(as_zeros=bool(zeroed))
            for ballots in vote.buckets:
                ballots.send()
            nonfinite = replica.voters.blame(first_nonfinite(vote.buckets))
            own = StepReport(used=own.used, nonfinite=nonfinite, zeroed=zeroed)
            reports = self._exchange(own)
        if not skips.enact(decision.ruling, replica.voters.audience):
            return False
        for entry, verdict in vote.commit(decision.used):
            is_sparse = entry.index in sparse
            entry.gradient = verdict.to_sparse(sparse[entry.index]) if is_sparse else verdict
        if vote.plan.prune(decision.used):
            vote.make_buckets()
        return True

    def _finish_casting(self, scaling: Scaling | None) -> StepReport:
        """Send what backward has not. Every bucket goes once, even if known to be of no use,
        since other ranks may have sent it already."""
        if scaling is not None:
            scaling.unscale()
        vote, digests = self.reducer, self.replica.step_digests() | self.replica.data_digest()
        outdated = vote.is_outdated
        stale = "a GradScaler is in use" if scaling is not None and self.overlap else ""
        for ballots in vote.buckets:
            if ballots.pending is None:
                if not outdated:
                    vote.cast(ballots, ballots.bucket.gradients())
                ballots.send()
            elif not (stale or outdated):
                stale = self._why_stale(ballots)
            ballots.fingerprint = None
        return StepReport(
            digests=digests,
            used=self.replica.parameters.with_gradients(),
            sparse=() if self.moves_weights else self.replica.parameters.sparse_gradients(),
            stale=stale,
            outdated=outdated,
            loaded=self.replica.must_zero_carry,
            nonfinite=self.replica.voters.blame(first_nonfinite(vote.buckets)),
            overflow=scaling is not None and scaling.overflowed(),
        )

    def _why_stale(self, ballots: Ballots) -> str:
        bucket, gradients = ballots.bucket, ballots.bucket.gradients()
        if ballots.fingerprint is None:  # Left by a step that raised.
            return "a step was interrupted"
        if ballots.fingerprint[0] != bucket.fingerprint(self.replica.groups, gradients)[0]:
            return (
                "a gradient or the optimizer changed between backward and step(), as by clipping "
                "or another backward"
            )
        if is_audited(self.replica.steps):
            again = torch.empty_like(bucket.ballot)
            self.reducer.cast(ballots, gradients, into=again)
            if not torch.equal(again, bucket.ballot):
                return "a gradient was edited through .data between backward and step()"
        return ""

    def _exchange(self, own: StepReport) -> list[Report[StepReport]]:
        """Wait for every member's report, and then for the verdicts."""
        reports = self.replica.barrier.wait(self.peers.number, lambda: own)
        if (rank := absent(reports, self.peers.members.ranks)) is not None:
            raise HorosignError(
                f"a vote needs rank {rank}, which has called join(); give every rank the same "
                "number of steps, or average with op=hs.Average"
            )
        require_same_call(reports)
        for ballots in self.reducer.buckets:
            ballots.arrive()
        return reports
