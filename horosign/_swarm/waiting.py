"""The script's own waits. Each says what it is for, and ends if the store stays away."""

import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from horosign import _log
from horosign._errors import HorosignError
from horosign._swarm.store import Store

_Result = TypeVar("_Result")
_QUIET_SECONDS, _REPEAT_SECONDS = 5, 60


class Interrupted(Exception):
    """A wait has been given up, at a point where the site's state is whole."""


class Waiter:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._has_warned = False
        # It is told for how many seconds the wait has lasted.
        self.is_interrupted: Callable[[float], bool] = lambda _: False

    def warn_of_trouble(self) -> None:
        """Once for each outage."""
        trouble = self._store.trouble
        if trouble is not None and trouble[0] > _QUIET_SECONDS and not self._has_warned:
            _log.say(
                f"the store {self._store.name} is unavailable ({trouble[1]}); this site keeps "
                "trying"
            )
        self._has_warned = trouble is not None and trouble[0] > _QUIET_SECONDS

    def _bytes(self) -> int:
        return self._store.counts["bytes_sent"] + self._store.counts["bytes_received"]

    def until(
        self,
        is_over: Callable[[], bool],
        news: threading.Event,
        what: str,
        is_limited: bool = False,
    ) -> None:
        """If it `is_limited`, the wait ends after the timeout even though the store answers."""
        began, bytes_before = time.monotonic(), self._bytes()
        say_at, is_drawn = began + _QUIET_SECONDS, False
        try:
            while not is_over():
                if self.is_interrupted(time.monotonic() - began):
                    raise Interrupted
                news.wait(0.05)
                news.clear()
                now, trouble = time.monotonic(), self._store.trouble
                self.warn_of_trouble()
                if trouble is not None and min(trouble[0], now - began) > self._timeout:
                    raise self._store.failure(f"{trouble[1]}, for {trouble[0]:.0f} s")
                if is_limited and now - began > self._timeout:
                    raise HorosignError(
                        f"{what} has not ended in {self._timeout:g} s (HOROSIGN_TIMEOUT_SECONDS), "
                        f"so an object of {self._store.name} may be missing; start this site again"
                    )
                if now > say_at:
                    moved = (self._bytes() - bytes_before) / 1e6
                    line = f"{what}: {now - began:.0f} s and {moved:.1f} MB so far"
                    if is_drawn := sys.stderr.isatty():
                        sys.stderr.write(f"\r\033[Khorosign: {line}")
                    else:
                        _log.say(line)
                    say_at = now + (0.5 if is_drawn else _REPEAT_SECONDS)
        finally:
            if is_drawn:
                sys.stderr.write("\r\033[K")

    def result(self, future: concurrent.futures.Future[_Result], what: str) -> _Result:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            self.until(future.done, done, what)
        finally:
            future.cancel()
        return future.result()
