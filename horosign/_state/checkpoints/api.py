"""`save_checkpoint` and `load_checkpoint`: from objects to a rank's part, and back."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch

from horosign._state.checkpoints import (
    by_host,
    folder,
    frozen,
    resuming,
    search,
    sharded,
    through_root,
)
from horosign._state.checkpoints.call import VALUE, CheckpointCall
from horosign._state.checkpoints.parts import Part
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import on_cpu
from horosign._state.together import blaming
from horosign._state.undo import Undo, all_or_nothing, get_state, put_state, undo_for
from horosign._training.handle import Handle
from horosign.optim._base import SignOptimizerBase


def _things(model: object, optimizer: object, more: dict[str, Any]) -> dict[str, Any]:
    given = {"model": model, "optimizer": optimizer}
    things = {name: thing for name, thing in given.items() if thing is not None} | more
    return dict(sorted(things.items()))


def _handles(things: dict[str, Any]) -> dict[str, Handle]:
    """Of the wrapped optimizers in which this rank takes part."""
    handles = ((name, Handle.of(thing)) for name, thing in things.items())
    return {name: handle for name, handle in handles if handle and handle.is_member}


def _shapes(optimizer: torch.optim.Optimizer) -> list[list[list[int]]]:
    return [[list(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **more: Any,
) -> None:
    """Write every rank's state to one file on rank 0's disk. Every rank calls it, between steps.

    >>> hs.save_checkpoint("run.pt", model, optimizer, scheduler=scheduler, epoch=epoch)

    A keyword may be a module, an optimizer, a `torch.Generator`, anything else with `state_dict()`
    and `load_state_dict()`, or a plain value. The global random generators are saved too. The file
    is replaced whole or not at all. Every rank raises `OSError` if it cannot be written, and
    `ValueError` for a value that `torch.load(weights_only=True)` would refuse.

    With an optimizer whose voters are hosts, or a sharded model, `path` is a folder instead, in
    which each host writes its own part on its own disk.

    With `trainable_only=True`, the modules' frozen parameters are left out, and `load_checkpoint`
    checks by their checksums that the modules hold them already. Buffers are saved all the same.
    """
    things = _things(model, optimizer, more)
    handles = _handles(things)
    for name in handles:
        things[name].flush()  # Before any barrier: under Async, a rank may be waiting for a round.
    call = CheckpointCall("save", path, things)
    shared: dict[str, Any] = {
        name: {"shapes": _shapes(o), "on_cpu": on_cpu(o)} for name, o in call.optimizers.items()
    }
    for name, handle in handles.items():
        shared[name] |= {"job": handle.shared_state(), "members": handle.voter_layout()}
    with call.together():
        state = {n: t if call.kinds[n] == VALUE else get_state(t) for n, t in things.items()}
        own = {"state": state, "shared": shared, "random": random_state()}
        if call.is_trainable_only:
            own["state"], own["frozen"] = frozen.leave_out(things, state)
        is_folder = call.rank == 0 and folder.is_checkpoint(call.path)  # No file can replace it.
    if call.by_host or call.is_sharded or call.broadcast(is_folder):
        by_host.save(call, own)
    else:
        through_root.save(call, own)


def _check_fit(name: str, optimizer: torch.optim.Optimizer, saved: list[list[list[int]]]) -> None:
    """torch checks no shapes, and would fail only in the next step."""
    shapes, remedy = _shapes(optimizer), "build the model and optimizer that were saved"
    theirs, ours = ([len(group) for group in groups] for groups in (saved, shapes))
    if theirs != ours:
        raise ValueError(f"its {name}= has groups of {theirs} parameters, not {ours}; {remedy}")
    for number, group in enumerate(shapes):
        for place, (old, new) in enumerate(zip(saved[number], group, strict=True)):
            if old != new:
                raise ValueError(
                    f"parameter {place} in group {number} of its {name}= has the shape {old}, not "
                    f"{new}; {remedy}"
                )


def _own_part(call: CheckpointCall) -> tuple[Part, bool]:
    """In tensors that fit this rank, and whether the job differs from the one that saved it."""
    found = search.find(call)
    loaded = through_root.load(call, found) if isinstance(found, int) else by_host.load(call, found)
    own = loaded.own
    with call.together():
        for name, optimizer in call.optimizers.items():
            _check_fit(name, optimizer, own["shared"][name]["shapes"])
            if states := [part["state"][name] for part in loaded.of_host]:
                resuming.join_spans(optimizer, own["state"][name], states, len(states))
        return sharded.cut(call.things, own, loaded.folder, call.is_sharded), loaded.is_resized


def _saved(name: str, optimizer: torch.optim.Optimizer, own: Part) -> resuming.SavedOptimizer:
    shared, handle = own["shared"][name], Handle.of(optimizer)
    job = shared.get("job", {})
    voters = handle.voter_layout() if handle and handle.is_member else None
    return resuming.SavedOptimizer(
        optimizer,
        f"{name}=",
        own["state"][name],
        shared.get("on_cpu", {}),
        job,
        same_voters=shared.get("members") == voters,
        # Only under a vote or a schedule do the ranks' states part.
        may_differ=isinstance(optimizer, SignOptimizerBase) or "warmup_steps_taken" in job,
    )


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Restore the given objects in place from a checkpoint, and return its plain values.

    >>> epoch = hs.load_checkpoint("run.pt", model, optimizer, scheduler=scheduler)["epoch"]

    It takes the newest whole one that any rank has at `path`, and runs no code of the file's.

    Every rank calls it, with all or some of the objects that were saved. If M ranks saved the
    file, rank r gets the state of rank r % M; in a job of another size the random generators are
    left alone and SignAdamW's shared carry restarts. Every rank raises `FileNotFoundError` if none
    has a file, and `ValueError` if it is damaged, foreign, does not fit, or was saved with
    `trainable_only=True` beside other frozen weights; nothing changes then.

    A folder that hosts have written loads on any number of ranks and hosts, sharded or not. After a
    kill while saving, it gives the last state that all hosts had written.
    """
    things = _things(model, optimizer, more)
    handles = _handles(things)
    for handle in handles.values():
        handle.flush()  # Or a late verdict would move the loaded weights.
    call = CheckpointCall("load", path, things)
    own, is_resized = _own_part(call)
    # First, to be undone last: putting an optimizer back is a load, which restarts its carry.
    undos: list[Undo] = [partial(h.load_shared_state, h.shared_state()) for h in handles.values()]
    with call.together():
        optimizers = [_saved(name, optimizer, own) for name, optimizer in call.optimizers.items()]
        undos.append(partial(set_random_state, random_state()))
        for name, thing in things.items():
            if left_out := own.get("frozen", {}).get(name, {}):
                own["state"][name].update(frozen.checked(name, thing, left_out))
            undos.append(undo_for(thing, untouched=left_out))
    with all_or_nothing(undos):
        with call.together():
            for name, thing in things.items():
                is_left_alone = is_resized and isinstance(thing, torch.Generator)
                if name not in call.optimizers and not is_left_alone:
                    with blaming(f"its {name}= does not fit"):
                        put_state(thing, own["state"][name])
        resuming.resume(call, optimizers, own["random"], is_resized=is_resized)
    return {name: value for name, value in own["state"].items() if name not in things}
