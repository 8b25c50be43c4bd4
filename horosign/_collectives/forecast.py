"""What a step would take on a measured link under each recipe, and which of them to use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from horosign._collectives.options import MAX_RANKS_TO_GATHER_DISTANCES

_GOOD_ENOUGH = 1.15  # Times a step alone. Sending less costs about as much in further steps.
# DDP's first bucket leaves about halfway through a step, and so does a vote's first ballot.
_BEFORE_SENDING = 0.5
_UNEQUAL_SPEEDS = 1.8  # Other load has made equal machines differ by 1.6.
DDP = "DDP with fp16"
_MUON, _ADAMW = "hs.optim.Muon(model, lr)", "torch.optim.AdamW(model.parameters(), lr)"

# The held-out loss over that of the same optimizer with whole gradients, after as many steps, in
# percent and by the number of ranks. The figures are those of `make quality`, `make finetune` and
# benchmarks/race_runs.jsonl. A recipe that has none is never recommended.
Costs = Mapping[int, float]
_VOTE_FROM_SCRATCH: Costs = {2: 0.6, 4: 0.5, 8: 0.5, 16: 1.3}
_VOTE_TO_FINE_TUNE: Costs = {2: -1.2}


class _Round(NamedTuple):
    outer: str  # The rate and momentum that suit Muon.
    from_scratch: Costs
    to_fine_tune: Costs
    delay: int = 1  # The longest that was measured from scratch. Fine-tunes had 1.


_ROUNDS = {
    4: _Round("", {2: 1.2}, {}, delay=3),
    8: _Round("", {2: 1.7}, {2: 1.2}, delay=2),
    16: _Round(", 0.8, 0.6", {2: 1.7, 4: 3.6, 8: 7.8, 16: 12.2}, {}),
    44: _Round(", 1.1, 0.4", {2: 2.8, 4: 8.2}, {}),
}


@dataclass(frozen=True)
class Job:
    parameters: float
    step_seconds: float  # Of one rank alone.
    bytes_a_second: float  # Of payload, each way, on one voter's link.
    round_trip: float
    voters: int
    ranks: int
    vote_seconds: float = 0  # What a vote's passes over memory take beyond AdamW's.
    speed_ratio: float = 1  # Of the fastest rank to the slowest, at the same work.
    default_delay: int = 1  # Of `Local`. No shorter one is recommended.

    def wire(self, bits: float) -> float:
        return bits * self.parameters / 8 / self.bytes_a_second


class Use(NamedTuple):
    """A recipe as it serves one purpose."""

    optimizer: str
    keywords: tuple[str, ...]  # Of DistributedOptimizer, and of Trainer.
    costs: Costs
    has_longer_delay: bool = False  # Than that of the runs which gave the costs.


@dataclass(frozen=True)
class Recipe:
    name: str
    seconds: float
    uses: Mapping[str, Use] = field(default_factory=dict)  # By purpose.


FROM_SCRATCH, FINE_TUNE = "train from scratch", "fine-tune"
_STUDIES = {FROM_SCRATCH: ("a small transformer", "Muon"), FINE_TUNE: ("distilgpt2", "AdamW")}


def _synchronous(job: Job, bits: float, trips: float, work: float = 0) -> float:
    compute = job.step_seconds + work
    return max(compute, _BEFORE_SENDING * compute + job.wire(bits)) + trips * job.round_trip


def _local(job: Job, steps: int) -> Recipe:
    n, own = job.voters, _ROUNDS[steps]
    gathered, sharded = job.wire(1.25 * (n - 1)) / steps, job.wire(2.5 * (n - 1) / n) / steps
    is_sharded = n > MAX_RANKS_TO_GATHER_DISTANCES or (n > 2 and steps == max(_ROUNDS))
    wire = sharded if is_sharded else gathered
    # A part waits for the sequencer's answer, and then makes one hop, or two if it is sharded.
    journey = wire + (1.5 + 0.5 * is_sharded) * job.round_trip
    delay = min(max(math.ceil(journey / max(job.step_seconds, wire)), job.default_delay), steps)
    rest = f", delay={delay}" * (delay != job.default_delay) + ")"
    exchange = ('exchange="sharded"',) * is_sharded
    muon, adamw = (f"schedule=hs.Local({steps}{outer}{rest}" for outer in (own.outer, ""))
    uses = {
        FROM_SCRATCH: Use(_MUON, (muon, *exchange), own.from_scratch, delay > own.delay),
        FINE_TUNE: Use(_ADAMW, (adamw, *exchange), own.to_fine_tune, delay > 1),
    }
    seconds = max(job.step_seconds, wire, journey / delay)
    return Recipe(f"Local({steps})", seconds, {key: use for key, use in uses.items() if use.costs})


def recipes(job: Job) -> list[Recipe]:
    """From the one that sends the most."""
    n, ring = job.voters, 2 * (job.ranks - 1) / job.ranks
    vote = _synchronous(job, 2 * (n - 1) / n, 1 + 0.5 * (n > 2), job.vote_seconds)
    votes = {
        FROM_SCRATCH: Use("hs.optim.SignMuon(model, lr)", (), _VOTE_FROM_SCRATCH),
        FINE_TUNE: Use("hs.optim.SignAdamW(model.parameters(), lr)", (), _VOTE_TO_FINE_TUNE),
    }
    return [
        Recipe(DDP, _synchronous(job, 16 * ring, n - 1)),
        Recipe("a vote", vote, votes),
        *(_local(job, steps) for steps in _ROUNDS),
    ]


def lines_to_paste(job: Job, use: Use) -> tuple[str, str]:
    """For a loop of one's own, and for Trainer, which makes the optimizer itself."""
    keywords = [*use.keywords, *['voters="hosts"'] * (job.voters < job.ranks)]
    wrapped = [use.optimizer, "model.named_parameters()", *keywords]
    given = ["model", "args", "train_dataset=dataset", *keywords]
    given += ["muon=True"] * ("Muon" in use.optimizer)
    return (
        f"optimizer = hs.DistributedOptimizer({', '.join(wrapped)})",
        f"trainer = Trainer({', '.join(given)})",
    )


def _chosen(job: Job, found: list[Recipe]) -> Recipe:
    limit = _GOOD_ENOUGH * max(job.step_seconds, min(recipe.seconds for recipe in found))
    return next(recipe for recipe in found if recipe.seconds <= limit)


def _cost(job: Job, purpose: str, use: Use) -> str:
    costs = use.costs
    ranks = min((n for n in costs if n >= job.voters), default=max(costs))
    model, optimizer = _STUDIES[purpose]
    distance = f"{abs(costs[ranks]):g}% {'above' if costs[ranks] > 0 else 'below'}"
    text = (
        f"With {model} on {ranks} ranks, this ended at a held-out loss {distance} that of "
        f"{optimizer} with full gradients, after the same number of steps."
    )
    if ranks < job.voters:
        text += f" It has not been measured on {job.voters}, where it may cost more."
    if use.has_longer_delay:
        text += " That run had a shorter delay than your link needs, and this one may cost more."
    return text


def _advice_to(job: Job, purpose: str) -> list[str]:
    recipe = _chosen(job, [own for own in recipes(job) if purpose in own.uses])
    use, slowdown = recipe.uses[purpose], recipe.seconds / job.step_seconds
    loop, trainer = lines_to_paste(job, use)
    lines = [f"To {purpose}, use {recipe.name}. In your own loop, write:", f"  {loop}"]
    lines += ["With Hugging Face's Trainer, write:", "  from horosign.transformers import Trainer"]
    lines += [f"  {trainer}", _cost(job, purpose, use)]
    if slowdown > _GOOD_ENOUGH:
        lines.append(
            f"A step will still take {slowdown:,.1f} times as long as on one rank, and no recipe "
            "that sends less has been measured. To hide the link, put about "
            f"{math.ceil(slowdown / _GOOD_ENOUGH):,} times as many samples into a step."
        )
    return lines


def _advice_on_swarm(job: Job) -> str:
    how = 'To use it, pass schedule=hs.Swarm("s3://bucket/run") and start each machine on its own.'
    if job.speed_ratio >= _UNEQUAL_SPEEDS:
        return (
            f"The fastest rank computes {job.speed_ratio:.1f} times as fast as the slowest, and "
            "must wait for it. Unless other load has caused that difference, hs.Swarm "
            f"is the better choice, since each machine then trains at its own speed. {how}"
        )
    return (
        "The ranks of a job wait for the slowest. hs.Swarm is the better choice if your machines "
        f"differ in speed, come and go, or cannot always reach each other. {how}"
    )


def advice(job: Job) -> list[str]:
    if _chosen(job, recipes(job)).name == DDP:
        lines = ["Plain averaging is enough: keep your optimizer, under DDP with fp16 gradients."]
    else:
        lines = [*_advice_to(job, FROM_SCRATCH), "", *_advice_to(job, FINE_TUNE)]
    return [*lines, "", _advice_on_swarm(job)]
