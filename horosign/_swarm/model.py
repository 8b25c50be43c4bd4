"""A site's model as the flat array of layout.py, across all the site's ranks.

Rank 0 leads. Inside `together`, the other ranks do as it says until it has finished.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from horosign import _errors, _torch
from horosign._collectives import requests
from horosign._collectives.checksums import checksums
from horosign._collectives.objects import broadcast_plain
from horosign._collectives.options import Sum
from horosign._job.process_sets import global_process_set
from horosign._job.session import CPU, Label, current
from horosign._swarm.layout import PIECE_ELEMENTS, Layout, Tensor
from horosign._swarm.losses import Losses
from horosign.optim._base import OptimizerBase
from horosign.optim._parameters import Entry
from horosign.optim._shards import whole

_LABEL = "the swarm's work inside this site"
_UNUSED = ".original_module."
_SAMPLED = 8  # Along each dimension.


class _Held(NamedTuple):
    """This rank's share of one tensor."""

    tensor: Callable[[], torch.Tensor]
    master: Callable[[], torch.Tensor | None]
    first: int = 0  # Where a shard begins in the whole tensor.


@contextlib.contextmanager
def _elements(tensor: torch.Tensor, first: int, end: int, writes: bool) -> Iterator[torch.Tensor]:
    """In the order of its indices. Of a strided tensor, only the rows with those are copied."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[first:end]
        return
    row = tensor[0].numel()
    rows = tensor[first // row : -(-end // row)]
    copy = rows.contiguous()
    yield copy.view(-1)[first % row : first % row + end - first]
    if writes:
        rows.copy_(copy)


def _buffers(names: Mapping[torch.Tensor, str]) -> dict[str, Callable[[], torch.Tensor]]:
    """The floating-point buffers that are saved with the modules whose parameters have `names`.

    Only the heap can tell which modules those are, because a parameter does not know its own.
    """
    found: dict[str, Callable[[], torch.Tensor]] = {}
    for module in gc.get_objects():
        if not (issubclass(type(module), torch.nn.Module) and "_modules" in vars(module)):
            continue
        known = ((key, names[own]) for key, own in module.named_parameters() if own in names)
        key, name = next(known, (None, ""))
        if key is None or not f".{name}".endswith(f".{key}"):
            continue
        prefix = name.removesuffix(key)
        new = {k for k, own in module.named_buffers() if own.is_floating_point()}
        if new := {key for key in new if prefix + key not in found}:
            for key in new & module.state_dict().keys():
                found[prefix + key] = functools.partial(_buffer_of, module, key)
    return dict(sorted(found.items()))


def _buffer_of(module: torch.nn.Module, key: str) -> torch.Tensor:
    """A module may replace its buffer at any time."""
    return module.get_buffer(key).data


def _describe(name: str, tensor: torch.Tensor) -> Tensor:
    return Tensor(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))


class Model:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        entries: Sequence[Entry],
        names: Mapping[torch.Tensor, str],
    ) -> None:
        """Every rank makes one, of the `entries` that are trained."""
        self._optimizer, self._parameters = optimizer, [entry.parameter for entry in entries]
        self._is_sharded = any(entry.is_shard for entry in entries)
        self.is_leader, self.ranks = current().rank == 0, current().everyone.size
        buffers, trained = _buffers(names), set(self._parameters)
        self.weights = [_describe(entry.name, entry.parameter) for entry in entries]
        self.buffers = [_describe(name, get()) for name, get in buffers.items()]
        # PEFT freezes the original of a module that it trains a copy of, such as a random new head.
        frozen = {n: p for p, n in names.items() if p not in trained and _UNUSED not in f".{n}"}
        self.frozen = {name: checksums([whole(own)])[0] for name, own in frozen.items()}
        self._held = [
            *map(self._hold, entries),
            *(_Held(own, lambda: None) for own in buffers.values()),
        ]
        self.layout = Layout(self.weights, self.buffers)
        # Any other rank writes only what it holds, so the rest never takes up memory.
        self.shared = torch.empty(self.layout.numel, dtype=torch.float32, device=CPU)
        self._staging = self.shared.new_empty(min(PIECE_ELEMENTS, self.layout.numel))
        self._versions: list[int] = []
        self._hidden: list[torch.Tensor] | None = None
        self.losses = Losses()

    def _hold(self, entry: Entry) -> _Held:
        parameter: Any = entry.parameter
        is_cut_across = entry.is_shard and parameter.placements[0].dim != 0
        if entry.dtype.is_complex or parameter.layout is not torch.strided or is_cut_across:
            raise ValueError(
                f"hs.Swarm cannot exchange '{entry.name}', which is complex, sparse, or sharded "
                "along another dimension than its first; change that, or freeze it"
            )
        first = 0
        if entry.is_shard and parameter.numel():
            mesh, rows = parameter.device_mesh, len(parameter)
            first = -(-rows // mesh.size()) * mesh.get_local_rank() * (parameter.numel() // rows)
        optimizer = self._optimizer

        def master() -> torch.Tensor | None:
            has_one = entry.dtype.itemsize == 2 and isinstance(optimizer, OptimizerBase)
            return entry.master_in(optimizer.state[parameter]) if has_one else None

        return _Held(lambda: entry.weight.data, master, first)

    def _overlaps(self, piece: range) -> Iterator[tuple[_Held, torch.Tensor, int, int, slice]]:
        """What this rank holds of it: from and to which of a tensor's elements, and where in it."""
        for number in self.layout.tensors_in(piece):
            held = self._held[number]
            tensor, start = held.tensor(), self.layout.starts[number] + held.first
            first, end = max(piece.start - start, 0), min(piece.stop - start, tensor.numel())
            if first < end:
                place = start + first - piece.start
                yield held, tensor, first, end, slice(place, place + end - first)

    # What the leader does

    def _tell(self, *order: object) -> Any:
        return broadcast_plain(order, _LABEL) if self.ranks > 1 else order

    def _broadcast(self, values: torch.Tensor) -> torch.Tensor:
        if self.ranks > 1:
            requests.broadcast([values], 0, Label(_LABEL), global_process_set, in_place=True).wait()
        return values

    def together(self, work: Callable[[], Any]) -> Any:
        """Every rank calls it, and gets what `work` gives or raises on the leader."""
        if not self.is_leader:
            return self._follow()
        try:
            result = work()
        except (_errors.HorosignError, ValueError) as error:
            if not isinstance(error, _errors.RankLostError):
                self._tell("raise", type(error).__name__, str(error))
            raise
        self._tell("return", result)
        return result

    def _follow(self) -> Any:
        while True:
            order, *arguments = self._tell()
            if order == "return":
                return arguments[0]
            if order == "raise":
                kind = ValueError if arguments[0] == "ValueError" else _errors.HorosignError
                raise getattr(_errors, arguments[0], kind)(arguments[1])
            if order == "read":
                self._read(range(*arguments))
            elif order == "repair":
                self._repair_state()
            else:
                piece = range(*arguments)
                self._write(piece, self._staging[: len(piece)] if order == "add" else None)

    def read(self, piece: range) -> torch.Tensor:
        """This site's own weights, or their masters. The next call overwrites the result."""
        if self._is_sharded:
            self._tell("read", piece.start, piece.stop)
        return self._read(piece)

    def add(self, piece: range, move: torch.Tensor) -> None:
        """To the site's own weights, once the shared ones have moved."""
        self._tell("add", piece.start, piece.stop)
        self._write(piece, move)

    def take_shared(self) -> None:
        for part in range(len(self.layout.parts)):
            for piece in self.layout.pieces(part):
                self._tell("take", piece.start, piece.stop)
                self._write(piece, None)
        _torch.mark_changed(self._parameters)
        self._versions = list(map(_torch.version, self._parameters))

    @property
    def may_be_edited(self) -> bool:
        """Whether anything else has written to the weights since `take_shared`."""
        return self._versions != list(map(_torch.version, self._parameters))

    @property
    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters)

    def repair_state(self) -> None:
        """After a NaN or steps that were far too long, which the optimizer's state would repeat."""
        self._tell("repair")
        self._repair_state()

    # What every rank does

    def _read(self, piece: range) -> torch.Tensor:
        values = self._staging[: len(piece)].zero_()
        is_of_buffers = piece.start >= self.layout.starts[len(self.weights)]
        for held, tensor, first, end, place in self._overlaps(piece):
            with _elements(tensor, first, end, writes=False) as own:
                if (master := held.master()) is not None:
                    with _elements(master, first, end, writes=False) as exact:
                        own = torch.where(exact.to(own.dtype) == own, exact, own)
                if self.is_leader or not is_of_buffers:
                    values[place].copy_(own)
        if self._is_sharded:
            how, name = requests.Reduce(Sum, 1.0, 1.0), Label(_LABEL)
            requests.allreduce([values], how, name, global_process_set, in_place=True).wait()
        return values

    def _write(self, piece: range, move: torch.Tensor | None) -> None:
        """Add `move`, or with none take the shared weights."""
        shared = self.shared[piece.start : piece.stop]
        new = self._broadcast(shared if self.is_leader else torch.empty_like(shared))
        move = None if move is None else self._broadcast(move)
        for held, tensor, first, end, place in self._overlaps(piece):
            if not self.is_leader:
                shared[place].copy_(new[place])
            values = (new if move is None else move)[place].to(tensor.device)
            with _elements(tensor, first, end, writes=True) as own:
                if (master := held.master()) is None:
                    own.copy_(values) if move is None else own.add_(values)
                    continue
                with _elements(master, first, end, writes=True) as exact:
                    if move is not None:
                        values = torch.where(exact.to(own.dtype) == own, exact, own) + values
                    own.copy_(exact.copy_(values))
        if self._is_sharded:
            _torch.drop_gathered_weights()

    def _repair_state(self) -> None:
        for state in self._optimizer.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    _torch.local(value).nan_to_num_(0, 0, 0)

    def sample(self) -> list[torch.Tensor]:
        """A few of this rank's weights, which show whether the script has swapped in others."""
        count = len(self.weights)
        tensors = (self._held[at].tensor() for at in sorted({0, count // 2, count - 1}))
        corners = (own[(slice(_SAMPLED),) * own.dim()] for own in tensors)
        return [corner.clone() for corner in corners]

    @property
    def shows_shared(self) -> bool:
        return self._hidden is not None

    def _put(self, values: Sequence[torch.Tensor]) -> None:
        was_edited = self.may_be_edited
        for held, own in zip(self._held, values, strict=False):
            held.tensor().copy_(own.view(held.tensor().shape))
        _torch.mark_changed(self._parameters)
        if not was_edited:
            self._versions = list(map(_torch.version, self._parameters))
        if self._is_sharded:
            _torch.drop_gathered_weights()

    def show_shared(self) -> None:
        """Until `show_own`. It sends nothing, and leaves masters and buffers alone."""
        tensors = [held.tensor() for held in self._held[: len(self.weights)]]
        self._hidden = [
            own.to(CPU, copy=True, memory_format=torch.contiguous_format) for own in tensors
        ]
        starts = (at + held.first for at, held in zip(self.layout.starts, self._held, strict=False))
        self._put(
            [self.shared[at : at + own.numel()] for own, at in zip(tensors, starts, strict=False)]
        )

    def show_own(self) -> None:
        if self._hidden is not None:
            self._put(self._hidden)
            self._hidden = None
