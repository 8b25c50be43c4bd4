"""Giving all members one rank's weights, where theirs differ."""

from collections.abc import Mapping

import torch

from horosign import _torch
from horosign._collectives import requests
from horosign._job import session
from horosign._job.reports import share
from horosign._training import checks
from horosign._training.replica import Replica
from horosign._training.report import absent
from horosign.optim._base import OptimizerBase
from horosign.optim._parameters import Entry


def equalize(
    replica: Replica,
    subject: str,
    weights: list[tuple[Entry, torch.Tensor]],
    roots: Mapping[Entry, int],
) -> list[tuple[Entry, torch.Tensor]]:
    """Broadcast from their `roots` the `weights` that differ between ranks. Returns those."""
    label, own = f"the {subject} of optimizer {replica.number}", checks.describe_weights(weights)
    reports = share(replica.session, replica.members, label, list(own.values()))
    sums = zip(*(report.content for report in reports), strict=False)
    differ = [pair for pair, seen in zip(weights, sums, strict=False) if len(set(seen)) > 1]
    name = session.Label(label)
    for entry, weight in differ:
        requests.broadcast([weight], roots[entry], name, replica.process_set, in_place=True).wait()
    return differ


def take_weights_of(root: int, replica: Replica, subject: str) -> None:
    """With the masters of 16-bit weights. Every member calls it."""
    entries, state = replica.entries, replica.optimizer.state
    roots = dict.fromkeys(entries, root)
    changed = equalize(replica, subject, [(e, e.weight.detach()) for e in entries], roots)
    _torch.mark_changed([entry.parameter for entry, _ in changed])
    if isinstance(replica.optimizer, OptimizerBase):
        halves = (e for e in entries if e.dtype.itemsize == 2 and e.parameter.requires_grad)
        equalize(replica, subject, [(e, e.master_in(state[e.parameter])) for e in halves], roots)
    replica.voters.weights_changed()


def mend(replica: Replica) -> None:
    """Of an optimizer that averages, whose replicas can part by the rounding of unlike hardware.

    The first of the ranks with the most steps counts, as one that has joined early has missed some.
    """
    label = f"the mending of optimizer {replica.number}"
    reports = share(replica.session, replica.members, label, replica.meter.counts["steps"])
    if absent(reports, replica.members.ranks) is not None:
        return  # A broadcast needs all. The first step after the join compares them again.
    take_weights_of(max(reports, key=lambda report: report.content).ranks[0], replica, "mending")
