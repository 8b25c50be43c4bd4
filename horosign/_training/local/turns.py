"""The turns between two flushes. In each, the ranks exchange one part of the model."""

import contextlib
from collections import deque
from collections.abc import Container, Iterable, Iterator
from functools import partial

import torch

from horosign._collectives import requests
from horosign._collectives.options import MAX_RANKS_TO_GATHER_DISTANCES, Exchange
from horosign._job.process_sets import resolve
from horosign._kernels import WORD_BITS
from horosign._outer.parts import Code, Part, Parts
from horosign._outer.shared import Shared
from horosign._training.common.chain import Awaited, Operations
from horosign._training.common.peers import Peers
from horosign._training.common.voters import Voters
from horosign._training.local.swaps import Swap
from horosign._training.schedules.choices import Local
from horosign.optim._bucket import first_nonfinite
from horosign.optim._parameters import Entry

_FLUSH_WAVES = 8  # A flush has this share of the model in flight, which bounds its buffers.
_Place = tuple[int, int]  # A part's turn, and its number in that turn.


class Turn:
    """Its parts, on their way to the other ranks."""

    def __init__(self, number: int, parts: list[Part]) -> None:
        self.number, self.parts = number, parts
        self.pending: list[Awaited] = []

    def abstain(self) -> None:
        for part in self.parts:
            part.ballot.zero_()


class Turns:
    def __init__(
        self, shared: Shared, choice: Local, exchange: Exchange, voters: Voters, peers: Peers
    ) -> None:
        self.shared, self._choice, self._exchange = shared, choice, exchange
        self._voters, self._peers = voters, peers
        self.parts = Parts(shared, int(choice.steps))
        self._is_whole = choice.bits == 32
        self.swap = Swap(shared)
        self.count = 0
        self.sent: deque[Turn] = deque()  # Their outer steps have yet to be taken.
        # In a sharded exchange: what this rank, as the owner of a shard, has yet to pass on.
        self._remainders: dict[_Place, torch.Tensor] = {}

    def blank(self, number: int, code: Code = Code.COMPACT) -> Turn:
        """With ballots that say that nothing has moved."""
        return Turn(number, self.parts.of_turn(number, Code.WHOLE if self._is_whole else code))

    def _measure(self, turn: Turn) -> None:
        for part in turn.parts:
            with self._timed("pack", part):
                part.measure()

    def measure(self, turns: Iterable[Turn]) -> str:
        """Returns the place of a parameter that is not finite, if there is one."""
        name = ""
        for turn in turns:
            self._measure(turn)
            name = name or first_nonfinite(turn.parts)
        return self._voters.blame(name)

    def of_flush(self) -> Iterator[Turn]:
        """All of the model, made as it is asked for."""
        return (self.blank(number, Code.FINE) for number in self.parts.filled_turns())

    def _timed(self, phase: str, part: Part) -> contextlib.AbstractContextManager[object]:
        label = self._peers.label(f"blocks {part.blocks.start} to {part.blocks.stop}")
        return self._peers.session.timed(phase, label.text)

    def _is_sharded(self, part: Part) -> bool:
        """The two exchanges round differently, so the part's size has no say."""
        exchange = self._exchange
        is_large = exchange == "auto" and self._voters.count > MAX_RANKS_TO_GATHER_DISTANCES
        return bool(part.blocks) and not self._is_whole and (is_large or exchange == "sharded")

    def _remainder(self, place: _Place, part: Part) -> torch.Tensor:
        """A flush has its own, since it is to give the mean of the weights as they are."""
        kept = self._remainders if part.code is Code.COMPACT else {}
        if place not in kept:
            senders = resolve(self._voters.senders)[1]
            numel = len(part.blocks[senders.position :: senders.size]) * WORD_BITS
            device = self._peers.session.device_for(part.device)
            kept[place] = torch.zeros(numel, dtype=torch.bfloat16, device=device)
        return kept[place]

    def send(self, turn: Turn, *, is_optional: bool = False, quiet: bool = False) -> None:
        voters = self._voters
        for number, part in enumerate(turn.parts):
            is_sharded = self._is_sharded(part)
            is_owner = voters.sends and is_sharded
            remainder = self._remainder((turn.number, number), part) if is_owner else None
            subject = "weight update" + (f" for dtype {number + 1}" if number else "")
            label, ballot = self._peers.label(subject, counted=True), part.ballot
            start = partial(
                requests.mean,
                ballot,
                label,
                is_optional=is_optional,
                quiet=quiet,
                remainder=remainder,
            )
            # A gathered exchange gives every voter's ballot, and the others give their mean.
            rows = 1 if self._is_whole or is_sharded else voters.count
            room = partial(ballot.new_empty, (rows, *ballot.shape))
            turn.pending.append(voters.exchange(start, label, room))

    def take_outer_step(self) -> None:
        """Of the oldest turn that was sent."""
        turn, lr, momentum = self.sent[0], self._choice.outer_lr, self._choice.outer_momentum
        while turn.parts:
            ballots = turn.pending[0].wait()
            part, _ = turn.parts.pop(0), turn.pending.pop(0)
            with self._timed("apply", part):
                part.step(ballots, float(lr), float(momentum))
        self.sent.popleft()

    def put_mean_into_model(self, spared: Container[Entry]) -> Operations:
        """Of all ranks' weights, but for the `spared` tensors.

        The shared weights and the turns that were sent stay as they are, so training can go on
        from them if the script puts its own weights back.
        """
        flying: deque[Turn] = deque()
        most = len(self.parts.filled_turns()) // _FLUSH_WAVES
        for turn in self.of_flush():
            self._measure(turn)
            self.send(turn)
            flying.append(turn)
            if len(flying) > most:
                yield from self._settle(flying.popleft(), spared)
        for turn in flying:
            yield from self._settle(turn, spared)

    def _settle(self, turn: Turn, spared: Container[Entry]) -> Operations:
        for part, pending in zip(turn.parts, turn.pending, strict=True):
            ballots = yield pending
            with self._timed("apply", part):
                part.settle(ballots, spared)

    def roll_back(self) -> None:
        """After a NaN or an infinity: go back to the shared weights."""
        self.shared.roll_back()
        for turn in self.sent:
            for part in turn.parts:
                part.is_in_own_weights = False
