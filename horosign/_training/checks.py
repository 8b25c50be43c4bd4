"""Noticing ranks that differ. Digests ride on a step's report; details follow only on a fault."""

import math
import numbers
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from horosign import _log
from horosign._collectives.checksums import checksums
from horosign._errors import MismatchError
from horosign._job.reports import Description, digest, explain
from horosign._job.session import Members, Session
from horosign._training.report import Digests
from horosign.optim._parameters import Entry, Groups

CHECKSUM_EVERY = 100  # Steps, starting with the first.

# These choose an implementation, or are not options at all.
_LOCAL_KEYS = frozenset(["params", "param_names", "foreach", "fused", "capturable"])

REMEDIES = {
    "model": "build the same model and optimizer on every rank",
    "options": "give every rank the same options and schedule, or call "
    "hs.broadcast_optimizer_state(optimizer, 0)",
    "weights": "the replicas differ, so call hs.broadcast_parameters(model.state_dict(), 0) before "
    "training, and change weights alike on every rank",
}
# For replicas that have parted where `.grad` does not hold the ranks' mean.
OWN_GRADIENTS = (
    ". A method that edits weights by their gradients, such as AdaLoRA's pruning, sees only its "
    "own rank's here, and needs op=hs.Average with no schedule"
)


def is_audited(step: int) -> bool:
    """Edits through `.data` leave no trace, so in a few steps gradients are looked at again."""
    return step <= 3 or step % 100 == 0


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        # Whatever is larger is data rather than an option, and would slow every step.
        return _plain(value.tolist() if math.prod(value.shape) <= 64 else list(value.shape))
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | bool):
        return value
    return float(value) if isinstance(value, numbers.Real) else type(value).__name__


def describe_options(groups: Groups) -> Description:
    return {
        f"{key} of parameter group {number}": _plain(group[key])
        for number, group in enumerate(groups)
        for key in sorted(group.keys() - _LOCAL_KEYS, key=str)
    }


def describe_weights(weights: Iterable[tuple[Entry, torch.Tensor]]) -> Description:
    named = {f"the checksum of '{entry.name}'": weight for entry, weight in weights}
    return dict(zip(named, checksums(named.values()), strict=True))


class Checks:
    """Compares descriptions, by topic. If it `is_lenient`, all but the model only warn, once."""

    def __init__(self, is_lenient: bool) -> None:
        self._lenient = ("options", "weights") if is_lenient else ()
        self._warned: set[str] = set()
        self.descriptions: dict[str, Description] = {}
        self.digests: dict[str, str] = {}

    def describe(self, topic: str, description: Description | None) -> None:
        if description is None:
            self.digests.pop(topic, None)
        else:
            self.descriptions[topic], self.digests[topic] = description, digest(description)

    def review(self, session: Session, members: Members, digests: Sequence[Digests]) -> None:
        """Every member calls it with the same digests, which are those of all members."""
        for topic, remedy in REMEDIES.items():
            seen = {own.get(topic) for own in digests}
            if len(seen) == 1 or None in seen or topic in self._warned:
                continue
            text = explain(session, members, "a comparison of ranks", self.descriptions[topic])
            if topic not in self._lenient:
                raise MismatchError(f"{text}; {remedy}{OWN_GRADIENTS * (topic == 'weights')}")
            self._warned.add(topic)
            _log.warn(f"{text}; {remedy}", members)

    def forget(self) -> None:
        """Ranks that were away may not have warned, and all must make the same calls."""
        self._warned.clear()
