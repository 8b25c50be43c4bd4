"""Stepping alone, and exchanging a different part of the model after each step."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from horosign import _torch
from horosign._errors import MismatchError
from horosign._torch import Scaling
from horosign._training import checks
from horosign._training.reducers.base import Reducer
from horosign._training.reducers.distances import Distances, Part, meet_in_flush
from horosign._training.report import Mark
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Local
from horosign._training.schedules.comparisons import Comparisons
from horosign._training.schedules.deferred import Deferred
from horosign._training.schedules.warm_up import WarmUp
from horosign._training.weights.local import LocalWeights, Momenta
from horosign.optim._bucket import first_nonfinite
from horosign.optim._nonfinite import Skips, rule_on_distance
from horosign.optim._parameters import select
from horosign.optim._shards import own_shard

_FLUSH_WAVES = 4  # A flush has this share of the model in flight, which bounds its buffers.


class _Spell:
    """What lasts from one flush to the next."""

    def __init__(self, weights: LocalWeights, distances: Distances, mask: int, lag: int) -> None:
        self.weights, self.distances, self.mask = weights, distances, mask
        self.steps = 0
        self.sent: deque[list[Part]] = deque()  # By step.
        # After each of the last steps. All that came before the first is in the shared weights.
        self.marks: deque[Mark] = deque(maxlen=lag)


class LocalSchedule(Deferred[Reducer[Any]]):
    steps_alone = True

    def __init__(self, warm_up: Schedule[Any], choice: Local) -> None:
        """Its reducer is that of `warm_up`, and serves only the synchronous steps."""
        super().__init__(warm_up.reducer, choice)
        self.moves_weights = warm_up.moves_weights
        self.replica.description["exchange"] = self.replica.options.exchange
        self._warm_up, self._choice = WarmUp(warm_up, choice.warmup_steps), choice
        self._turns, self._delay = int(choice.steps), int(choice.delay)
        self._comparisons = Comparisons(self.replica)
        self._restarts = Skips(self.replica.options.on_nonfinite)
        self._momenta: Momenta = {}
        self._turn = 0  # A flush leaves it, or frequent ones would keep the last from their turn.

    def forget(self) -> None:
        super().forget()
        self._spell: _Spell | None = None

    def mode(self) -> str:
        size = "32 bits" if self._choice.bits == 32 else "1.25 bits"
        return (
            f"steps alone, and exchanges each weight over {self.replica.voters} "
            f"once in {self._turns} step(s), at {size}"
        )

    def start_afresh(self, in_new_session: bool) -> None:
        if in_new_session or self.is_flushed:
            super().start_afresh(in_new_session)
        if in_new_session:  # Survivors may have taken different outer steps.
            self.forget()
            self._comparisons.clear()
            self._momenta, self._turn = {}, 0
        self._warm_up.start_afresh()

    def step(self, scaling: Scaling | None) -> bool:
        if self._warm_up.lasts():
            return self._warm_up.schedule.step(scaling)
        may_update = scaling is None or scaling.allows_step()
        self._follow_model()
        return may_update

    def _follow_model(self) -> _Spell:
        """Before the update, while the model holds the shared weights if it was flushed."""
        replica, choice, trainable = self.replica, self._choice, self.trainable()
        if self._spell is not None:
            if self.planned is replica.entries and self._spell.mask == trainable:
                return self._spell
            self.flush(compares=False)
        self.reducer.start_afresh(True)  # Frees the buffers of the warm-up.
        momenta = self._momenta if choice.outer_momentum else None
        weights = LocalWeights(replica.optimizer, select(replica.entries, trainable), momenta)
        distances = Distances(replica, weights, self._turns, whole=choice.bits == 32)
        self._comparisons.open(trainable, self.reducer.has_loaded)
        self._spell = _Spell(weights, distances, trainable, self._turns + self._delay)
        self.planned, self.weights, self._momenta = replica.entries, weights, weights.momenta
        self.is_flushed, self.counted = False, {0: self.mark()}
        return self._spell

    def after_step(self) -> None:
        self.attach()
        if self._warm_up.lasts():
            self._warm_up.taken += 1
            return
        replica, spell = self.replica, self._spell or self._follow_model()
        # First, since the part that is due may be the one whose turn has come again.
        self._take_in(spell, max(self._delay - 1, 0))
        turn, self._turn = self._turn, (self._turn + 1) % self._turns
        spell.steps += 1
        nonfinite = self._send(spell, turn, flushes=False)
        self._take_in(spell, self._delay)
        spell.marks.append(self.mark())
        if len(spell.marks) == spell.marks.maxlen:
            self.counted = {0: spell.marks[0]}  # One stands for all, in step.
        replica.session.count_fp32_allreduce(replica.members, spell.distances.numel)
        if spell.steps % checks.CHECKSUM_EVERY == 0:
            self._comparisons.start([(e, spell.weights.common(e)) for e in replica.entries])
        self._rule_on(nonfinite)

    def _send(self, spell: _Spell, turn: int, flushes: bool) -> str:
        """Returns the place of a parameter that was not finite, if any."""
        parts = spell.distances.measure(turn)
        if nonfinite := self.replica.voters.blame(first_nonfinite(parts)):
            for part in parts:
                part.abstain()
            self._restart(spell)
        for part in parts:
            part.send(spell.steps, flushes)
        spell.sent.append(parts)
        return nonfinite

    @torch.no_grad()
    def _restart(self, spell: _Spell) -> None:
        spell.weights.go_back()
        for part in itertools.chain(*spell.sent):
            part.is_in_own_weights = False
        for state in self.replica.optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    _torch.local(value).nan_to_num_(0, 0, 0)

    def _rule_on(self, nonfinite: str) -> None:
        restarts, voters = self._restarts, self.replica.voters
        self.replica.skips.has_skipped |= bool(nonfinite)
        ruling = rule_on_distance(restarts.policy, restarts.in_a_row, nonfinite, voters.who[:-1])
        restarts.enact(ruling, voters.own_audience)

    def _take_in(self, spell: _Spell, leave: int, flushes: bool = False) -> None:
        """Take the outer steps of all that has been sent but the last `leave` turns."""
        lr, momentum = (1, 0) if flushes else (self._choice.outer_lr, self._choice.outer_momentum)
        while len(spell.sent) > leave:
            parts = spell.sent[0]
            with self._comparisons.explaining():
                for part in parts:
                    part.wait()
            self._comparisons.review(waits=False)
            while parts:
                parts.pop(0).commit(float(lr), float(momentum))
            spell.sent.popleft()

    def flush(self, *, compares: bool = True) -> None:
        """One more round, of plain means: momentum would carry the end of training past its aim."""
        if not self.replica.is_member:
            return
        self.attach(has_work=False)
        self.begin_flush()
        if (spell := self._spell) is None:
            try:
                meet_in_flush(self.replica, 0)
            except MismatchError:  # A rank has stepped, and waits to compare its model.
                self._comparisons.open(self.trainable(), self.reducer.has_loaded)
                raise
            return
        self.refresh()
        spell.weights.put_back()
        self._take_in(spell, 0)
        meet_in_flush(self.replica, spell.steps)
        turns, nonfinite = spell.distances.busy_turns(), ""
        for turn in turns:
            nonfinite = self._send(spell, turn, flushes=True) or nonfinite
            self._take_in(spell, len(turns) // _FLUSH_WAVES, flushes=True)
        self._take_in(spell, 0, flushes=True)
        spell.weights.go_back()
        self.forget()
        self.counted = {}
        if compares:
            self._comparisons.start()
        self._comparisons.review(waits=True)
        self._rule_on(nonfinite)

    def shared_state(self) -> dict[str, Any]:
        shared, momenta = super().shared_state(), self._momenta
        self.replica.refresh()
        known = (entry for entry in self.replica.entries if entry.parameter in momenta)
        return shared | {
            "warmup_steps_taken": self._warm_up.taken,
            "turn": self._turn,
            "outer_momenta": {
                e.index: _torch.sharded_like(e.parameter, momenta[e.parameter]) for e in known
            },
        }

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        super().load_shared_state(shared)
        entries, saved = self.replica.entries, shared.get("outer_momenta", {})
        pairs = ((entries[index].parameter, momentum) for index, momentum in saved.items())
        self._momenta = {parameter: own_shard(parameter, momentum) for parameter, momentum in pairs}
        self._turn = shared.get("turn", 0) % self._turns
        self._warm_up.taken = shared.get("warmup_steps_taken", self._warm_up.taken)
