"""What both kinds of vote share: the rule, its casts, and the agreement of the ranks."""

from collections import defaultdict
from typing import TypeVar

import torch

from horosign._kernels import Rule
from horosign._training.common.replica import Replica
from horosign._training.gradients.reducers.agreement import Agreement
from horosign._training.gradients.reducers.base import Reducer, Transfer
from horosign.optim._base import SignOptimizerBase
from horosign.optim._bucket import Bucket, UpdateRule
from horosign.optim._parameters import Gradients, Groups


class Signs(Transfer):
    """A bucket that is cast into a ballot."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket.entries)
        self.bucket = bucket

    @property
    def flags(self) -> torch.Tensor:
        return self.bucket.flags


class _GradientSigns(UpdateRule):
    """The rule for an optimizer that is not a sign optimizer. Its state counts commits."""

    _moves_weights = False

    def __init__(self) -> None:
        self.state = defaultdict(dict)


_Signs = TypeVar("_Signs", bound=Signs)


class Voting(Reducer[_Signs]):
    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        optimizer, options = replica.optimizer, replica.options
        self.rule = optimizer if isinstance(optimizer, SignOptimizerBase) else _GradientSigns()
        self.has_carry = self.rule._kernel is Rule.ADAMW
        self.agreement = Agreement(replica.voters, self.peers, self.has_carry)
        replica.description |= {"exchange": options.exchange, "abstain": options.abstain}

    def mode(self) -> str:
        subject = "its update" if self.rule._moves_weights else "the gradients' signs"
        bits = "two bits" if self.replica.options.abstain else "one bit"
        return f"votes on {subject} over {self.replica.voters}, at {bits} a parameter"

    def reset(self) -> None:
        super().reset()
        self.agreement = Agreement(self.replica.voters, self.peers, self.has_carry)

    def cast(self, bucket: _Signs, gradients: Gradients, into: torch.Tensor | None = None) -> None:
        replica, voters = self.replica, self.replica.voters
        with self.peers.session.timed("pack", bucket.bucket.name):
            bucket.bucket.cast(replica.groups, gradients, voters.position, voters.count, into)

    def commit_state(self, groups: Groups, used: int) -> None:
        """The half of a commit that needs no verdict."""
        for bucket in (signs.bucket for signs in self.buckets if signs.mask & used):
            with self.peers.session.timed("apply", bucket.name):
                bucket.commit_state(groups, used)

    def release(self) -> None:
        for signs in self.buckets:
            signs.bucket.release()
