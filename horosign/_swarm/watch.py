"""Following a run until it has finished, through outages of its store."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from horosign._errors import HorosignError
from horosign._swarm import plot
from horosign._swarm.history import History
from horosign._swarm.records import Verdict
from horosign._swarm.run import Lost, Run
from horosign._swarm.screens import Screen, View
from horosign._swarm.status import Status
from horosign._swarm.store import Store

_REDRAW_SECONDS = 0.25  # So that a resized window is soon right again.
_RETRY_SECONDS = 2
_MOST_TIME_PLOTTING = 0.1  # The machine may be a site too.


async def newest(run: Run, known: Verdict) -> Verdict:
    """It doubles its step and then halves it, as listing a store is slower and dearer than that."""
    step = 1
    while found := await run.verdict(known.turn + step):
        known, step = found, 2 * step
    while step := step // 2:
        known = await run.verdict(known.turn + step) or known
    return known


def _is_unmade_folder(url: str) -> bool:
    if "://" not in url:
        return not Path(url).expanduser().exists()
    return urlsplit(url).scheme == "file" and _is_unmade_folder(unquote(urlsplit(url).path))


class Watch:
    def __init__(self, url: str, secret: str, seconds: float, picture: Path | None) -> None:
        self._url, self._secret, self._seconds, self._picture = url, secret, seconds, picture
        self._store: Store | None = None
        self._view = View(None)
        self._latest: tuple[History, Status] | None = None  # What there is to plot.
        self._is_over = asyncio.Event()

    async def show_on(self, screen: Screen) -> None:
        """The screen has a loop of its own, since a request to the store can hang for long."""
        tasks = {asyncio.ensure_future(self._follow())}
        if self._picture:
            tasks.add(asyncio.ensure_future(self._keep_plotting(self._picture)))
        try:
            while tasks:
                done, tasks = await asyncio.wait(tasks, timeout=_REDRAW_SECONDS)
                for task in done:
                    task.result()
                screen.show(self._current())
        finally:
            for task in tasks:
                task.cancel()
            screen.close()

    def _current(self) -> View:
        if self._store and self._store.is_away and not self._is_over.is_set():
            _, cause = self._store.trouble or (0, "")
            if cause or not self._view.note.startswith("Waiting for the store"):
                note = f"Waiting for the store '{self._url}' ({cause or 'it does not answer'})."
                self._view = self._view._replace(note=note)
        return self._view

    async def _open(self) -> Run | None:
        if self._store is None:
            if _is_unmade_folder(self._url):
                return None
            self._store = Store(self._url, bool(self._secret), may_make_folder=False)
            self._store.gives_up_after = _RETRY_SECONDS
        run = await Run.open(self._store, self._secret)
        self._store.is_proven = True
        return run

    async def _follow(self) -> None:
        """After any trouble it opens the run again, since another may have taken its place."""
        run, head = None, None
        while True:
            try:
                if run := run or await self._open():
                    head = await (newest(run, head) if head else run.head())
                    self._note(run, status := await Status.of(run, head))
                    if status.is_over:
                        return self._is_over.set()
                else:
                    note = f"There is no run in '{self._url}' yet. Waiting for its first site."
                    self._view, self._latest = View(None, note), None
            except HorosignError as error:
                if isinstance(error, Lost) and head is None:
                    raise
                run, head = None, None
            await asyncio.sleep(self._seconds)

    def _note(self, run: Run, status: Status) -> None:
        is_same = self._latest and self._latest[0].run.id == run.id
        history = self._latest[0] if self._latest and is_same else History(run)
        self._view, self._latest = View(status), (history, status)

    async def _keep_plotting(self, path: Path) -> None:
        drawn, due = None, 0.0
        while True:
            is_last = self._is_over.is_set()
            if self._latest and (is_last or time.monotonic() >= due):
                history, status = self._latest
                if (state := (status.head.digest, status.silent)) != drawn:
                    try:
                        await history.update(status.head)
                    except HorosignError:
                        continue  # The store is away, and has been tried for a while.
                    began = time.monotonic()
                    await asyncio.to_thread(plot.write, history, status, path)
                    drawn, due = state, began + (time.monotonic() - began) / _MOST_TIME_PLOTTING
                if is_last:
                    return
            await asyncio.sleep(min(self._seconds, _REDRAW_SECONDS))
