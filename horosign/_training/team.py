"""The meetings of all the optimizers of one process set.

They share one stream of meetings. So a rank that waits in one optimizer's step, or whose backward
has reached other optimizers than its peers' has, still takes part in every round of averaging.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from horosign._errors import MismatchError
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.reports import Note, meet

Report = dict[str, Any]

_teams: weakref.WeakKeyDictionary[ProcessSet, Team] = weakref.WeakKeyDictionary()


class Averager(Protocol):
    number: int

    def census(self) -> Report: ...

    def round(self, censuses: list[Note]) -> None: ...


class Team:
    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = weakref.ref(process_set)
        self.numbers = itertools.count()  # Optimizers are told apart by their order of wrapping.
        self.averagers: weakref.WeakValueDictionary[int, Averager] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, process_set: ProcessSet) -> Team:
        return _teams.setdefault(process_set, cls(process_set))

    def meet(self, content: Report) -> list[Note]:
        process_set = self._process_set()
        assert process_set is not None
        return meet(*resolve(process_set), "the end of backward() or optimizer.step()", content)

    def after_pass(self, due: Sequence[Averager]) -> None:
        self._attend({"due": {str(averager.number): averager.census() for averager in due}})

    def wait(self, number: int, report: Callable[[], Report]) -> list[Note]:
        """Take part in rounds until every rank waits here too, then return everyone's report."""
        while True:
            notes = self._attend({"waits": number, "report": report()})
            if all("waits" in note.content for note in notes):
                break
        for note in notes:
            if (theirs := note.content["waits"]) != (first := notes[0].content["waits"]):
                raise MismatchError(
                    f"rank {note.ranks[0]} steps optimizer {theirs} while rank {notes[0].ranks[0]} "
                    f"steps optimizer {first}, counting in the order of wrapping; wrap and step "
                    "them in the same order on every rank"
                )
        return [Note(note.content["report"], note.ranks) for note in notes]

    def _attend(self, content: Report) -> list[Note]:
        """Meet once, and run a round for every optimizer that is due on any rank."""
        alive = dict(self.averagers)
        notes = self.meet({"alive": list(alive), **content})
        due = [note.content.get("due", {}) for note in notes]
        # One that a rank has dropped may linger on another until its garbage is collected.
        numbers = {int(key) for keys in due for key in keys}.intersection(
            *(note.content["alive"] for note in notes)
        )
        for averager in [alive[number] for number in sorted(numbers)]:
            key = str(averager.number)
            if all(key in censuses for censuses in due):
                averager.round([Note(note.content["due"][key], note.ranks) for note in notes])
            else:
                averager.round(self.meet(averager.census()))
        return notes
