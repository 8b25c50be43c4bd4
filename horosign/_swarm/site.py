"""What a site's leading rank does on the script's own thread: measure, send, apply and wait."""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from horosign import _log
from horosign._errors import HorosignError, NonFiniteError
from horosign._outer import flat
from horosign._outer.parts import Code
from horosign._swarm import rules
from horosign._swarm.courier import Background, Courier
from horosign._swarm.data import Appetite, Share, check_plan
from horosign._swarm.founding import Options, found_or_open
from horosign._swarm.model import Model
from horosign._swarm.pace import Pace
from horosign._swarm.records import Activity, Ballot, Former, Message, Plan, Report, Verdict
from horosign._swarm.replay import Own, Piece, SharedWeights, Turn
from horosign._swarm.rules import BUFFERS, PARTS
from horosign._swarm.store import Store
from horosign._swarm.waiting import Interrupted, Waiter
from horosign._torch import setting

_Result = TypeVar("_Result")
_MOST_RESTARTS_IN_A_ROW = 10
_STALE_MOVES = 8 * PARTS
_MOST_TURNS_BEHIND = 3 * PARTS  # Then a step waits until the site has caught up.


class Numbers(NamedTuple):
    """Those that a script may read."""

    progress: float = 0.0
    steps: int = 0
    sites: int = 0
    number: int | None = None
    bytes_sent: int = 0
    epoch: float = 0.0
    share: float = 0.0
    round_steps: float = 0.0


class _Sent(NamedTuple):
    code: Code
    ballot: bytes
    step: int
    moves: int  # Of the run, when it was sent.


class _Restart(Exception):
    """This site must give up its own steps."""

    def __init__(self, reason: str, remedy: str = "", is_nonfinite: bool = False) -> None:
        """Without a `remedy` it was not this site's fault."""
        self.reason, self.remedy, self.is_nonfinite = reason, remedy, is_nonfinite


class _Stay:
    """What a site knows for as long as it has one number."""

    def __init__(self, courier: Courier) -> None:
        self.courier, self.share = courier, Share()
        self.number, self.has_weights = -1, False
        self.applied: Verdict | None = None
        self.steps = self.samples = 0
        self.outstanding: dict[int, _Sent] = {}  # By part.
        self.measured_at = [0] * PARTS  # The step of each part's last ballot,
        self.counted_at = [0] * PARTS  # and of its last that has counted.
        # How many steps each part's distance holds, with what earlier ballots have left in it.
        self.steps_held = [0.0] * PARTS
        self.round_steps: dict[int, int] = {}  # Between each part's last two ballots.
        self.flushed_at, self.is_leaving = 0, False
        self.told: object = None  # What the last message has asked for.

    def may_vote_on(self, part: int) -> bool:
        return part not in self.outstanding


class Site:
    def __init__(self, model: Model, store: Store, options: Options) -> None:
        self._model, self.store, self._options = model, store, options
        self._background, self._waiter = Background(), Waiter(store, options.timeout)
        self._pace = Pace(options.min_steps)
        self._shared = SharedWeights(model.layout, options.outer_lr, model.shared)
        self.plan: Plan | None = None
        self.appetite = Appetite()
        self.ticket = 0  # It changes whenever the places that a loader has drawn become void.
        self.has_seen_end = False
        self._stale_moves = _STALE_MOVES
        self.fed = self._restarts = 0
        self._activity: Activity = "resting"
        self._numbers = Numbers()
        self.has_left = False
        self.stay: _Stay

    @property
    def head(self) -> Verdict:
        return self.stay.courier.head

    def interrupt_waits_if(self, condition: Callable[[float], bool]) -> None:
        self._waiter.is_interrupted = condition

    def _call(self, work: Coroutine[Any, Any, _Result], what: str) -> _Result:
        return self._waiter.result(self._background.start(work), what)

    # Coming and going

    def start(self) -> None:
        for part in range(len(self._model.layout.parts)):
            for piece in self._model.layout.pieces(part):
                self._shared.of(piece).copy_(self._model.read(piece))
        opening = found_or_open(self.store, self._model, self._shared, self._options)
        self.run, has_founded = self._call(opening, "opening the run")
        self._join()
        head, who = self.head, f"site {self.stay.number} ({self._options.name})"
        if has_founded:
            _log.say(f"{who} has founded the run in {self.store.name} with its model's weights")
        else:
            _log.say(
                f"{who} has joined the run in {self.store.name} at step {head.steps}, and its "
                "model now holds the run's weights"
            )

    def _join(self) -> None:
        """Take the run's weights, and only then a number, as from then on silence counts."""
        head = self._call(self.run.head(), "finding the last verdict")
        stay = self.stay = _Stay(Courier(self.run, self._background, self._shared.at, head))
        self.ticket, self.fed, self.has_left = self.ticket + 1, 0, False
        self._catch_up("fetching the run's weights")
        self._model.take_shared()
        stay.has_weights = True
        self._activity = "finished" if stay.courier.head.is_data_done else "resting"
        name, token = self._options.name, secrets.token_hex(8)
        stay.courier.enrol(Message(self._report(), name, token))
        self.wait(lambda: stay.courier.number is not None, "registering this site")
        stay.number = stay.courier.number or 0
        if self._numbers.number is None:
            self._numbers = self._numbers._replace(number=stay.number)
        self.wait(lambda: stay.number < stay.courier.head.next_site, "joining", is_limited=True)

    def leave(self, reason: str, is_urgent: bool) -> None:
        """Have its work counted, and release its data. It joins again if the script goes on."""
        if self.has_left:
            return
        self.stay.is_leaving = True
        if self.stay.outstanding:
            self.send()
        if is_urgent:
            with (
                setting(self._waiter, "is_interrupted", lambda _: self.store.is_away),
                contextlib.suppress(Interrupted, _Restart),
            ):
                self.have_steps_counted()
            if None not in self._shared.at:
                self._model.take_shared()
        else:
            self.attempt(self.flush, self.flush)
        self._say_goodbye(reason)
        self.has_left = True

    def close(self, reason: str) -> None:
        """Release this site's data at once, if the store can be reached."""
        if hasattr(self, "stay") and not self.has_left:
            self._say_goodbye(reason)
        self._background.close()

    def _say_goodbye(self, reason: str) -> None:
        stay, courier = self.stay, self.stay.courier
        if courier.number is not None and courier.error is None and self._former() is None:
            courier.send(Message(self._report(), done=stay.share.done, leaves=reason))
            deadline = time.monotonic() + 2
            # Until the log has it, since this site may be the last that could write a verdict.
            while self._former() is None and not courier.error and time.monotonic() < deadline:
                time.sleep(0.005)
        courier.close()

    def _former(self) -> Former | None:
        """What the log says of this stay, once it has ended."""
        head, number = self.head, self.stay.courier.number
        if number is None or number in head.sites or number >= head.next_site:
            return None
        unknown = Former(number, "", "silent", "it was silent for too long", 0, 0, 0)
        return next((own for own in head.former if own.number == number), unknown)

    def _check_membership(self) -> None:
        courier = self.stay.courier
        if courier.error is not None:
            raise courier.error
        courier.alive_until = time.monotonic() + self._options.timeout
        check_plan(courier.head, self.plan, self.store.name)
        if (former := self._former()) is None:
            return
        if former.cause == "full":
            raise ValueError(
                f"the run in {self.store.name} has {rules.MAX_SITES} sites, which is the limit; "
                "stop one, or start machines that can reach each other as one torchrun job, which "
                "counts as one site"
            )
        is_outlier = former.cause == "outlier"
        raise _Restart(
            former.reason, "give it the same learning rate as the other sites" if is_outlier else ""
        )

    def _restart(self, restart: _Restart) -> None:
        self._say_goodbye(restart.reason)
        self._restarts += bool(restart.remedy)
        text = f"site {self.stay.number} ({self._options.name}) was left out, as {restart.reason}"
        is_final = restart.is_nonfinite and self._options.raises_on_nonfinite
        if is_final or self._restarts >= _MOST_RESTARTS_IN_A_ROW:
            self._model.take_shared()
            kind = NonFiniteError if restart.is_nonfinite else HorosignError
            raise kind(f"{text} ({self._restarts} time(s) in a row); {restart.remedy}")
        _log.warn(f"{text}. It gives up its own last steps, and goes on from the run's weights")
        if self.stay.applied is not None:
            self._call(self.run.confirm(self.stay.applied), "finding the last verdict")
        if restart.remedy:
            self._model.repair_state()
        self._join()

    def attempt(self, work: Callable[[], _Result], again: Callable[[], _Result]) -> _Result:
        """If the site has to restart in the middle of `work`, it then does `again`."""
        while True:
            try:
                if self.has_left:
                    self._join()
                return work()
            except _Restart as restart:
                failed: _Restart | None = restart
            while failed is not None:
                try:
                    self._restart(failed)
                    failed = None
                except _Restart as restart:
                    failed = restart
            work = again

    def numbers(self) -> Numbers:
        stay, head = self.stay, self.head
        last, trained = self._numbers, {stay.number: stay.share.trained(head)}
        self._numbers = Numbers(
            # It never falls, so that a learning rate does not rise again when a site is lost.
            progress=max(head.progress(trained, {stay.number: stay.steps}), last.progress),
            steps=head.steps,
            sites=len(head.sites),
            number=last.number,
            bytes_sent=self.store.counts["bytes_sent"],
            epoch=max(head.epoch(trained), last.epoch),
            share=rules.shares(rules.active(head)).get(stay.number, last.share),
            round_steps=sum(stay.round_steps.values()) / max(len(stay.round_steps), 1),
        )
        return self._numbers

    # Verdicts

    def _apply(self, work: Piece | Turn) -> None:
        stay, began = self.stay, time.perf_counter()
        moved = self._model.add if stay.has_weights else None
        if isinstance(work, Piece):
            return self._shared.apply(work, None, moved)
        verdict, part = work.verdict, work.verdict.part
        is_own = part is not None and any(own.site == stay.number for own in verdict.counted)
        sent = stay.outstanding.pop(part) if is_own and part is not None else None
        self._shared.apply(work, sent and Own(stay.number, sent.code, sent.ballot), moved)
        stay.applied = verdict
        if work.ballots:
            self._pace.moved(time.perf_counter() - began)
        if sent is not None and part is not None and part != BUFFERS:
            self._counted(verdict, part, sent)

    def _counted(self, verdict: Verdict, part: int, sent: _Sent) -> None:
        stay, missed = self.stay, verdict.moves - sent.moves
        is_long = missed * verdict.usual_seconds > self.run.limits.patience / 6
        has_gone_on = stay.steps - sent.step > _STALE_MOVES // PARTS * self._options.min_steps
        if missed > self._stale_moves and is_long and has_gone_on:
            self._stale_moves *= 2  # If its link is merely slow, it must get a ballot in at last.
            raise _Restart(f"it missed {missed // PARTS} rounds while the others went on")
        if sent.code is Code.COMPACT:
            stay.round_steps[part] = sent.step - stay.counted_at[part]
        stay.counted_at[part] = sent.step
        stay.share.counted(min(stay.counted_at))
        if min(stay.counted_at):
            self._restarts = 0

    def _apply_ready(self) -> None:
        self._check_membership()
        stay, courier = self.stay, self.stay.courier
        # No more than this, or faster sites could keep this one here for ever.
        last = courier.head.turn
        while (work := courier.take()) is not None:
            self._apply(work)
            if isinstance(work, Turn) and work.verdict.turn > last:
                break
        due = stay.applied and rules.snapshot_due(courier.head)
        if due and due[0] == stay.number and not courier.is_saving:
            part, turn = due[1], self._shared.at[due[1]]
            if turn is not None and turn > courier.head.snapshots[part][1]:
                pieces = self._model.layout.pieces(part)
                courier.save(turn, part, [self._shared.of(own).numpy().copy() for own in pieces])

    def wait(self, is_over: Callable[[], object], what: str, is_limited: bool = False) -> None:
        def check() -> bool:
            self._apply_ready()
            return None not in self._shared.at and bool(is_over())

        began = time.monotonic()
        try:
            self._waiter.until(check, self.stay.courier.arrived, what, is_limited)
        finally:
            self._pace.waited(time.monotonic() - began)

    def _catch_up(self, what: str = "catching up with the run") -> None:
        stay, last = self.stay, self.head.turn

        def has_caught_up() -> bool:
            turns = {stay.applied and stay.applied.turn, *self._shared.at}
            return len(turns) == 1 and (turns.pop() or 0) >= last

        self.wait(has_caught_up, what)

    # Messages

    def _report(self) -> Report:
        stay, pace = self.stay, self._pace
        return Report(
            activity=self._activity,
            steps=min(stay.counted_at),
            samples=stay.samples,
            speed=float(f"{pace.speed:.4g}"),
            step_seconds=float(f"{pace.step_seconds:.4g}"),
            turn_seconds=float(f"{pace.turn_seconds:.4g}"),
            fetch_seconds=round(self.run.fetch_seconds, 3),
            bytes_sent=self.store.counts["bytes_sent"],
            data=self.plan or (),
            asked=stay.share.asked,
            trained=stay.share.trained(stay.courier.head),
            loss=self._model.losses.recent(),
            step_samples=self.appetite.step_samples,
            steps_asked=stay.share.steps_asked,
            steps_taken=stay.steps,
            is_leaving=stay.is_leaving,
        )

    def send(self, ballot: Ballot | None = None, content: bytes = b"") -> int:
        stay = self.stay
        done, stay.share.done = stay.share.done, ()
        stay.told = stay.share.asked, stay.share.steps_asked
        return stay.courier.send(Message(self._report(), ballot=ballot, done=done), content)

    def send_and_wait(self, what: str) -> None:
        stay, number = self.stay, self.send()

        def is_read() -> bool:
            member = stay.courier.head.sites.get(stay.number)
            return member is not None and member.messages > number

        self.wait(is_read, what)

    def _vote(self, part: int, code: Code) -> None:
        stay, shared, began = self.stay, self._shared, time.perf_counter()
        ballot = np.empty(flat.ballot_bytes(len(self._model.layout.parts[part]), code), np.uint8)
        squares = 0.0
        for piece in self._model.layout.pieces(part):
            own = self._model.read(piece)
            if not flat.measure(
                shared.of(piece), own, code, shared.rows(ballot, part, piece, code)
            ):
                raise self._nonfinite(piece, own)
            squares += float(torch.linalg.vector_norm(own.sub_(shared.of(piece)))) ** 2
        # About 0.7 of a distance is left after its ballot, and n steps go n ** 0.75 as far as one.
        stay.steps_held[part] = 0.7 * stay.steps_held[part] + stay.steps - stay.measured_at[part]
        stay.measured_at[part] = stay.steps
        length = math.sqrt(squares) / max(stay.steps_held[part], 1) ** 0.75
        self._cast(Ballot(part, code, length), ballot.tobytes())
        self._pace.measured(time.perf_counter() - began)

    def _cast(self, ballot: Ballot, content: bytes) -> None:
        stay = self.stay
        sent = _Sent(Code(ballot.code), content, stay.steps, stay.courier.head.moves)
        stay.outstanding[ballot.part] = sent
        self.send(ballot, content)

    def _nonfinite(self, piece: range, own: torch.Tensor) -> _Restart:
        place = piece.start + int(own.abs().nan_to_num(math.inf, math.inf).argmax())
        layout = self._model.layout
        name = layout.tensors[next(layout.tensors_in(range(place, place + 1)))].name
        remedy = "lower the learning rate, or look at the data there"
        return _Restart(f"'{name}' held a NaN or an infinity", remedy, is_nonfinite=True)

    # Steps and flushes

    def holds_shared_weights(self) -> bool:
        if not self._model.may_be_edited:
            return True
        pieces = (own for part in range(PARTS) for own in self._model.layout.pieces(part))
        shared, rounding = self._shared.of, 2**-7  # The model may have only 16 bits.
        return all(
            torch.allclose(self._model.read(own), shared(own), rounding, 1e-7) for own in pieces
        )

    @property
    def has_begun_to_train(self) -> bool:
        return self.stay.steps > 0 or self._model.has_gradients

    def stepped(self) -> None:
        stay, head = self.stay, self.head
        samples, self.fed = self.fed or self._model.ranks, 0
        stay.steps, stay.samples = stay.steps + 1, stay.samples + samples
        self._activity = "training"
        self._pace.stepped(samples)
        stay.share.stepped(stay.steps)
        self._apply_ready()
        if None in self._shared.at or head.turn - (stay.applied or head).turn > _MOST_TURNS_BEHIND:
            self._catch_up()
        self.ask_for_work(needs_places=not self.appetite.has_shards)
        for part in self._pace.parts_to_send(stay.courier.head, stay.number, stay.outstanding):
            self._vote(part, Code.COMPACT)
        self._waiter.warn_of_trouble()

    @property
    def has_uncounted_steps(self) -> bool:
        return self.stay.steps > self.stay.flushed_at and not self.has_left

    def have_steps_counted(self) -> None:
        stay, what = self.stay, "waiting for this site's last steps to count"
        if not self.has_uncounted_steps:
            return
        head = stay.courier.head
        # A site that trains alone should end with its own weights, so it also sends what is left.
        passes = 1 if rules.active(head).keys() - {stay.number} else 2
        for part in ((head.due + ahead) % PARTS for ahead in range(passes * PARTS)):
            self.wait(functools.partial(stay.may_vote_on, part), what)
            self._vote(part, Code.FINE)
        if len(self._model.layout.parts) > BUFFERS:
            self.wait(functools.partial(stay.may_vote_on, BUFFERS), what)
            own = torch.cat(
                [self._model.read(p).clone() for p in self._model.layout.pieces(BUFFERS)]
            )
            if not torch.equal(own, self._shared.of(self._model.layout.parts[BUFFERS])):
                self._cast(Ballot(BUFFERS, Code.WHOLE, 0.0), own.numpy().tobytes())
        self.wait(lambda: not stay.outstanding, what)
        stay.share.counted(stay.steps)
        stay.flushed_at, self._activity = stay.steps, "resting"

    def flush(self) -> None:
        stay = self.stay
        self._check_membership()
        had_steps = self.has_uncounted_steps
        self.have_steps_counted()
        if had_steps:
            self.send_and_wait("telling the others")
        if stay.courier.head.is_data_done:
            self._activity = "finished"
            self.send_and_wait("telling the others")
            what = "waiting for the other sites' last steps"
            self.wait(lambda: not rules.unfinished(stay.courier.head), what)
        # The background thread may not have seen a verdict that was written before this call.
        last = self._call(self.run.head(), "finding the last verdict")
        self.wait(lambda: stay.courier.head.turn >= last.turn, "catching up with the run")
        self._catch_up()
        assert stay.applied is not None
        self._call(self.run.confirm(stay.applied), "checking the last verdict")
        self._model.take_shared()

    def take_shared(self) -> None:
        """After a load of older weights, which must not take the run back."""
        self._catch_up()
        self._model.take_shared()

    def ask_for_work(self, needs_places: bool) -> None:
        stay, pace = self.stay, self._pace
        if self.plan and needs_places:
            stay.share.ask(self.head, stay.number, self.appetite, pace.speed)
        if self.plan and self.plan.steps:
            stay.share.ask_for_steps(self.head, stay.number, stay.steps, pace.step_seconds)
