"""Voting at each rank's own pace. No call but flush() waits for all ranks, not even the checks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import torch

from horosign import _kernels, _log
from horosign._collectives.options import is_sharded
from horosign._errors import MismatchError
from horosign._job.process_sets import resolve
from horosign._job.reports import Description
from horosign._job.session import CPU, Members, Own, Pending
from horosign._torch import Scaling
from horosign._training import checks
from horosign._training.driver import Options
from horosign._training.rounds import Rounds, Rules, Verdict
from horosign._training.scheduled import Scheduled
from horosign._training.schedules.choices import Async, Round
from horosign._training.voting import Voting
from horosign._training.weights import Move, Weights, rates_of
from horosign.optim._base import SignOptimizerBase
from horosign.optim._bucket import Bucket

LOGGED_ROUNDS = 1024
_MOST_VERDICTS_AHEAD = 4
# A rank is told that its data goes unused once this many of its last ballots were discarded.
_WINDOW_BALLOTS, _NEARLY_ALL = 10, 9


def rules_for(schedule: Async, size: int) -> Rules:
    quorum = min(int(schedule.quorum or size // 2 + 1), size)
    ratio = float(schedule.lagged_grad_discard_ratio)
    if ratio * size <= quorum - 1:
        raise ValueError(
            f"with lagged_grad_discard_ratio={ratio:g} among {size} ranks, the last ballot of a "
            f"quorum of {quorum} would always be discarded for the {quorum - 1} before it; raise "
            f"the ratio above {(quorum - 1) / size:g}, or lower the quorum"
        )
    return Rules(quorum, ratio * size, int(schedule.max_backlog))


class AsyncVoting(Scheduled, Voting):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        options: Options,
        schedule: Async,
    ) -> None:
        super().__init__(optimizer, names, dataclasses.replace(options, abstain=True), schedule)
        self.schedule = schedule
        self.log: deque[Round] = deque(maxlen=LOGGED_ROUNDS)
        self._steps = 0
        # As Agreement counts it, of the last ballot that has met its verdict.
        self._agreed = [0, 0]
        self._placed: Move | None = None  # The local step that is in the weights.
        self._buckets: list[tuple[Bucket, slice, Weights]] = []
        self._options_may_differ = False  # They do once the ranks' schedulers have run.
        self._discarded: deque[bool] = deque(maxlen=_WINDOW_BALLOTS)
        self._has_warned_of_discards = False
        self._rounds: Rounds | None = None
        if self.is_member:
            self._open_rounds()  # Now, or the others would wait for this rank's first step.

    def mode(self) -> str:
        quorum = rules_for(self.schedule, self.members.size).quorum
        return f"{super().mode()}, in asynchronous rounds of {quorum}"

    def _engine_device(self) -> torch.device:
        devices = (entry.device for entry in self.parameters.entries if entry.device != CPU)
        return resolve(self.options.process_set)[0].device_for(next(devices, CPU))

    def _open_rounds(self) -> None:
        session, members = resolve(self.options.process_set)
        rules = rules_for(self.schedule, members.size)
        self._rounds = Rounds(session, members, self.number, self._engine_device(), rules)
        self._rounds_epoch = session.epoch
        weakref.finalize(self, self._rounds.close).atexit = False
        self._verdicts_applied = self._commits_seen = 0  # The commits are those of other ranks.
        self._last_cast = self._last_applied = -1  # Of this rank's steps.
        self._comparisons: deque[Pending] = deque()
        self._opening: Pending | None = None  # The first comparison since a flush.
        self._placed, self.is_flushed = None, True

    @property
    def rounds(self) -> Rounds:
        assert self._rounds is not None
        return self._rounds

    def start_afresh(self, in_new_session: bool) -> None:
        super().start_afresh(in_new_session)
        if self._rounds is None or self._rounds.session is not self.session:
            self._open_rounds()
        elif self._rounds_epoch is not self.session.epoch:
            self._rounds_epoch = self.session.epoch
            self._rounds.resume()

    def loaded(self) -> None:
        super().loaded()
        self._options_may_differ = True

    def _follow_model(self) -> None:
        """Ranks are at one and the same verdict only after a flush, so only then may it change."""
        self.refresh()
        entries, trainable = self.parameters.entries, self.trainable()
        planned, travelling = self._planned or ([], 0)
        if planned is entries:
            trainable |= travelling
        if planned is not entries or trainable != travelling:
            if not self.is_flushed:
                raise ValueError(
                    f"rank {self.session.rank} has added, unfrozen or converted parameters in the "
                    "middle of asynchronous rounds; call optimizer.flush() on every rank first"
                )
            self._make_buckets(trainable)
        if self.is_flushed:
            self.is_flushed = False
            self._compare(with_model=True)

    def _make_buckets(self, trainable: int) -> None:
        """They share one ballot, since a round takes or discards a rank's step as a whole."""
        if (device := self._engine_device()) != self.rounds.device:
            raise ValueError(
                f"the model is on {device}, but was on {self.rounds.device} when its optimizer was "
                "wrapped with hs.Async; move it before wrapping"
            )
        self.plan.mask, self._planned = trainable, (self.parameters.entries, trainable)
        buckets = [
            Bucket(own, self.rule, True) for own in self.plan.buckets(self.parameters.entries)
        ]
        words = sum(bucket.words for bucket in buckets)
        self._ballot = torch.zeros(2, words, dtype=torch.int64, device=device)
        self._earlier_ballot = torch.empty_like(self._ballot)
        self._buckets, first = [], 0
        for bucket in buckets:
            part, first = slice(first, first + bucket.words), first + bucket.words
            if bucket.device == device:
                bucket.ballot = self._ballot[:, part]
            self._buckets.append((bucket, part, Weights(bucket, self.rule)))

    def _compare(self, with_model: bool = False) -> None:
        """Start a comparison. Every rank starts the same ones, at the same counts of verdicts."""
        if self.members.size == 1:
            return
        entries, topics = self.parameters.entries, {}
        if with_model:
            frozen = [entry.name for entry in entries if not self.plan.mask >> entry.index & 1]
            topics["model"] = {**self.checks.descriptions["model"], "what is frozen": frozen}
            if not self._options_may_differ:
                topics["options"] = dict(checks.describe_options(self.optimizer.param_groups))
            self._options_may_differ = True
        topics["weights"] = dict(checks.describe_weights(entries))
        name = Own(f"the comparison of optimizer {self.number}", counted=True)
        self._comparisons.append(self.post(name, topics, quiet=not with_model))
        if with_model:
            self._opening = self._comparisons[-1]

    def _review(self, waits: bool) -> None:
        while self._comparisons and (waits or self._comparisons[0].poll()):
            first, *others = self._comparisons[0].wait()
            self._comparisons.popleft()
            for other in others:
                for topic in filter(other.content.__contains__, first.content):
                    ours: Description = first.content[topic]
                    for key in {**ours, **other.content[topic]}:
                        theirs = other.content[topic].get(key, "missing")
                        if theirs != ours.get(key, "missing"):
                            raise MismatchError(
                                f"{key} is {theirs} on rank {other.ranks[0]} but "
                                f"{ours.get(key, 'missing')} on rank {first.ranks[0]}; "
                                + checks.REMEDIES[topic]
                                + (", straight after optimizer.flush()" * (topic == "weights"))
                            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Where ballots do not fit together, the comparison of the models can say why."""
        try:
            yield
        except MismatchError:
            self._review(waits=True)
            raise

    def sign_step(self, optimizer: SignOptimizerBase, scaling: Scaling | None) -> None:
        self._follow_model()
        self._review(waits=False)
        with self._explained():
            owed = self._last_cast if self._await_ballot() else -1
            if self._last_applied < owed:
                self._earlier_ballot.copy_(self._ballot)
            try:
                used = self._cast()
            finally:
                self._steps += 1
                for bucket, _, _ in self._buckets:
                    bucket.release()
            for verdict in self.rounds.verdicts(lambda: self._last_applied < owed):
                self._apply(verdict, owed)
        local = None
        if used and self.schedule.local_update and self._last_applied < self._last_cast:
            local = Move(self._ballot.clone(), self._local_rates(), used)
        self._move(None, local)

    def _local_rates(self) -> list[tuple[float, float]]:
        """A step lasts size / quorum rounds, so the next gradient takes effect about twice as many
        verdicts from now. The local step stands in for as many of them as its ballot foretells."""
        groups, size = self.optimizer.param_groups, self.members.size
        ahead = min(2 * size / self.rounds.rules.quorum, _MOST_VERDICTS_AHEAD)
        return [
            (lr * (1 + self.rule._persistence(group) * (ahead - 1)), weight_decay)
            for group, (lr, weight_decay) in zip(groups, rates_of(groups), strict=True)
        ]

    def _move(self, verdict: Move | None, local: Move | None) -> None:
        """Take off the local step that is in the weights, apply `verdict`, and place `local`."""
        if not (self._placed or verdict or local):
            return
        for bucket, part, weights in self._buckets:
            old, step, new = (
                move and move._replace(bits=move.bits[:, part].to(bucket.device))
                for move in (self._placed, verdict, local)
            )
            with self.session.timed("apply", bucket.name):
                if old or new:
                    weights.advance(old, step, new)
                elif step and bucket.mask & step.mask:
                    weights.apply(step)
        self._placed = local

    def lift_local_step(self) -> Callable[[], None]:
        placed = self._placed
        self._move(None, None)
        return lambda: self._move(None, placed) if placed else None

    def _await_ballot(self) -> bool:
        if (is_accepted := self.rounds.is_accepted()) is None:
            return False
        self.session.totals["ballots_discarded"] += not is_accepted
        self._discarded.append(not is_accepted)
        if sum(self._discarded) >= _NEARLY_ALL and not self._has_warned_of_discards:
            self._has_warned_of_discards = True
            _log.warn(
                f"{sum(self._discarded)} of rank {self.session.rank}'s last "
                f"{len(self._discarded)} ballots came too late and were discarded, so its data "
                "goes unused; give it smaller batches, or raise lagged_grad_discard_ratio",
                self._itself,
            )
        return is_accepted

    @property
    def _itself(self) -> Members:
        """The audience for a warning about what only this rank knows."""
        return Members.of([self.session.rank], self.session.rank)

    def _cast(self) -> int:
        """Returns the parameters that the ballot votes on, which are none if none was cast."""
        groups, used = self.optimizer.param_groups, self.parameters.with_gradients()
        for as_zeros in (False, True):
            for bucket, _, _ in self._buckets:
                with self.session.timed("pack", bucket.name):
                    bucket.cast(groups, 0, 1, as_zeros=as_zeros)
            bad = next(filter(None, (bucket.nonfinite() for bucket, _, _ in self._buckets)), None)
            if bad is None:
                break
            where = f"'{bad.name}' on rank {self.session.rank}"
            if not self.skips.tries_zeros(where, self._itself, as_zeros):
                return 0
        self.skips.in_a_row = 0
        if not used:
            return 0
        for bucket, part, _ in self._buckets:
            # Without a gradient its momentum stays as it is, and would vote the same way for ever.
            for place, entry in enumerate(bucket.entries if bucket.mask & ~used else ()):
                if not used >> entry.index & 1:
                    bucket.ballot[:, bucket.starts[place] : bucket.starts[place + 1]] = 0
            if bucket.device != self._ballot.device:
                self._ballot[:, part] = bucket.ballot
        note = {
            "layout": [self.checks.digests["model"], f"{self.plan.mask:x}"],
            "step": self._steps,
            "rates": rates_of(groups),
            "used": f"{used:x}",
            "agreed": self._agreed,
        }
        words, size = self._ballot.shape[1], self.members.size
        sharded = is_sharded(self.options.exchange, words, size, True, False)
        self.rounds.cast(self._ballot, sharded, self._commits_seen, note)
        self._last_cast = self._steps
        for bucket, _, _ in self._buckets:
            if bucket.mask & used:
                with self.session.timed("apply", bucket.name):
                    bucket.commit_state(groups, used)
        self.session.count_fp32_allreduce(self.members, sum(b.numel for b, _, _ in self._buckets))
        return used

    def _apply(self, verdict: Verdict, earlier: int = -1) -> None:
        """`earlier` is this rank's step whose ballot has made way for a newer one."""
        notes, layout = verdict.notes, [self.checks.digests["model"], f"{self.plan.mask:x}"]
        for note in notes:
            if note.content["layout"] != layout:
                raise MismatchError(
                    f"rank {note.ranks[0]} votes on another model than rank {self.session.rank}'s"
                )
        ballots = dict(sorted((r, note.content["step"]) for note in notes for r in note.ranks))
        # The voter that is furthest along its learning-rate schedule sets the rates.
        ahead = max(notes, key=lambda note: note.content["step"])
        rates = [(lr, weight_decay) for lr, weight_decay in ahead.content["rates"]]
        used = functools.reduce(operator.or_, (int(note.content["used"], 16) for note in notes))
        self._move(Move(verdict.bits, rates, used), None)
        assert self.agreement is not None
        self.agreement.add({rank: note.content["agreed"] for note in notes for rank in note.ranks})
        if (step := ballots.get(self.session.rank)) is not None:
            self._last_applied = step
            self._count_agreement(
                self._earlier_ballot if step == earlier else self._ballot, verdict
            )
        self.log.append(Round(self._verdicts_applied, ballots, rates))
        self._verdicts_applied += 1
        self._commits_seen += len(ballots) - (self.session.rank in ballots)
        if self._verdicts_applied % checks.CHECKSUM_EVERY == 0:
            self._compare()

    def _count_agreement(self, ballot: torch.Tensor, verdict: Verdict) -> None:
        device, own, all_ranks = (
            ballot.device,
            _kernels.planes(ballot),
            _kernels.planes(verdict.bits),
        )
        counts = torch.zeros(2, dtype=torch.int64, device=device)
        _kernels.kernels(device).compare(
            own, all_ranks, ballot.shape[1], counts.data_ptr(), _kernels.stream(device)
        )
        self._agreed = counts.tolist()

    def flush(self, *, compares: bool = True) -> None:
        if not self.is_member:
            return
        self.attach()
        self._follow_model()
        self._move(None, None)
        if compares and self._opening is not None:
            # A rank that has already raised for what this one shows will not come to the flush.
            self._opening.wait()
            self._review(waits=False)
        with self._explained():
            for verdict in self.rounds.flush():
                self._apply(verdict)
            self._await_ballot()
        self.is_flushed = True
        if compares:
            self._compare()
            self._review(waits=True)
        else:
            self._comparisons.clear()
