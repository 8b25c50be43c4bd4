"""Noticing ranks that differ. Digests ride on a step's meeting; details follow only on a fault."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch

from horosign import _log
from horosign._errors import MismatchError
from horosign._job.reports import Description, Note, digest, explain
from horosign._job.session import Members, Session
from horosign.optim._parameters import Entry, Groups

CHECKSUM_EVERY = 100  # Steps, starting with the first.

# These choose an implementation, or are not options at all.
_LOCAL_KEYS = frozenset(["params", "param_names", "foreach", "fused", "capturable"])
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

REMEDIES = {
    "model": "build the same model and optimizer on every rank",
    "options": "give every rank the same options and schedule, or call "
    "hs.broadcast_optimizer_state(optimizer, 0)",
    "weights": "the replicas differ, so call hs.broadcast_parameters(model.state_dict(), 0) before "
    "training, and change weights alike on every rank",
}


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | bool):
        return value
    return float(value) if hasattr(value, "__float__") else type(value).__name__


def describe_options(groups: Groups) -> Description:
    return {
        f"{key} of parameter group {number}": _plain(group[key])
        for number, group in enumerate(groups)
        for key in sorted(group.keys() - _LOCAL_KEYS, key=str)
    }


def describe_weights(entries: Sequence[Entry]) -> Description:
    """Sums of the weights' bits, which wrap around and so do not depend on the order of adding."""
    description = {}
    for entry in entries:
        if (bits := _BITS.get(entry.dtype.itemsize)) is not None:
            total = entry.parameter.detach().view(bits).sum(dtype=bits)
            description[f"the checksum of '{entry.name}'"] = int(total)
    return description


class Checks:
    """Compares descriptions, by topic. A difference in a `lenient` topic warns once."""

    def __init__(self, lenient: Sequence[str] = ()) -> None:
        self._lenient = lenient
        self._warned: set[str] = set()
        self.descriptions: dict[str, Description] = {}
        self.digests: dict[str, str] = {}

    def describe(self, topic: str, description: Description | None) -> None:
        if description is None:
            self.digests.pop(topic, None)
        else:
            self.descriptions[topic], self.digests[topic] = description, digest(description)

    def review(self, session: Session, members: Members, notes: Sequence[Note]) -> None:
        """Every member calls it with the same notes, each of which has a rank's "digests"."""
        for topic, remedy in REMEDIES.items():
            seen = {note.content["digests"].get(topic) for note in notes}
            if len(seen) == 1 or None in seen or topic in self._warned:
                continue
            text = explain(session, members, "a comparison of ranks", self.descriptions[topic])
            if topic not in self._lenient:
                raise MismatchError(f"{text}; {remedy}")
            self._warned.add(topic)
            _log.warn(f"{text}; {remedy}", members)

    def forget(self) -> None:
        """Ranks that were away may not have warned, and all must go to the same meetings."""
        self._warned.clear()


def warn_of_ddp(entries: Sequence[Entry], members: Members) -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    # DDP leaves no mark on a parameter, so the wrapper itself has to be found.
    ours = {id(entry.parameter) for entry in entries}
    for thing in gc.get_objects():
        is_ddp = issubclass(type(thing), torch.nn.parallel.DistributedDataParallel)
        if is_ddp and not ours.isdisjoint(map(id, thing.parameters())):
            _log.warn(
                "this model is also wrapped in DistributedDataParallel (as Hugging Face's Trainer "
                "does), which sends every gradient in full, so horosign saves no bytes; train the "
                "bare model in a loop of your own",
                members,
            )
            return
