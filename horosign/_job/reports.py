"""Small facts that the members of a set tell each other through the sequencer, in two hops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from horosign import _core
from horosign._job.session import Kind, Members, Own, Session

Description = Mapping[str, object]


class Note(NamedTuple):
    """What some ranks said. All ranks get the same notes, ordered by their first rank."""

    content: Any
    ranks: list[int]


def encode(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def read_notes(operation: _core.Operation) -> list[Note]:
    return [Note(json.loads(text), ranks) for text, ranks in operation.reports()]


def meet(session: Session, members: Members, label: str, content: object) -> list[Note]:
    """Tell all members `content`, which JSON must hold. Ranks that have joined are left out."""
    note = encode(content)
    pending = session.submit(
        Kind.BARRIER,
        members,
        Own(label),
        setup=lambda operation: operation.set_report(note),
        finish=read_notes,
        wake=False,
    )
    notes: list[Note] = pending.wait()
    return notes


def digest(content: object) -> str:
    return hashlib.blake2b(encode(content), digest_size=6).hexdigest()


def explain(session: Session, members: Members, label: str, description: Description) -> str:
    """Say where the members' descriptions first differ, once their digests have shown it."""
    first, *others = meet(session, members, label, description)
    for other in others:
        for key in {**first.content, **other.content}:
            ours, theirs = first.content.get(key, "missing"), other.content.get(key, "missing")
            if ours != theirs:
                return (
                    f"{key} is {theirs} on rank {other.ranks[0]} but {ours} on rank "
                    f"{first.ranks[0]}"
                )
    return f"rank {others[0].ranks[0]} has them in another order than rank {first.ranks[0]}"


def difference(session: Session, members: Members, label: str, description: Description) -> str:
    """Where the members' descriptions first differ, or "" if they are equal."""
    if len(meet(session, members, label, digest(description))) == 1:
        return ""
    return explain(session, members, label, description)
