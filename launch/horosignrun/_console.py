"""Showing the ranks' output: whole lines, tagged by rank, and progress bars as they are redrawn."""

import os
import re
import sys
import time
from dataclasses import dataclass
from typing import TextIO

from horosignrun import _wire

FATAL = b"horosign: fatal: "
_BREAK = re.compile(rb"([\r\n])")
# A line unfinished for this long is a prompt or a row of dots, and is shown as it is. A file waits
# longer than a terminal, since it keeps the fragment if another rank interrupts.
_TERMINAL_PATIENCE_SECONDS = 0.1
_FILE_PATIENCE_SECONDS = 10.0
_LONGEST_LINE_BYTES = 1 << 24


@dataclass(eq=False)
class _Line:
    """The line that one stream of one rank is writing."""

    rank: int
    stream: TextIO
    screen: "_Screen"
    text: bytearray
    redrawn: bool = False  # a carriage return came before `text`
    returned: bool = False  # one came after it, so the next text replaces it
    due: float | None = None  # when to show it unfinished


class _Screen:
    """A terminal or file. Its last line may be one that a rank has yet to finish."""

    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        self.patience = _TERMINAL_PATIENCE_SECONDS if is_terminal else _FILE_PATIENCE_SECONDS
        self.open: _Line | None = None
        self._shown = b""

    def show(self, line: _Line, tag: bytes, finished: bool) -> None:
        text = bytes(line.text)
        if self.open is not line:
            self.clear()
            data = tag + text
        elif text.startswith(self._shown):
            data = text[len(self._shown) :]
        else:
            data = b"\r" + tag + text + (b"\x1b[K" if self._is_terminal else b"")
        _write(line.stream, data + b"\n" if finished else data)
        self.open, self._shown = (None, b"") if finished else (line, text)

    def clear(self) -> None:
        """Make room. The unfinished line will be written again, whole."""
        if line := self.open:
            _write(line.stream, b"\r\x1b[K" if self._is_terminal else b"\n")
            if self._is_terminal:
                line.due = 0
            self.open = None


def _write(stream: TextIO, data: bytes) -> None:
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # a notebook
        stream.write(data.decode(errors="replace"))


class Console:
    def __init__(self, ranks: int, timestamps: bool) -> None:
        self._ranks = ranks
        self._timestamps = timestamps
        self._streams = {_wire.STDOUT: sys.stdout, _wire.STDERR: sys.stderr}
        self._screens = {kind: _Screen(s.isatty()) for kind, s in self._streams.items()}
        try:
            if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
                self._screens[_wire.STDOUT] = self._screens[_wire.STDERR]
                self._streams[_wire.STDOUT] = sys.stderr  # one buffer keeps the order
        except (OSError, ValueError):  # streams that are not files
            pass
        self._lines: dict[tuple[int, bytes], _Line] = {}
        self._unfinished: dict[_Line, None] = {}
        sys.stdout.flush()

    def _tag(self, rank: int) -> bytes:
        now = time.strftime("%Y-%m-%d %H:%M:%S ") if self._timestamps else ""
        return f"{now}[{rank}] ".encode()

    def terminal_size(self, kind: bytes) -> list[int] | None:
        """The rows and columns that a rank has after its tag, if this stream is a terminal."""
        if not self._streams[kind].isatty():
            return None
        columns, rows = os.get_terminal_size(self._streams[kind].fileno())
        return [rows or 24, max(10, (columns or 80) - len(self._tag(self._ranks - 1)))]

    def _show(self, line: _Line, finished: bool) -> None:
        line.due = None
        # The launcher reports a fatal error itself, once and last.
        if not line.text.startswith(FATAL):
            line.screen.show(line, self._tag(line.rank), finished)

    def write(self, rank: int, kind: bytes, data: bytes) -> list[bytes]:
        """Take what a rank wrote, and return the lines that it finished."""
        if (line := self._lines.get((rank, kind))) is None:
            line = _Line(rank, self._streams[kind], self._screens[kind], bytearray())
            self._lines[rank, kind] = line
        finished = []
        for piece in filter(None, _BREAK.split(data)):
            if piece == b"\r":
                line.returned = True
                continue
            if piece != b"\n":
                if line.returned:
                    line.text.clear()
                    line.redrawn, line.returned = True, False
                line.text += piece
                if len(line.text) < _LONGEST_LINE_BYTES:
                    continue
            self._show(line, finished=True)
            finished.append(bytes(line.text))
            line.text.clear()
            line.redrawn = line.returned = False
        if line.text:
            self._unfinished[line] = None
            is_bar = line.redrawn or line.returned
            line.due = 0 if is_bar else line.due or time.monotonic() + line.screen.patience
        else:
            self._unfinished.pop(line, None)
        return finished

    def say(self, text: bytes, kind: bytes = _wire.STDERR) -> None:
        """Show a line of the launcher's or of mpirun's."""
        self._screens[kind].clear()
        _write(self._streams[kind], text + b"\n")

    def flush(self) -> None:
        now = time.monotonic()
        for line in self._unfinished:
            if line.due is not None and line.due <= now:
                # Two unfinished lines would only push each other off the screen for ever.
                other = line.screen.open
                self._show(line, finished=False)
                if other:
                    other.due = None
        for stream in self._streams.values():
            stream.flush()

    def end(self, rank: int | None = None) -> None:
        """Finish the open lines of a rank, or of all."""
        for line in [line for line in self._unfinished if rank in (None, line.rank)]:
            self._show(line, finished=True)
            line.text.clear()
            del self._unfinished[line]
        self.flush()
