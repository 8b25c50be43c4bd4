"""`save_checkpoint` and `load_checkpoint`: from objects to a rank's part, and back."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch

from horosign import _torch
from horosign._state import one_state
from horosign._state.checkpoints import by_host, frozen, search, sharded, through_root
from horosign._state.checkpoints.call import VALUE, Call
from horosign._state.checkpoints.file import Part
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import join_spans, load_unconverted, on_cpu
from horosign._state.together import blaming
from horosign._state.trees import map_leaves
from horosign._state.undo import Undo, all_or_nothing, get_state, put_state, undo_for
from horosign._training.handle import Handle, Wrapper

Things = dict[str, Any]


def _things(model: object, optimizer: object, more: Things) -> Things:
    given = {"model": model, "optimizer": optimizer}
    things = {name: thing for name, thing in given.items() if thing is not None} | more
    return dict(sorted(things.items()))


def _kind(thing: object) -> str:
    if isinstance(thing, torch.nn.Module):
        return "a module"  # Its keys tell whether it fits, whatever its class is called by now.
    if isinstance(thing, torch.Generator) or (
        hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    ):
        return f"a {type(thing).__name__}"
    return VALUE


def _is_trainable_only(things: Things) -> bool:
    """It stays among the plain values, because scripts for release 0.1.0 may read it back."""
    return things.get("trainable_only") is True


def _optimizers(things: Things) -> dict[str, torch.optim.Optimizer]:
    return {name: t for name, t in things.items() if isinstance(t, torch.optim.Optimizer)}


def _handles(things: Things) -> dict[str, Handle]:
    """Of the wrapped optimizers in which this rank takes part."""
    handles = ((name, Handle.of(thing)) for name, thing in things.items())
    return {name: handle for name, handle in handles if handle and handle.is_member}


def _shapes(optimizer: torch.optim.Optimizer) -> list[list[list[int]]]:
    return [[list(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def _is_sharded(things: Things) -> bool:
    return any(map(_torch.holds_shards, things.values()))


def _voting_by_host(things: Things) -> list[str]:
    wrappers = ((name, t) for name, t in things.items() if isinstance(t, Wrapper))
    return [name for name, wrapper in wrappers if Handle(wrapper).votes_by_host]


def _call(verb: str, path: str | os.PathLike[str], things: Things) -> Call:
    ways = {"trainable_only": "True"} if _is_trainable_only(things) else {}
    ways |= {f"the voters of {name}": "hosts" for name in _voting_by_host(things)}
    ways |= {"the model": "sharded"} if _is_sharded(things) else {}
    return Call(verb, path, {name: _kind(thing) for name, thing in things.items()}, ways)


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
    call = _call("save", path, things)
    shared: dict[str, Any] = {
        name: {"shapes": _shapes(o), "on_cpu": on_cpu(o)} for name, o in _optimizers(things).items()
    }
    for name, handle in handles.items():
        shared[name] |= {
            "job": handle.shared_state(),
            "members": handle.voter_layout(),
        }
    with call.together():
        state = {name: t if _kind(t) == VALUE else get_state(t) for name, t in things.items()}
        own = {"state": state, "shared": shared, "random": random_state()}
        if _is_trainable_only(things):
            own["state"], own["frozen"] = frozen.leave_out(things, state)
    is_by_host = _voting_by_host(things) or _is_sharded(things) or by_host.is_folder(call)
    (by_host if is_by_host else through_root).save(call, own)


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


def _put_all(things: Things, own: Part, is_resized: bool) -> None:
    optimizers = _optimizers(things)
    for name, thing in things.items():
        # A rank that is new would otherwise draw the same numbers as the one that it copies.
        if name not in optimizers and not (is_resized and isinstance(thing, torch.Generator)):
            with blaming(f"its {name}= does not fit"):
                put_state(thing, own["state"][name])
    for name, known in optimizers.items():
        with blaming(f"its {name}= does not fit"):
            load_unconverted(known, own["state"][name], own["shared"][name].get("on_cpu", {}))
    for name, handle in _handles(things).items():
        with blaming(f"what the ranks share of its {name}= does not fit"):
            shared = own["shared"][name]
            same_voters = not is_resized and shared.get("members") == handle.voter_layout()
            handle.load_shared_state(shared.get("job", {}), same_voters=same_voters)
    if not is_resized:
        with blaming("its global random generators do not fit"):
            set_random_state(own["random"])


def _own_part(call: Call, things: Things) -> tuple[Part, bool]:
    """In tensors that fit this rank, and whether the job differs from the one that saved it."""
    if isinstance(found := search.find(call), int):
        own, is_resized = through_root.load(call, found, _voting_by_host(things))
        with call.together():
            return sharded.cut(things, own, None, _is_sharded(things)), is_resized
    loaded, hosts = by_host.load(call, found), call.hosts
    with call.together():
        own = loaded.read(hosts.place % loaded.ranks)
        own = map_leaves(own, lambda _, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf)
        for name, optimizer in _optimizers(things).items():
            _check_fit(name, optimizer, own["shared"][name]["shapes"])
            states = (loaded.read(place)["state"][name] for place in range(loaded.ranks))
            join_spans(optimizer, own["state"][name], states, loaded.ranks)
        return sharded.cut(things, own, loaded.part, _is_sharded(things)), loaded.is_resized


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
    call = _call("load", path, things)
    own, is_resized = _own_part(call, things)
    # First, to be undone last: putting an optimizer back is a load, which restarts its carry.
    undos: list[Undo] = [partial(h.load_shared_state, h.shared_state()) for h in handles.values()]
    with call.together():
        for name, known in _optimizers(things).items():
            _check_fit(name, known, own["shared"][name]["shapes"])
        undos.append(partial(set_random_state, random_state()))
        for name, thing in things.items():
            if left_out := own.get("frozen", {}).get(name, {}):
                own["state"][name].update(frozen.checked(name, thing, left_out))
            undos.append(undo_for(thing, untouched=left_out))
    with all_or_nothing(undos), call.together():
        _put_all(things, own, is_resized)
    for name in handles:
        if one_state.may_differ(things[name], own["shared"][name].get("job", {})):
            one_state.ensure(things[name])
    return {name: value for name, value in own["state"].items() if name not in things}
