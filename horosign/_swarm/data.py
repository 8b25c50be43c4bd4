"""A site's side of sharing out the data. A place is one sample, or one shard, of one epoch.

The log grants places to a site. The loader draws them, and feeds them to the script. After the next
step they are trained on, and once a later ballot of every part has counted they are done. Where a
run's length is a number of steps, the log grants those too.
"""

import math
from collections import deque
from typing import NamedTuple

from horosign._swarm import ranges, rules
from horosign._swarm.ranges import Ranges
from horosign._swarm.records import Plan, Verdict

# A site asks for this much ahead, and asks again when half is left. That outlasts a lost writer.
_SECONDS_AHEAD, _ROUNDS_AHEAD, _BATCHES_AHEAD = 4, 4, 8


class Appetite(NamedTuple):
    """How a site's loader takes its data."""

    batch: int = 1  # The places in one draw.
    ahead: int = 0  # The batches that its workers draw before the script gets them.
    has_shards: bool = False
    step_samples: int = 0  # If a framework knows them.


def _seconds_ahead(head: Verdict) -> float:
    return max(_SECONDS_AHEAD, _ROUNDS_AHEAD * rules.PARTS * head.usual_seconds)


def _fair_share(head: Verdict, site: int) -> float:
    """Of what is free. Towards the end a site takes less and less, so that all run out together."""
    return min(rules.shares(rules.active(head) | {site: head.sites[site]})[site], 1 / 2) / 2


class Share:
    """For one stay in the run."""

    def __init__(self) -> None:
        self.asked = self.steps_asked = 0
        self._drawn: Ranges = ()
        self._borrowed: Ranges = ()
        self._fed: Ranges = ()
        self._trained: deque[tuple[int, Ranges]] = deque()  # With the number of the step.
        self._all_trained: Ranges = ()  # And not known to the log as done.
        self.done: Ranges = ()  # And not yet reported.

    def at_hand(self, head: Verdict, site: int) -> Ranges:
        held = head.sites[site].held if site in head.sites else ()
        return ranges.without(ranges.union(held, self._borrowed), self._drawn)

    def draw(self, head: Verdict, site: int, count: int) -> Ranges:
        drawn = ranges.take(self.at_hand(head, site), count)
        self._drawn = ranges.union(self._drawn, drawn)
        return drawn

    def put_back(self) -> None:
        """Whatever was drawn and has not been fed."""
        self._drawn = ranges.union(self._fed, self._all_trained)

    def feed(self, places: Ranges) -> None:
        self._fed = ranges.union(self._fed, places)

    def unfeed(self) -> None:
        """The script has dropped the batches that it had been fed since its last step."""
        self._fed = ()

    def stepped(self, step: int) -> None:
        if self._fed:
            self._trained.append((step, self._fed))
            self._all_trained, self._fed = ranges.union(self._all_trained, self._fed), ()

    def counted(self, step: int) -> None:
        """All steps up to that one are."""
        while self._trained and self._trained[0][0] <= step:
            self.done = ranges.union(self.done, self._trained.popleft()[1])

    def trained(self, head: Verdict) -> int:
        self._all_trained = ranges.within(self._all_trained, head.undone)
        return ranges.size(self._all_trained)

    def ask(self, head: Verdict, site: int, appetite: Appetite, speed: float) -> None:
        """For more, if little is left. A shard is asked for only once the last has ended."""
        self._drawn = ranges.within(self._drawn, head.undone)
        if (member := head.sites.get(site)) is None or self.asked > member.granted:
            return
        batch = appetite.batch
        wanted = (
            max(speed * _seconds_ahead(head), _BATCHES_AHEAD * batch) + 2 * appetite.ahead * batch
        )
        wanted = 1 if appetite.has_shards else wanted
        if ranges.size(self.at_hand(head, site)) < wanted / 2:
            fair = ranges.size(head.free) * _fair_share(head, site)
            self.asked += batch * max(math.ceil(min(wanted, fair) / batch), 1)

    def ask_for_steps(self, head: Verdict, site: int, taken: int, step_seconds: float) -> None:
        if (member := head.sites.get(site)) is None or self.steps_asked > member.steps_granted:
            return
        wanted = max(_seconds_ahead(head) / step_seconds if step_seconds else 0, _BATCHES_AHEAD)
        wanted = min(wanted, head.free_steps * _fair_share(head, site))
        if member.steps_granted - taken <= wanted / 2:
            self.steps_asked = max(self.steps_asked, taken) + max(math.ceil(wanted), 1)

    def borrow(self, head: Verdict, site: int, count: int) -> None:
        """While the store is away, take free data unasked, from where no other site does."""
        free, sites = ranges.without(head.free, self._drawn), sorted({*head.sites, site})
        skipped = int(ranges.size(free) * (sites.index(site) + 0.5) / len(sites))
        self._borrowed = ranges.take(ranges.without(free, ranges.take(free, skipped)), count)

    def stop_borrowing(self) -> None:
        self._borrowed = ()


def check_plan(head: Verdict, own: Plan | None, where: str) -> None:
    if head.plan and own and head.plan != own:
        raise ValueError(
            f"the run in {where} has {head.plan} over data of length {head.plan.length}, but this "
            f"site has {own} over {own.length}; give every site the same data set and the same "
            "number of epochs or steps, or start another run"
        )
