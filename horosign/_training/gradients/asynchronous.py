"""Voting at each rank's own pace. No call but flush() waits for all ranks, not even the checks."""

import weakref
from collections import deque
from typing import Any

import torch

from horosign import _kernels, _log
from horosign._collectives.options import is_sharded
from horosign._errors import MismatchError
from horosign._job import session as _session
from horosign._job.process_sets import resolve
from horosign._torch import Scaling
from horosign._training.common import checks
from horosign._training.common.comparisons import Comparisons
from horosign._training.common.report import AsyncReport, pack, union, unpack
from horosign._training.gradients.late import Late
from horosign._training.gradients.reducers import agreement
from horosign._training.gradients.reducers.base import Move
from horosign._training.gradients.reducers.round_vote import RoundVote
from horosign._training.gradients.reducers.rounds import Limits, Rounds, Verdict
from horosign._training.gradients.weights.base import STILL, MakeWeights
from horosign._training.schedules.choices import Async, Round
from horosign.optim._bucket import first_nonfinite

LOGGED_ROUNDS = 1024
_MOST_VERDICTS_AHEAD = 4
# A rank is told that its data goes unused once this many of its last ballots were discarded.
_WINDOW_BALLOTS, _NEARLY_ALL = 10, 9


def limits_for(choice: Async, size: int) -> Limits:
    quorum = min(int(choice.quorum or size // 2 + 1), size)
    ratio = float(choice.lagged_grad_discard_ratio)
    if ratio * size <= quorum - 1:
        raise ValueError(
            f"with lagged_grad_discard_ratio={ratio:g} among {size} ranks, the last ballot of a "
            f"quorum of {quorum} would always be discarded as too late, because {quorum - 1} "
            f"ballot(s) arrive before it; raise the ratio above {(quorum - 1) / size:g}, or lower "
            "the quorum"
        )
    return Limits(quorum, ratio * size, int(choice.max_backlog))


class AsyncSchedule(Late[RoundVote]):
    delay, allows_unequal_steps = None, True

    def __init__(self, reducer: RoundVote, weights: MakeWeights, choice: Async) -> None:
        super().__init__(reducer, weights, choice)
        self._choice = choice
        self.log: deque[Round] = deque(maxlen=LOGGED_ROUNDS)
        self._steps = 0
        self._comparisons = Comparisons(self.replica)
        self._discarded: deque[bool] = deque(maxlen=_WINDOW_BALLOTS)
        self._has_warned_of_discards = False
        if self.replica.is_member:
            self._open_rounds()  # Now, or the others would wait for this rank's first step.

    def mode(self) -> str:
        quorum = limits_for(self._choice, self.peers.members.size).quorum
        return f"{self.reducer.mode()}, in asynchronous rounds of {quorum}"

    def _open_rounds(self) -> None:
        session, members = resolve(self.peers.process_set)
        device, limits = self.reducer.engine_device(), limits_for(self._choice, members.size)
        self._rounds = Rounds(
            session, members, self.peers.label("asynchronous vote"), device, limits
        )
        weakref.finalize(self, self._rounds.close).atexit = False
        self._verdicts_applied = self._commits_seen = 0  # The commits are those of other ranks.
        self._last_cast = self._last_applied = -1  # Of this rank's steps.
        # As Agreement counts it, of the last ballot that has met its verdict.
        self._agreed = _kernels.Readout(torch.zeros(2, dtype=torch.int64, device=device))
        self._lead: AsyncReport | None = None  # Of the furthest step to vote since the last flush.
        self._comparisons.clear()

    @property
    def is_outstanding(self) -> bool:
        is_open = hasattr(self, "_rounds") and self._rounds.session is _session.active
        return super().is_outstanding or (is_open and self._rounds.has_verdicts())

    def reset(self) -> None:
        super().reset()
        if not hasattr(self, "_rounds") or self._rounds.session is not self.peers.session:
            self._open_rounds()
        self._rounds.resume()  # A join may have come between the wrapping and the first step.

    def after_join(self) -> None:
        self._rounds.resume()

    def _follow_model(self) -> None:
        """Ranks are at one and the same verdict only after a flush, so only then may it change."""
        if (travelling := self._needs_buckets()) is not None:
            if not self.is_flushed:
                raise ValueError(
                    f"rank {self.peers.session.rank} has added, unfrozen or converted parameters "
                    "in the middle of asynchronous rounds; call optimizer.flush() on every rank "
                    "first"
                )
            if (device := self.reducer.engine_device()) != self._rounds.device:
                raise ValueError(
                    f"the model is on {device}, but was on {self._rounds.device} when its "
                    "optimizer was wrapped with hs.Async; move it before wrapping"
                )
            self._make_buckets(travelling)
        if self.is_flushed:
            self.is_flushed = False
            self._comparisons.open(self.reducer.plan.mask)

    def step(self, scaling: Scaling | None) -> bool:
        vote = self.reducer
        self._swaps.resume(steps=True)
        self._follow_model()
        self.positions = self.positions or dict.fromkeys(self.peers.members.ranks, self.position())
        self._comparisons.review(waits=False)
        with self._comparisons.explaining():
            owed = self._last_cast if self._await_ballot() else -1
            ballots = {owed: vote.ballot.clone()} if self._last_applied < owed else {}
            try:
                used = self._send()
            finally:
                self._steps += 1
                vote.release()
            for verdict in self._rounds.verdicts(lambda: self._last_applied < owed):
                self._apply(verdict, ballots)
        if used and self._choice.local_update and self._last_applied < self._last_cast:
            self.weights.advance(None, Move(vote.split(vote.ballot), self._local_groups(), used))
        else:
            self.weights.advance(None, STILL)
        return False

    def _local_groups(self) -> list[dict[str, Any]]:
        """A step lasts size / quorum rounds, so the next gradient takes effect about twice as many
        verdicts from now. The local step stands in for as many of them as its ballot foretells."""
        size, persistence = self.peers.members.size, self.reducer.rule._persistence
        ahead = min(2 * size / self._rounds.limits.quorum, _MOST_VERDICTS_AHEAD)
        return [
            {"lr": lr * (1 + persistence(group) * (ahead - 1)), "weight_decay": weight_decay}
            for group, (lr, weight_decay) in zip(self.replica.groups, self._rates(), strict=True)
        ]

    def _rates(self) -> list[tuple[float, float]]:
        return [(float(g["lr"]), float(g["weight_decay"])) for g in self.replica.groups]

    def _await_ballot(self) -> bool:
        if (is_accepted := self._rounds.is_accepted()) is None:
            return False
        self.peers.session.totals["ballots_discarded"] += not is_accepted
        self._discarded.append(not is_accepted)
        if sum(self._discarded) >= _NEARLY_ALL and not self._has_warned_of_discards:
            self._has_warned_of_discards = True
            _log.warn(
                f"{sum(self._discarded)} of rank {self.peers.session.rank}'s last "
                f"{len(self._discarded)} ballots came too late and were discarded, so its data "
                "goes unused; give it smaller batches, or raise lagged_grad_discard_ratio. If the "
                "other ranks have already finished, raise quorum instead",
                _log.THIS_RANK,
            )
        return is_accepted

    def _cast(self, as_zeros: bool) -> str:
        self.reducer.cast_all(as_zeros)
        name = first_nonfinite(self.reducer.buckets, also=self._agreed)
        return name and f"'{name}' on rank {self.peers.session.rank}"

    def _send(self) -> int:
        """Returns the parameters that the ballot votes on, which are none if none was cast."""
        replica, vote, used = self.replica, self.reducer, self.replica.parameters.with_gradients()
        if not (replica.skips.commits(self._cast, _log.THIS_RANK) and used):
            return 0
        ballot, model = vote.seal(used), replica.checks.digests["model"]
        step, agreed, position = float(self._steps), self._agreed.values[0], self.position()
        report = AsyncReport(model, vote.plan.mask, used, step, self._rates(), agreed, position)
        exchange, words = replica.options.exchange, ballot.shape[1]
        sharded = is_sharded(exchange, words, self.peers.members.size, abstain=True, carries=False)
        self._rounds.cast(ballot, sharded, self._commits_seen, pack(report))
        self._last_cast = self._steps
        vote.commit_state(replica.groups, used)
        return used

    def _apply(self, verdict: Verdict, earlier: dict[int, torch.Tensor]) -> None:
        """`earlier` has, by its step, a ballot of this rank's that has made way for a newer one."""
        vote, rank = self.reducer, self.peers.session.rank
        reports = unpack(AsyncReport, verdict.reports)
        layout = self.replica.checks.digests["model"], vote.plan.mask
        for report in reports:
            if (report.content.model, report.content.planned) != layout:
                raise MismatchError(
                    f"rank {report.ranks[0]} has other trainable parameters than rank {rank}; "
                    "build the same model on every rank, and freeze the same parameters"
                )
        voters = dict(sorted((n, report.content) for report in reports for n in report.ranks))
        steps = {voter: int(report.step) for voter, report in voters.items()}
        # A slow rank must not take the learning-rate schedule back to where it has been.
        self._lead = max([*voters.values(), *filter(None, [self._lead])], key=lambda v: v.step)
        rates = [(lr, decay) for lr, decay in self._lead.rates]
        self.positions |= {voter: report.position for voter, report in voters.items()}
        groups = [{"lr": lr, "weight_decay": decay} for lr, decay in rates]
        used = union(report.used for report in voters.values())
        self.weights.advance(Move(vote.split(verdict.bits), groups, used), None)
        vote.agreement.add({voter: report.agreed for voter, report in voters.items()})
        if rank in steps:
            self._last_applied = steps[rank]
            counts = self._agreed.tensors[0].zero_()
            agreement.count(earlier.get(steps[rank], vote.ballot), verdict.bits, counts)
        self.log.append(Round(self._verdicts_applied, steps, rates))
        self._verdicts_applied += 1
        self._commits_seen += len(steps) - (rank in steps)
        if self._verdicts_applied % checks.CHECKSUM_EVERY == 0:
            self._comparisons.start()

    def flush(self, *, compares: bool = True) -> None:
        if not self.replica.is_member:
            return
        self.attach()
        self.refresh()
        if self._swaps.resume(steps=False):
            with self._swaps.lifted(self.weights) as lifted:
                self._drain(compares)
            # An edit of some ranks alone is a fault here, since no step shares edits either.
            self._swaps.show(self.weights, lifted, needs_all=True)
        else:
            self._drain(compares)
        if compares:
            self._comparisons.start()
            self._comparisons.review(waits=True)
        self._comparisons.clear()

    def _drain(self, compares: bool) -> None:
        self._follow_model()
        self.weights.take_off()
        if compares:
            self._comparisons.await_opening()
        with self._comparisons.explaining():
            for verdict in self._rounds.flush():
                self._apply(verdict, {})
            self._await_ballot()
        self.is_flushed, self._lead = True, None
        positions = self.peers.share("flush", self.position())
        self.positions = {
            n: own.content for own in positions for n in own.ranks if len(positions) > 1
        }
