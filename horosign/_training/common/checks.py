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
from horosign._training.common.peers import Peers
from horosign._training.common.report import Digests
from horosign.optim._parameters import Entry, Groups

CHECKSUM_EVERY = 100  # Steps, starting with the first.

# These choose an implementation, or are not options at all.
_LOCAL_KEYS = frozenset(["params", "param_names", "foreach", "fused", "capturable"])

REMEDIES = {
    "model": "build the same model and optimizer on every rank",
    "options": "give every rank the same options and schedule, or call "
    "hs.broadcast_optimizer_state(optimizer, 0)",
    "weights": "the replicas differ, so call hs.broadcast_parameters(model.state_dict(), 0) before "
    "training, and make any edit to the weights on every rank",
}
# For replicas that have parted where `.grad` does not hold the ranks' mean.
OWN_GRADIENTS = (
    ". A method that edits weights by their gradients, such as AdaLoRA's pruning, sees only its "
    "own rank's gradients here, so it needs op=hs.Average with no schedule"
)
_MENDED = ". Whenever this is detected, all ranks copy the weights of one rank"


def mismatch(topic: str, difference: str, when: str = "") -> MismatchError:
    cause = f"{when}{OWN_GRADIENTS}" if topic == "weights" else ""
    return MismatchError(f"{difference}; {REMEDIES[topic]}{cause}")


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

    def review(self, peers: Peers, digests: Sequence[Digests], can_mend: bool) -> bool:
        """Every member calls it with the same digests, which are those of all members.

        If it is lenient and the caller `can_mend` replicas that differ, it says whether they do.
        """
        tolerated = {"options", "weights"} if can_mend else {"options"}
        seen = {topic: {own.get(topic) for own in digests} for topic in REMEDIES}
        differing = [topic for topic, own in seen.items() if len(own) > 1 and None not in own]
        for topic in differing:
            is_fatal = not (self._is_lenient and topic in tolerated)
            if not is_fatal and topic in self._warned:
                continue
            label = peers.label("comparison between the ranks").text
            text = explain(peers.session, peers.members, label, self.descriptions[topic])
            if is_fatal:
                raise mismatch(topic, text)
            self._warned.add(topic)
            outcome = _MENDED if topic == "weights" else ""
            _log.warn(f"{text}; {REMEDIES[topic]}{outcome}", peers.members)
        return "weights" in differing

    def clear(self) -> None:
        """Ranks that were away may not have warned, and all must make the same calls."""
        self._warned.clear()
