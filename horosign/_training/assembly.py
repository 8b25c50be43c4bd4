"""Which reducer, schedule and shared weights serve an optimizer, or why none can."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from horosign._collectives.options import OP_NAMES, Average, MajorityVote
from horosign._kernels import Rule
from horosign._training.reducers.average import Averaging
from horosign._training.reducers.round_vote import RoundVote
from horosign._training.reducers.vote import Vote
from horosign._training.replica import Options, Replica
from horosign._training.schedules.asynchronous import AsyncSchedule, rules_for
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Async, Choice, Delayed, Local
from horosign._training.schedules.delayed import DelayedSchedule
from horosign._training.schedules.in_backward import InBackward
from horosign._training.schedules.in_step import InStep
from horosign._training.schedules.local import LocalSchedule
from horosign._training.weights.sgd import SgdWeights
from horosign._training.weights.signs import SignWeights
from horosign.optim._base import SignOptimizerBase


def _refuse_what_cannot_be(optimizer: object, options: Options, choice: object) -> None:
    name = type(optimizer).__name__
    pair = f"{name} with op={OP_NAMES[options.op]}"
    votes = options.op == MajorityVote and isinstance(optimizer, SignOptimizerBase)
    carries = votes and getattr(optimizer, "_kernel", None) is Rule.ADAMW
    if isinstance(choice, Delayed):
        is_sgd = getattr(type(optimizer), "step", None) is torch.optim.SGD.step
        if not votes and not (options.op == Average and is_sgd):
            raise ValueError(
                f"hs.Delayed cannot take back a step of {pair}; vote with an hs.optim optimizer, "
                "or average with torch.optim.SGD"
            )
    elif isinstance(choice, Async):
        if not votes:
            raise ValueError(
                f"hs.Async cannot serve {pair}; vote with hs.optim.Signum, Lion or SignSGD"
            )
        if carries:
            raise ValueError(
                f"{name}'s carry repays each ballot in later steps, which goes wrong when "
                "hs.Async discards or leaves out ballots; use Signum or Lion, or hs.Delayed"
            )
        if (choice.quorum or 0) > (size := len(options.process_set.ranks or ())):
            raise ValueError(f"quorum is {choice.quorum}, but only {size} rank(s) vote; lower it")
        rules_for(choice, size)
    elif isinstance(choice, Local):
        if not votes and options.op != Average:
            raise ValueError(
                f"hs.Local takes the mean of steps, which {pair} does not; leave out op"
            )
    elif choice is not None:
        raise ValueError(
            f"schedule is {choice!r}; pass hs.Local(steps), hs.Delayed(), hs.Async() or None"
        )
    if carries and options.abstain:
        raise ValueError(
            f"{name}'s carry already repays the votes of zeros, so it takes no abstain=True"
        )


def assemble(
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    options: Options,
    choice: Choice | None,
) -> Schedule[Any]:
    _refuse_what_cannot_be(optimizer, options, choice)
    if choice is not None:
        # A ballot that has left during backward could not be recalled, were it to go stale.
        abstain = options.abstain or isinstance(choice, Async)
        options = dataclasses.replace(options, overlap=False, abstain=abstain)
    replica = Replica(optimizer, names, options)
    if isinstance(choice, Async):
        return AsyncSchedule(RoundVote(replica), SignWeights, choice)
    votes = options.op == MajorityVote
    synchronous = InStep(Vote(replica)) if votes else InBackward(Averaging(replica))
    if isinstance(choice, Local):
        return LocalSchedule(synchronous, choice)
    if isinstance(choice, Delayed):
        return DelayedSchedule(synchronous, SignWeights if votes else SgdWeights, choice)
    return synchronous
