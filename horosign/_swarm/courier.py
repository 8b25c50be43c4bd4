"""The background thread that does all of a site's waiting for the store."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from horosign._swarm import rules
from horosign._swarm.records import Message, Verdict
from horosign._swarm.replay import Piece, Replay, Turn
from horosign._swarm.run import Run
from horosign._swarm.writer import Mail, Writer, poll_seconds

_Result = TypeVar("_Result")
_MOST_VERDICTS_AT_ONCE = 32


class Background:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="horosign swarm")
        self._thread.daemon = True
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        with contextlib.suppress(TimeoutError):
            self.start(cancel_all()).result(timeout=5)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=5)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()


class Courier:
    """One stay of a site in a run, under one number.

    The loop's thread owns it. The site's own thread may read `head`, `number`, `error` and
    `is_saving`, and use `arrived`, `take`, `send`, `save`, `enrol` and `close`.
    """

    def __init__(
        self, run: Run, background: Background, at: Sequence[int | None], head: Verdict
    ) -> None:
        self._run, self._loop = run, background.loop
        self.head, self._seen_at = head, time.monotonic()
        self.number: int | None = None
        self.error: BaseException | None = None
        self.arrived = threading.Event()  # Set whenever there is something new.
        self.is_saving = False
        self.alive_until = float("inf")  # A site whose script hangs must not keep its data.
        self._ready: deque[Piece | Turn] = deque()
        self._mail: Mail = {}
        self._outbox: deque[tuple[int, Message, bytes]] = deque()
        self._numbering = threading.Lock()  # Guards the next two.
        self._numbers, self._last = itertools.count(1), Message()
        self.sent, self._sent_at = 0, 0.0  # How many messages are in the store.
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._has_room, self._has_verdict, self._has_mail = (asyncio.Event() for _ in range(3))
        self._writer = Writer(run, self._mail, self._spawn)
        self._start(self._follow())
        self._start(self._fetch(Replay(run, at, self._ballot)))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(self._spawn, work)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.error = self.error or error
                self._cancel()

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(ended)
        if self._is_closed:
            task.cancel()
        return task

    def _cancel(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        self.arrived.set()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    # The log

    def _accept(self, verdict: Verdict) -> None:
        if verdict.turn != self.head.turn + 1:
            return
        if verdict.previous != self.head.digest:
            raise self._run.fork(self.head.turn)
        # A ballot that has just counted is kept for one turn, in which the replay usually takes it.
        for key in [key for key in self._mail if not rules.is_needed(self.head, *key)]:
            del self._mail[key]
        self.head, self._seen_at = verdict, time.monotonic()
        for event in (self._has_verdict, self._writer.wake, self.arrived):
            event.set()

    async def _follow(self) -> None:
        """After a pause it reads more and more verdicts at once."""
        hits = 0
        while True:
            first, count = self.head.turn + 1, min(2 ** max(hits - 1, 0), _MOST_VERDICTS_AT_ONCE)
            found = await asyncio.gather(*map(self._run.verdict, range(first, first + count)))
            for verdict in itertools.takewhile(bool, found):
                assert verdict is not None
                self._accept(verdict)
            hits = min(hits + 1, 8) if all(found) else 0
            if hits < 2:
                is_writer = self.head.writer == self.number
                await asyncio.sleep(poll_seconds(self.head) * (8 if is_writer else 1))

    async def _write(self, site: int) -> None:
        while site in self.head.sites or site >= self.head.next_site:
            head, outcome = self.head, poll_seconds(self.head)
            is_unread = self.sent > (head.sites[site].messages if site in head.sites else 0)
            waited = time.monotonic() - max(self._seen_at, self._sent_at if is_unread else 0)
            is_waiting = is_unread or rules.has_business(head, self._run.limits)
            if self._writer.is_its_turn(head, site, waited if is_waiting else None):
                result = await self._writer.try_to_write(head, self._seen_at, site)
                if isinstance(result, Verdict):
                    self._accept(result)
                    continue
                outcome = result
            await _wait(self._writer.wake, outcome)

    # Ballots and snapshots that come

    async def _ballot(self, site: int, number: int) -> bytes:
        known = self._mail.get((site, number))
        return known[1] if known else await self._run.ballot(site, number)

    async def _fetch(self, replay: Replay) -> None:
        while True:
            async for work in replay.until(head := self.head):
                self._ready.append(work)
                self.arrived.set()
                is_piece = isinstance(work, Piece)
                while len(self._ready) >= max(
                    1 if is_piece else replay.turns_at_once(head), rules.PARTS
                ):
                    await _wait(self._has_room, 1)
            while self.head is head:
                await _wait(self._has_verdict, 1)

    def take(self) -> Piece | Turn | None:
        if not self._ready:
            return None
        if len(self._ready) >= rules.PARTS:
            self._loop.call_soon_threadsafe(self._has_room.set)
        return self._ready.popleft()

    # Messages that go

    def enrol(self, message: Message) -> None:
        self._last = message
        self._start(self._send_all(message))

    def send(self, message: Message, ballot: bytes = b"") -> int:
        """Gives its number among this site's messages."""
        with self._numbering:
            number, self._last = next(self._numbers), message
            self._outbox.append((number, message, ballot))
        self._loop.call_soon_threadsafe(self._has_mail.set)
        return number

    def _send_note(self, **news: Any) -> None:
        with self._numbering:
            note = dataclasses.replace(Message(self._last.report), **news)
            self._outbox.append((next(self._numbers), note, b""))
        self._has_mail.set()

    def _note_sent(self, site: int, number: int, message: Message, ballot: bytes) -> None:
        member = self.head.sites.get(site)
        if self.sent <= (member.messages if member else 0):
            self._sent_at = time.monotonic()  # Of the oldest that is unread.
        self._mail[site, number], self.sent = (message, ballot), number + 1
        self._writer.wake.set()
        self.arrived.set()

    async def _send_all(self, first: Message) -> None:
        self.number = site = await self._run.enrol(first, self.head.next_site)
        self._note_sent(site, 0, first, b"")
        self._spawn(self._write(site))
        while True:
            heartbeat_at = time.monotonic() + self._run.limits.patience / 6
            while not self._outbox and (left := heartbeat_at - time.monotonic()) > 0:
                await _wait(self._has_mail, left)
            if not self._outbox and time.monotonic() < self.alive_until:
                self._send_note()
            while self._outbox:
                number, message, ballot = self._outbox.popleft()
                await self._run.send(site, number, message, ballot)
                self._note_sent(site, number, message, ballot)

    def save(self, turn: int, part: int, pieces: list[np.ndarray]) -> None:
        """Write a snapshot, tell the log, and delete what has become needless."""

        async def work() -> None:
            await self._run.write_snapshot(turn, part, pieces)
            self._send_note(snapshot=[part, turn])
            while self.head.snapshots[part][1] < turn:
                await asyncio.sleep(poll_seconds(self.head))
            await self._run.clean_up(self.head)
            self.is_saving = False

        self.is_saving = True
        self._start(work())
