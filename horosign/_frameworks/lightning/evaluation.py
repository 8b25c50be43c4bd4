"""Lightning's evaluations without padding, so that ranks may have different numbers of batches.

A rank that has ended a loader answers the others' steps until they have ended it too. It then takes
part in the reduction of every number that any rank has logged.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from horosign import _log
from horosign._backend.group import Group
from horosign._collectives.objects import allgather_plain
from horosign._errors import MismatchError
from horosign._frameworks.data import uneven
from horosign._frameworks.lightning.logs import reduced
from horosign._frameworks.private import overriding
from horosign._torch import setting

_OPTIONS = ("name", "prog_bar", "logger", "on_step", "enable_graph", "add_dataloader_idx")
_MAY_DIFFER = ("logs", "gathers", "ends")
_NEUTRAL = {"max": -math.inf, "min": math.inf}


class _Unpadded(uneven.EvenLoader):
    """Lightning plans for the longest rank's length, and copes with a loader that ends sooner."""

    def __iter__(self) -> Iterator[Any]:
        loader: Iterable[Any] = self.loader
        return iter(loader)


def whole(loader: Any) -> Any:
    """It keeps its last batch, and has one length on all ranks. Every rank calls it."""
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(loader, DataLoader) and type(batches) is BatchSampler and batches.drop_last:
        loader, batches = (
            copy.copy(loader),
            BatchSampler(batches.sampler, batches.batch_size, False),
        )
        vars(loader).update(batch_sampler=batches, drop_last=False)
    unpadded = _Unpadded(loader)
    return loader if uneven.length_of(unpadded) == uneven.length_of(loader) else unpadded


def remove_padding(sampler: Any) -> None:
    sampler.total_size = len(sampler.dataset)
    sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))


def _meet(does: str, content: object = None) -> list[Any]:
    """Each rank `does` one of the things in which ranks may differ, or a call that all make."""
    said = allgather_plain((does, content), "an evaluation")
    calls = [own for own, _ in said]
    rank = next((n for n, own in enumerate(calls) if own not in _MAY_DIFFER), None)
    if rank is not None and len(set(calls)) > 1:
        other = next(n for n, own in enumerate(calls) if own != calls[rank])
        theirs = "has no batch left" if calls[other] == "ends" else calls[other]
        raise MismatchError(
            f"in an evaluation, rank {rank} {calls[rank]} where rank {other} {theirs}. Each sample "
            "is evaluated once, so ranks may have different numbers of them; use self.log or "
            "torchmetrics, or pad a map-style data set by giving its loader a DistributedSampler"
        )
    return said


def gather(tensor: torch.Tensor, stock: Callable[[], Any]) -> Any:
    """`all_gather` has as many rows of each rank, so missing ones are repeats, as under DDP."""
    mine = "gathers", list(tensor.shape)
    if all(tuple(own) == mine for own in _meet(*mine)):
        return stock()
    said = _meet("gathers", tensor.detach().cpu())
    found = {rank: own for rank, (does, own) in enumerate(said) if does == "gathers"}
    if len({(own.dim(), own.shape[1:]) for own in found.values()}) > 1:
        shapes = {rank: list(own.shape) for rank, own in found.items()}
        raise MismatchError(
            f"all_gather got tensors of these shapes, by rank: {shapes}; pad them so that they "
            "differ in their first dimension at most"
        )
    _log.warn(
        "all_gather repeats some rows, because the ranks have evaluated different numbers of "
        "samples; self.log and torchmetrics count each sample once"
    )
    longest = max(found.values(), key=torch.Tensor.numel)
    parts = (found.get(rank, longest) for rank in range(len(said)))
    rows = [own if own.shape == longest.shape else _filled(own, longest) for own in parts]
    return torch.stack(rows).to(tensor.device)


def _filled(rows: torch.Tensor, longest: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows, longest[: len(longest) - len(rows)]])


def _guarding_collectives() -> contextlib.AbstractContextManager[None]:
    """Around a step, whose collectives would wait for ever for a rank that has no such step."""
    if not isinstance(group := torch.distributed.group.WORLD, Group):
        return contextlib.nullcontext()

    def call(function: str, *inputs: torch.Tensor) -> Any:
        if function not in ("send", "recv"):
            _meet(f"calls torch.distributed.{function}")
        return Group._call(group, function, *inputs)

    return overriding(group, _call=call)


def reduce_step(value: torch.Tensor, name: str, weight: float, op: str) -> torch.Tensor:
    """Over the ranks that have this step."""
    said = _meet("logs", (name, value.item(), float(weight), op))
    return value.fill_(
        reduced([own[1:] for does, own in said if does == "logs" and own[0] == name])
    )


def _describe(results: Any) -> dict[str, Any]:
    """What another rank needs to log this rank's numbers of the epoch."""
    found = {}
    for key, own in results.valid_items():
        meta, number = own.meta, None
        if meta.on_epoch and not meta.sync.rank_zero_only and meta.sync.group is None:
            if own.is_tensor:
                number = own.value / (own.cumulated_batch_size if meta.is_mean_reduction else 1)
            options = {name: getattr(meta, name) for name in (*_OPTIONS, "metric_attribute")}
            options |= {"fx": meta.fx.partition(".")[0], "sync_dist": meta.sync.should}
            found[key] = None if number is None else number.item(), meta.sync.op, options
    return found


def _update_epoch(results: Any, key: str, value: Any, batch_size: int) -> None:
    with setting(results[key].meta, "on_step", False):
        type(results).update_metrics(results, key, value, batch_size)


def _complete(trainer: Any, said: Sequence[Mapping[str, Any]], had_batches: bool) -> None:
    """Log what only others have, with no weight, so that all ranks reduce alike and in one order.

    A rank that had no batch also copies their unreduced numbers, which a callback may monitor.
    """
    results, strategy = trainer._results, trainer.strategy
    logged = dict(results.valid_items())
    for key in dict.fromkeys(key for own in said for key in own):
        value, op, options = next(own[key] for own in said if key in own)
        is_reduced = value is None or options["sync_dist"]
        if key not in logged and (is_reduced or not had_batches):
            if value is None:
                value = trainer.lightning_module.get_submodule(options["metric_attribute"])
            else:
                value = _NEUTRAL.get(op, 0.0) if is_reduced else value
                value = torch.tensor(float(value), device=strategy.root_device)
            options = options | {"reduce_fx": op, "sync_dist_fn": strategy.reduce}
            with overriding(results, update_metrics=partial(_update_epoch, results)):
                results.log(value=value, batch_size=int(not is_reduced), **options)
        if key in results:
            results[key] = results.pop(key)


def end_uneven_epoch(trainer: Any) -> None:
    """Of training. Every rank calls it."""
    _complete(trainer, allgather_plain(_describe(trainer._results), "an epoch's logs"), True)


class Loaders:
    """Of one loop. Every rank ends each of them, also one that gave it no batch."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._place, self._had_batches = loop, 0, False

    def start(self, stock: Callable[[], None]) -> None:
        self._place, self._had_batches = 0, False
        stock()

    def step(self, batch: Any, number: int, place: int, iterator: Any) -> None:
        self._end_before(place)
        self._had_batches = True
        with _guarding_collectives():
            type(self._loop)._evaluation_step(self._loop, batch, number, place, iterator)

    def end(self) -> Any:
        self._end_before(self._count())
        return type(self._loop).on_run_end(self._loop)

    def _count(self) -> int:
        return int(self._loop.num_dataloaders) if self._loop._is_sequential else 1

    def _end_before(self, place: int) -> None:
        loop = self._loop
        while self._place < place:
            loop._results.dataloader_idx = self._place if self._count() > 1 else None
            said = _meet("ends", own := _describe(loop._results))
            while any(does != "ends" for does, _ in said):
                said = _meet("ends", own)
            _complete(loop.trainer, [own for _, own in said], self._had_batches)
            type(loop)._store_dataloader_outputs(loop)
            self._place, self._had_batches = self._place + 1, False
