"""Saving and restoring every rank's state, through rank 0."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from horosign._collectives import objects, requests
from horosign._errors import MismatchError
from horosign._job import session as _session
from horosign._job.process_sets import global_process_set
from horosign._job.reports import difference
from horosign._job.session import CPU, Own
from horosign._state import checkpoint_file as _checkpoint_file
from horosign._state import frozen
from horosign._state.checkpoint_file import Part
from horosign._state.generators import random_state, set_random_state
from horosign._state.optimizers import load_unconverted, on_cpu
from horosign._state.together import blaming, together
from horosign._state.trees import leaves, map_leaves
from horosign._state.undo import Undo, all_or_nothing, get_state, put_state, undo_for
from horosign._training.schedules.base import Schedule
from horosign._training.wrapper import Wrapper

Things = dict[str, Any]

_VALUE = "a plain value"


class _Call:
    """One collective call, in which whatever fails on one rank is raised on all."""

    def __init__(self, verb: str, path: str | os.PathLike[str], things: Things) -> None:
        self.session, self.path = _session.current(), Path(path)
        self.rank, self.size = self.session.rank, self.session.everyone.size
        self._label = f"{verb}_checkpoint"
        # Only rank 0's path counts.
        self._failure = self.from_root(f"cannot {verb} the checkpoint '{self.path}'")
        self.kinds = {name: _kind(thing) for name, thing in things.items()}
        described = self.kinds | ({"trainable_only": "True"} if _is_trainable_only(things) else {})
        if text := difference(self.session, self.session.everyone, self._label, described):
            raise MismatchError(f"in {self._label}, {text}; pass the same keywords on every rank")

    def together(self) -> contextlib.AbstractContextManager[None]:
        return together(self._label, self._failure)

    def from_root(self, value: Any) -> Any:
        data = objects.broadcast_pickle(
            lambda: pickle.dumps(value), 0, Own(self._label), global_process_set
        )
        return pickle.loads(data)

    def hand_over(self, data: bytes, source: int, target: int) -> Any:
        """Returns the source's `data` on the target. No other rank receives any of it."""
        if source == target:
            return data
        splits = [0] * self.size
        tensor = torch.empty(0, dtype=torch.uint8, device=CPU)
        if self.rank == source:
            splits[target] = len(data)
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        pending = requests.alltoall(
            tensor, splits, Own(self._label), global_process_set, wake=False
        )
        return pending.wait()[0].tensor.numpy()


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
    return _VALUE


def _is_trainable_only(things: Things) -> bool:
    """It stays among the plain values, because scripts for release 0.1.0 may read it back."""
    return things.get("trainable_only") is True


def _optimizers(things: Things) -> dict[str, torch.optim.Optimizer]:
    return {name: t for name, t in things.items() if isinstance(t, torch.optim.Optimizer)}


def _schedules(things: Things) -> dict[str, Schedule[Any]]:
    wrappers = ((name, t) for name, t in things.items() if isinstance(t, Wrapper))
    return {name: w._driver.schedule for name, w in wrappers if w._driver.replica.is_member}


def _shapes(optimizer: torch.optim.Optimizer) -> list[list[list[int]]]:
    return [[list(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def _tensors(tree: Any) -> dict[str, torch.Tensor]:
    return {
        place: leaf
        for place, leaf in leaves(tree).items()
        if type(leaf) is torch.Tensor
        and leaf.layout is torch.strided
        and not (leaf.is_quantized or leaf.is_meta)
    }


def _digest(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor.detach())
    digest.update(flat.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _dump(state: Any) -> bytes:
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def _restore(data: Any) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


@contextlib.contextmanager
def _storable(name: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{name}= holds something that torch.load(weights_only=True) would refuse; keep to "
            "tensors, Python's numbers, strings and None, in lists, tuples and dicts"
        ) from error


def _pack(part: Part, same_as_root: set[str]) -> bytes:
    """Each keyword goes on its own, so that one which cannot be stored can be named."""
    part = map_leaves(part, lambda place, leaf: None if place in same_as_root else leaf)
    states = {}
    for name, state in part.pop("state").items():
        with _storable(name):
            states[name] = _dump(state)
    return pickle.dumps((states, _dump(part), same_as_root))


def _unpack(data: Any, roots: Mapping[str, torch.Tensor]) -> Part:
    states, rest, same_as_root = pickle.loads(data)
    for name in states:
        with _storable(name):
            states[name] = _restore(states[name])
    part: Part = map_leaves(
        {"state": states, **_restore(rest)},
        lambda place, leaf: roots[place] if place in same_as_root else leaf,
    )
    return part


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

    With `trainable_only=True`, the modules' frozen parameters are left out, and `load_checkpoint`
    checks by their checksums that the modules hold them already. Buffers are saved all the same.
    """
    things = _things(model, optimizer, more)
    schedules = _schedules(things)
    for schedule in schedules.values():
        schedule.flush()  # Before any barrier: under Async, a rank may be waiting for a round.
    call = _Call("save", path, things)
    shared: dict[str, Any] = {
        name: {"shapes": _shapes(o), "on_cpu": on_cpu(o)} for name, o in _optimizers(things).items()
    }
    for name, schedule in schedules.items():
        shared[name] |= {
            "job": schedule.shared_state(),
            "members": schedule.replica.options.process_set.ranks,
        }
    with call.together():
        state = {name: t if _kind(t) == _VALUE else get_state(t) for name, t in things.items()}
        own = {"state": state, "shared": shared, "random": random_state()}
        if _is_trainable_only(things):
            own["state"], own["frozen"] = frozen.leave_out(things, state)
        tensors = _tensors(own) if call.size > 1 else {}
        digests = {place: _digest(tensor) for place, tensor in tensors.items()}
    # Only a tensor in the same place stands in for another: torch's optimizers adopt what they
    # load, so equal tensors of one rank must not come back as one.
    same = {place for place, _ in digests.items() & call.from_root(digests).items()}
    with call.together():
        data = _pack(own, same if call.rank else set())
    received = [call.hand_over(data, rank, 0) for rank in range(call.size)]
    del data
    with call.together():
        if call.rank == 0:
            parts = [_unpack(received.pop(0), {})]
            roots = _tensors(parts[0])
            while received:
                parts.append(_unpack(received.pop(0), roots))
            _checkpoint_file.write(call.path, call.kinds, parts)


def _choose(kinds: Mapping[str, str], saved: Mapping[str, str]) -> list[str]:
    """The names to send: those asked for, and all plain values."""
    for name, kind in kinds.items():
        if kind == _VALUE:
            raise ValueError(f"{name}= has no load_state_dict(); plain values are returned instead")
        if name not in saved:
            raise ValueError(f"it has no {name}=, only {sorted(saved)}; use the same keywords")
        if saved[name] != kind:
            raise ValueError(f"its {name}= is {saved[name]}, not {kind}; build what was saved")
    return [name for name, kind in saved.items() if name in kinds or kind == _VALUE]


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
    for name, schedule in _schedules(things).items():
        with blaming(f"what the ranks share of its {name}= does not fit"):
            shared = own["shared"][name]
            job = shared.get("job", {})
            if is_resized or shared.get("members") != schedule.replica.options.process_set.ranks:
                job.pop("carries", None)  # They count votes among the ranks that saved them.
            schedule.load_shared_state(job)
    if not is_resized:
        with blaming("its global random generators do not fit"):
            set_random_state(own["random"])


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Restore the given objects in place from rank 0's file, and return its plain values.

    >>> epoch = hs.load_checkpoint("run.pt", model, optimizer, scheduler=scheduler)["epoch"]

    Every rank calls it, with all or some of the objects that were saved. If M ranks saved the
    file, rank r gets the state of rank r % M; in a job of another size the random generators are
    left alone and SignAdamW's shared carry restarts. Every rank raises `FileNotFoundError` if there
    is no file, and `ValueError` if it is damaged, foreign, does not fit, or was saved with
    `trainable_only=True` beside other frozen weights; nothing changes then.
    """
    things = _things(model, optimizer, more)
    schedules = _schedules(things)
    for schedule in schedules.values():
        schedule.flush(compares=False)  # Or a late verdict would move the loaded weights.
    call = _Call("load", path, things)
    parts: list[Part] = []
    with call.together():
        if call.rank == 0:
            saved, parts = _checkpoint_file.read(call.path)
            names = _choose(call.kinds, saved)
    is_resized = call.from_root(len(parts)) != call.size
    for rank in range(call.size):
        data = b""
        with call.together():
            if call.rank == 0:
                part = parts[rank % len(parts)]
                data = _dump({**part, "state": {name: part["state"][name] for name in names}})
        data = call.hand_over(data, 0, rank)
        if rank == call.rank:
            received = data
    del data, parts
    # First, to be undone last: putting an optimizer back is a load, which restarts its carry.
    undos: list[Undo] = [partial(s.load_shared_state, s.shared_state()) for s in schedules.values()]
    with call.together():
        own = _restore(received)
        del received
        for name, known in _optimizers(things).items():
            _check_fit(name, known, own["shared"][name]["shapes"])
        undos.append(partial(set_random_state, random_state()))
        for name, thing in things.items():
            if left_out := own.get("frozen", {}).get(name, {}):
                own["state"][name].update(frozen.checked(name, thing, left_out))
            undos.append(undo_for(thing, untouched=left_out))
    with all_or_nothing(undos), call.together():
        _put_all(things, own, is_resized)
    return {name: value for name, value in own["state"].items() if name not in things}
