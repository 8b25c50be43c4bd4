"""Reports for a framework's log, which travel while training goes on."""

from __future__ import annotations

from typing import Any

from horosign._frameworks.learner import Learner
from horosign._job import reports, session
from horosign._job.session import Label, Pending


def post(label: str, content: object, quiet: bool = False) -> Pending:
    job = session.current()
    return reports.post(job, job.everyone, Label(label, counted=True), content, quiet=quiet)


def of_each_rank(pending: Pending) -> list[Any]:
    return [report.content for report in pending.wait() for _ in report.ranks]


def is_due(pending: Pending, age: int, learner: Learner) -> bool:
    """Whether to read a report that is `age` steps old.

    A schedule has by then waited for a later step of every rank, so the report has come, and all
    ranks read it at one step. Only `Async` waits for nobody.
    """
    delays = [own.delay for own in learner.sync.schedules]
    if None in delays:
        return pending.poll()
    return all(age > delay for delay in delays if delay is not None)
