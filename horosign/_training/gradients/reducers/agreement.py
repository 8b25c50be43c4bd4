"""How often each rank's bits are on the side of the verdict."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

import torch

from horosign import _kernels, _log
from horosign._collectives import requests
from horosign._job.process_sets import resolve
from horosign._job.session import CPU, Pending
from horosign._training.common.peers import Peers
from horosign._training.common.voters import Voters
from horosign._training.gradients.reducers.suspects import sample_of, unrelated
from horosign.optim._bucket import Bucket
from horosign.optim._parameters import Entry

WINDOW_STEPS = 50
# In `make bad-voters` an honest rank's share stays within 4 points of the median. A carry's
# rounding decides most bits, so with one they stay within 0.2, and a bad rank is only 5 behind,
# or less where many gradients are zeros.
_FAR_BELOW, _FAR_BELOW_WITH_CARRY = 0.08, 0.01


def count(ballot: torch.Tensor, verdict: torch.Tensor, counts: torch.Tensor) -> None:
    """Add to `counts` the bits that count, and those of them against the verdict."""
    own, common, device = _kernels.planes(ballot), _kernels.planes(verdict), ballot.device
    kernels, stream = _kernels.kernels(device), _kernels.stream(device)
    kernels.compare(own, common, ballot.shape[1], counts.data_ptr(), stream)


class Agreement:
    def __init__(self, voters: Voters, peers: Peers, has_carry: bool) -> None:
        self._voters, self._peers = voters, peers
        self._far_below = _FAR_BELOW_WITH_CARRY if has_carry else _FAR_BELOW
        # Every rank's counts in each step. They stay on the device until someone asks.
        self._window: deque[torch.Tensor] = deque(maxlen=WINDOW_STEPS)
        self._pending: Pending | None = None
        self._steps = 0
        self._named: set[int] = set()
        self._samples: deque[torch.Tensor] = deque(maxlen=WINDOW_STEPS)

    def sample(self, entries: Sequence[Entry], step: int) -> None:
        """Keep a few of the gradients of the last cast, from the same places on every rank."""
        if self._voters.count > 2:
            host = self._voters.host_average
            self._samples.append(host.sample() if host else sample_of(entries, step))

    def record(self, verdicts: Sequence[tuple[Bucket, torch.Tensor]]) -> None:
        """Count this step's bits, and share the counts in the background."""
        self._collect()
        if self._steps and self._steps % WINDOW_STEPS == 0 and self._voters.count > 2:
            self._name_outliers()
        self._steps += 1
        devices = sorted({bucket.device for bucket, _ in verdicts}, key=str, reverse=True)
        counts = {device: torch.zeros(2, dtype=torch.int64, device=device) for device in devices}
        padding = 0
        for bucket, verdict in verdicts:
            count(bucket.marked, verdict, counts[bucket.device])
            if len(bucket.marked) == 1:  # Spare bits read as unanimous votes for +1.
                padding += bucket.words * _kernels.WORD_BITS - bucket.numel
        total, *others = counts.values()
        for other in others:
            total += other.to(total.device, non_blocking=True)
        total[0].sub_(padding)
        name = self._peers.label("agreement with the vote")
        self._pending = requests.allgather([total], name, self._peers.process_set)

    def add(self, counts: Mapping[int, Sequence[int]]) -> None:
        """Take in what some ranks have counted. Late ballots agree less, so none is named."""
        rows = [counts.get(rank, (0, 0)) for rank in self._peers.members.ranks]
        self._window.append(torch.tensor(rows, device=CPU))

    def _collect(self) -> None:
        if self._pending is None:
            return
        pending, self._pending = self._pending, None
        self._window.append(pending.wait(for_any_stream=False)[0].tensor.view(-1, 2))

    def _totals(self) -> list[list[int]]:
        if not self._window:
            return [[0, 0]] * resolve(self._peers.process_set)[1].size
        return torch.stack([step.to(self._window[-1]) for step in self._window]).sum(0).tolist()

    def shares(self) -> list[float]:
        self._collect()
        shares = [1 - against / bits if bits else math.nan for bits, against in self._totals()]
        return self._voters.by_rank(shares)

    def own_share(self, steps: int) -> float | None:
        """This rank's in the last `steps` that have been counted. It waits for no rank."""
        if self._pending is not None and self._pending.poll():
            self._collect()
        rows = (step[self._peers.members.position].tolist() for step in list(self._window)[-steps:])
        bits, against = map(sum, zip((0, 0), *rows, strict=True))
        return 1 - against / bits if bits else None

    def _name_outliers(self) -> None:
        """Every member calls it, and finds the same."""
        members, totals = self._peers.members, self._totals()
        shares = {n: 1 - against / bits for n, (bits, against) in enumerate(totals) if bits}
        voters = self._voters
        by_voter = {voters.describe_suspect(members.ranks[n])[0]: own for n, own in shares.items()}
        usual = statistics.median(by_voter.values() or [0])
        # Beyond three standard deviations of a share, which matter only for a tiny model.
        limits = {n: usual - self._far_below - 1.5 / totals[n][0] ** 0.5 for n in shares}
        suspects = [place for place, share in shares.items() if share < limits[place]]
        if self._named.issuperset(suspects):
            return
        for place in sorted(set(unrelated(self._peers, self._samples, suspects)) - self._named):
            self._named.add(place)
            voter, gradients = voters.describe_suspect(members.ranks[place])
            _log.warn(
                f"{voter} agreed with the verdict in {shares[place]:.0%} of its bits over the "
                f"last {WINDOW_STEPS} steps, where most {voters.who} agreed in {usual:.0%}, and "
                f"{gradients} are unrelated to theirs or opposite; unless its data is meant to "
                "differ from the others', check that rank's data, labels and hardware",
                members,
            )
