"""Applying each verdict or average one step late.

A step first takes in what the last one sent, then sends its own ballot and report, and only then
touches the weights. So the link is busy for as much of the time as can be.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from horosign import _kernels, _log
from horosign._errors import HorosignError
from horosign._job import session
from horosign._job.reports import Report, post
from horosign._job.session import Pending
from horosign._torch import Scaling
from horosign._training.common import checks
from horosign._training.common.mending import equalize
from horosign._training.common.report import (
    Position,
    StepReport,
    absent,
    decide,
    pack,
    require_same_call,
    unpack,
)
from horosign._training.gradients.late import Late
from horosign._training.gradients.reducers.base import Move, Reducer
from horosign._training.gradients.swaps import Lifted
from horosign._training.gradients.synchronous import Synchronous
from horosign._training.gradients.weights.base import STILL, MakeWeights
from horosign._training.schedules.base import Schedule, WarmUp
from horosign._training.schedules.choices import Delayed
from horosign.optim._bucket import first_nonfinite
from horosign.optim._parameters import Entry, select

_LISTS = frozenset(["params", "param_names"])  # The keys of a group that are not options.


class _Sent(NamedTuple):
    reports: Pending
    own: Move
    position: Position


class DelayedSchedule(Late[Reducer[Any]]):
    delay = 1

    def __init__(self, warm_up: Synchronous[Any], weights: MakeWeights, choice: Delayed) -> None:
        """It drives the reducer of `warm_up`, which takes the synchronous steps."""
        super().__init__(warm_up.reducer, weights, choice)
        self._warm_up, self._choice = WarmUp(warm_up, choice.warmup_steps), choice
        self._has_warned_of_edits = False

    def _drop_outstanding(self) -> None:
        super()._drop_outstanding()
        self._sent: _Sent | None = None
        self._verdict: Move | None = None  # It is here, and has yet to be applied.

    def mode(self) -> str:
        what = "verdict" if self._warm_up.schedule.moves_weights else "average"
        return f"{self.reducer.mode()}, and applies each {what} one step late"

    def reset(self) -> None:
        super().reset()
        self._warm_up.recount()

    def after_join(self) -> None:
        if self.planned is None:
            self.reducer.after_join()
        else:  # No delayed step is taken while a rank has joined, so the plan still holds.
            self.reducer.finish_exchanges()
        self._warm_up.recount()

    def current(self) -> Schedule:
        return self._warm_up.schedule if self._warm_up.lasts() else self

    def step(self, scaling: Scaling | None) -> bool:
        if self._warm_up.lasts():
            self._warm_up.taken += 1
            return self._warm_up.schedule.step(scaling)
        replica = self.replica
        self._swaps.resume(steps=True)
        self._receive()
        if (travelling := self._needs_buckets()) is not None:
            if self.planned is not None:
                self._drain("changes its trainable parameters", compares=False)
            self._make_buckets(travelling)
        try:
            nonfinite, zeroed = replica.skips.cast(self._cast)
            used = 0 if nonfinite else replica.parameters.with_gradients()
            own = StepReport(
                digests=replica.data_digest(), used=used, nonfinite=nonfinite, zeroed=zeroed
            )
            reports = self._post(own, compares=replica.steps % checks.CHECKSUM_EVERY == 0)
            groups = [{k: copy.deepcopy(g[k]) for k in g.keys() - _LISTS} for g in replica.groups]
            replica.steps, self.is_flushed = replica.steps + 1, False
            local = self.reducer.send_all(groups, used)
            self._sent = _Sent(reports, local._replace(values=()), self.position())
            # The ranks keep step, so one position stands for all.
            self.positions = self.positions or {0: self._sent.position}
            self._advance(local if self._choice.local_update else STILL)
        finally:
            self.reducer.release()
        return False

    def _cast(self, as_zeros: bool) -> str:
        self.reducer.cast_all(as_zeros)
        name = first_nonfinite(self.reducer.buckets, also=self.weights.edits)
        return self.replica.voters.blame(name)

    def _advance(self, local: Move | None) -> None:
        self.weights.advance(self._verdict, local)
        self._verdict = None

    def _post(self, own: StepReport, compares: bool) -> Pending:
        """All of an optimizer's reports share one name, so ranks that are out of step notice."""
        replica, edited, weights = self.replica, bool(self.weights.edits.mask), None
        if compares and not edited:
            weights = [(entry, self.weights.common(entry)) for entry in replica.entries]
        digests, loaded = replica.digests(weights) | dict(own.digests), replica.must_zero_carry
        own = own._replace(digests=digests, edited=edited, loaded=loaded)
        name = self.peers.label("delayed step")
        return post(self.peers.session, self.peers.members, name, pack(own))

    def _reports(self, pending: Pending) -> list[Report[StepReport]]:
        """Raises if the ranks differ in such a way that their ballots may never meet."""
        reports = unpack(StepReport, pending.wait())
        if (rank := absent(reports, self.peers.members.ranks)) is not None:
            raise HorosignError(
                f"a delayed step needs rank {rank}, which has called join(); give every rank the "
                "same number of steps, or use hs.Async, which does not need that"
            )
        self.replica.review({"model": report.content.digests["model"]} for report in reports)
        require_same_call(
            reports,
            "under hs.Delayed every rank must take the same steps with the same trainable "
            "parameters, and flush at the same point",
        )
        return reports

    def _receive(self) -> None:
        """Wait for what the last step sent, and decide whether its verdict counts."""
        if (sent := self._sent) is None:
            return
        replica, skips, reports = self.replica, self.replica.skips, self._reports(sent.reports)
        for bucket in self.reducer.buckets:
            if bucket.pending is not None:
                bucket.pending.wait()
        self._sent, self.positions, agreed = None, {0: sent.position}, 0
        try:
            replica.review(report.content.digests for report in reports)
            decision = decide(reports, skips.policy, skips.in_a_row, planned=None)
            agreed = decision.used if skips.enact(decision.ruling, replica.voters.audience) else 0
        finally:
            loaded = any(report.content.loaded for report in reports)
            self._verdict = self.reducer.receive(sent.own, agreed, loaded)
        if any(report.content.edited for report in reports):
            self._share_edits()

    def _share_edits(self) -> None:
        """An edit such as a clamp sees each rank's own local step, and so ends differently on
        each. Where it has, all take the result of the first rank that made it."""
        edits, roots = self.weights.edits, {}
        subject = "edits to the weights"
        self.weights.take_off()
        _kernels.read([edits])
        planned = self.planned or []  # The groups may have been reordered since.
        for report in reversed(self.peers.share(subject, f"{edits.take():x}")):
            edited = select(planned, int(report.content, 16))
            roots.update(dict.fromkeys(edited, report.ranks[0]))
        weights = [(e, self.weights.exact(e)) for e in planned if e in roots]
        for entry, weight in equalize(self.peers, subject, weights, roots):
            entry.weight.data.copy_(weight)
            self._warn_of_edit(entry, roots[entry])

    def _warn_of_edit(self, entry: Entry, root: int) -> None:
        if not self._has_warned_of_edits:
            self._has_warned_of_edits = True
            _log.warn(
                f"an edit left '{entry.name}' different on different ranks, so all took rank "
                f"{root}'s value, at the cost of a broadcast; to avoid that, make the same edit "
                "on every rank, inside `with optimizer.shared_weights():`",
                self.peers.members,
            )

    def _drain(self, does: str, compares: bool, lifted: Lifted | None = None) -> None:
        self.refresh()
        try:
            self._receive()
            if lifted and self._verdict:
                lifted.follow(self.weights, self._verdict)
        finally:
            if self._sent is None:
                self._advance(None)
                self.is_flushed, self.positions = True, {}
        _kernels.read([self.weights.edits])
        reports = self._reports(self._post(StepReport(does), compares))
        if any(report.content.edited for report in reports):
            self._share_edits()
        if compares:
            self.replica.review(report.content.digests for report in reports)

    def flush(self, *, compares: bool = True) -> None:
        if self.replica.is_member and (not self.is_flushed or self._must_attach):
            self.attach()
        if self.planned is None:  # No step has been delayed, as in the warm-up.
            return super().flush(compares=compares and session.active is not None)
        if self.peers.session is not session.active:
            return
        self.replica.voters.before_flush()
        self.refresh()
        if self.is_flushed:
            self._swaps.resume(steps=False)
            self._drain("flushes", compares)
            return
        with self._swaps.lifted(self.weights) as lifted:
            self._drain("flushes", compares, lifted)
        for entry, root in self._swaps.show(self.weights, lifted, needs_all=False).items():
            self._warn_of_edit(entry, root)

    def shared_state(self) -> dict[str, Any]:
        return {"warmup_steps_taken": self._warm_up.taken}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        if self.planned is None:
            self._warm_up.taken = shared.get("warmup_steps_taken", self._warm_up.taken)
