"""Ctrl-C and SIGTERM, which let a site have its work counted before they end the script.

A signal for which the script or its framework has a handler of its own is left to that.
Only a long wait, in which the framework cannot act, is ended for it.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

_STOCK: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_NOTICE = (
    b"horosign: this site will stop as soon as its last steps have counted. "
    b"A second Ctrl-C or SIGTERM stops it without them\n"
)
_LONG_WAIT_SECONDS = 3
_ECHO_SECONDS = 1.0  # A launcher may pass on a signal that its ranks have had already.


def end_script(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


class Listener:
    """The main thread owns it, as it runs the handlers too."""

    def __init__(self) -> None:
        self.heard = 0  # The signal that has yet to be acted on.
        self.left_to_framework = 0  # One that its handler has had.
        self.is_in_step = False
        self._on_child: Any = None
        self._holds, self._heard_at, self._pid = 0, 0.0, 0
        self._stop_at_once: Callable[[], object] | None = None

    def listen(self, stop_at_once: Callable[[], object] | None) -> bool:
        """Without that call, a signal is only noted. False on a thread that gets no signals."""
        if threading.current_thread() is not threading.main_thread():
            return False
        self._stop_at_once, self._pid = stop_at_once, os.getpid()
        for number, stock in _STOCK.items():
            if signal.getsignal(number) is stock:
                signal.signal(number, self._handle)
        return True

    def ends_wait(self, seconds: float) -> bool:
        """Whether a wait that has lasted so long is to be given up."""
        if seconds > _LONG_WAIT_SECONDS:
            self.heard = self.heard or self.left_to_framework
        return bool(self.heard)

    def forget(self) -> None:
        """The signal has been acted on."""
        self.heard, self.left_to_framework, self.is_in_step = 0, 0, False
        if self._on_child is not None:
            signal.signal(signal.SIGCHLD, self._on_child)
            self._on_child = None

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.forget()
            for number, stock in _STOCK.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, stock)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Around work that leaves the weights or the site's records half changed."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        self._act()

    def _act(self) -> None:
        if self.heard and self._stop_at_once and not (self._holds or self.is_in_step):
            self._stop_at_once()

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._handle:  # A later handler passes it on.
            if number == signal.SIGINT:
                end_script(number)
        elif os.getpid() != self._pid:
            end_script(number)
        elif not self.heard:
            self.heard, self._heard_at = number, time.monotonic()
            # The signal may have ended a DataLoader's workers too, for which torch would raise.
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.write(2, _NOTICE)  # The signal may have come in the middle of a print.
            self._act()
        elif time.monotonic() > self._heard_at + _ECHO_SECONDS:
            self.forget()
            end_script(number)


listener = Listener()
