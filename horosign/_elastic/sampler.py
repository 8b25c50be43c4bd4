"""Sharing out what is left of an epoch among whichever ranks there are."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

import torch.utils.data

from horosign import _log
from horosign._job import queries as _queries


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Gives each rank its share of the samples that this epoch has not yet used.

    >>> sampler = hs.elastic.ElasticSampler(dataset)
    >>> for index, batch in enumerate(DataLoader(dataset, batch_size=32, sampler=sampler)):
    ...     train_on(batch)
    ...     sampler.record_batch(index, 32)
    ...     state.commit()
    >>> sampler.set_epoch(sampler.epoch + 1)

    Call `set_epoch` at the end of an epoch: at its start it would forget the progress that a
    recovery has restored. All ranks need the same length, `seed` and batch size. Shares are made
    equal by repeating the first samples.
    """

    _has_gone_back = False  # A recovery has taken it to an earlier epoch, which has not ended.

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`, with no sample used and in an order of its own."""
        has_gone_back, self._has_gone_back = self._has_gone_back, False
        if has_gone_back and epoch > self.epoch + 1:
            _log.warn(
                f"a recovery took the sampler back to epoch {self.epoch}, which some rank had not "
                f"finished, but set_epoch({epoch}) skips the epochs in between; count epochs in "
                "sampler.epoch or state.epoch, or call optimizer.flush() at the end of each epoch"
            )
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one more batch of `batch_size` samples on every rank as used."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Share out the unused samples among the present ranks."""
        self.num_replicas, self.rank = _queries.size(), _queries.rank()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(int(self.seed + self.epoch)).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        padded = itertools.cycle(self.remaining_indices)
        self.indices = list(itertools.islice(padded, self.rank, self.total_size, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
