"""From a run's objects to its shared weights: the last snapshots, and the verdicts since."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from horosign._outer import flat
from horosign._outer.parts import Code
from horosign._swarm.layout import PIECE_ELEMENTS, Layout
from horosign._swarm.records import Verdict
from horosign._swarm.rules import BUFFERS
from horosign._swarm.run import Lost, Run

_BYTES_AT_ONCE, _TURNS_AT_ONCE = 8 << 20, 32


class Piece(NamedTuple):
    """Of a snapshot. Those of a part come in order."""

    turn: int
    part: int
    number: int
    values: np.ndarray | None  # None follows the last.


class Turn(NamedTuple):
    verdict: Verdict
    ballots: Sequence[bytes]  # None are fetched if a snapshot already holds their move.


class Replay:
    """Fetches what takes weights on from the turns that their parts are `at`. None is unknown."""

    def __init__(
        self,
        run: Run,
        at: Sequence[int | None],
        ballot: Callable[[int, int], Awaitable[bytes]] | None = None,
    ) -> None:
        self._run, self._ballot = run, ballot or run.ballot
        self._at = [-1 if turn is None else turn for turn in at]
        self._last: Verdict | None = None

    def turns_at_once(self, head: Verdict) -> int:
        each = flat.ballot_bytes(len(self._run.layout.parts[0]), Code.COMPACT) * len(head.sites)
        return min(max(_BYTES_AT_ONCE // max(each, 1), 1), _TURNS_AT_ONCE)

    async def _snapshot(
        self, head: Verdict, part: int, least: int, error: Lost | None
    ) -> AsyncIterator[Piece]:
        """Of turn `least` or later. While it is read, a clean-up may delete it."""
        tried: set[int] = set()
        while turns := {turn for turn in head.snapshots[part] if turn >= least} - tried:
            tried.add(turn := max(turns))
            try:
                for number in range(len(self._run.layout.pieces(part))):
                    yield Piece(turn, part, number, await self._run.piece(turn, part, number))
            except Lost as lost:
                error, head = error or lost, await self._run.head()
            else:
                self._at[part] = turn
                yield Piece(turn, part, 0, None)
                return
        assert error is not None
        raise error

    async def _ballots(self, verdict: Verdict) -> Sequence[bytes] | Lost:
        if verdict.part is None or verdict.turn <= self._at[verdict.part]:
            return ()
        try:
            return await asyncio.gather(*(self._ballot(c.site, c.message) for c in verdict.counted))
        except Lost as error:
            return error

    async def until(self, head: Verdict) -> AsyncIterator[Piece | Turn]:
        """It goes further if only a later snapshot can stand in for a ballot that is gone."""
        run = self._run
        if self._last is None:
            for number, (older, _) in enumerate(head.snapshots):
                if self._at[number] < older:
                    async for piece in self._snapshot(head, number, 0, None):
                        yield piece
            self._last = await run.past_verdict(min(self._at))
            yield Turn(self._last, ())
        while (first := self._last.turn + 1) <= (end := max(head.turn, *self._at)):
            turns = range(first, min(first + self.turns_at_once(head), end + 1))
            verdicts = await asyncio.gather(*map(run.past_verdict, turns))
            fetched = await asyncio.gather(*map(self._ballots, verdicts))
            for verdict in verdicts:
                if verdict.previous != self._last.digest:
                    raise run.fork(self._last.turn)
                ballots, part = fetched.pop(0), verdict.part
                if part is not None and isinstance(ballots, Lost) and verdict.turn > self._at[part]:
                    async for piece in self._snapshot(
                        await run.head(), part, verdict.turn, ballots
                    ):
                        yield piece
                is_in_snapshot = part is None or verdict.turn <= self._at[part]
                self._last = verdict
                yield Turn(verdict, () if is_in_snapshot or isinstance(ballots, Lost) else ballots)


class Own(NamedTuple):
    """A site's ballot that the verdict counts."""

    site: int
    code: Code
    ballot: bytes


Moved = Callable[[range, torch.Tensor], None]  # Is told what to add to a site's own weights.


class SharedWeights:
    def __init__(self, layout: Layout, outer_lr: float, values: torch.Tensor) -> None:
        self._layout, self._outer_lr, self.values = layout, outer_lr, values
        self.at: list[int | None] = [None] * len(layout.parts)  # The turn that each part is at.
        self._move = values.new_empty(min(PIECE_ELEMENTS, layout.numel))

    def of(self, piece: range) -> torch.Tensor:
        return self.values[piece.start : piece.stop]

    def digest(self, part: int) -> str:
        return hashlib.sha256(self.of(self._layout.parts[part]).numpy().data).hexdigest()[:32]

    def rows(self, ballot: np.ndarray, part: int, piece: range, code: Code) -> np.ndarray:
        """The bytes of a part's ballot that belong to a piece."""
        first = self._layout.parts[part].start
        return ballot[
            slice(*(flat.ballot_bytes(at - first, code) for at in (piece.start, piece.stop)))
        ]

    def _load(self, piece: Piece, moved: Moved | None) -> None:
        self.at[piece.part] = piece.turn if piece.values is None else None
        if piece.values is not None:
            where, new = (
                self._layout.pieces(piece.part)[piece.number],
                torch.from_numpy(piece.values),
            )
            move = torch.sub(new, self.of(where), out=self._move[: len(where)])
            self.of(where).copy_(new)
            if moved is not None and piece.part != BUFFERS:
                moved(where, move)

    def _step(self, turn: Turn, part: int, own: Own | None, moved: Moved | None) -> None:
        for piece in self._layout.pieces(part):
            move = self._move[: len(piece)].zero_()
            for counted, ballot in zip(turn.verdict.counted, turn.ballots, strict=False):
                code, is_own = Code(counted.code), own is not None and counted.site == own.site
                rows = self.rows(np.frombuffer(ballot, np.uint8), part, piece, code)
                flat.step(self.of(piece), move, rows, code, self._outer_lr * counted.share, is_own)
            if own is not None and not turn.ballots:  # A snapshot has brought the move itself.
                rows = self.rows(np.frombuffer(own.ballot, np.uint8), part, piece, own.code)
                flat.step(torch.zeros_like(move), move, rows, own.code, 0.0, True)
            if moved is not None:
                moved(piece, move)

    def _average_buffers(self, turn: Turn) -> None:
        """Their ballots are the values themselves. NumPy rounds alike on every CPU."""
        shared = self.of(self._layout.parts[BUFFERS]).numpy()
        for counted, ballot in zip(turn.verdict.counted, turn.ballots, strict=False):
            own = np.frombuffer(ballot, "<f4")
            where = (own != shared) & np.isfinite(own)
            shared[where] = own[where] - np.float32(1 - counted.share) * np.nan_to_num(
                own[where] - shared[where], posinf=0, neginf=0
            )

    def apply(self, work: Piece | Turn, own: Own | None = None, moved: Moved | None = None) -> None:
        if isinstance(work, Piece):
            return self._load(work, moved)
        verdict = work.verdict
        for counted, ballot in zip(verdict.counted, work.ballots, strict=False):
            expected = flat.ballot_bytes(
                len(self._layout.parts[verdict.part or 0]), Code(counted.code)
            )
            if len(ballot) != expected:
                raise Lost(
                    f"a ballot of turn {verdict.turn} has {len(ballot)} bytes, not {expected}"
                )
        if verdict.part == BUFFERS:
            self._average_buffers(work)
        elif verdict.part is not None and (work.ballots or own):
            self._step(work, verdict.part, own, moved)
        self.at = [None if turn is None else max(turn, verdict.turn) for turn in self.at]
