"""Small facts that the members of a set tell each other at a barrier, in two hops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from horosign import _core
from horosign._job.session import Kind, Label, Members, Pending, Session

Description = Mapping[str, object]
_Content = TypeVar("_Content")


@dataclass(slots=True)
class Report(Generic[_Content]):
    """What some ranks said. All ranks get the same reports, ordered by their first rank."""

    content: _Content
    ranks: list[int]


def encode(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def read_reports(operation: _core.Operation) -> list[Report[Any]]:
    return [Report(json.loads(text), ranks) for text, ranks in operation.reports()]


def post(
    session: Session,
    members: Members,
    name: Label,
    content: object,
    *,
    quiet: bool = False,
    wake: bool = True,
    awaits_joined: bool = False,
) -> Pending:
    """Start to tell all members `content`, which JSON must hold.

    Ranks that have called `join()` are left out, unless it `awaits_joined`.
    """
    text = encode(content)

    def setup(operation: _core.Operation) -> None:
        operation.set_report(text)
        if awaits_joined:
            operation.set_awaits_joined()

    return session.submit(
        Kind.BARRIER, members, name, setup=setup, finish=read_reports, quiet=quiet, wake=wake
    )


def share(session: Session, members: Members, label: str, content: object) -> list[Report[Any]]:
    """As `post`, and wait for every member's report."""
    reports: list[Report[Any]] = post(session, members, Label(label), content, wake=False).wait()
    return reports


def digest(content: object) -> str:
    return hashlib.blake2b(encode(content), digest_size=6).hexdigest()


def first_difference(reports: Sequence[Report[Description]]) -> str:
    first, *others = reports
    for other in others:
        for key in {**first.content, **other.content}:
            ours, theirs = first.content.get(key, "missing"), other.content.get(key, "missing")
            if ours != theirs:
                return (
                    f"{key} is {theirs} on rank {other.ranks[0]} but {ours} on rank "
                    f"{first.ranks[0]}"
                )
    return ""


def explain(session: Session, members: Members, label: str, description: Description) -> str:
    """Say where the members' descriptions first differ, once their digests have shown it."""
    reports = share(session, members, label, description)
    return first_difference(reports) or (
        f"rank {reports[1].ranks[0]} has them in another order than rank {reports[0].ranks[0]}"
    )


def difference(session: Session, members: Members, label: str, description: Description) -> str:
    """Where the members' descriptions first differ, or "" if they are equal."""
    if len(share(session, members, label, digest(description))) == 1:
        return ""
    return explain(session, members, label, description)
