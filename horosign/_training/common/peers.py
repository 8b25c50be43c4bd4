"""The ranks that hold the same weights for one optimizer, and what they tell each other."""

from typing import Any

from horosign._job import reports
from horosign._job.process_sets import ProcessSet
from horosign._job.session import Label, Members, Pending, Session


def ordinal(number: int) -> str:
    """Users know an optimizer by its place in the order of wrapping, and count from 1."""
    place = number + 1
    ending = "th" if 11 <= place % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return f"{place}{ending}"


class Peers:
    """A `subject` matches an operation among the ranks, and names it in errors and the timeline."""

    session: Session  # These two are set when the optimizer's schedule attaches.
    members: Members

    def __init__(self, process_set: ProcessSet, number: int) -> None:
        self.process_set, self.number = process_set, number
        self._whose = f"of the {ordinal(number)} optimizer"

    def label(self, subject: str, counted: bool = False) -> Label:
        return Label(f"the {subject} {self._whose}", counted)

    def share(self, subject: str, content: object) -> list[reports.Report[Any]]:
        """Tell all members `content`, and wait for theirs."""
        return reports.share(self.session, self.members, self.label(subject).text, content)

    def post(self, subject: str, content: object, **how: bool) -> Pending:
        """As `share`, without waiting. Several on one subject may be in flight."""
        label = self.label(subject, counted=True)
        return reports.post(self.session, self.members, label, content, **how)
