"""Reports for a framework's log, which travel while training goes on."""

from __future__ import annotations

from typing import Any

from horosign._frameworks.team import Team
from horosign._job import reports, session
from horosign._job.session import Own, Pending
from horosign._training.schedules.asynchronous import AsyncSchedule
from horosign._training.schedules.deferred import Deferred


def post(label: str, content: object, quiet: bool = False) -> Pending:
    job = session.current()
    return reports.post(job, job.everyone, Own(label, counted=True), content, quiet=quiet)


def of_each_rank(pending: Pending) -> list[Any]:
    return [report.content for report in pending.wait() for _ in report.ranks]


def is_due(pending: Pending, age: int, team: Team) -> bool:
    """Whether to read a report that is `age` steps old.

    A schedule has by then waited for a later step of every rank, so the report has come, and all
    ranks read it at one step. Only `Async` waits for nobody.
    """
    schedules = [optimizer._driver.schedule for optimizer in team.optimizers]
    if any(isinstance(own, AsyncSchedule) for own in schedules):
        return pending.poll()
    deferred = (own for own in schedules if isinstance(own, Deferred))
    delays: list[Any] = [own.replica.description.get("delay", 1) for own in deferred]
    return bool(age > max(delays, default=-1))
