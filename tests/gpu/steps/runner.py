"""Runs commands side by side until a deadline, and passes their output on line by line."""

import collections
import contextlib
import ctypes
import math
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field

from gpu.steps.report import PASSED, SHOWN_LINES

# From the deadline, at which a step is asked to stop, until it is killed.
GRACE_SECONDS = 15
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class Step:
    name: str
    command: list
    variables: dict[str, str] = field(default_factory=dict)
    seconds: float = math.inf  # Its own limit, so that a hang leaves time for the steps after it.
    is_alone: bool = False  # No other step runs beside it.


class _Running:
    def __init__(self, step, report, cwd):
        self.step, self.name, self._report = step, step.name, report
        self._began = time.monotonic()
        self._rest, self._last_words = b"", collections.deque(maxlen=SHOWN_LINES)
        self._is_late = False
        report.started(step.name)
        self._process = subprocess.Popen(
            [str(word) for word in step.command],
            cwd=cwd,
            env=os.environ | step.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0),
        )
        os.set_blocking(self._process.stdout.fileno(), False)

    def advance(self, deadline):
        """Returns whether the step is over."""
        status = self._process.poll()
        self._rest += self._process.stdout.read() or b""
        *lines, self._rest = (self._rest + b"\n" * (status is not None)).split(b"\n")
        for line in filter(None, (line.decode(errors="replace").rstrip() for line in lines)):
            self._last_words.append(line)
            self._report.wrote(self.name, line)
        now, deadline = time.monotonic(), min(deadline, self._began + self.step.seconds)
        if status is not None:
            self._signal(signal.SIGKILL)
            self._process.stdout.close()
            verdict = "TIMED OUT" if self._is_late else "FAILED" if status else PASSED
            self._report.ended(self.name, verdict, now - self._began, list(self._last_words))
        elif now > deadline + GRACE_SECONDS:
            self._signal(signal.SIGKILL)
        elif now > deadline and not self._is_late:
            self._is_late = True
            self._signal(signal.SIGINT)  # At which pytest and horosignrun stop their ranks.
        return status is not None

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def run(steps, report, *, cwd, deadline, at_once=1):
    """Run `steps` in order, whatever their verdicts. None starts after `deadline`."""
    waiting, running = collections.deque(steps), []
    while True:
        while waiting and len(running) < at_once and time.monotonic() < deadline:
            if running and (waiting[0].is_alone or running[0].step.is_alone):
                break
            running.append(_Running(waiting.popleft(), report, cwd))
        if not running:
            return
        time.sleep(0.05)
        running = [step for step in running if not step.advance(deadline)]
