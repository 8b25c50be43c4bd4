"""Who has a vote, each rank or each host, and how a host's ranks come to act as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch

from horosign import _errors, _log, _torch
from horosign._collectives import requests
from horosign._collectives.options import Average
from horosign._collectives.requests import Reduce, Tensors
from horosign._errors import HorosignError
from horosign._job.hosts import Hosts, Subset, subset
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.reports import post, share
from horosign._job.session import Label, Members, Pending
from horosign._training.common.chain import Awaited, Chain, Operations
from horosign.optim._parameters import Entry

Who = Literal["ranks", "hosts"]
Start = Callable[[ProcessSet], Pending]


class HostAverage(Protocol):
    """What averages a host's gradients, and so has seen this rank's own."""

    def first_nonfinite(self) -> int | None: ...
    def sample(self) -> torch.Tensor: ...
    def before_flush(self) -> None: ...


class Voters:
    """Each rank has a vote."""

    who: Who = "ranks"
    is_by_host = is_sharded = False
    sends = True  # Whether this rank is one of the senders.
    local_size, place = 1, 0  # How many ranks hold this voter's weights, and which this is.
    host_average: HostAverage | None = None

    def __init__(self, given: ProcessSet) -> None:
        self.given = given
        self.members = given  # The ranks that hold the same weights, and take each step together.
        self.senders = given  # Those of them between which ballots travel.

    def follow(self) -> None:
        """Catch up with the session."""
        self._members: Members = resolve(self.members)[1]
        self.count, self.position = self._members.size, self._members.position

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuse parameters that these voters cannot serve."""
        if name := next((entry.name for entry in entries if entry.is_shard), None):
            raise ValueError(
                f"parameter '{name}' is sharded, so ranks hold different weights; pass "
                'voters="hosts", after fully_shard(model, mesh=hs.host_mesh(device_type))'
            )

    def __str__(self) -> str:
        return f"{self.count} rank(s)"

    @property
    def audience(self) -> _log.Audience:
        """For a matter that every rank knows of."""
        return resolve(self.given)[1]

    @property
    def own_audience(self) -> _log.Audience:
        """For one that only this voter knows of."""
        return _log.THIS_RANK

    def layout(self) -> object:
        """A saved carry counts votes, and is of use only where this is the same."""
        return self.given.ranks

    def by_rank(self, values: list[float]) -> list[float]:
        """From one for each of the `members`, one for each rank of the given set."""
        return values

    def describe_suspect(self, rank: int) -> tuple[str, str]:
        """Its voter, and whose gradients are meant."""
        return f"rank {rank}", "its gradients"

    def blame(self, name: str) -> str:
        """Where a NaN is, given the parameter in which this rank has one, if any.

        All ranks of a voter call it together, and get the same answer.
        """
        return name and f"'{name}' on rank {_log.job().rank}"

    def gather(self, rows: torch.Tensor, name: Label) -> torch.Tensor:
        """Those of all ranks of this voter, end to end."""
        return rows

    def exchange(self, start: Start, name: Label, room: Callable[[], torch.Tensor]) -> Awaited:
        """`start` an operation among the senders, and give all members the tensor that it gives.

        The others receive it in the `room`, which a sender uses if its operation gives nothing.
        """
        return start(self.senders)

    def allreduce(self, tensors: Tensors, how: Reduce, name: Label, quiet: bool) -> Awaited:
        """In place, over all members."""
        return requests.allreduce(tensors, how, name, self.members, in_place=True, quiet=quiet)

    def weights_changed(self) -> None:
        """Outside a step."""

    def before_flush(self) -> None:
        if self.host_average is not None:
            self.host_average.before_flush()
        self.weights_changed()

    def start_host_engine(self) -> None:
        """Unless it runs. That takes all ranks of the host, of which none may have joined."""


class HostVoters(Voters):
    """Each host has a vote. Its ranks hold whole replicas, and the first is its leader."""

    who, is_by_host = "hosts", True

    def __init__(self, given: ProcessSet) -> None:
        super().__init__(given)
        self.hosts, session = Hosts.of(given), resolve(given)[0]
        for host, ranks in zip(self.hosts.names, self.hosts.ranks, strict=True):
            if len(ranks) < session.hosts.count(host):
                raise ValueError(
                    f'voters="hosts" needs all ranks of a host or none, but the process set has '
                    f'only {ranks} of {host}; add the others, or pass voters="ranks"'
                )
        self.host, self.senders = subset(given, Subset.HOST), subset(given, Subset.LEADERS)
        self.follow()

    def follow(self) -> None:
        super().follow()
        resolve(self.given)[0].has_host_voters = True
        hosts = self.hosts = Hosts.of(self.given)
        self.count, self.position = len(hosts.names), hosts.position
        if not self.is_sharded:
            self.local_size, self.place, self.sends = (
                len(hosts.own_ranks),
                hosts.place,
                hosts.place == 0,
            )

    def check(self, entries: Sequence[Entry]) -> None:
        if name := next((entry.name for entry in entries if entry.is_shard), None):
            raise ValueError(
                f"'{name}' was sharded after the optimizer was wrapped; shard it first"
            )

    def __str__(self) -> str:
        return f"{self.count} host(s)"

    @property
    def own_audience(self) -> _log.Audience:
        return Members.of(self.hosts.own_ranks, self.hosts.own_ranks[self.hosts.place])

    def layout(self) -> object:
        return [self.who, self.hosts.sizes, self.is_sharded]

    def start_host_engine(self) -> None:
        if len(self.hosts.own_ranks) > 1:
            resolve(self.host)

    def _host_of(self, rank: int) -> int:
        return next(place for place, ranks in enumerate(self.hosts.ranks) if rank in ranks)

    def describe_suspect(self, rank: int) -> tuple[str, str]:
        return self.hosts.names[self._host_of(rank)], f"the gradients of its rank {rank}"

    def _tell_host(self, content: object) -> list[tuple[Any, int]]:
        """What some of them have said that is not None, each with the first that said it."""
        if len(self.hosts.own_ranks) == 1:
            return [] if content is None else [(content, self.hosts.own_ranks[0])]
        reports = share(*resolve(self.host), "a host's search for NaNs", content)
        return [(said.content, said.ranks[0]) for said in reports if said.content is not None]

    def blame(self, name: str) -> str:
        if not (found := self._tell_host(name or None)):
            return ""
        (name, rank), host = found[0], self.hosts.names[self.hosts.position]
        if self.is_sharded:
            return f"'{name}' in the shard of rank {rank} on {host}"
        if self.host_average is None:
            return f"'{name}' on rank {rank} of {host}"
        # The mean has spread it to all, and a later pass may have added to that.
        culprits = self._tell_host(self.host_average.first_nonfinite())
        if not culprits:
            return f"'{name}' on {host} (ranks {', '.join(map(str, self.hosts.own_ranks))})"
        return f"'{name}' on rank {min(culprits)[1]} of {host}"

    def gather(self, rows: torch.Tensor, name: Label) -> torch.Tensor:
        gathered: torch.Tensor = requests.allgather([rows], name, self.host).wait()[0].tensor
        return gathered

    def exchange(self, start: Start, name: Label, room: Callable[[], torch.Tensor]) -> Awaited:
        if self.local_size == 1:
            return start(self.senders)

        def operations() -> Operations:
            result = yield from self._as_leader(start, name)
            if result is requests.NOT_NEEDED:
                return result
            result = room() if result is None else result
            yield self._hand_out([result], name)
            return result

        return Chain(operations())

    def _as_leader(self, start: Start, name: Label) -> Operations:
        """The leader's operation, whose failure all ranks of its host then raise too."""
        result = failure = None
        try:
            result = yield start(self.senders) if self.sends else None
        except HorosignError as error:
            failure = type(error).__name__, str(error)
        reports = yield post(*resolve(self.host), name, [failure, result is requests.NOT_NEEDED])
        failure, is_unneeded = reports[0].content
        if failure is not None:
            raise getattr(_errors, failure[0], HorosignError)(failure[1])
        return requests.NOT_NEEDED if is_unneeded else result

    def _hand_out(self, tensors: Tensors, name: Label) -> Pending:
        return requests.broadcast(tensors, self.hosts.own_ranks[0], name, self.host, in_place=True)

    def allreduce(self, tensors: Tensors, how: Reduce, name: Label, quiet: bool) -> Awaited:
        """An average is of all ranks, so a larger host weighs more."""
        sizes = self.hosts.sizes
        weight = self.local_size * self.count / sum(sizes) if how.op == Average else 1.0

        def among(process_set: ProcessSet, how: Reduce) -> Pending:
            return requests.allreduce(tensors, how, name, process_set, in_place=True, quiet=quiet)

        def operations() -> Operations:
            yield among(self.host, how._replace(postscale=weight))
            yield from self._as_leader(lambda hosts: among(hosts, how._replace(prescale=1.0)), name)
            return (yield self._hand_out(tensors, name))

        return (
            super().allreduce(tensors, how, name, quiet) if max(sizes) == 1 else Chain(operations())
        )


class ShardedVoters(HostVoters):
    """Each host has a vote. FSDP2 takes its mean, and the ranks that hold a shard vote on it."""

    is_sharded = True
    allreduce = Voters.allreduce

    def __init__(self, given: ProcessSet) -> None:
        super().__init__(given)
        self.hosts.require_equal()
        if len(self.hosts.own_ranks) > 1:
            self.members = self.senders = subset(given, Subset.CROSS)

    def check(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if not entry.is_shard:
                raise ValueError(
                    f"parameter '{entry.name}' is not sharded, though others of its optimizer are, "
                    "so FSDP2 does not average its gradient within a host; call fully_shard on the "
                    "whole model too, or give that parameter an optimizer of its own"
                )
            self.hosts.require_own_mesh(f"parameter '{entry.name}'", entry.parameter)

    def by_rank(self, values: list[float]) -> list[float]:
        self.follow()
        by_host = dict(zip(map(self._host_of, self._members.ranks), values, strict=True))
        return [by_host[self._host_of(rank)] for rank in self.given.ranks or ()]

    def describe_suspect(self, rank: int) -> tuple[str, str]:
        return self.hosts.names[self._host_of(rank)], f"its gradients in the shard of rank {rank}"

    def weights_changed(self) -> None:
        _torch.drop_gathered_weights()


def choose(who: Who | None, given: ProcessSet, is_sharded: bool) -> Voters:
    """A rank outside the `given` set steps alone, and has no use for hosts."""
    if who not in (None, "ranks", "hosts"):
        raise ValueError(f'voters is {who!r}; pass "ranks" or "hosts"')
    if who != "hosts" or not given.included():
        voters = Voters(given)
        voters.is_by_host = who == "hosts"  # All ranks write one kind of checkpoint.
        return voters
    return ShardedVoters(given) if is_sharded else HostVoters(given)
