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
_MENDED = ". Whenever a comparison finds this, all ranks take the weights of one"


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
    """Compares descriptions, by topic. If it `is_lenient`, options that differ only warn, once."""

    def __init__(self, is_lenient: bool) -> None:
        self._is_lenient = is_lenient
        self._warned: set[str] = set()
        self.descriptions: dict[str, Description] = {}
        self.digests: dict[str, str] = {}

    def describe(self, topic: str, description: Description | None) -> None:
        if description is None:
            self.digests.pop(topic, None)
        else:
            self.descriptions[topic], self.digests[topic] = description, digest(description)

    def review(
        self, session: Session, members: Members, digests: Sequence[Digests], can_mend: bool
    ) -> bool:
        """Every member calls it with the same digests, which are those of all members.

        If it is lenient and the caller `can_mend` replicas that differ, it says whether they do.
        """
        lenient = ("options", "weights")[: 1 + can_mend] if self._is_lenient else ()
        seen = {topic: {own.get(topic) for own in digests} for topic in REMEDIES}
        differing = [topic for topic, own in seen.items() if len(own) > 1 and None not in own]
        for topic in differing:
            if topic in lenient and topic in self._warned:
                continue
            text = explain(session, members, "a comparison of ranks", self.descriptions[topic])
            text, is_weights = f"{text}; {REMEDIES[topic]}", topic == "weights"
            if topic not in lenient:
                raise MismatchError(text + OWN_GRADIENTS * is_weights)
            self._warned.add(topic)
            _log.warn(text + _MENDED * is_weights, members)
        return "weights" in differing

    def forget(self) -> None:
        """Ranks that were away may not have warned, and all must make the same calls."""
        self._warned.clear()
