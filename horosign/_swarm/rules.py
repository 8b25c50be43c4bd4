"""The rules of a run's log, as pure functions. A writer calls `read`, `delay` and then `decide`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from horosign._swarm import ranges
from horosign._swarm.records import Counted, Former, Member, Message, Plan, Report, Verdict, Waiting

MAX_SITES = 64
# The parts of the weights are 0 to 3. With fewer, a verdict would come most of a round late.
PARTS = 4
BUFFERS = PARTS  # The part of the model's buffers, if it has any.
# A part's snapshot is as large as 25.6 of its ballots, so snapshots add a quarter to the uploads.
BALLOTS_PER_SNAPSHOT = 100
# Honest ballots stay within about 6 times the others', even from an optimizer that has just begun.
_OUTLIER_FACTOR = 12
_WARM_UP_STEPS = 100
_FORMER_SITES = 16


class Limits(NamedTuple):
    patience: float  # The seconds of silence after which a site is gone.

    @property
    def longest_turn(self) -> float:
        """No turn counts for more, so an outage of the store makes no site look silent."""
        return self.patience / 3


def is_active(verdict: Verdict, site: Member) -> bool:
    """Whether its ballots are coming in. One that evaluates, or is frozen, soon has no share."""
    if site.report.activity != "training" or not site.voted:
        return False
    moves, clock = site.voted
    return (
        verdict.moves - moves <= 2 * PARTS or verdict.clock - clock <= 3 * site.report.step_seconds
    )


def active(verdict: Verdict) -> dict[int, Member]:
    return {number: own for number, own in verdict.sites.items() if is_active(verdict, own)}


def shares(sites: Mapping[int, Member]) -> dict[int, float]:
    total = sum(site.report.speed for site in sites.values())
    return {n: own.report.speed / total if total else 1 / len(sites) for n, own in sites.items()}


def shortest_turn(verdict: Verdict) -> float:
    return min((site.report.turn_seconds for site in active(verdict).values()), default=0.0)


def _without_site(draft: Verdict, number: int, cause: str, reason: str) -> Verdict:
    sites = dict(draft.sites)
    site = sites.pop(number)
    totals = site.heard, site.report.steps, site.report.bytes_sent
    former = Former(number, site.name, cause, reason, *totals)  # type: ignore[arg-type]
    return replace(
        draft,
        sites=sites,
        former=[*draft.former, former][-_FORMER_SITES:],
        free=ranges.union(draft.free, site.held),
    )


def _with_site(draft: Verdict, number: int, **changes: object) -> Verdict:
    site = replace(draft.sites[number], **changes)  # type: ignore[arg-type]
    return replace(draft, sites={**draft.sites, number: site})


def _admit(draft: Verdict, name: str, writer: int) -> Verdict:
    number, has_member_as_writer = draft.next_site, writer in draft.sites
    sites = {**draft.sites, number: Member(name, joined=draft.clock, heard=draft.clock)}
    draft = replace(draft, sites=sites, next_site=number + 1)
    if len(sites) <= MAX_SITES:
        return draft
    if has_member_as_writer:
        return _without_site(draft, number, "full", f"the run has {MAX_SITES} sites already")
    # No member has written this turn, so they may all be dead, and would stay for ever.
    quietest = min(sites, key=lambda own: sites[own].heard)
    return _without_site(draft, quietest, "silent", "it was silent, and its place was needed")


def _read_message(draft: Verdict, number: int, message: Message) -> Verdict:
    site, report, waiting = draft.sites[number], message.report, draft.sites[number].waiting
    if message.done:
        sites = {
            n: replace(own, held=ranges.without(own.held, message.done))
            for n, own in draft.sites.items()
        }
        draft = replace(draft, sites=sites, free=ranges.without(draft.free, message.done))
    if report.data and not draft.data:
        places = Plan(*report.data).places  # type: ignore[arg-type]
        draft = replace(draft, data=report.data, free=[[0, places]])
    if report.step_samples and not draft.step_samples and _has_runs_plan(draft, report):
        draft = replace(draft, step_samples=report.step_samples)
    if message.snapshot:
        part, turn = message.snapshot
        if turn > (last := draft.snapshots[part][1]):
            snapshots = [
                [last, turn] if n == part else own for n, own in enumerate(draft.snapshots)
            ]
            draft = replace(draft, snapshots=snapshots, unsaved=0)
    if ballot := message.ballot:
        waiting = {**waiting, ballot.part: Waiting(site.messages, ballot.code, ballot.length)}
    draft = replace(draft, steps=draft.steps + max(report.steps - site.report.steps, 0))
    draft = _with_site(
        draft, number, report=report, waiting=waiting, messages=site.messages + 1, heard=draft.clock
    )
    return _without_site(draft, number, "left", message.leaves) if message.leaves else draft


def read(
    previous: Verdict,
    inbox: Mapping[int, Sequence[Message]],
    seconds: float,
    writer: int,
    limits: Limits,
) -> Verdict:
    """The draft of the next verdict. The `inbox` has each site's next messages, in order."""
    draft = replace(
        previous,
        previous=previous.digest,
        turn=previous.turn + 1,
        writer=writer,
        part=None,
        counted=(),
        clock=round(previous.clock + min(seconds, limits.longest_turn), 4),
    )
    for number, messages in sorted(inbox.items()):
        if number == draft.next_site and messages:
            draft = _admit(draft, messages[0].name, writer)
        for message in messages:
            if number in draft.sites:
                draft = _read_message(draft, number, message)
    return draft


def _others_lengths(draft: Verdict, number: int, part: int) -> list[float]:
    """Without those of much younger sites, whose learning rate may still be warming up."""
    found, least_steps = [], min(draft.sites[number].report.steps // 2, _WARM_UP_STEPS)
    for other, site in draft.sites.items():
        waiting = site.waiting[part].length if part in site.waiting else 0.0
        length = max(site.lengths.get(part, 0.0), waiting)
        if other != number and 0 < length < math.inf and site.report.steps >= least_steps:
            found.append(length)
    return found


def _voters(draft: Verdict, part: int, limits: Limits) -> list[int]:
    """The sites whose ballots for `part` can be judged. A first one waits a while for company."""

    def must_wait(number: int, site: Member) -> bool:
        is_first = site.waiting[part].length > 0 and not site.lengths.get(part)
        is_new = draft.clock - site.joined < limits.longest_turn
        can_compare = len(draft.sites) < 3 or len(_others_lengths(draft, number, part)) >= 2
        return is_first and is_new and not can_compare

    return [n for n, own in draft.sites.items() if part in own.waiting and not must_wait(n, own)]


def _next_part(draft: Verdict, limits: Limits) -> int | None:
    in_order = [BUFFERS, *((draft.due + ahead) % PARTS for ahead in range(PARTS))]
    return next((part for part in in_order if _voters(draft, part, limits)), None)


def _has_runs_plan(draft: Verdict, report: Report) -> bool:
    return bool(report.data) and Plan(*report.data) == draft.plan  # type: ignore[arg-type]


def _grant(draft: Verdict, number: int) -> Verdict:
    """The data and the steps that a site has asked for, as far as any are free."""
    site = draft.sites[number]
    if not _has_runs_plan(draft, site.report):
        return draft
    if given := ranges.take(draft.free, site.report.asked - site.granted):
        held, granted = ranges.union(site.held, given), site.granted + ranges.size(given)
        draft = replace(draft, free=ranges.without(draft.free, given))
        draft = _with_site(draft, number, held=held, granted=granted)
    if (wanted := site.report.steps_asked - site.steps_granted) > 0 and draft.free_steps:
        steps = site.steps_granted + min(wanted, draft.free_steps)
        draft = _with_site(draft, number, steps_granted=steps)
    return draft


def has_business(verdict: Verdict, limits: Limits) -> bool:
    """Whether another turn is needed even with no new message."""
    return _next_part(verdict, limits) is not None


def has_quorum(draft: Verdict, limits: Limits) -> bool:
    """Whether a third of the run's speed has voted on the part that is due."""
    of_active = shares(active(draft))
    return sum(of_active.get(n, 0.0) for n in _voters(draft, draft.due, limits)) >= 1 / 3


def delay(
    draft: Verdict, since_verdict: float, since_quorum: float | None, limits: Limits
) -> float:
    """The seconds for which a writer that has business should still wait for ballots."""
    if active(draft).keys() <= set(_voters(draft, draft.due, limits)):
        return 0.0
    if any(site.report.is_leaving and site.waiting for site in draft.sites.values()):
        return 0.0
    until_shortest = shortest_turn(draft) - since_verdict
    if since_quorum is None:
        return max(until_shortest + 3 * draft.usual_seconds, 0.0)
    return max(max(until_shortest, -since_quorum) + draft.usual_seconds / 2, 0.0)


def _leave_out_outliers(draft: Verdict, part: int, voters: Sequence[int]) -> Verdict:
    judged = draft
    for number in voters:
        length = draft.sites[number].waiting[part].length
        others = _others_lengths(draft, number, part)
        if len(others) >= 2 and not length <= _OUTLIER_FACTOR * statistics.median_high(others):
            times = length / statistics.median_high(others)
            reason = f"its steps were {times:.0f} times as long as the other sites'"
            judged = _without_site(judged, number, "outlier", reason)
    return judged


def _count_weights(draft: Verdict, part: int, voters: Sequence[int], seconds: float) -> Verdict:
    draft = _leave_out_outliers(draft, part, voters)
    voting = {number: draft.sites[number] for number in voters if number in draft.sites}
    share, counted = shares(active(draft) | voting), []
    for number, site in voting.items():
        waiting = dict(site.waiting)
        ballot = waiting.pop(part)
        counted.append(Counted(number, ballot.message, ballot.code, share[number]))
        # It fades slowly, so that a ballot that is a little late is no outlier as the rate falls.
        recent = float(f"{max(ballot.length, 0.8 * site.lengths.get(part, 0.0)):.3g}")
        changes = {"waiting": waiting, "lengths": {**site.lengths, part: recent}}
        draft = _with_site(draft, number, voted=[draft.moves, draft.clock], **changes)
    usual = 0.8 * draft.usual_seconds + 0.2 * min(seconds, 3 * draft.usual_seconds + 0.01)
    return replace(
        draft,
        counted=counted,
        moves=draft.moves + 1,
        due=(part + 1) % PARTS,
        usual_seconds=round(usual, 4),
        unsaved=draft.unsaved + len(counted),
    )


def _count_buffers(draft: Verdict, voters: Sequence[int], limits: Limits) -> Verdict:
    """Each share is that of a running mean, over the sites that flush at about the same time."""
    recent = [own for own in draft.buffer_weights if draft.clock - own[0] < limits.patience]
    recent, counted = [own for own in recent if own[2] not in voters], []
    for number in voters:
        waiting = dict(draft.sites[number].waiting)
        ballot, speed = waiting.pop(BUFFERS), draft.sites[number].report.speed or 1.0
        recent.append([draft.clock, speed, number])
        share = speed / sum(weight for _, weight, _ in recent)
        counted.append(Counted(number, ballot.message, ballot.code, share))
        draft = _with_site(draft, number, waiting=waiting)
    return replace(draft, counted=counted, buffer_weights=recent)


def _next_writer(draft: Verdict) -> int:
    """A writer reads every ballot before it decides, so one on a slow link would slow all."""
    times = {n: own.report.fetch_seconds for n, own in active(draft).items()}
    times = {number: seconds for number, seconds in times.items() if seconds}
    if draft.writer in times and times[draft.writer] > 2 * min(times.values()) + 0.05:
        return min(times, key=times.__getitem__)
    return draft.writer


def decide(draft: Verdict, seconds: float, limits: Limits, unsure: Container[int] = ()) -> Verdict:
    """Count one part's ballots, give up on silent sites, and hand out data.

    The writer is `unsure` of the sites that may have a message in the store that it has not read.
    """
    if (part := _next_part(draft, limits)) is not None:
        voters = _voters(draft, part, limits)
        if part == BUFFERS:
            draft = _count_buffers(draft, voters, limits)
        else:
            draft = _count_weights(draft, part, voters, seconds)
        draft = replace(draft, part=part if draft.counted else None)
    for number, site in draft.sites.items():
        if (silence := draft.clock - site.heard) > limits.patience and number not in unsure:
            draft = _without_site(draft, number, "silent", f"it was silent for {silence:.0f} s")
    for number in draft.sites:
        draft = _grant(draft, number)
    return replace(draft, writer=_next_writer(draft))


def unfinished(verdict: Verdict) -> list[int]:
    """Once the data is done, the sites that may still move the weights."""
    return [
        n for n, own in verdict.sites.items() if own.report.activity != "finished" or own.waiting
    ]


def snapshot_due(verdict: Verdict) -> tuple[int, int] | None:
    """The site that is to write one, and the part. If it does not, the next site takes over."""
    if verdict.unsaved < BALLOTS_PER_SNAPSHOT or not (sites := sorted(active(verdict))):
        return None
    lasts = [last for _, last in verdict.snapshots]
    tries = verdict.unsaved // (4 * BALLOTS_PER_SNAPSHOT)
    return sites[(max(lasts) + tries) % len(sites)], lasts.index(min(lasts))


def oldest_needed_turn(verdict: Verdict) -> int:
    """No replay needs the ballots that had counted by then."""
    return min(older for older, _ in verdict.snapshots)


def is_needed(oldest: Verdict, site: int, message: int) -> bool:
    """Whether a replay from the verdict `oldest` on can need that message."""
    if (member := oldest.sites.get(site)) is None:
        return site >= oldest.next_site
    return message >= member.messages or any(w.message == message for w in member.waiting.values())
