"""Which reducer, schedule and shared weights serve an optimizer, or why none can."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from horosign import _log, _torch
from horosign._collectives.options import OP_NAMES, Average, MajorityVote
from horosign._job.hosts import Hosts
from horosign._job.process_sets import ProcessSet, global_process_set
from horosign._kernels import Rule
from horosign._swarm.swarm import Swarm
from horosign._training.common.replica import Options, Replica
from horosign._training.common.voters import HostVoters, Voters, Who, choose
from horosign._training.driver import Driver
from horosign._training.gradients.asynchronous import AsyncSchedule, limits_for
from horosign._training.gradients.delayed import DelayedSchedule
from horosign._training.gradients.host_mean import HostMean
from horosign._training.gradients.in_backward import InBackward
from horosign._training.gradients.in_step import InStep
from horosign._training.gradients.reducers.average import Averaging
from horosign._training.gradients.reducers.base import Reducer
from horosign._training.gradients.reducers.round_vote import RoundVote
from horosign._training.gradients.reducers.vote import Vote
from horosign._training.gradients.weights.sgd import SgdWeights
from horosign._training.gradients.weights.signs import SignWeights
from horosign._training.local.schedule import LocalSchedule
from horosign._training.schedules.base import Schedule
from horosign._training.schedules.choices import Async, Choice, Delayed, Local
from horosign._training.swarm import SwarmSchedule
from horosign.optim._base import SignOptimizerBase


def _refuse_what_cannot_be(
    optimizer: object, options: Options, choice: object, voters: Voters
) -> None:
    name = type(optimizer).__name__
    pair = f"{name} with op={OP_NAMES[options.op]}"
    votes = options.op == MajorityVote and isinstance(optimizer, SignOptimizerBase)
    carries = votes and getattr(optimizer, "_kernel", None) is Rule.ADAMW
    if isinstance(choice, Delayed):
        is_sgd = getattr(type(optimizer), "step", None) is torch.optim.SGD.step
        if not votes and not (options.op == Average and is_sgd):
            raise ValueError(
                "hs.Delayed takes a provisional step and undoes it later, and cannot take back a "
                f"step of {pair}; use an hs.optim optimizer with op=hs.MajorityVote, or "
                "torch.optim.SGD with op=hs.Average"
            )
    elif isinstance(choice, Async):
        if not votes:
            raise ValueError(
                f"hs.Async does not support {pair}; use hs.optim.Signum, Lion or SignSGD with "
                "op=hs.MajorityVote"
            )
        if carries:
            raise ValueError(
                f"{name} makes up for each ballot's rounding in later steps, which goes wrong when "
                "hs.Async discards or leaves out ballots; use Signum or Lion, or hs.Delayed"
            )
        if voters.is_by_host:
            raise ValueError(
                'hs.Async lets each rank go at its own pace, but under voters="hosts" the ranks of '
                'a host step together; use hs.Delayed or hs.Local, or pass voters="ranks"'
            )
        if (choice.quorum or 0) > (size := len(voters.given.ranks or ())):
            raise ValueError(f"quorum is {choice.quorum}, but only {size} rank(s) vote; lower it")
        limits_for(choice, size)
    elif isinstance(choice, Local):
        if not votes and options.op != Average:
            raise ValueError(
                f"hs.Local averages the ranks' updates, so it does not support {pair}; leave out op"
            )
    elif isinstance(choice, Swarm):
        is_one_job = voters.given is global_process_set
        if not is_one_job or (not votes and options.op != Average):
            raise ValueError(
                "under hs.Swarm, all ranks of this job must average their gradients; leave out op "
                "and process_set"
            )
        if voters.is_sharded and voters.count > 1:
            raise ValueError(
                "under hs.Swarm, a job with a sharded model must run on one host; start a separate "
                "job on each host"
            )
    elif choice is not None:
        raise ValueError(
            f"schedule is {choice!r}; pass hs.Local(steps), hs.Swarm(url), hs.Delayed(), "
            "hs.Async() or None"
        )
    if voters.is_sharded and options.op not in (Average, MajorityVote):
        raise ValueError(
            f"FSDP2 takes the mean of a host's gradients, which does not fit {pair}; leave out op"
        )
    if carries and options.abstain:
        raise ValueError(
            f"{name} does not support abstaining, since its error feedback already corrects the "
            "signs that it sends for zeros; leave out abstain=True"
        )


@functools.cache
def _suggest_hosts(sizes: tuple[int, ...]) -> None:
    """Once."""
    _log.say(
        f"{sum(sizes)} ranks on {len(sizes)} hosts each send their own update over the links "
        'between hosts. Pass voters="hosts" to DistributedOptimizer to send one update for each '
        f"host instead of up to {max(sizes)}; an hs.optim optimizer then also keeps only "
        f'1/{max(sizes)} of its state on each rank. Pass voters="ranks" to keep the current '
        "behaviour without this notice"
    )


def _schedule(replica: Replica, choice: Choice | None) -> tuple[Schedule, Reducer[Any]]:
    if isinstance(choice, Async):
        vote = RoundVote(replica)
        return AsyncSchedule(vote, SignWeights, choice), vote
    votes, is_local = replica.options.op == MajorityVote, isinstance(choice, Local)
    synchronous = (
        InStep(Vote(replica, shares_state=not is_local))
        if votes
        else InBackward(Averaging(replica))
    )
    schedule: Schedule = synchronous
    if isinstance(choice, Local):
        schedule = LocalSchedule(synchronous, choice)
    elif isinstance(choice, Delayed):
        schedule = DelayedSchedule(synchronous, SignWeights if votes else SgdWeights, choice)
    return schedule, synchronous.reducer


def _assemble_site(replica: Replica, swarm: Swarm) -> Driver:
    """Its ranks average their gradients first, unless FSDP2 does."""
    schedule, voters, mean = SwarmSchedule(replica, swarm._participant), replica.voters, None
    if len(voters.given.ranks or ()) > 1 and not voters.is_sharded:
        mean = HostMean(replica, voters.given, replica.options.overlap, mends=True)
    return Driver(schedule, None, mean)


def assemble(
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    options: Options,
    choice: Choice | Swarm | None,
    who: Who | None,
    process_set: ProcessSet,
) -> Driver:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    is_sharded = any(map(_torch.is_dtensor, parameters))
    if isinstance(choice, Swarm):  # The whole site is one voter, whatever `who` says.
        who = "hosts" if is_sharded else "ranks"
    voters = choose(who, process_set, is_sharded)
    _refuse_what_cannot_be(optimizer, options, choice, voters)
    if isinstance(choice, Swarm):
        return _assemble_site(Replica(optimizer, names, options, voters), choice)
    votes, overlap = options.op == MajorityVote, options.overlap
    is_shared = isinstance(voters, HostVoters) and max(voters.hosts.sizes) > 1
    # A ballot that has left during backward could not be recalled, were it to go stale. And a
    # host's own needs the host's mean, which is whole only when backward ends.
    if choice is not None or (votes and (is_shared or voters.is_sharded)):
        abstain = options.abstain or isinstance(choice, Async)
        options = dataclasses.replace(options, overlap=False, abstain=abstain)
    schedule, reducer = _schedule(Replica(optimizer, names, options, voters), choice)
    host_mean = None
    needs_mean = (votes or schedule.steps_alone) and not voters.is_sharded
    if isinstance(voters, HostVoters) and needs_mean and len(voters.hosts.own_ranks) > 1:
        host_mean = HostMean(schedule.replica, voters.host, overlap)
        voters.host_average = weakref.proxy(host_mean)
    if who is None and process_set.included() and not isinstance(choice, Async):
        sizes = Hosts.of(process_set).sizes
        if sum(size > 1 for size in sizes) > 1:
            _suggest_hosts(tuple(sizes))
    return Driver(schedule, reducer, host_mean)
