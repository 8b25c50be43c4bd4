"""What a step would take on a measured link under each recipe, and which of them to use."""

from __future__ import annotations

import math
from dataclasses import dataclass

from horosign._collectives.options import MAX_RANKS_TO_GATHER_DISTANCES

# Rounds of `Local`, each with the outer rate and momentum that suit Muon there.
_OUTER = {4: "", 8: "", 16: ", 0.8, 0.6", 44: ", 1.1, 0.4"}
_GOOD_ENOUGH = 1.15  # Times a step alone. Sending less costs about as much in further steps.
# DDP's first bucket leaves about halfway through a step, and so does a vote's first ballot.
_BEFORE_SENDING = 0.5
DDP = "DDP with fp16"


@dataclass(frozen=True)
class Job:
    parameters: float
    step_seconds: float  # Of one rank alone.
    bytes_a_second: float  # Of payload, each way, on one voter's link.
    round_trip: float
    voters: int
    ranks: int
    vote_seconds: float = 0  # What a vote's passes over memory take beyond AdamW's.

    def wire(self, bits: float) -> float:
        return bits * self.parameters / 8 / self.bytes_a_second


@dataclass(frozen=True)
class Recipe:
    name: str
    seconds: float
    # The arguments of DistributedOptimizer.
    from_scratch: str = "hs.optim.SignMuon(model, lr)"
    to_fine_tune: str = "hs.optim.SignAdamW(model.parameters(), lr)"


def _synchronous(job: Job, bits: float, trips: float, work: float = 0) -> float:
    compute = job.step_seconds + work
    return max(compute, _BEFORE_SENDING * compute + job.wire(bits)) + trips * job.round_trip


def _local(job: Job, steps: int) -> Recipe:
    n = job.voters
    gathered, sharded = job.wire(1.25 * (n - 1)) / steps, job.wire(2.5 * (n - 1) / n) / steps
    is_sharded = n > MAX_RANKS_TO_GATHER_DISTANCES or (n > 2 and steps == max(_OUTER))
    wire = sharded if is_sharded else gathered
    # A part waits for the sequencer's answer, and then makes one hop, or two if it is sharded.
    journey = wire + (1.5 + 0.5 * is_sharded) * job.round_trip
    delay = min(math.ceil(journey / max(job.step_seconds, wire)), steps)
    rest = f", delay={delay}" * (delay > 1) + ")" + ', exchange="sharded"' * is_sharded
    return Recipe(
        f"Local({steps})",
        max(job.step_seconds, wire, journey / delay),
        f"hs.optim.Muon(model, lr), schedule=hs.Local({steps}{_OUTER[steps]}{rest}",
        f"torch.optim.AdamW(model.parameters(), lr), schedule=hs.Local({steps}{rest}",
    )


def recipes(job: Job) -> list[Recipe]:
    """From the one that sends the most."""
    n, ring = job.voters, 2 * (job.ranks - 1) / job.ranks
    vote = _synchronous(job, 2 * (n - 1) / n, 1 + 0.5 * (n > 2), job.vote_seconds)
    return [
        Recipe(DDP, _synchronous(job, 16 * ring, n - 1)),
        Recipe("a vote", vote),
        *(_local(job, steps) for steps in _OUTER),
    ]


def advice(job: Job) -> list[str]:
    found = recipes(job)
    limit = _GOOD_ENOUGH * max(job.step_seconds, min(recipe.seconds for recipe in found))
    chosen = next(recipe for recipe in found if recipe.seconds <= limit)
    if chosen.name == DDP:
        return ["Plain averaging is enough: keep your optimizer, under DDP with fp16 gradients."]
    voters = ', voters="hosts"' * (job.voters < job.ranks)
    lines = [
        "To train from scratch:",
        f"  optimizer = hs.DistributedOptimizer({chosen.from_scratch}{voters})",
        "To fine-tune:",
        f"  optimizer = hs.DistributedOptimizer({chosen.to_fine_tune}{voters})",
    ]
    if chosen.seconds > _GOOD_ENOUGH * job.step_seconds:
        lines.append("The link still holds that back, so put more samples into a step.")
    return lines
