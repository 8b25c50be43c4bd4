"""The public forms of the majority vote."""

from __future__ import annotations

import torch

from horosign._collectives import handles, requests
from horosign._collectives.options import Exchange
from horosign._job.process_sets import ProcessSet, global_process_set


def majority_vote(
    tensor: torch.Tensor,
    name: str | None = None,
    *,
    exchange: Exchange = "auto",
    abstain: bool = True,
    step: int = 0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return -1, 0 or +1 for each element: the sign that most ranks' tensors have there.

    >>> verdict = hs.majority_vote(gradient, name="fc.weight")

    A tie gives 0. With `abstain`, zeros cast no vote and a ballot has two bits an element. Without,
    it has one, and zeros vote by a pattern of rank and `step` under which they cancel.

    All members must agree on shape, dtype and options, or they raise `MismatchError`. A NaN or an
    infinity on one of them raises `NonFiniteError` on all.
    """
    pending = requests.vote([tensor], name, process_set, exchange, abstain, step, wake=False)
    verdict: torch.Tensor = pending.wait()[0]
    return verdict


def majority_vote_(
    tensor: torch.Tensor,
    name: str | None = None,
    *,
    exchange: Exchange = "auto",
    abstain: bool = True,
    step: int = 0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`majority_vote` in place. After an error the tensor is as it was."""
    requests.vote(
        [tensor], name, process_set, exchange, abstain, step, in_place=True, wake=False
    ).wait()
    return tensor


def majority_vote_async(
    tensor: torch.Tensor,
    name: str | None = None,
    *,
    exchange: Exchange = "auto",
    abstain: bool = True,
    step: int = 0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `majority_vote` and return a handle. Leave the input alone until it has ended."""
    pending = requests.vote([tensor], name, process_set, exchange, abstain, step)
    return handles.issue(pending, handles.only)


def majority_vote_async_(
    tensor: torch.Tensor,
    name: str | None = None,
    *,
    exchange: Exchange = "auto",
    abstain: bool = True,
    step: int = 0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """`majority_vote_async` in place."""
    pending = requests.vote([tensor], name, process_set, exchange, abstain, step, in_place=True)
    return handles.issue(pending, handles.only)
