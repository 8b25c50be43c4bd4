"""Noticing that all ranks compute the same gradients, so that all but one are wasted."""

from collections.abc import Sequence

import torch

from horosign import _log
from horosign._job.reports import digest
from horosign._training.common.voters import Voters
from horosign.optim._parameters import Entry, gradients_of

_LOOKS_AT_STEPS = (3, 103, 1003)
_PROOF_STEPS = 5  # In a row. A few batches may be the same by chance, or on purpose.
_TENSORS, _ELEMENTS = 16, 1 << 14


def describe_gradients(entries: Sequence[Entry]) -> str:
    """A digest that a GPU's rounding from run to run seldom changes, or "" if all are zeros."""
    gradients = [g for g in gradients_of(entries) if g is not None and g.numel()]
    numbers = []
    for gradient in gradients[:: 1 + len(gradients) // _TENSORS]:
        values = (gradient.coalesce().values() if gradient.is_sparse else gradient).detach()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        head = values.flatten()[:_ELEMENTS].float()
        places = torch.arange(len(head), dtype=head.dtype, device=head.device).cos()
        numbers += [values.norm().float(), (head * places).sum()]
    found = torch.stack([n.to(numbers[0].device) for n in numbers]).tolist() if numbers else []
    return digest([f"{n:.2e}" for n in found]) if any(0 < abs(n) < torch.inf for n in found) else ""


class SameData:
    def __init__(self) -> None:
        self._in_a_row = 0
        self.is_proven = False

    def is_due(self, steps: int) -> bool:
        return self._in_a_row < _PROOF_STEPS and (self._in_a_row > 0 or steps in _LOOKS_AT_STEPS)

    def review(self, digests: set[str | None], voters: Voters) -> None:
        """Of all members. A step in which none has looked says nothing."""
        if digests != {None} and self._in_a_row < _PROOF_STEPS:
            self._in_a_row = self._in_a_row + 1 if len(digests) == 1 and "" not in digests else 0
            if self._in_a_row == _PROOF_STEPS:
                self.prove(voters)

    def prove(self, voters: Voters) -> None:
        self.is_proven = True
        _log.warn(
            f"all {voters.count} {voters.who} compute the same gradients, so they seem to read "
            "the same data and only duplicate each other's work; give each its own share, for "
            "example with DistributedSampler(dataset, num_replicas=hs.size(), rank=hs.rank()), or "
            "its own seed",
            voters.audience,
        )
