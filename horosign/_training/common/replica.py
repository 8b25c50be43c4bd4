"""One wrapped optimizer on this rank: its parameters, and what its ranks must have in common."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from horosign._collectives.compression import Compressor
from horosign._collectives.options import OP_NAMES, Exchange, MajorityVote
from horosign._job.reports import digest
from horosign._training.common import checks
from horosign._training.common.barrier import Barrier
from horosign._training.common.meter import Meter
from horosign._training.common.ownership import Ownership
from horosign._training.common.peers import Peers
from horosign._training.common.plan import Grouping, Plan
from horosign._training.common.report import Digests
from horosign._training.common.same_data import SameData, describe_gradients
from horosign._training.common.voters import Voters
from horosign.optim._base import SignOptimizerBase
from horosign.optim._nonfinite import Policy, Skips
from horosign.optim._parameters import Entry, Groups, Parameters


@dataclass(frozen=True)
class Options:
    op: int
    compression: Compressor
    predivide: float
    grouping: Grouping
    sparse_as_dense: bool
    exchange: Exchange
    abstain: bool
    overlap: bool
    on_nonfinite: Policy


class Replica:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        options: Options,
        voters: Voters,
        number: int | None = None,
    ) -> None:
        """Its `number` is its place in the order of wrapping, unless it serves another's."""
        self.optimizer, self.names, self.options, self.voters = optimizer, names, options, voters
        takes_signs = options.op == MajorityVote or isinstance(optimizer, SignOptimizerBase)
        self.skips = Skips(options.on_nonfinite)
        self.parameters = Parameters(names, takes_signs=takes_signs)
        self.parameters.refresh(self.groups)
        voters.check(self.entries)
        if number is None:  # After the checks, since a wrapping that is refused must use none up.
            number = next(Barrier.of(voters.given).numbers)
        self.peers = Peers(voters.members, number)
        self.checks = checks.Checks(is_lenient=options.op != MajorityVote)
        self.ownership = Ownership(voters.members)
        self.same_data, self.meter = SameData(), Meter()
        self.has_loaded = False  # Whether a state was loaded since a vote last sent its ballots.
        self.must_zero_carry = False  # Because of a load here, of which others have yet to learn.
        self.is_alone = False  # Its job is of one rank for good, so an exchange would only copy.
        self.barrier = Barrier.of(voters.members)
        self.epoch: object = None  # The session's, when its schedule last attached.
        self.steps = 0  # Calls of step() or synchronize() that all members have made together.
        # What the ranks must have in common, besides the parameters. Each part adds its own.
        self.description: dict[str, object] = {
            "the optimizer": type(optimizer).__name__,
            "op": OP_NAMES[options.op],
            "on_nonfinite": options.on_nonfinite,
            "voters": voters.who,
        }
        self._described: list[Entry] | None = None

    @property
    def groups(self) -> Groups:
        return self.optimizer.param_groups

    @property
    def entries(self) -> list[Entry]:
        return self.parameters.entries

    @property
    def is_member(self) -> bool:
        """Outside its process set, an optimizer steps on its own gradients."""
        process_set = self.voters.given
        is_in_set = process_set.process_set_id is None or process_set._members is not None
        return is_in_set and not self.is_alone

    def refresh(self) -> None:
        """Catch up with the optimizer's parameters."""
        self.parameters.refresh(self.groups)
        if (entries := self.entries) is self._described:
            return
        self.voters.check(entries)
        self._described, votes = entries, self.options.op == MajorityVote
        self.ownership.follow(entries)
        description = {**self.description, "the number of parameters": len(entries)}
        description |= {f"parameter '{e.name}'": e.describe(with_layout=votes) for e in entries}
        buckets = Plan(self.options.grouping, (1 << len(entries)) - 1).buckets(entries)
        layout = [[(entry.index, entry.group) for entry in bucket] for bucket in buckets]
        self.checks.describe("model", description | {"the buckets' layout": digest(layout)})

    def digests(self, weights: Iterable[tuple[Entry, torch.Tensor]] | None) -> dict[str, str]:
        """Of the model, its options as they are now, and any `weights` that are to be compared."""
        self.checks.describe("options", checks.describe_options(self.groups))
        sums = checks.describe_weights(weights) if weights and self.peers.members.size > 1 else None
        self.checks.describe("weights", sums)
        return dict(self.checks.digests)

    def step_digests(self) -> dict[str, str]:
        self.refresh()
        return self.digests(self.weights() if self.steps % checks.CHECKSUM_EVERY == 0 else None)

    def data_digest(self) -> dict[str, str]:
        """Now and then, of the gradients. They must be this rank's own."""
        is_due = self.voters.count > 1 and self.same_data.is_due(self.steps)
        return {"data": describe_gradients(self.entries)} if is_due else {}

    def weights(self) -> list[tuple[Entry, torch.Tensor]]:
        return [(entry, entry.weight) for entry in self.entries]

    def review(self, digests: Iterable[Digests], can_mend: bool = False) -> bool:
        """As `Checks.review`, and warn if all have the same data. Every member calls it."""
        digests = list(digests)
        must_mend = self.checks.review(self.peers, digests, can_mend)
        self.same_data.review({own.get("data") for own in digests}, self.voters)
        return must_mend
