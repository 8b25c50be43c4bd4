"""Stepping alone, and exchanging a different part of the model after each step."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from horosign import _torch
from horosign._collectives.requests import NOT_NEEDED
from horosign._job.reports import Report
from horosign._outer.shared import Momenta, Shared
from horosign._torch import Scaling
from horosign._training import checks
from horosign._training.chain import Links, run
from horosign._training.local import meeting
from horosign._training.local.flushes import Flushes
from horosign._training.local.meeting import Intent
from horosign._training.local.turns import Turn, Turns
from horosign._training.local.weights import LocalWeights
from horosign._training.reducers.base import Reducer
from horosign._training.report import SAME_STEPS, Mark, StepReport, require_same_deed
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Local
from horosign._training.schedules.comparisons import Comparisons
from horosign._training.schedules.deferred import Deferred
from horosign._training.schedules.warm_up import WarmUp
from horosign.optim._nonfinite import Skips, rule_on_distance
from horosign.optim._parameters import Entry, select
from horosign.optim._shards import own_shard


class LocalSchedule(Deferred[Reducer[Any]]):
    steps_alone = True

    def __init__(self, warm_up: Schedule[Any], choice: Local) -> None:
        """Its reducer is that of `warm_up`, and serves only the synchronous steps."""
        self._flushes = Flushes(warm_up.replica)
        self._round, self._delay = int(choice.steps), int(choice.delay)
        super().__init__(warm_up.reducer, choice)
        self.moves_weights = warm_up.moves_weights
        self.replica.description["exchange"] = self.replica.options.exchange
        self.warm_up, self._choice = WarmUp(warm_up, choice.warmup_steps), choice
        self._comparisons = Comparisons(self.replica, awaits_joined=True)
        self._restarts = Skips(self.replica.options.on_nonfinite)
        self._momenta: Momenta = {}
        self._turn = 0  # A flush leaves it, or frequent ones would keep the last from their turn.
        meeting.invite(self.replica.voters.given, self.replica.number, self)

    def forget(self) -> None:
        super().forget()
        self._turns: Turns | None = None
        self._mask = 0  # The parameters that travel in them.
        # After each of the last turns. All that came before the first is in the shared weights.
        self._marks: deque[Mark] = deque(maxlen=self._round + self._delay)

    def mode(self) -> str:
        size = "32 bits" if self._choice.bits == 32 else "1.25 bits"
        return (
            f"steps alone, and exchanges each weight over {self.replica.voters} "
            f"once in {self._round} step(s), at {size}"
        )

    def start_afresh(self, in_new_session: bool) -> None:
        if in_new_session or self.is_flushed:
            super().start_afresh(in_new_session)
        if in_new_session:  # Survivors may have taken different outer steps.
            self.forget()
            self._flushes.forget()
            self._comparisons.clear()
            self._momenta, self._turn = {}, 0
            self.warm_up.start_afresh()

    def step(self, scaling: Scaling | None) -> bool:
        if self.warm_up.lasts():
            return self.warm_up.schedule.step(scaling)
        may_update = scaling is None or scaling.allows_step()
        self._follow_model()
        return may_update

    def _follow_model(self) -> Turns:
        """Before the update, while the model holds the shared weights if it was flushed."""
        trainable = self.trainable()
        if self._turns is not None:
            if self.planned is self.replica.entries and self._mask == trainable:
                self._turns.swap.end()
                return self._turns
            meeting.flush(self.replica.voters.given, self.replica.number, Intent.STEP_ON, False)
        self._flushes.tell("first step", f"{trainable:x}")
        turns: Turns = run(self._open(trainable, steps=True))
        return turns

    def _open(self, mask: int, steps: bool) -> Links:
        """Gives the turns that follow a flush. Every member comes here, once any takes a step."""
        replica, choice = self.replica, self._choice
        entries = select(replica.entries, mask)
        turns = yield from self._flushes.undone()
        if turns is not None and turns.shared.entries != entries:
            turns.swap.end()
            yield from self._flushes.average(turns, self._check_before_flush)
            turns = None
        self._flushes.forget()  # Frees the old shared weights before there are new ones.
        if turns is None:
            self.reducer.start_afresh(True)  # Frees the buffers of the warm-up.
            momenta = self._momenta if choice.outer_momentum else None
            turns = Turns(replica, Shared(replica.optimizer, entries, momenta), choice)
            # The scheduler of a rank that takes no step may be anywhere, as after a load.
            self._comparisons.open(mask, self.reducer.has_loaded or not steps)
        elif steps:
            turns.swap.end()
        self._adopt(turns)
        return turns

    def _adopt(self, turns: Turns) -> None:
        self._turns, self._momenta = turns, turns.shared.momenta
        self._mask = sum(1 << entry.index for entry in turns.shared.entries)
        self.planned, self.weights = self.replica.entries, LocalWeights(turns.shared)
        self.is_flushed, self.counted = False, {0: self.mark()}

    def after_step(self) -> None:
        self.attach()
        if self.warm_up.lasts():
            self.warm_up.taken += 1
            return
        turns = self._turns or self._follow_model()
        # First, since the part that is due may be the one whose turn has come again.
        self._take_in(turns, max(self._delay - 1, 0))
        turn = turns.blank(self._turn)
        if nonfinite := turns.measure([turn]):
            turn.abstain()
            turns.restart()
        turns.send(turn)
        self._count(turns, turn)
        self._take_in(turns, self._delay)
        turns.swap.look()
        self._rule_on(nonfinite)

    def _count(self, turns: Turns, turn: Turn) -> None:
        """A turn that takes place."""
        replica = self.replica
        turns.sent.append(turn)
        turns.count, self._turn = turns.count + 1, (self._turn + 1) % self._round
        self._marks.append(self.mark())
        if len(self._marks) == self._marks.maxlen:
            self.counted = {0: self._marks[0]}  # One stands for all, in step.
        replica.session.count_fp32_allreduce(replica.members, turns.parts.numel)

    def _take_in(self, turns: Turns, leave: int, reviews: bool = True) -> None:
        """Take the outer steps of all that has been sent but the last `leave` turns."""
        while len(turns.sent) > leave:
            with self._comparisons.explaining():
                for pending in turns.sent[0].pending:
                    pending.wait()
            if reviews:
                self._comparisons.review(waits=False)
            turns.take_outer_step()
            if (turns.count - len(turns.sent)) % checks.CHECKSUM_EVERY == 0:
                shared, entries = turns.shared.weights, self.replica.entries
                self._comparisons.start([(e, shared.get(e, e.weight)) for e in entries])

    def _rule_on(self, nonfinite: str) -> None:
        restarts, voters = self._restarts, self.replica.voters
        self.replica.skips.has_skipped |= bool(nonfinite)
        ruling = rule_on_distance(restarts.policy, restarts.in_a_row, nonfinite, voters.who[:-1])
        restarts.enact(ruling, voters.own_audience)

    def flush(self, *, compares: bool = True) -> None:
        replica = self.replica
        if not replica.is_member:
            return
        self.attach(has_work=False)
        self.refresh()
        self.begin_flush()
        if self.warm_up.lasts():  # No rank can serve a synchronous step that it does not take.
            reports = replica.barrier.wait(replica.number, lambda: StepReport("flushes"))
            require_same_deed(reports, SAME_STEPS)
        meeting.flush(replica.voters.given, replica.number, Intent.FLUSH, compares)

    # The rest of a flush, which `meeting` drives.

    @property
    def can_serve(self) -> bool:
        fits = all(map(Entry.still_fits, self.planned or ()))
        return self.replica.is_member and fits and not self._must_attach

    def prepare_to_serve(self) -> None:
        self.attach(has_work=False)
        self.replica.voters.start_host_engine()

    def _leave_shared_weights(self) -> None:
        """A flush may come inside `shared_weights()`."""
        if isinstance(self.weights, LocalWeights):
            self.weights.put_back()

    def serve(self, quiet: bool) -> Links:
        """Take part in the turns of ranks that still step, until none does."""
        if (turns := self._turns) is None:
            reports: list[Report[Any]] = yield self._flushes.tell("first step", None, quiet)
            if not (masks := [report.content for report in reports if report.content]):
                return
            self.refresh()
            turns = yield from self._open(int(masks[0], 16), steps=False)
        is_swapped = not self._shows_shared and turns.swap.review()
        with self._comparisons.explaining():
            for sent in turns.sent:
                for pending in sent.pending:  # noqa: UP028  It is given results, unlike a list.
                    yield pending
            while (yield from self._offer_turn(turns, is_swapped, quiet)):
                pass

    def _offer_turn(self, turns: Turns, is_swapped: bool, quiet: bool) -> Links:
        """Says whether it took place. If not, nothing has changed."""
        if len(turns.sent) > self._delay:
            self._leave_shared_weights()
            due = list(turns.sent)[: len(turns.sent) - self._delay]
            with turns.swap.around_outer_steps(part for own in due for part in own.parts):
                self._take_in(turns, self._delay, reviews=False)
        turn = turns.blank(self._turn)
        # While its last ballot for the part awaits the outer step, a new one would say it again.
        is_repeat = len(turns.sent) >= self._round
        if not is_repeat and (turns.measure([turn]) or is_swapped):
            turn.abstain()  # The flush itself will deal with a NaN.
        turns.send(turn, is_optional=True, quiet=quiet)
        is_needed = True
        for pending in turn.pending:
            is_needed = (yield pending) is not NOT_NEEDED
        if is_needed:
            self._count(turns, turn)
        return is_needed

    def settle(self, compares: bool) -> Links:
        """Once no rank steps: put the mean of the ranks' weights into the model."""
        self.replica.voters.weights_changed()
        self.refresh()
        self._leave_shared_weights()
        if self._turns is None and (turns := (yield from self._flushes.undone())):
            self._adopt(turns)
        if self._turns is not None:
            self._turns.swap.review()
            yield from self._flushes.average(self._turns, self._check_before_flush)
            self.forget()
            self.counted = {}
        yield from self._flushes.end(compares)

    def _check_before_flush(self, nonfinite: str) -> None:
        self._comparisons.review(waits=True)
        self._rule_on(nonfinite)

    def shared_state(self) -> dict[str, Any]:
        shared, momenta = super().shared_state(), self._momenta
        self.replica.refresh()
        known = (entry for entry in self.replica.entries if entry.parameter in momenta)
        return shared | {
            "warmup_steps_taken": self.warm_up.taken,
            "turn": self._turn,
            "outer_momenta": {
                e.index: _torch.sharded_like(e.parameter, momenta[e.parameter]) for e in known
            },
        }

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        super().load_shared_state(shared)
        self._flushes.loaded()
        entries, saved = self.replica.entries, shared.get("outer_momenta", {})
        pairs = ((entries[index].parameter, momentum) for index, momentum in saved.items())
        self._momenta = {parameter: own_shard(parameter, momentum) for parameter, momentum in pairs}
        self._turn = shared.get("turn", 0) % self._round
        self.warm_up.taken = shared.get("warmup_steps_taken", self.warm_up.taken)
