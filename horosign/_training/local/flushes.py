"""A flush puts the mean of the ranks' weights into the model, and can be taken back.

A script may put other weights into the model, such as their moving average, flush in order to
evaluate or save those, and then put its own back. A flush cannot know that this will happen, so it
changes nothing but the model, and keeps the turns that it has ended. If all ranks' weights have
changed by the next step or flush, and differ again, training goes on from those turns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from horosign import _errors
from horosign._collectives.checksums import checksums
from horosign._errors import MismatchError, NonFiniteError
from horosign._job.process_sets import resolve
from horosign._job.reports import Report, digest, first_difference, post
from horosign._job.session import Pending
from horosign._training.common import checks
from horosign._training.common.chain import Operations
from horosign._training.common.mending import take_weights_of
from horosign._training.common.replica import Replica
from horosign._training.local.turns import Turns
from horosign.optim._parameters import Entry


@dataclass
class _Ended:
    turns: Turns
    masters: dict[Entry, torch.Tensor]  # As they were, where the model held other weights.
    alike: set[Entry]  # Those of the masters that all ranks had alike.
    entries: Sequence[Entry]


class Flushes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.clear()

    def clear(self) -> None:
        self._ended: _Ended | None = None
        self._left: str | None = None  # The digest of the weights after the last flush or load.

    def loaded(self) -> None:
        self.clear()
        if len(self._replica.voters.given.ranks or ()) > 1:
            self._left = self._digest()

    def _digest(self) -> str:
        return digest(checks.describe_weights(self._replica.weights()))

    def post(self, subject: str, content: object, quiet: bool = False) -> Pending:
        """All ranks, even those that hold other shards, so that all go on alike."""
        name = self._replica.peers.label(subject, counted=True)
        everyone = resolve(self._replica.voters.given)
        return post(*everyone, name, content, quiet=quiet, awaits_joined=True)

    def _compare(self, subject: str, weights: object, more: object = None) -> Operations:
        """Gives, for each shard, the reports of its `weights`, and what `more` ranks have said."""
        said = [self._replica.peers.members.ranks[0], weights, more]
        reports: list[Report[Any]] = yield self.post(subject, said)
        by_shard: dict[int, list[Report[Any]]] = {}
        for report in reports:
            alike = by_shard.setdefault(report.content[0], [])
            if all(other.content != report.content[1] for other in alike):
                alike.append(Report(report.content[1], report.ranks))
        return by_shard, [report.content[2] for report in reports]

    def undone(self) -> Operations:
        """Gives the turns that the last flush has ended, if the script has taken it back."""
        if self._left is None:
            return None
        replica, weights = self._replica, self._digest()
        # A shard may be empty or frozen, so it is enough that a replica has any that has changed.
        own = [replica.peers.members.position, weights != self._left]
        by_shard, said = yield from self._compare("check for swapped weights", weights, own)
        if not (changed := {place for place, has_changed in said if has_changed}):
            return None
        is_swap = _differ(by_shard) and len(changed) == replica.peers.members.size
        ended, self._ended = self._ended, None
        if ended is None or ended.entries is not replica.entries:
            if is_swap:  # There are no shared weights from which to measure these.
                take_weights_of(replica.peers.members.ranks[0], replica)
            return None
        # A master counts only where it rounds to its weight, so an old one spoils no load.
        for entry in ended.masters if is_swap else ended.alike:
            if (master := ended.turns.shared.master(entry)) is not None:
                master.copy_(ended.masters[entry])
        return ended.turns if is_swap else None

    def average(self, turns: Turns, check: Callable[[str], None]) -> Operations:
        """`check` is told where a NaN is, if anywhere. If it raises on any rank, all raise."""
        shared, trouble = turns.shared, None
        masters = shared.overruled_masters()
        # Beforehand, since a roll-back would undo the parts that already hold the mean.
        if nonfinite := turns.measure(turns.of_flush()):
            turns.roll_back()
        try:
            check(nonfinite)
        except (MismatchError, NonFiniteError) as error:
            trouble = type(error).__name__, str(error)
        sums = checksums([*map(shared.own, shared.entries), *masters.values()])
        keys = [*(f"{e.index}" for e in shared.entries), *(f"m{e.index}" for e in masters)]
        own = {key: digest(checksum)[:8] for key, checksum in zip(keys, sums, strict=True)}
        by_shard, troubles = yield from self._compare("flush", own, trouble)
        for kind, text in filter(None, troubles):
            raise getattr(_errors, kind)(text)
        reports = by_shard[self._replica.peers.members.ranks[0]]
        alike = {key for key in own if all(r.content.get(key) == own[key] for r in reports)}
        # A tensor that is the same on all ranks, as after a load, is their exact mean already.
        spared = {entry for entry in shared.entries if f"{entry.index}" in alike}
        if len(spared) < len(shared.entries):
            yield from turns.put_mean_into_model(spared)
        if self._replica.voters.count > 1:
            kept = {entry for entry in masters if f"m{entry.index}" in alike}
            self._ended = _Ended(turns, masters, kept, self._replica.entries)

    def end(self, compares: bool) -> Operations:
        """Note what the model holds now, and if it `compares`, raise unless all hold the same."""
        replica = self._replica
        if len(replica.voters.given.ranks or ()) == 1:
            return
        sums = checks.describe_weights(replica.weights())
        self._left = digest(sums)
        if compares and _differ(
            (yield from self._compare("check of the weights", digest(sums)))[0]
        ):
            by_shard, _ = yield from self._compare("check of the weights", sums)
            text = max(map(first_difference, by_shard.values()), key=bool)
            raise checks.mismatch("weights", text)


def _differ(by_shard: Mapping[int, Sequence[object]]) -> bool:
    return any(len(reports) > 1 for reports in by_shard.values())
