"""Giving every rank the root's weights and optimizer state."""

from __future__ import annotations

from typing import Any

import torch

from horosign import _torch
from horosign._collectives.checksums import checksums
from horosign._job.hosts import Hosts, Subset, subset
from horosign._job.process_sets import ProcessSet, global_process_set, resolve
from horosign._job.reports import digest, share
from horosign._job.session import Members
from horosign._state.entries import Entries, Parameters
from horosign._state.optimizers import OnCpu, load_unconverted, on_cpu, parameters_of, states_in
from horosign._state.sending import send_objects, send_tensors
from horosign._state.together import Call, blaming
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
    call = Call("broadcast_parameters", "broadcast_parameters is refused")
    description = _describe_root(root_rank, call.members)
    entries = Entries(params)
    flush_local_steps()  # First, since ranks that still take local steps need this one.
    with call.together():
        description |= entries.describe()
    call.require_same(description, "build the same model on every rank")
    flush_verdicts()
    _send_whole(call, entries, root_rank)
    if entries.shards:
        root, among = _counterparts(root_rank)
        shards = list(map(_torch.local, entries.shards.values()))
        send_tensors(_differing(shards, call.label, among), root, call.label, among)
        _torch.drop_gathered_weights()


def _send_whole(call: Call, entries: Entries, root_rank: int) -> None:
    with call.together():
        indirect = entries.indirect()
    indirect = sorted({key for said in call.share(indirect) for key in said.content})
    direct = _differing(entries.direct(but=indirect), call.label, global_process_set)
    differing: list[str] = []
    if indirect:
        with call.together():
            own = entries.fingerprints(indirect)
        reports = call.share(own)
        differing = [key for key in indirect if len({said.content[key] for said in reports}) > 1]
    if not differing:
        send_tensors(direct, root_rank, call.label)
        return
    # Only from here on can a rank refuse a value, so only here is there a copy to go back to.
    roots = next(said.content for said in reports if root_rank in said.ranks)
    is_root = call.rank == root_rank
    with call.together():
        undos = [] if is_root else entries.undos()
    values = {key: entries.values[key] for key in differing} if is_root else {}
    unpack = send_objects(call, values, root_rank)
    with all_or_nothing(undos):
        send_tensors(direct, root_rank, call.label)
        with call.together():
            entries.deliver(
                {key: unpack(key) for key in differing if own[key] != roots[key]}, roots
            )
    entries.refresh_copies()


def _unsharded(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], list[list[str]]]:
    """Its state with plain tensors, and for each parameter those of them that are shards."""
    state_dict, keys = optimizer.state_dict(), []
    for _, state in states_in(state_dict, optimizer):
        keys.append([key for key, value in state.items() if _torch.is_dtensor(value)])
    if any(keys):
        state_dict = map_leaves(state_dict, lambda _, leaf: _torch.local(leaf))
    return state_dict, keys


def _keep_own_momentum(optimizer: SignOptimizerBase, state_dict: dict[str, Any]) -> None:
    """Put it into the root's `state_dict`, if this rank is at the root's step or has a share."""
    for parameter, roots in states_in(state_dict, optimizer):
        own = optimizer.state.get(parameter, {})
        if HELD in roots and "step" not in own:
            raise ValueError(
                'under voters="hosts" the root rank holds only a shard of the optimizer state, and '
                "this rank has no state yet; use hs.load_checkpoint, or broadcast before the first "
                "step"
            )
        if HELD in roots or own.get("step") == roots.get("step"):
            if HELD in roots or HELD in own:
                for key in (HELD, *optimizer.state_names):
                    roots.pop(key, None)
            roots.update({k: v for k, v in own.items() if k not in ("master", "step")})


def _load(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    sharded: list[list[str]],
    known: OnCpu,
) -> None:
    if isinstance(optimizer, SignOptimizerBase):
        _keep_own_momentum(optimizer, state_dict)
    for (parameter, roots), keys in zip(states_in(state_dict, optimizer), sharded, strict=False):
        roots.update({key: _torch.sharded_like(parameter, roots[key]) for key in keys})
    load_unconverted(optimizer, state_dict, known)


def send_optimizer_state(
    call: Call,
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    among: ProcessSet,
    *,
    keeps_momentum: bool = True,
) -> None:
    """Every rank of the `call` takes part, each `among` those that hold the same shards."""
    is_root, key = call.rank == root_rank, "the optimizer's state"
    with call.together():
        undos = [] if is_root else [undo_for(optimizer)]
        own = {key: (*_unsharded(optimizer), on_cpu(optimizer))} if is_root else {}
    unpack = send_objects(call, own, root_rank, among)
    with all_or_nothing(undos), call.together():
        if not is_root:
            if not keeps_momentum:  # Which an optimizer of hs.optim otherwise would.
                optimizer.state.clear()
            with blaming(f"rank {root_rank}'s state does not fit its {type(optimizer).__name__}"):
                _load(optimizer, *unpack(key))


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
    call = Call("broadcast_optimizer_state", "broadcast_optimizer_state is refused")
    description = _describe_root(root_rank, call.members)
    flush_local_steps()  # First, since ranks that still take local steps need this one.
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            description[f"parameter {place} of group {number}"] = str(list(parameter.shape))
    call.require_same(description, "build the same optimizer on every rank")
    flush_verdicts()
    among = global_process_set
    if shards := [p for p in parameters_of(optimizer) if _torch.is_dtensor(p)]:
        with call.together():
            Hosts.of(among).require_own_mesh("a parameter", shards[0])
        root_rank, among = _counterparts(root_rank)
    send_optimizer_state(call, optimizer, root_rank, among)
    if not any(optimizer.state.values()):
        _give_zero_gradients(optimizer, model)
