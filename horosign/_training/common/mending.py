"""Giving all members one rank's weights, where theirs differ."""

from collections.abc import Mapping

import torch

from horosign import _torch
from horosign._collectives import requests
from horosign._training.common import checks
from horosign._training.common.peers import Peers
from horosign._training.common.replica import Replica
from horosign._training.common.report import absent
from horosign.optim._base import OptimizerBase
from horosign.optim._parameters import Entry

Weights = list[tuple[Entry, torch.Tensor]]


def equalize(peers: Peers, subject: str, weights: Weights, roots: Mapping[Entry, int]) -> Weights:
    """Broadcast from their `roots` the `weights` that differ between ranks. Returns those."""
    reports = peers.share(subject, list(checks.describe_weights(weights).values()))
    sums = zip(*(report.content for report in reports), strict=False)
    differ = [pair for pair, seen in zip(weights, sums, strict=False) if len(set(seen)) > 1]
    label = peers.label(subject)
    for entry, weight in differ:
        requests.broadcast([weight], roots[entry], label, peers.process_set, in_place=True).wait()
    _torch.mark_changed([entry.parameter for entry, _ in differ])
    return differ


def take_weights_of(root: int, replica: Replica) -> None:
    """With the masters of 16-bit weights. Every member calls it."""
    entries, state = replica.entries, replica.optimizer.state
    roots, subject = dict.fromkeys(entries, root), "repair of the weights"
    equalize(replica.peers, subject, [(e, e.weight.detach()) for e in entries], roots)
    if isinstance(replica.optimizer, OptimizerBase):
        halves = (e for e in entries if e.dtype.itemsize == 2 and e.parameter.requires_grad)
        masters = [(entry, entry.master_in(state[entry.parameter])) for entry in halves]
        equalize(replica.peers, subject, masters, roots)
    replica.voters.weights_changed()


def mend(replica: Replica) -> None:
    """Of an optimizer that averages, whose replicas can part by the rounding of unlike hardware.

    The first of the ranks with the most steps counts, as one that has joined early has missed some.
    """
    reports = replica.peers.share("count of steps", replica.meter.counts["steps"])
    if absent(reports, replica.peers.members.ranks) is not None:
        return  # A broadcast needs all. The first step after the join compares them again.
    take_weights_of(max(reports, key=lambda report: report.content).ranks[0], replica)
