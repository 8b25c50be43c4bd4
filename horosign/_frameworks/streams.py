"""Sharing out an iterable data set with no traffic: every rank reads it, and keeps its share.

Accelerate would have rank 0 send every batch.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset[Any]):
    """Counts the samples. It also hides a data set's files, by which shares could be unequal."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.samples = 0  # In the last pass that this process has finished.

    def __iter__(self) -> Iterator[Any]:
        samples = 0
        for sample in self.source:
            samples += 1
            yield sample
        self.samples = samples

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:
        if name == "source":  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self.source, name)


def on_stream(loader: DataLoader[Any]) -> DataLoader[Any]:
    twin = copy.copy(loader)
    vars(twin)["dataset"] = Stream(loader.dataset)
    return twin


def note_remainder(loader: Any) -> None:
    """Tell a prepared loader how much of its last batches is no padding."""
    shard = getattr(loader, "dataset", None)
    stream = getattr(shard, "dataset", None)
    if shard is None or not isinstance(stream, Stream):
        return
    if stream.samples and loader.batch_size and not shard.drop_last:
        whole = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
        loader.remainder = stream.samples % whole
