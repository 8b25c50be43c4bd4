"""Which part of a job may go on, when the rest may be alive behind a broken network."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from horosign._errors import RankLostError
from horosignrun.variables import HOPELESS


@dataclass
class Standing:
    """What a rank remembers of the job from one group to the next."""

    members: list[int]  # Those that last went on together.
    neighbours: dict[int, int] = field(default_factory=dict)  # The ids of this host's processes.
    refusal: str = ""  # Why this rank may never go on, once it has been left out.


def has_quorum(part: Collection[int], rivals: Collection[int]) -> bool:
    """`rivals` are the other ranks of the last membership, without those known to have stopped.

    Each of two parts counts the other among its rivals, so at most one gets True.
    """
    if len(part) != len(rivals):
        return len(part) > len(rivals)
    return min(part) < min(rivals)


def refusal(who: str, part: Collection[int], rivals: Sequence[str]) -> RankLostError:
    return RankLostError(
        f"{who} has lost {', '.join(rivals)}, and cannot tell a death there from a cut network; "
        f"{HOPELESS} here, as only a majority may, or the half that has rank 0, and this part has "
        f"{len(part)} of {len(part) + len(rivals)} ranks. See whether the others still train; if "
        "not, start the job again from its checkpoint, as --max-restarts does"
    )
