"""The reduce ops and the choice of exchange."""

from __future__ import annotations

from typing import Final, Literal

from horosign import _log

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5
MajorityVote: Final = 6
OP_NAMES = ("Average", "Sum", "Adasum", "Min", "Max", "Product", "MajorityVote")

Exchange = Literal["auto", "allgather", "sharded"]

# Up to this much, sending the whole ballot to everyone costs less than a second phase.
_MAX_ALLGATHER_BYTES = 4096
# Under local steps a shard's owner rounds again, which costs loss, and keeps two bytes a weight.
MAX_RANKS_TO_GATHER_DISTANCES = 5


def resolve_op(op: int | None, average: bool | None = None) -> int:
    if average is not None:
        if op is not None:
            raise ValueError("both average and op were given; pass op alone")
        _log.warn_here("average is deprecated; pass op=Average or op=Sum", DeprecationWarning)
        return Average if average else Sum
    if op is None:
        return Average
    if op not in range(len(OP_NAMES)):
        raise ValueError(f"op is {op!r}; use Average, Sum, Min, Max, Product or MajorityVote")
    if op == Adasum:
        raise NotImplementedError("horosign does not offer Adasum; use op=Average")
    return int(op)


def check_exchange(exchange: str) -> None:
    if exchange not in ("auto", "allgather", "sharded"):
        raise ValueError(f"exchange is {exchange!r}; use 'auto', 'allgather' or 'sharded'")


def verdict_planes(voters: int, abstain: bool, carries: bool = False) -> int:
    """Two if a verdict can be 0, else one."""
    return 2 if not carries and (abstain or voters % 2 == 0) else 1


def is_sharded(exchange: Exchange, words: int, voters: int, abstain: bool, carries: bool) -> bool:
    """Resolve "auto": shard wherever that sends less, unless the ballot is tiny."""
    if exchange != "auto":
        return exchange == "sharded"
    planes = 1 + abstain
    sends_less = planes + verdict_planes(voters, abstain, carries) < planes * voters
    return sends_less and 8 * words * planes * (voters - 1) > _MAX_ALLGATHER_BYTES
