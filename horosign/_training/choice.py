"""Which driver serves an optimizer, and which combinations with a schedule cannot be right."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from horosign._collectives.options import OP_NAMES, Average, MajorityVote
from horosign._kernels import Rule
from horosign._training.asynchronous import AsyncVoting, rules_for
from horosign._training.averaging import Averaging
from horosign._training.delayed_sgd import DelayedSGD
from horosign._training.delayed_voting import DelayedVoting
from horosign._training.driver import Driver, Options
from horosign._training.schedules.choices import Async, Delayed
from horosign._training.voting import Voting
from horosign.optim._base import SignOptimizerBase


def driver(
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    options: Options,
    schedule: object,
) -> Driver[Any]:
    votes = options.op == MajorityVote
    if schedule is None:
        return (Voting if votes else Averaging)(optimizer, names, options)
    pair = f"{type(optimizer).__name__} with op={OP_NAMES[options.op]}"
    if isinstance(schedule, Delayed):
        if votes and isinstance(optimizer, SignOptimizerBase):
            return DelayedVoting(optimizer, names, options, schedule)
        if options.op == Average and type(optimizer).step is torch.optim.SGD.step:
            return DelayedSGD(optimizer, names, options, schedule)
        raise ValueError(
            f"hs.Delayed cannot take back a step of {pair}; vote with an hs.optim optimizer, or "
            "average with torch.optim.SGD"
        )
    if not isinstance(schedule, Async):
        raise ValueError(f"schedule is {schedule!r}; pass hs.Delayed(), hs.Async() or None")
    if not (votes and isinstance(optimizer, SignOptimizerBase)):
        raise ValueError(
            f"hs.Async cannot serve {pair}; vote with hs.optim.Signum, Lion or SignSGD"
        )
    if optimizer._kernel is Rule.ADAMW:
        raise ValueError(
            "SignAdamW's carry repays each ballot in later steps, which goes wrong when hs.Async "
            "discards or leaves out ballots; use Signum or Lion, or hs.Delayed"
        )
    size = len(options.process_set.ranks or ())
    if (schedule.quorum or 0) > size:
        raise ValueError(f"quorum is {schedule.quorum}, but only {size} rank(s) vote; lower it")
    rules_for(schedule, size)
    return AsyncVoting(optimizer, names, options, schedule)
