"""Flushing a model into which a script has put other weights, under Delayed and Async.

A flush cannot know whether an edit will be undone, as a swap for an average of the weights is. So
it lifts every edit out of the model, lets the verdicts move the weights as they were trained, and
then shows the edit again. The trained weights stay in the shared copy, which nothing else uses
until the next step. If the script puts back what the model held before, they return.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from horosign import _torch
from horosign._collectives.checksums import checksums
from horosign._job.reports import digest
from horosign._training.common.mending import equalize
from horosign._training.common.replica import Replica
from horosign._training.gradients.reducers.base import Move
from horosign._training.gradients.weights.base import STILL, SharedWeights
from horosign.optim._parameters import Entry

_SUBJECT = "swap of the weights"
Sums = dict[torch.Tensor, str]  # Checksums, by parameter.


class _Edit(NamedTuple):
    values: torch.Tensor
    where: torch.Tensor | None  # None: the whole tensor was replaced.


class Lifted(NamedTuple):
    edits: dict[Entry, _Edit]
    unedited: Sums

    def follow(self, weights: SharedWeights, verdict: Move) -> None:
        """Edits of a few elements are part of the training, so a verdict moves them too."""
        for entry, (values, where) in self.edits.items():
            if where is not None:
                values.copy_(weights.moved(entry, values, verdict))


class _Kept(NamedTuple):
    weights: SharedWeights  # Its copy holds the trained weights.
    unedited: Sums  # Of the model as the last step left it.
    trained: Sums

    def is_undone(self, sums: Sums) -> bool:
        """A script that swaps only some tensors leaves the others as the flush made them."""
        return all(sums.get(p) in (self.unedited.get(p), own) for p, own in self.trained.items())


class _Report(NamedTuple):
    """What a rank holds at its first step or flush after a flush."""

    steps: bool
    weights: str  # Their digest.
    has_changed: bool
    is_undone: bool


class Swaps:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.clear()
        loaded = weakref.WeakMethod(self._drop_kept)
        _torch.after_load(replica.optimizer, lambda: (call := loaded()) and call())

    def clear(self) -> None:
        self._kept: _Kept | None = None
        self._shows_edits = False  # The flush found some, on any rank, and they are not undone.
        # What the last flush left in the model. All ranks have one, and each reports on it once.
        self._left: Sums | None = None

    def _drop_kept(self) -> None:
        """Weights that are loaded together with the optimizer's state are meant as they are."""
        self._kept = None

    def _sums(self) -> Sums:
        entries = self._replica.entries
        sums = checksums(entry.weight for entry in entries)
        return {entry.parameter: own for entry, own in zip(entries, sums, strict=True)}

    @contextlib.contextmanager
    def lifted(self, weights: SharedWeights) -> Iterator[Lifted]:
        """Around the last verdicts: the model is as the last step left it. No rank waits."""
        edits: dict[Entry, _Edit] = {}
        edited = total = 0
        for entry, unedited in weights.unedited():
            weight = entry.weight.detach()
            where = (weight != unedited) & ~(weight.isnan() & unedited.isnan())
            count = int(where.count_nonzero())
            edited, total = edited + count, total + entry.numel
            if count:
                edits[entry] = _Edit(weight.clone(), None if 2 * count > entry.numel else where)
                _put(entry, unedited)
        # Weights that are swapped in equal the trained ones here and there, often so in 16 bits.
        # So a tensor or a model that is mostly new counts as new throughout.
        for entry in weights.entries if 2 * edited > total else ():
            values = edits[entry].values if entry in edits else entry.weight.detach().clone()
            edits[entry] = _Edit(values, None)
        try:
            yield Lifted(edits, self._sums())
        except BaseException:
            _put_edits(edits)
            raise

    def show(self, weights: SharedWeights, lifted: Lifted, needs_all: bool) -> dict[Entry, int]:
        """Keep the trained weights, and give all ranks each edit of the first rank that made it.

        If it `needs_all`, edits that only some ranks have made stay theirs, for a comparison to
        find. Returns the partly edited tensors that had to be sent, each with its sender.
        """
        replica, edits = self._replica, lifted.edits
        weights.advance(None, STILL)  # This brings the shared copy up to date.
        weights.take_off()
        self._kept = _Kept(weights, lifted.unedited, trained := self._sums())
        _put_edits(edits)
        own = [[n, edits[e].where is None] for n, e in enumerate(weights.entries) if e in edits]
        reports = replica.peers.share("check for edited weights", own)
        self._shows_edits, sent = any(report.content for report in reports), {}
        if self._shows_edits and (not needs_all or all(report.content for report in reports)):
            roots, is_whole = {}, {}
            for report in reversed(reports):
                for place, whole in report.content:
                    entry = weights.entries[place]
                    roots[entry], is_whole[entry] = report.ranks[0], whole
            sent = {entry: roots[entry] for entry in self._equalize(roots) if not is_whole[entry]}
        self._left = self._sums() if self._shows_edits else trained
        return sent

    def _equalize(self, roots: dict[Entry, int]) -> list[Entry]:
        """It leaves the masters alone: a step adopts into them whatever edit is still there."""
        weights = [(entry, entry.weight.detach()) for entry in roots]
        return [entry for entry, _ in equalize(self._replica.peers, _SUBJECT, weights, roots)]

    def resume(self, steps: bool) -> bool:
        """At the first step or flush after a flush: follow what the script has done since.

        Every rank reports, but one that `steps` waits only if its own weights may need repair.
        Returns whether the job trains on. Otherwise all ranks flush again, with nothing to apply.
        """
        if (left := self._left) is None:
            return True
        self._replica.refresh()
        replica, kept, sums = self._replica, self._kept, self._sums()
        has_changed = any(sums.get(p, own) != own for p, own in left.items())
        is_undone = kept is not None and (
            kept.is_undone(sums) if has_changed else left == kept.trained
        )
        own = _Report(steps, _digest(sums), has_changed, is_undone)
        pending = replica.peers.post("check for swapped weights", own)
        shows_edits = self._shows_edits
        self._left = None
        if steps and not (has_changed and (is_undone or shows_edits)):
            self.clear()
            return True
        reports = [_Report(*report.content) for report in pending.wait()]
        starts = {report.weights for report in reports if report.steps}
        differ = len({report.weights for report in reports}) > 1
        # Where no edit was seen and the ranks hold one model, that model was loaded.
        if kept and (shows_edits or differ) and all(report.is_undone for report in reports):
            for entry in filter(Entry.still_fits, kept.weights.entries):
                _put(entry, kept.weights.shared(entry))
            self._shows_edits = False
        elif differ and (shows_edits or not starts) and all(r.has_changed for r in reports):
            self._equalize(dict.fromkeys(replica.entries, replica.peers.members.ranks[0]))
        elif kept and not steps and starts == {_digest(kept.trained)}:
            # The others went on from the trained weights, so any edit here came after their steps.
            kept.weights.placed = STILL
        replica.voters.weights_changed()
        if starts:
            self.clear()
        else:
            self._left = self._sums() if has_changed else sums
        return bool(starts)


def _digest(sums: Sums) -> str:
    return digest(list(sums.values()))


def _put(entry: Entry, values: torch.Tensor) -> None:
    entry.weight.data.copy_(values)
    _torch.mark_changed([entry.parameter])


def _put_edits(edits: dict[Entry, _Edit]) -> None:
    for entry, (values, where) in edits.items():
        _put(entry, values if where is None else values.where(where, entry.weight.detach()))
