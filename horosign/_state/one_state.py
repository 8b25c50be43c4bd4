"""Ranks that saved optimizer states of their own, and now step on one gradient, need one state.

Otherwise each would make another update of the same mean, and the replicas would part.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from horosign import _log, _torch
from horosign._job.hosts import Hosts, Subset, subset
from horosign._job.process_sets import resolve
from horosign._job.reports import share
from horosign._state.broadcasts import broadcast_optimizer_state
from horosign._state.optimizers import load_unconverted, on_cpu
from horosign._state.sending import Parcel
from horosign._state.trees import fingerprint, map_leaves
from horosign._training.handle import Handle, Wrapper
from horosign.optim._base import SignOptimizerBase

_LABEL = "the comparison of the loaded optimizer states"


def may_differ(optimizer: Wrapper, job: Mapping[str, Any]) -> bool:
    """Whether a vote or a schedule may have saved the state, by what the `job` shared."""
    return isinstance(optimizer, SignOptimizerBase) or "warmup_steps_taken" in job


def _local(_: str, leaf: Any) -> Any:
    return _torch.local(leaf) if isinstance(leaf, torch.Tensor) else leaf


def ensure(optimizer: Wrapper) -> None:
    """After a load, on every member. It sends the first one's state only if theirs differ."""
    handle, given = Handle(optimizer), optimizer.process_set
    if not handle.steps_on_one_gradient():
        return
    session, members = resolve(given)
    among = subset(given, Subset.CROSS) if handle.is_sharded else given
    own = fingerprint(map_leaves(optimizer.state_dict()["state"], _local))
    differs = len(share(*resolve(among), _LABEL, own)) > 1
    if not any(said.content for said in share(session, members, _LABEL, differs)):
        return
    root, name = members.ranks[0], type(optimizer).__name__
    _log.say(
        f"the ranks have saved different states of {name}, which now steps on one gradient, so "
        f"all go on from that of rank {root}",
        members,
    )
    if handle.is_sharded:
        if Hosts.of(given).position:
            optimizer.state.clear()  # Or one of hs.optim would keep its momentum.
        broadcast_optimizer_state(optimizer, root)
        return
    parcel = Parcel()
    if session.rank == root:
        parcel.add(name, (optimizer.state_dict(), on_cpu(optimizer)))
    parcel.send(root, _LABEL, among)
    if session.rank != root:
        load_unconverted(optimizer, *parcel.open(name))
