"""Going on from a checkpoint, also in a job of another shape than the one that saved it.

A checkpoint of any format, a framework's too, has a part for each rank that saved it. These are
the rules for all of them: whose part a rank takes, and what it keeps of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from horosign import _log, _torch
from horosign._job.hosts import Subset, subset
from horosign._job.process_sets import resolve
from horosign._job.reports import share
from horosign._state.broadcasts import send_optimizer_state
from horosign._state.generators import set_random_state
from horosign._state.optimizers import OnCpu, load_unconverted, states_in
from horosign._state.together import Call, blaming
from horosign._state.trees import fingerprint, map_leaves
from horosign._training.handle import Handle, Wrapper
from horosign.optim._parameters import HELD
from horosign.optim._spans import joined


def source_for(own: int, available: Sequence[int]) -> int:
    """Whose state a rank or a host takes: its own, or else one of those that are `available`."""
    return own if own in available else available[own % len(available)]


def is_resized(call: Call, where: object, *, same_shape: bool, own_part: bool) -> bool:
    """Whether the job has another shape than was saved, or any rank goes on from another's part."""
    shapes, parts = zip(*call.allgather((same_shape, own_part)), strict=True)
    if all(shapes) and not all(parts):
        _log.warn(
            f"not every host has its own part of '{where}', so the run goes on from the saved "
            "weights, but will not match an uninterrupted run bit for bit; to resume exactly, "
            "start the hosts in their old order"
        )
    return not (all(shapes) and all(parts))


def join_spans(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    of_host: Iterable[dict[str, Any]],
    ranks: int,
) -> None:
    """Fill up `state_dict` from those of all `ranks` of its host, unless they cut as this one does.

    The first step then drops what is not this rank's.
    """
    states = states_in(state_dict, optimizer)
    held = {p: state[HELD] for p, state in states if isinstance(state, dict) and HELD in state}
    if held and (handle := Handle.of(optimizer)) and (orders := handle.span_orders(ranks)):
        held = {p: own for p, own in held.items() if own[2:] != orders[p]}
    if not held:
        return
    every = [dict(states_in(own, optimizer)) for own in of_host]
    for parameter, state in states:
        whole = joined([own[parameter] for own in every], parameter.shape)
        state.clear()
        state.update(whole)


class SavedOptimizer(NamedTuple):
    """What a rank's part has for one `optimizer` of this job."""

    optimizer: torch.optim.Optimizer
    name: str  # For messages.
    state: dict[str, Any] | None  # None if a framework has loaded it already.
    on_cpu: OnCpu | None  # None if another class has saved the state, which is then converted.
    shared: Mapping[str, Any]  # What belongs to the whole job.
    same_voters: bool = True  # Whether the ranks that have saved it voted in today's groups.
    may_differ: bool = True  # Whether each of them may have had a state of its own.


def resume(
    call: Call, optimizers: Sequence[SavedOptimizer], random: Any, *, is_resized: bool
) -> None:
    """Load the optimizers, and the global random generators unless `random` is None.

    If the job `is_resized`, a tally's carry restarts, as it counts the votes of other ranks. The
    generators are then left alone, or a new rank would draw the numbers of the one that it copies.
    """
    wrapped = [s for s in optimizers if (handle := Handle.of(s.optimizer)) and handle.is_member]
    with call.together():
        for saved in optimizers:
            with blaming(f"its {saved.name} does not fit"):
                _load_state(saved)
        for saved in wrapped:
            with blaming(f"the state that all ranks share in its {saved.name} does not fit"):
                keeps_carry = saved.same_voters and not is_resized
                handle = Handle(cast(Wrapper, saved.optimizer))
                handle.load_shared_state(saved.shared, same_voters=keeps_carry)
        if random is not None and not is_resized:
            with blaming("its global random generators do not fit"):
                set_random_state(random)
    for saved in wrapped:
        if saved.may_differ:
            ensure_one_state(cast(Wrapper, saved.optimizer), call.failure)


def _load_state(saved: SavedOptimizer) -> None:
    if saved.state is None:
        return
    if saved.on_cpu is None:
        saved.optimizer.load_state_dict(saved.state)
    else:
        load_unconverted(saved.optimizer, saved.state, saved.on_cpu)


def ensure_one_state(optimizer: Wrapper, failure: str) -> None:
    """Ranks that have loaded states of their own, and now step on one gradient, take the first's.

    Otherwise each would make another update of the same mean, and the replicas would part.
    """
    handle, given = Handle(optimizer), optimizer.process_set
    if not handle.steps_on_one_gradient():
        return
    call = Call("the comparison of the loaded optimizer states", failure, given)
    among = subset(given, Subset.CROSS) if handle.is_sharded else given
    session, peers = resolve(among)
    state = optimizer.state_dict()["state"]
    own = map_leaves(state, lambda _, leaf: _torch.local(leaf) if torch.is_tensor(leaf) else leaf)
    differs = len(share(session, peers, call.label, fingerprint(own))) > 1
    if not any(said.content for said in call.share(differs)):
        return
    _log.say(
        f"the ranks have saved different states of {type(optimizer).__name__}, but it now needs "
        f"the same state on every rank, so all go on from that of rank {call.members.ranks[0]}",
        call.members,
    )
    send_optimizer_state(call, optimizer, peers.ranks[0], among, keeps_momentum=False)
