"""The models and optimizers that one object of a framework trains."""

from __future__ import annotations

import contextlib
import inspect
import signal
from collections.abc import Iterator
from typing import Any

import torch

from horosign import _log
from horosign._collectives.options import MajorityVote
from horosign._frameworks.sync_points import SyncPoints, persistent_buffers
from horosign._job import queries
from horosign._job.process_sets import global_process_set
from horosign._state.broadcasts import broadcast_parameters
from horosign._state.optimizers import parameters_of
from horosign._swarm.participant import Participant
from horosign._swarm.signals import listener
from horosign._swarm.swarm import Swarm
from horosign._training.handle import DistributedOptimizer, Handle, Wrapper
from horosign.optim._base import SignOptimizerBase

_OPTIONS = tuple(inspect.signature(DistributedOptimizer).parameters)[2:]


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove `DistributedOptimizer`'s from the `keywords` of a framework's constructor."""
    return {name: keywords.pop(name) for name in _OPTIONS if name in keywords}


class Learner:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.clips = False  # Whether the framework will, which no early ballot survives.
        # The sync points share these two lists, which are therefore never replaced.
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[Wrapper] = []
        self.sync = SyncPoints(self.models, self.optimizers)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of a framework's object. The optimizers are tied to this job."""
        return Learner, (self.options,)

    def clear(self) -> None:
        """A signal that has not been acted on still counts."""
        self.models.clear()
        self.optimizers.clear()
        signals = self.sync.preemption.own
        self.sync = SyncPoints(self.models, self.optimizers)
        self.sync.preemption.own = signals

    def note_signal(self, number: int) -> None:
        """Safe in a signal's handler."""
        self.sync.preemption.own.add(int(number))
        if self.sync.swarms and number == signal.SIGTERM:
            listener.left_to_framework = number

    def add(self, model: torch.nn.Module) -> None:
        if model not in self.models:
            self.models.append(model)

    def broadcast(self, model: torch.nn.Module) -> None:
        if queries.size() > 1:
            broadcast_parameters(dict(model.named_parameters()) | persistent_buffers(model), 0)

    def _names(self, optimizer: torch.optim.Optimizer) -> list[tuple[str, Any]] | None:
        """Those of the one model that has all its parameters, if there is one."""
        wanted = set(map(id, parameters_of(optimizer)))
        owners = (model for model in self.models if wanted <= set(map(id, model.parameters())))
        return next((list(model.named_parameters()) for model in owners), None)

    def wrap(self, optimizer: torch.optim.Optimizer) -> Wrapper:
        if not isinstance(optimizer, Wrapper):
            signs = isinstance(optimizer, SignOptimizerBase)
            op, name = self.options.get("op"), type(optimizer).__name__
            votes = signs if op is None else op == MajorityVote
            # Clipping spoils an early ballot, but not the mean that a host takes before its own.
            is_shared = self.options.get("voters") == "hosts" and queries.local_size() > 1
            is_shared |= self.swarm is not None
            options = {"overlap": is_shared or not (votes and self.clips), **self.options}
            optimizer = DistributedOptimizer(optimizer, self._names(optimizer), **options)
            has_options = any(value is not None for value in self.options.values())
            Handle(optimizer).adopt(steps_alone=queries.size() == 1 and not has_options)
            if not signs and op is None and not options.get("schedule") and queries.size() > 1:
                _log.say(
                    f"{name} will send as much as under DDP; to send less, use hs.optim.SignAdamW "
                    "or pass schedule=hs.Local(16)"
                )
        elif self.options and not Handle(optimizer).is_adopted:
            raise ValueError(
                f"the optimizer is a DistributedOptimizer already, so {', '.join(self.options)} "
                "cannot apply; pass the plain optimizer, or give all options to the wrapper"
            )
        if optimizer.process_set is not global_process_set:
            raise ValueError(
                "process_set is not supported here, since the framework splits the data among all "
                "ranks; leave out process_set"
            )
        Handle(optimizer).adopt()
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        return optimizer

    @property
    def has_schedule(self) -> bool:
        return bool(self.sync.schedules)

    @property
    def swarm(self) -> Participant | None:
        """It may not have joined its run yet."""
        chosen = self.options.get("schedule")
        if isinstance(chosen, Swarm):
            return chosen._participant
        return next(iter(self.sync.swarms), None)

    @property
    def is_dense(self) -> bool:
        """Whether each step sends whole gradients, beside which a gathered number costs nothing."""
        averages = (own.op != MajorityVote or Handle(own).swarm for own in self.optimizers)
        return not self.has_schedule and all(averages)

    @property
    def is_by_host(self) -> bool:
        return any(Handle(own).votes_by_host for own in self.optimizers)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.no_sync())
            yield

    def metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for number, optimizer in enumerate(self.optimizers):
            prefix = f"horosign/{number}/" if number else "horosign/"
            found |= {prefix + key: value for key, value in optimizer.metrics().items()}
        return found
