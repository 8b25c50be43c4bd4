"""Replacing the session by a new one among the ranks that are alive."""

from __future__ import annotations

import dataclasses
import os
import re

from horosign import _log
from horosign._errors import HorosignError, RankLostError
from horosign._job import lifecycle, process_sets
from horosign._job.exits import end_job, ending_job_after
from horosign._job.session import Kind, Label, Session, current
from horosignrun.variables import HOPELESS


def regroup() -> int:
    """Build the engine again, with ranks renumbered in their order. Returns how many were lost.

    Every living rank must call it. If they cannot go on it raises, and if they have not all come
    within the timeout it ends the job, since the bootstrap's calls cannot be interrupted.
    """
    old = current()
    settings = old.settings
    if old.inner is not None:
        old.inner.leave()
    if old.fault() is None:
        _close_together(old)
    fault = old.fault()
    if isinstance(fault, RankLostError) and not settings.min_np:
        raise RankLostError(
            f"{fault}. To let elastic.run go on without a dead rank, start the job with "
            "`horosignrun --min-np`, or set HOROSIGN_MIN_NP if it does not use MPI. To restart the "
            "whole job instead, use --max-restarts"
        ) from None
    too_late = RankLostError(
        f"{fault or 'elastic.run is starting over'}; {HOPELESS}, as the living ranks did not all "
        f"regroup within {settings.timeout_seconds:g} s (HOROSIGN_TIMEOUT_SECONDS)"
    )
    with ending_job_after(settings.timeout_seconds, too_late):
        lost = _reopen(old, fault)
    if lost:
        names = ", ".join(f"rank {rank} on {old.hosts[rank]}" for rank in lost)
        _log.say(
            f"lost {names}; going on from the last commit with {len(old.hosts) - len(lost)} rank(s)"
        )
    return len(lost)


def _close_together(session: Session) -> None:
    """Stop an engine that still works. Leaving releases the ranks that wait for this one."""
    # A rank that leaves for good does not submit this, so the others learn not to wait for it.
    barrier = session.submit(Kind.BARRIER, session.everyone, Label("the restart of elastic.run"))
    session.engine.close()
    if session.fault() is None:
        barrier.wait()


def _host_peers(old: Session, lost: list[int]) -> list[int]:
    """The living ranks that have voted together with one of the `lost`."""
    hosts = {old.hosts[rank] for rank in lost} if old.has_host_voters else set()
    return [rank for rank, host in enumerate(old.hosts) if host in hosts and rank not in lost]


def _reopen(old: Session, fault: HorosignError | None) -> list[int]:
    least = old.settings.min_np
    settings = dataclasses.replace(old.settings, timeline=_next_path(old.settings.timeline))
    sets = [(s, s.process_set_id, s.ranks or []) for s in process_sets.registered]
    group, is_broken = old.group, fault is not None
    living = list(old.everyone.ranks)  # By their old numbers.
    while True:
        group, kept = group.regroup(drops_dead=bool(least), is_broken=is_broken)
        living = [living[rank] for rank in kept]
        lost = sorted(set(old.everyone.ranks) - set(living))
        peers = _host_peers(old, lost)
        if lost and (left := group.size - len(peers)) < least:
            raise RankLostError(
                f"{old.obituary(lost)}; {HOPELESS}, as {left} rank(s) are left and --min-np "
                f"is {least}"
            ) from None
        if old.rank in peers:
            end_job(
                RankLostError(
                    f'{old.obituary(lost)}; under voters="hosts" it held a shard of this host\'s '
                    "state, so all ranks of this host stop, and the other hosts go on without this "
                    "one"
                )
            )
        if peers:  # The next attempt waits until they have gone.
            is_broken = False
            continue
        lifecycle.close_last_session()
        process_sets.unregister_all()
        try:
            lifecycle.open_session(group, [], settings)
            break
        except RankLostError:
            # Another rank has died. Those that did not notice in time will come back to this
            # group, through the fault that breaking it gives their new engines.
            if not least:
                raise
            is_broken = True
    current().has_host_voters = old.has_host_voters
    places = {rank: place for place, rank in enumerate(living)}
    for process_set, number, ranks in sets:
        if number:
            process_set._register(number, [places[r] for r in ranks if r in places], group.rank)
    return lost


def _next_path(timeline: str | None) -> str | None:
    """Each session has a trace of its own: t.json, t.restart1.json, t.restart2.json."""
    if timeline is None:
        return None
    if match := re.fullmatch(r"(.*\.restart)(\d+)(\.[^./]*|)", timeline, re.DOTALL):
        return f"{match[1]}{int(match[2]) + 1}{match[3]}"
    stem, suffix = os.path.splitext(timeline)
    return f"{stem}.restart1{suffix}"
