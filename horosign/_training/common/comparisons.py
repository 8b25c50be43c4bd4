"""Comparing replicas in the background, for ranks that do not wait for each other."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from horosign._errors import MismatchError
from horosign._job.reports import Description, Report, first_difference
from horosign._job.session import Pending
from horosign._training.common import checks
from horosign._training.common.replica import Replica
from horosign._training.common.same_data import describe_gradients
from horosign.optim._parameters import Entry

Weights = Sequence[tuple[Entry, torch.Tensor]]


class Comparisons:
    """Every rank starts the same ones, at the same counts of verdicts."""

    def __init__(self, replica: Replica, awaits_joined: bool = False) -> None:
        self._replica, self._awaits_joined = replica, awaits_joined
        self._options_may_differ = False  # They do once the ranks' schedulers have run.
        self.clear()

    def clear(self) -> None:
        self._pending: deque[Pending] = deque()
        self._opening: Pending | None = None  # The first since a flush.

    def start(self, weights: Weights | None = None, /, **topics: Description) -> Pending | None:
        """Of `weights`, by default those in the model, and of any further `topics`."""
        replica, is_quiet = self._replica, not topics
        if replica.peers.members.size == 1:
            return None
        topics["weights"] = checks.describe_weights(weights or replica.weights())
        how = {"quiet": is_quiet, "awaits_joined": self._awaits_joined}
        self._pending.append(replica.peers.post("check of the replicas", topics, **how))
        return self._pending[-1]

    def open(self, planned: int, skips_options: bool = False) -> None:
        """The first after a flush, which has the model too."""
        replica = self._replica
        frozen = [entry.name for entry in replica.entries if not planned >> entry.index & 1]
        topics = {"model": {**replica.checks.descriptions["model"], "what is frozen": frozen}}
        if not (self._options_may_differ or replica.has_loaded or skips_options):
            topics["options"] = dict(checks.describe_options(replica.groups))
        # Only now are the ranks sure to have the same weights.
        if not self._options_may_differ and replica.voters.count > 1:
            topics["data"] = {"digest": describe_gradients(replica.entries)}
        self._options_may_differ, self._opening = True, self.start(**topics)

    def await_opening(self) -> None:
        """A rank that has already raised for what that one shows will not come to a flush."""
        if self._opening is not None:
            self._opening.wait()
            self.review(waits=False)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Where ballots do not fit together, the comparison of the models can say why."""
        try:
            yield
        except MismatchError:
            self.await_opening()
            raise

    def review(self, waits: bool) -> None:
        while self._pending and (waits or self._pending[0].poll()):
            reports = self._pending[0].wait()
            self._pending.popleft()
            first, *others = (report.content.pop("data", {}).get("digest") for report in reports)
            if first and set(others) <= {first}:
                self._replica.same_data.prove(self._replica.voters)
            for topic in reports[0].content:
                known = [Report(r.content[topic], r.ranks) for r in reports if topic in r.content]
                if text := first_difference(known):
                    raise checks.mismatch(topic, text, ", straight after optimizer.flush()")
