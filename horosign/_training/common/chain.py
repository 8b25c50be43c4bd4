"""Operations of which each starts when the last has ended."""

from collections.abc import Generator
from typing import Any, Protocol

from horosign._errors import HorosignError
from horosign._job.session import Pending


class Awaitable(Protocol):
    def poll(self) -> bool: ...
    def wait(self) -> Any: ...


# It yields an operation, and is given its result or its error. None marks a place to pause at.
Operations = Generator[Awaitable | None, Any, Any]


class Chain:
    """It is waited for like one operation, and moves only while it is asked."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._finished = 0
        self.ended = False
        self._result: Any = None
        self._error: HorosignError | None = None
        try:
            self._pending = next(operations)
        except StopIteration as stop:
            self._result, self.ended = stop.value, True

    def _advance(self) -> None:
        try:
            try:
                result = self._pending and self._pending.wait()
            except HorosignError as error:
                self._pending = self._operations.throw(error)
            else:
                self._pending = self._operations.send(result)
        except StopIteration as stop:
            self._result, self.ended = stop.value, True
        except HorosignError as error:
            self._error, self.ended = error, True
        self._finished += 1

    def start_second(self, waits: bool) -> None:
        """Start the second operation, if the first has ended or this `waits` for that."""
        if not self._finished and (waits or self._pending is None or self._pending.poll()):
            self._advance()

    def poll(self) -> bool:
        """Go as far as can be gone without waiting, and say whether that is the end."""
        while not self.ended and (self._pending is None or self._pending.poll()):
            self._advance()
        return self.ended

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self) -> Any:
        while not self.ended:
            self._advance()
        if self._error is not None:
            raise self._error
        return self._result


Awaited = Pending | Chain
