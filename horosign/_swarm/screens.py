"""Where a watch shows a run: a terminal that is redrawn in place, or a log of the changes."""

from __future__ import annotations

import os
import time
from typing import NamedTuple, Protocol, TextIO

from horosign._swarm import tables
from horosign._swarm.status import Status

# On the terminal's alternate screen, neither a resize nor a typed key leaves stale lines behind.
_ENTER, _LEAVE = "\x1b[?1049h", "\x1b[?1049l"
_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


class View(NamedTuple):
    status: Status | None
    note: str = ""  # Why there is no status, or why it is old.

    def lines(self, width: int | None = None, height: int | None = None) -> list[str]:
        lines = tables.wrap(self.note, width) if self.note else []
        if self.status:
            lines += self.status.lines(width, None if height is None else height - len(lines))
        return lines[:height]


class Screen(Protocol):
    def show(self, view: View) -> None: ...

    def close(self) -> None: ...


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._view: View | None = None

    def _size(self) -> tuple[int, int]:
        width, height = os.get_terminal_size(self._stream.fileno())
        return width or 80, height or 24

    def show(self, view: View) -> None:
        # The last line is for the cursor, so that the screen never scrolls.
        width, height = self._size()
        lines = "".join(f"{_ERASE_LINE}{line}\n" for line in view.lines(width, max(height - 1, 1)))
        start, self._view = "" if self._view else _ENTER, view
        print(start + _HOME + lines + _ERASE_BELOW, end="", file=self._stream, flush=True)

    def close(self) -> None:
        """The last table stays on the ordinary screen, and nothing is left out of it."""
        if self._view:
            print(_LEAVE + "\n".join(self._view.lines()), file=self._stream, flush=True)


class Log:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown: object = None

    def show(self, view: View) -> None:
        facts = view.note or (view.status and view.status.facts())
        if facts and facts != self._shown:
            lines = View(None, view.note).lines() or view.lines()
            print(time.strftime("%F %T"), "\n".join(lines) + "\n", file=self._stream, flush=True)
            self._shown = facts

    def close(self) -> None:
        pass


def screen_for(stream: TextIO) -> Screen:
    can_redraw = stream.isatty() and os.environ.get("TERM") != "dumb"
    return Terminal(stream) if can_redraw else Log(stream)
