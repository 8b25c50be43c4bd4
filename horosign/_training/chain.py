"""Operations of which each starts when the last has ended."""

from collections.abc import Generator
from typing import Any, Protocol

from horosign._errors import HorosignError
from horosign._job.session import Pending


class Awaitable(Protocol):
    def poll(self) -> bool: ...
    def wait(self) -> Any: ...


# It yields an operation, and is given its result or its error. None marks a place to pause at.
Links = Generator[Awaitable | None, Any, Any]


class Chain:
    """It is waited for like one operation, and moves only while it is asked."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._pending: Awaitable | None = next(links)
        self._passed = 0
        self.ended = False
        self._result: Any = None
        self._error: HorosignError | None = None

    def _pass(self) -> None:
        try:
            try:
                result = self._pending and self._pending.wait()
            except HorosignError as error:
                self._pending = self._links.throw(error)
            else:
                self._pending = self._links.send(result)
        except StopIteration as stop:
            self._result, self.ended = stop.value, True
        except HorosignError as error:
            self._error, self.ended = error, True
        self._passed += 1

    def hand_on(self, waits: bool) -> None:
        """Start the second operation, if the first has ended or this `waits` for that."""
        if not self._passed and (waits or self._pending is None or self._pending.poll()):
            self._pass()

    def poll(self) -> bool:
        """Go as far as can be gone without waiting, and say whether that is the end."""
        while not self.ended and (self._pending is None or self._pending.poll()):
            self._pass()
        return self.ended

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self) -> Any:
        while not self.ended:
            self._pass()
        if self._error is not None:
            raise self._error
        return self._result


Awaited = Pending | Chain


def run(links: Links) -> Any:
    """To the end, which may come before any operation."""

    def paused() -> Links:
        yield None
        return (yield from links)

    return Chain(paused()).wait()
