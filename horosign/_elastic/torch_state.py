"""The state of a PyTorch training loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from horosign import _torch
from horosign._collectives.objects import broadcast_object, broadcast_plain
from horosign._elastic.progress import Progress
from horosign._elastic.sampler import ElasticSampler
from horosign._elastic.state import Keeper, ObjectState
from horosign._job.queries import rank
from horosign._state.broadcasts import broadcast_optimizer_state, broadcast_parameters
from horosign._training.handle import Handle


class _ModuleKeeper(Keeper):
    def load(self, snapshot: Any) -> None:
        self.kept.load_state_dict(snapshot)
        self.kept.zero_grad()  # They are the gradients of a step that is being undone.

    def sync(self, from_root: Callable[[Any], Any]) -> None:
        entries = self.kept.state_dict()
        tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
        broadcast_parameters(tensors, root_rank=0)
        # What a module's get_extra_state() adds reaches it only through a load.
        entries.update(from_root({k: value for k, value in entries.items() if k not in tensors}))
        self.kept.load_state_dict(entries)


class _OptimizerKeeper(Keeper):
    def _counter(self) -> Handle | None:
        """The vote on another optimizer's gradients, which counts commits outside its state_dict.

        SignAdamW's carry is not kept: only a collective could gather it, and a load zeroes it.
        """
        handle = Handle.of(self.kept)
        return handle if handle and handle.counts_commits else None

    def _counts(self) -> dict[str, Any]:
        return counter.shared_state() if (counter := self._counter()) else {}

    def _load_counts(self, counts: dict[str, Any]) -> None:
        if counts and (counter := self._counter()):
            counter.load_shared_state(counts)

    def snapshot(self) -> Any:
        handle = Handle.of(self.kept)
        return super().snapshot(), self._counts(), handle and handle.positions

    def load(self, snapshot: Any) -> None:
        super().load(snapshot[0])
        self._load_counts(snapshot[1])
        if handle := Handle.of(self.kept):
            handle.positions = snapshot[2]
        self.kept.zero_grad()

    def sync(self, from_root: Callable[[Any], Any]) -> None:
        unset = [p for group in self.kept.param_groups for p in group["params"] if p.grad is None]
        broadcast_optimizer_state(self.kept, root_rank=0)
        for parameter in unset:  # Zeros would let weight decay move a parameter that is not used.
            parameter.grad = None
        self._load_counts(broadcast_plain(self._counts(), "the counts of an elastic state"))


class TorchState(ObjectState):
    """The model, the optimizer and whatever else a training loop must roll back.

    >>> state = hs.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)

    Each keyword becomes an attribute, and is saved at once. Modules, optimizers, samplers,
    schedulers and anything else with a `state_dict` and a `load_state_dict` are restored and synced
    in place; other values are replaced. `restore` also clears the gradients.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(broadcast_object, rank, model=model, optimizer=optimizer, **kwargs)

    def _keeper(self, value: object) -> Keeper | None:
        if _torch.holds_shards(value):
            raise ValueError(
                "elastic.run cannot recover a model that FSDP2 has sharded, because its ranks may "
                "be blocked inside torch.distributed, where horosign cannot interrupt them; save "
                "with hs.save_checkpoint, and let the launcher's --max-restarts start the job again"
            )
        if isinstance(value, torch.nn.Module):
            return _ModuleKeeper(value)
        if isinstance(value, torch.optim.Optimizer):
            return _OptimizerKeeper(value)
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            return Keeper(value)
        return None

    def _progress(self) -> Progress:
        return Progress(getattr(self, name) for name in sorted(self._names))

    def _save(self) -> None:
        self._progress().follow()
        super()._save()

    def _rewind(self) -> None:
        epoch = self._progress().rewind(self._bcast_object)
        if epoch is not None and isinstance(own := vars(self).get("epoch"), int):
            self.epoch = min(own, epoch)

    def on_reset(self) -> None:
        for name in self._names:
            if isinstance(sampler := getattr(self, name), ElasticSampler):
                sampler.reset()
        super().on_reset()
