"""Giving every rank the root's weights and optimizer state."""

from __future__ import annotations

from typing import Any

import torch

from horosign import _torch
from horosign._collectives.checksums import checksums
from horosign._errors import MismatchError
from horosign._job.hosts import Hosts, Subset, subset
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.reports import difference, digest, share
from horosign._job.session import Members
from horosign._state.entries import Entries, Parameters
from horosign._state.optimizers import OnCpu, load_unconverted, on_cpu, parameters_of, states_in
from horosign._state.sending import Parcel, send_tensors
from horosign._state.together import blaming, together
from horosign._state.trees import map_leaves
from horosign._state.undo import all_or_nothing, undo_for
from horosign._training.handle import flush_local_steps, flush_verdicts
from horosign.optim._base import SignOptimizerBase
from horosign.optim._parameters import HELD


def _describe_root(root_rank: int, members: Members) -> dict[str, object]:
    if root_rank not in members.ranks:
        raise ValueError(f"root_rank is {root_rank!r}; pass a rank from 0 to {members.size - 1}")
    return {"root_rank": int(root_rank)}


def _counterparts(root_rank: int) -> tuple[int, ProcessSet]:
    """For shards: the rank that has the root's of this one, and all that hold it."""
    root = Hosts.of(global_process_set).counterpart(root_rank)
    return root, subset(global_process_set, Subset.CROSS)


def _differing(tensors: list[torch.Tensor], label: str, among: ProcessSet) -> list[torch.Tensor]:
    """Those that are not the same on all ranks already, as pretrained weights would be."""
    session, members = resolve(among)
    sums = checksums(tensors) if members.size > 1 else []
    if len(share(session, members, label, digest(sums))) == 1:
        return []
    said = zip(*(report.content for report in share(session, members, label, sums)), strict=True)
    return [tensor for tensor, own in zip(tensors, said, strict=True) if len(set(own)) > 1]


def broadcast_parameters(params: Parameters, root_rank: int) -> None:
    """Overwrite every rank's tensors with those of `root_rank`.

    >>> hs.broadcast_parameters(model.state_dict(), root_rank=0)

    `params` is any `state_dict()` or other dict, matched by key, or an iterable of tensors or of
    (name, tensor) pairs. What a `state_dict()` holds only as a copy, such as extra state, is loaded
    into the module that it came from. If the ranks' names, shapes or dtypes differ, all raise
    `MismatchError`, and if an entry cannot take the root's value, `ValueError`. Nothing changes
    then. Only tensors whose checksums differ between ranks are sent. Of a model that is sharded
    over `hs.host_mesh`, each rank gets the shard of its counterpart on the root's host.
    """
    session, members = resolve(global_process_set)
    label, failure = "broadcast_parameters", "broadcast_parameters is refused"
    description = _describe_root(root_rank, members)
    entries = Entries(params)
    flush_local_steps()  # First, since ranks that still take local steps need this one.
    with together(label, failure):
        description |= entries.describe()
    if text := difference(session, members, label, description):
        raise MismatchError(f"in {label}, {text}; build the same model on every rank")
    flush_verdicts()
    _send_whole(entries, root_rank, label, failure)
    if entries.shards:
        root, among = _counterparts(root_rank)
        shards = list(map(_torch.local, entries.shards.values()))
        send_tensors(_differing(shards, label, among), root, label, among)
        _torch.drop_gathered_weights()


def _send_whole(entries: Entries, root_rank: int, label: str, failure: str) -> None:
    session, members = resolve(global_process_set)
    with together(label, failure):
        indirect = entries.indirect()
    reports = share(session, members, label, indirect)
    indirect = sorted({key for said in reports for key in said.content})
    direct = _differing(entries.direct(but=indirect), label, global_process_set)
    differing: list[str] = []
    if indirect:
        with together(label, failure):
            own = entries.fingerprints(indirect)
        reports = share(session, members, label, own)
        differing = [key for key in indirect if len({said.content[key] for said in reports}) > 1]
    if not differing:
        send_tensors(direct, root_rank, label)
        return
    # Only from here on can a rank refuse a value, so only here is there a copy to go back to.
    roots = next(said.content for said in reports if root_rank in said.ranks)
    parcel, is_root = Parcel(), session.rank == root_rank
    with together(label, failure):
        undos = [] if is_root else entries.undos()
        for key in differing if is_root else ():
            with blaming(f"{key} cannot be sent"):
                parcel.add(key, entries.values[key])
    parcel.send(root_rank, label)
    with all_or_nothing(undos):
        send_tensors(direct, root_rank, label)
        with together(label, failure):
            stale = (key for key in differing if own[key] != roots[key])
            entries.deliver({key: parcel.open(key) for key in stale}, roots)
    entries.refresh_copies()


def _unsharded(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], list[list[str]]]:
    """Its state with plain tensors, and for each parameter those of them that are shards."""
    state_dict, keys = optimizer.state_dict(), []
    for _, state in states_in(state_dict, optimizer):
        keys.append([key for key, value in state.items() if _torch.is_dtensor(value)])
    if any(keys):
        state_dict = map_leaves(state_dict, lambda _, leaf: _torch.local(leaf))
    return state_dict, keys


def _load(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    sharded: list[list[str]],
    known: OnCpu,
) -> None:
    if isinstance(optimizer, SignOptimizerBase):
        for parameter, roots in states_in(state_dict, optimizer):
            own = optimizer.state.get(parameter, {})
            if HELD in roots and "step" not in own:
                raise ValueError(
                    'under voters="hosts" the root has only its share of that, and this rank has '
                    "none; use hs.load_checkpoint, or broadcast before the first step"
                )
            if HELD in roots or own.get("step") == roots.get("step"):
                for key in (HELD, *optimizer.state_names) if HELD in {**own, **roots} else ():
                    roots.pop(key, None)
                roots.update({k: v for k, v in own.items() if k not in ("master", "step")})
    for (parameter, roots), keys in zip(states_in(state_dict, optimizer), sharded, strict=False):
        roots.update({key: _torch.sharded_like(parameter, roots[key]) for key in keys})
    load_unconverted(optimizer, state_dict, known)


def _give_zero_gradients(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {id(m.weight) for m in modules if isinstance(m, embeddings) and m.sparse}
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            is_sparse = isinstance(optimizer, torch.optim.SparseAdam) or id(parameter) in sparse
            parameter.grad = zeros.to_sparse(1) if is_sparse else zeros


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Give every rank's optimizer, wrapped or not, the state and options of `root_rank`'s.

    With an `hs.optim` optimizer, a rank that is already at the root's step keeps its own momentum.
    If the root has no state, trainable parameters without a gradient are given zeros: sparse ones
    under `SparseAdam`, or for a sparse embedding of `model`. If a rank cannot load the root's
    state, all raise `ValueError` and nothing changes.
    """
    session, members = resolve(global_process_set)
    description = _describe_root(root_rank, members)
    flush_local_steps()  # First, since ranks that still take local steps need this one.
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            description[f"parameter {place} of group {number}"] = str(list(parameter.shape))
    if text := difference(session, members, "broadcast_optimizer_state", description):
        raise MismatchError(
            f"in broadcast_optimizer_state, {text}; build the same optimizer on every rank"
        )
    flush_verdicts()
    label, failure = "broadcast_optimizer_state", "broadcast_optimizer_state is refused"
    among = global_process_set
    if shards := [p for p in parameters_of(optimizer) if _torch.is_dtensor(p)]:
        with together(label, failure):
            Hosts.of(among).require_own_mesh("a parameter", shards[0])
        root_rank, among = _counterparts(root_rank)
    parcel, is_root, key = Parcel(), session.rank == root_rank, "the optimizer's state"
    with together(label, failure):
        undos = [] if is_root else [undo_for(optimizer)]
        if is_root:
            with blaming(f"{key} cannot be sent"):
                parcel.add(key, (*_unsharded(optimizer), on_cpu(optimizer)))
    parcel.send(root_rank, label, among)
    with all_or_nothing(undos), together(label, failure):
        if not is_root:
            with blaming(f"rank {root_rank}'s state does not fit its {type(optimizer).__name__}"):
                _load(optimizer, *parcel.open(key))
    if not any(optimizer.state.values()):
        _give_zero_gradients(optimizer, model)
