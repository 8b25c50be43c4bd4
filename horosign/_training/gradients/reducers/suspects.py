"""A second opinion on ranks that often vote against the verdict.

A healthy rank does that too, if its data is noisier or its momentum has another history. So a rank
is named only if its gradients themselves have nothing in common with those of the others.
"""

from collections.abc import Iterable, Sequence

import torch

from horosign._collectives import requests
from horosign._training.common.peers import Peers
from horosign.optim._parameters import Entry

_SAMPLE_ELEMENTS = 512
_STRIDE = 7919  # A prime, so that steps visit all parameters, and neighbours not in a row.
_LITTLE = 0.05  # Of the correlation among the others. Noise has about none, and an inverter less.


def sample_of(entries: Sequence[Entry], step: int) -> torch.Tensor:
    """A copy of evenly spread elements of one gradient, filled up with zeros."""
    trained = [entry for entry in entries if entry.parameter.requires_grad] or entries
    if not trained:
        return torch.zeros(_SAMPLE_ELEMENTS, dtype=torch.float32)
    entry = trained[step * _STRIDE % len(trained)]
    sample = torch.zeros(_SAMPLE_ELEMENTS, dtype=torch.float32, device=entry.device)
    if (gradient := entry.gradient) is not None:
        size, stride = min(_SAMPLE_ELEMENTS, entry.numel), max(entry.numel // _SAMPLE_ELEMENTS, 1)
        dense = entry.conformed(gradient, gradient.dtype, "the gradient").detach()
        sample[:size] = dense.as_strided([size], [stride], dense.storage_offset() + step % stride)
    return sample


def unrelated(peers: Peers, samples: Iterable[torch.Tensor], suspects: Sequence[int]) -> list[int]:
    """Those positions among `suspects`. Every member calls it, and only this sends samples."""
    own = torch.cat([sample.cpu().sign().nan_to_num().to(torch.int8) for sample in samples])
    label = peers.label("samples of gradients")
    gathered = requests.allgather([own[None]], label, peers.process_set).wait()
    signs = gathered[0].tensor.double()
    is_trusted = torch.ones_like(signs[:, :1])
    is_trusted[list(suspects)] = 0
    # Each rank against all trusted ranks but itself, where neither has a zero.
    votes, counts = (x * is_trusted for x in (signs, signs.abs()))
    alike = (signs * (votes.sum(0) - votes)).sum(1)
    pairs = (signs.abs() * (counts.sum(0) - counts)).sum(1)
    trusted = is_trusted[:, 0] > 0
    usual = float(alike[trusted].sum() / pairs[trusted].sum())
    found = []
    for place in suspects:
        elements = int((signs[place] * counts.sum(0)).count_nonzero())
        chance = 3 / max(elements, 1) ** 0.5  # Three standard deviations.
        limit = min(_LITTLE * usual + chance, usual - 2 * chance)
        if elements and float(alike[place] / pairs[place]) < limit:
            found.append(place)
    return found
