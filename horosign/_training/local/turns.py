"""The turns between two flushes. In each, the ranks exchange one part of the model."""

import itertools
from collections import deque
from collections.abc import Container, Iterable, Iterator

import torch

from horosign import _torch
from horosign._collectives import requests
from horosign._collectives.options import MAX_RANKS_TO_GATHER_DISTANCES
from horosign._job.process_sets import ProcessSet, resolve
from horosign._job.session import Label, Pending
from horosign._kernels import WORD_BITS
from horosign._outer.parts import Code, Part, Parts
from horosign._outer.shared import Shared
from horosign._training.chain import Awaited, Links
from horosign._training.local.swaps import Swap
from horosign._training.replica import Replica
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
    def __init__(self, replica: Replica, shared: Shared, choice: Local) -> None:
        self._replica, self.shared, self._choice = replica, shared, choice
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
            with self._replica.session.timed("pack", self._label(part)):
                part.measure()

    def measure(self, turns: Iterable[Turn]) -> str:
        """Returns the place of a parameter that is not finite, if there is one."""
        name = ""
        for turn in turns:
            self._measure(turn)
            name = name or first_nonfinite(turn.parts)
        return self._replica.voters.blame(name)

    def of_flush(self) -> Iterator[Turn]:
        """All of the model, made as it is asked for."""
        return (self.blank(number, Code.FINE) for number in self.parts.filled_turns())

    def _label(self, part: Part) -> str:
        return (
            f"blocks {part.blocks.start} to {part.blocks.stop} of optimizer {self._replica.number}"
        )

    def _is_sharded(self, part: Part) -> bool:
        """The two exchanges round differently, so the part's size has no say."""
        exchange, voters = self._replica.options.exchange, self._replica.voters.count
        is_large = exchange == "auto" and voters > MAX_RANKS_TO_GATHER_DISTANCES
        return bool(part.blocks) and not self._is_whole and (is_large or exchange == "sharded")

    def _remainder(self, place: _Place, part: Part) -> torch.Tensor:
        """A flush has its own, since it is to give the mean of the weights as they are."""
        kept = self._remainders if part.code is Code.COMPACT else {}
        if place not in kept:
            senders = resolve(self._replica.voters.senders)[1]
            numel = len(part.blocks[senders.position :: senders.size]) * WORD_BITS
            device = self._replica.session.device_for(part.device)
            kept[place] = torch.zeros(numel, dtype=torch.bfloat16, device=device)
        return kept[place]

    def send(self, turn: Turn, *, is_optional: bool = False, quiet: bool = False) -> None:
        voters = self._replica.voters
        for number, part in enumerate(turn.parts):
            is_sharded = self._is_sharded(part)
            is_owner = voters.sends and is_sharded
            rest = self._remainder((turn.number, number), part) if is_owner else None
            stacked = 1 if self._is_whole or is_sharded else voters.count
            which = f" (dtype {number})" * (number > 0)
            name = Label(
                f"the local steps of optimizer {self._replica.number}{which}", counted=True
            )
            turn.pending.append(self._start(part.ballot, name, stacked, rest, is_optional, quiet))

    def _start(
        self,
        ballot: torch.Tensor,
        name: Label,
        stacked: int,
        remainder: torch.Tensor | None,
        is_optional: bool,
        quiet: bool,
    ) -> Awaited:
        def start(senders: ProcessSet) -> Pending:
            return requests.mean(
                ballot, name, senders, is_optional=is_optional, quiet=quiet, remainder=remainder
            )

        voters = self._replica.voters
        return voters.exchange(start, name, lambda: ballot.new_empty(stacked, *ballot.shape))

    def take_outer_step(self) -> None:
        """Of the oldest turn that was sent."""
        turn, lr, momentum = self.sent[0], self._choice.outer_lr, self._choice.outer_momentum
        while turn.parts:
            ballots = turn.pending[0].wait()
            part, _ = turn.parts.pop(0), turn.pending.pop(0)
            with self._replica.session.timed("apply", self._label(part)):
                part.step(ballots, float(lr), float(momentum))
        self.sent.popleft()

    def put_mean_into_model(self, spared: Container[Entry]) -> Links:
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

    def _settle(self, turn: Turn, spared: Container[Entry]) -> Links:
        for part, pending in zip(turn.parts, turn.pending, strict=True):
            ballots = yield pending
            with self._replica.session.timed("apply", self._label(part)):
                part.settle(ballots, spared)

    @torch.no_grad()
    def restart(self) -> None:
        """After a NaN or an infinity: go back to the shared weights, with a finite state."""
        self.shared.go_back()
        for part in itertools.chain(*(turn.parts for turn in self.sent)):
            part.is_in_own_weights = False
        for state in self._replica.optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    _torch.local(value).nan_to_num_(0, 0, 0)
