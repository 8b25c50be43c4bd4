"""How fast a site steps, and for which parts it sends ballots after a step."""

import math
import statistics
import time
from collections import deque
from collections.abc import Container, Iterator

from horosign._swarm import rules
from horosign._swarm.records import Verdict
from horosign._swarm.rules import PARTS

_MOST_OVERHEAD = 0.05  # The share of a site's time that measuring and moving weights may take.


class Pace:
    def __init__(self, min_steps: int) -> None:
        self._min_steps = min_steps
        # Medians of these are blind to an evaluation, a freeze and the first, slow step.
        self._durations: deque[float] = deque(maxlen=9)
        self._measures: deque[float] = deque([0.0], maxlen=9)
        self._moves: deque[float] = deque([0.0], maxlen=9)
        self._samples: deque[int] = deque(maxlen=9)
        self._stepped_at = time.monotonic()
        self._credit = 0.0  # In turns.
        self._sent, self._last_sent = 0, [0] * PARTS

    def stepped(self, samples: int) -> None:
        now = time.monotonic()
        self._durations.append(max(now - self._stepped_at, 1e-6))
        self._samples.append(samples)
        self._stepped_at = now

    def waited(self, seconds: float) -> None:
        self._stepped_at += seconds

    def measured(self, seconds: float) -> None:
        self._measures.append(seconds)

    def moved(self, seconds: float) -> None:
        self._moves.append(seconds)

    @property
    def step_seconds(self) -> float:
        return statistics.median_low(self._durations or [0.0])

    @property
    def speed(self) -> float:
        return statistics.median_high(self._samples) / self.step_seconds if self._samples else 0.0

    @property
    def turn_seconds(self) -> float:
        work = statistics.median_low(self._measures) + statistics.median_low(self._moves)
        return max(self.step_seconds * self._min_steps / PARTS, work / _MOST_OVERHEAD)

    def parts_to_send(self, head: Verdict, site: int, outstanding: Container[int]) -> Iterator[int]:
        """The site with the shortest turns sets the pace, and a slower one sends several parts."""
        others = (own for number, own in rules.active(head).items() if number != site)
        turn = min([self.turn_seconds, *(own.report.turn_seconds for own in others)])
        turns = self.step_seconds / max(turn, 1e-6)
        self._credit = min(self._credit + turns, turns + 1)
        # More ballots in flight would only make each wait longer for its verdict.
        ahead = min(1 + math.ceil(self.step_seconds / max(head.usual_seconds, 1e-6)), PARTS)
        starved = [part for part in range(PARTS) if self._sent - self._last_sent[part] > 2 * PARTS]
        for part in dict.fromkeys([*starved, *((head.due + n) % PARTS for n in range(ahead))]):
            if self._credit >= 1 - 1e-9 and part not in outstanding:
                self._credit, self._sent = self._credit - 1, self._sent + 1
                self._last_sent[part] = self._sent
                yield part
