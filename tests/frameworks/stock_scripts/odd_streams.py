"""Streams that can be read only once, keep a state, or differ between ranks in small ways."""

import random

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset

import horosign as hs
import horosign.transformers
from frameworks.stock_scripts.uneven import (
    QUIET,
    Noting,
    Numbers,
    Sized,
    by_entropy,
    check,
    of_all_ranks,
    own_part,
    start,
)


class Of(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Once(Sized):
    def __init__(self, numbers):
        super().__init__(numbers)
        self.left = iter(numbers)

    def __iter__(self):
        return self.left


class Files(IterableDataset):
    """Each rank takes every second file, in an order that changes with every pass."""

    def __init__(self):
        self.files = [range(64), range(64, 72), range(72, 88), range(88, 96)]
        self.passes, self.random = 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        self.random.shuffle(self.files)
        order = random.Random(self.passes).sample(self.files, 4)
        return (number for file in order[hs.rank() :: 2] for number in file)


def seen_in(loader):
    return of_all_ranks([number for batch in loader for number in batch.tolist()])


def refilled():
    batch = {}
    for numbers in torch.tensor(own_part(40, 40)).split(4):
        batch["numbers"] = numbers
        yield batch


def with_a_state():
    accelerator = start()
    assert seen_in(accelerator.prepare(DataLoader(Once(own_part(400, 400)), 40))) == [*range(800)]
    loader = accelerator.prepare(DataLoader(Of(refilled), None))
    assert seen_in(batch["numbers"] for batch in loader) == [*range(80)]
    loader = accelerator.prepare(DataLoader(Files(), 4))
    for _ in range(6):
        assert set(seen_in(loader)) == set(range(96))


def in_workers():
    accelerator = start()
    with open(f"numbers{hs.rank()}", "w+") as file:
        file.writelines(f"{number:<99}\n" for number in own_part(400, 400))
        file.seek(0)
        loader = DataLoader(Of(lambda: map(int, file)), 40, num_workers=1)
        assert seen_in(accelerator.prepare(loader)) == [*range(800)]
    check(accelerator, Sized(range(580), by_worker=True), 580, 32, spare=63, num_workers=2)
    check(accelerator, Numbers(range(40), by_worker=True), 40, spare=0, num_workers=1 + hs.rank())


def long_evaluations():
    accelerator = start()
    accelerator._learner.models[0].eval()
    loader = accelerator.prepare(DataLoader(Numbers(range(20_000), by_entropy), 2500))
    gathered = [number for own in loader for number in accelerator.gather_for_metrics(own).tolist()]
    assert sorted(gathered) == [*range(20_000)]
    endless = Of(lambda: iter(random.SystemRandom().random, None))
    assert len(next(iter(accelerator.prepare(DataLoader(endless, 4))))) == 4


def that_end_apart():
    hs.init()
    stream = Numbers([*range(300), *(300 + number for number in own_part(100, 100))])
    with pytest.raises(hs.MismatchError, match="ends with other samples on rank 1 than on rank 0"):
        list(start().prepare(DataLoader(stream, 50)))


def under_trainer():
    import datasets
    from datasets.distributed import split_dataset_by_node

    hs.init()
    args = transformers.TrainingArguments("out", per_device_eval_batch_size=50, **QUIET)
    trainer, rank = horosign.transformers.Trainer(Noting(), args), hs.rank()

    def predicted(stream):
        return sorted(trainer.predict(stream).label_ids)

    def rows(count):
        return list(Numbers(range(count), rows=True))

    assert predicted(Of(lambda: (row | {"path": f"{rank}"} for row in rows(40)))) == [*range(40)]
    whole = datasets.Dataset.from_list(rows(600)).to_iterable_dataset(num_shards=6)
    halves = [datasets.Dataset.from_list(rows(600)[n::2]).to_iterable_dataset(3) for n in (0, 1)]
    for stream in (whole, datasets.concatenate_datasets(halves)):
        shuffled = stream.shuffle(seed=rank, buffer_size=10)
        assert predicted(split_dataset_by_node(shuffled, rank, 2)) == [*range(600)]
    # What `skip` has set aside stays out.
    assert predicted(whole.skip(100).shuffle(seed=rank, buffer_size=10)) == [*range(100, 600)]
    with pytest.raises(ValueError, match="none when it was read again"):
        left = iter(Numbers(own_part(17_000, 17_000), rows=True))
        predicted(Of(lambda: left))
