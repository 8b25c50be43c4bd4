"""Stepping alone, and exchanging a different part of the model after each step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from horosign import _torch
from horosign._collectives.requests import NOT_NEEDED
from horosign._job.reports import Report
from horosign._outer.shared import Momenta, Shared
from horosign._torch import Scaling
from horosign._training.common import checks
from horosign._training.common.chain import Chain, Operations
from horosign._training.common.comparisons import Comparisons
from horosign._training.common.report import Position, StepReport, require_same_call
from horosign._training.local import rendezvous
from horosign._training.local.flushes import Flushes
from horosign._training.local.rendezvous import Intent, Participant
from horosign._training.local.turns import Turn, Turns
from horosign._training.schedules.base import Schedule, WarmUp
from horosign._training.schedules.choices import Local
from horosign.optim._nonfinite import Skips, rule_on_distance
from horosign.optim._parameters import Entry, select
from horosign.optim._shards import own_shard


class LocalSchedule(Participant):
    steps_alone = allows_unequal_steps = True
    delay: int

    def __init__(self, warm_up: Schedule, choice: Local) -> None:
        """`warm_up` takes the synchronous steps, if there are any."""
        self._choice, self.delay = choice, int(choice.delay)
        self._round_steps = int(choice.steps)
        super().__init__(warm_up.replica, choice)
        self.moves_weights = warm_up.moves_weights
        self.replica.description["exchange"] = self.replica.options.exchange
        self.warm_up = WarmUp(warm_up, choice.warmup_steps)
        self._flushes = Flushes(self.replica)
        self._comparisons = Comparisons(self.replica, awaits_joined=True)
        self._roll_backs = Skips(self.replica.options.on_nonfinite)
        self._momenta: Momenta = {}
        self._turn = 0  # A flush leaves it, or frequent ones would keep the last from their turn.

    def _drop_outstanding(self) -> None:
        super()._drop_outstanding()
        self._turns: Turns | None = None
        self._mask = 0  # The parameters that travel in them.
        # After each of the last turns. All that came before the first is in the shared weights.
        self._recent: deque[Position] = deque(maxlen=self._round_steps + self.delay)

    def _show_shared(self) -> Callable[[], None] | None:
        turns = self._turns
        return turns.shared.hide if turns is not None and turns.shared.show() else None

    def mode(self) -> str:
        size = "32 bits" if self._choice.bits == 32 else "1.25 bits"
        return (
            f"steps alone, and exchanges each weight over {self.replica.voters} "
            f"once in {self._round_steps} step(s), at {size}"
        )

    def reset(self) -> None:
        self.warm_up.schedule.reset()
        super().reset()
        self._flushes.clear()
        self._comparisons.clear()
        self._momenta, self._turn = {}, 0
        self.warm_up.recount()

    def after_join(self) -> None:
        self.warm_up.schedule.after_join()

    def current(self) -> Schedule:
        return self.warm_up.schedule if self.warm_up.lasts() else self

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
            rendezvous.flush(self.replica.voters.given, self.peers.number, Intent.STEP_ON, False)
        self._flushes.post("first step", f"{trainable:x}")
        turns: Turns = Chain(self._open(trainable, steps=True)).wait()
        return turns

    def _open(self, mask: int, steps: bool) -> Operations:
        """Gives the turns that follow a flush. Every member comes here, once any takes a step."""
        replica, choice = self.replica, self._choice
        entries = select(replica.entries, mask)
        turns = yield from self._flushes.undone()
        if turns is not None and turns.shared.entries != entries:
            turns.swap.end()
            yield from self._flushes.average(turns, self._check_before_flush)
            turns = None
        self._flushes.clear()  # Frees the old shared weights before there are new ones.
        if turns is None:
            self.warm_up.schedule.reset()  # Frees its buffers.
            momenta = self._momenta if choice.outer_momentum else None
            shared = Shared(replica.optimizer, entries, momenta)
            turns = Turns(shared, choice, replica.options.exchange, replica.voters, self.peers)
            # The scheduler of a rank that takes no step may be anywhere, as after a load.
            self._comparisons.open(mask, skips_options=not steps)
        elif steps:
            turns.swap.end()
        self._adopt(turns)
        return turns

    def _adopt(self, turns: Turns) -> None:
        self._turns, self._momenta = turns, turns.shared.momenta
        self._mask = sum(1 << entry.index for entry in turns.shared.entries)
        self.planned = self.replica.entries
        self.is_flushed, self.positions = False, {0: self.position()}

    def after_step(self) -> None:
        self.attach()
        if self.warm_up.lasts():
            self.warm_up.taken += 1
            return
        turns = self._turns or self._follow_model()
        # This turn leaves before the rank waits for the one that is due, so that neither the link
        # nor a peer waits with it. Only a part whose turn has come again needs its outer step now.
        self._apply_due(turns, min(self.delay, self._round_steps - 1))
        turn = turns.blank(self._turn)
        if nonfinite := turns.measure([turn]):
            turn.abstain()
            self._apply_due(turns, max(self.delay - 1, 0))  # 16-bit weights then round only once.
            turns.roll_back()
        turns.send(turn)
        self._count(turns, turn)
        self._apply_due(turns, self.delay)
        self._note_position()
        turns.swap.remember()
        self._rule_on(nonfinite)

    def _count(self, turns: Turns, turn: Turn) -> None:
        """A turn that takes place."""
        turns.sent.append(turn)
        turns.count, self._turn = turns.count + 1, (self._turn + 1) % self._round_steps
        self._recent.append(self.position())
        self.peers.session.count_fp32_allreduce(self.peers.members, turns.parts.numel)

    def _note_position(self) -> None:
        if len(self._recent) == self._recent.maxlen:
            self.positions = {0: self._recent[0]}  # The ranks keep step, so one stands for all.

    def _apply_due(self, turns: Turns, leave: int, reviews: bool = True) -> None:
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
        roll_backs, voters = self._roll_backs, self.replica.voters
        self.replica.skips.has_skipped |= bool(nonfinite)
        voter = voters.who.removesuffix("s")
        ruling = rule_on_distance(roll_backs.policy, roll_backs.in_a_row, nonfinite, voter)
        roll_backs.enact(ruling, voters.own_audience)

    def flush(self, *, compares: bool = True) -> None:
        replica = self.replica
        if not replica.is_member:
            return
        self.attach(has_work=False)
        self.refresh()
        replica.voters.before_flush()
        if self.warm_up.lasts():  # No rank can serve a synchronous step that it does not take.
            reports = replica.barrier.wait(self.peers.number, lambda: StepReport("flushes"))
            require_same_call(reports)
        rendezvous.flush(replica.voters.given, self.peers.number, Intent.FLUSH, compares)

    # The rest of a flush, which the rendezvous drives.

    def prepare_to_serve(self) -> bool:
        fits = all(map(Entry.still_fits, self.planned or ()))
        if not (self.replica.is_member and fits) or self._must_attach:
            return False
        self.attach(has_work=False)
        self.replica.voters.start_host_engine()
        return True

    def serve(self, quiet: bool) -> Operations:
        if (turns := self._turns) is None:
            reports: list[Report[Any]] = yield self._flushes.post("first step", None, quiet)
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

    def _offer_turn(self, turns: Turns, is_swapped: bool, quiet: bool) -> Operations:
        """Says whether it took place. If not, nothing has changed."""
        if len(turns.sent) > self.delay:
            turns.shared.hide()  # A flush may come inside `shared_weights()`.
            due = list(turns.sent)[: len(turns.sent) - self.delay]
            with turns.swap.around_outer_steps(part for own in due for part in own.parts):
                self._apply_due(turns, self.delay, reviews=False)
        turn = turns.blank(self._turn)
        # While its last ballot for the part awaits the outer step, a new one would say it again.
        is_repeat = len(turns.sent) >= self._round_steps
        if not is_repeat and (turns.measure([turn]) or is_swapped):
            turn.abstain()  # The flush itself will deal with a NaN.
        turns.send(turn, is_optional=True, quiet=quiet)
        is_needed = True
        for pending in turn.pending:
            is_needed = (yield pending) is not NOT_NEEDED
        if is_needed:
            self._count(turns, turn)
            self._note_position()
        return is_needed

    def finish_flush(self, compares: bool) -> Operations:
        self.replica.voters.weights_changed()
        self.refresh()
        if self._turns is None and (turns := (yield from self._flushes.undone())):
            self._adopt(turns)
        if self._turns is not None:
            self._turns.shared.hide()
            self._turns.swap.review()
            yield from self._flushes.average(self._turns, self._check_before_flush)
            self._drop_outstanding()
            self.positions = {}
        yield from self._flushes.end(compares)

    def _check_before_flush(self, nonfinite: str) -> None:
        self._comparisons.review(waits=True)
        self._rule_on(nonfinite)

    def shared_state(self) -> dict[str, Any]:
        momenta = self._momenta
        self.replica.refresh()
        known = (entry for entry in self.replica.entries if entry.parameter in momenta)
        return {
            "warmup_steps_taken": self.warm_up.taken,
            "turn": self._turn,
            "outer_momenta": {
                e.index: _torch.sharded_like(e.parameter, momenta[e.parameter]) for e in known
            },
        }

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        self._flushes.loaded()
        entries, saved = self.replica.entries, shared.get("outer_momenta", {})
        pairs = ((entries[index].parameter, momentum) for index, momentum in saved.items())
        self._momenta = {parameter: own_shard(parameter, momentum) for parameter, momentum in pairs}
        self._turn = shared.get("turn", 0) % self._round_steps
        self.warm_up.taken = shared.get("warmup_steps_taken", self.warm_up.taken)
