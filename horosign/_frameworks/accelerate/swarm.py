"""A swarm's loader, prepared. Accelerate's own would share its batches out again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from horosign._frameworks import rates
from horosign._swarm.loader import Loader


class PreparedLoader(DataLoader[Any], DataLoaderStateMixin):  # type: ignore[misc]
    """It fetches no batch ahead, since the run counts a batch as trained on at the next step."""

    _is_accelerate_prepared = True

    def __init__(self, accelerator: Any, loader: Loader, places: bool | None) -> None:
        super().__init__(loader.dataset, loader.own_batch_size, collate_fn=loader.collate_fn)
        self._accelerator, self._loader = accelerator, loader
        self._places = accelerator.device_placement if places is None else places
        self.gradient_state = accelerator.gradient_state
        self.total_batch_size = loader.own_batch_size * accelerator.num_processes
        self.reset()

    def __len__(self) -> int:
        return len(self._loader)  # It raises, and says why.

    def set_epoch(self, _epoch: int) -> None:
        """The run knows its epoch."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        accelerator, batches = self._accelerator, iter(self._loader)
        rates.refresh(own.scheduler for own in accelerator._schedulers)
        self.gradient_state._add_dataloader(self)
        try:
            for batch in batches:
                self.end_of_dataloader = not self._loader.has_more()  # Accumulation then steps.
                if self._places:
                    batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                yield batch
        finally:
            self.end()
        self._loader.swarm.leave()
