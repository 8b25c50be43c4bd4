"""Scripts whose ranks have unlike streams, empty batches and unlike numbers of labels."""

import math
import random

import lightning
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import horosign as hs
import horosign.accelerate
import horosign.transformers
from frameworks.stock_scripts import SCHEDULES, trainer
from horosign.lightning import HorosignStrategy

QUIET = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}


class Numbers(IterableDataset):
    def __init__(self, numbers, shuffle=None, by_worker=False, rows=False):
        self.numbers, self.shuffle, self.by_worker = list(numbers), shuffle, by_worker
        self.rows = rows

    def __iter__(self):
        numbers, worker = list(self.numbers), get_worker_info()
        if self.by_worker and worker:
            numbers = worker.dataset.numbers[worker.id :: worker.num_workers]
        if self.shuffle:
            self.shuffle(numbers)
        return ({"x": float(n), "labels": n} if self.rows else n for n in numbers)


class Sized(Numbers):
    def __len__(self):
        return len(self.numbers)


def by_entropy(numbers):
    random.SystemRandom().shuffle(numbers)


def own_part(*counts):
    first = sum(counts[: hs.rank()])
    return range(first, first + counts[hs.rank()])


def of_all_ranks(numbers):
    return sorted(number for own in hs.allgather_object(numbers) for number in own)


def check(accelerator, stream, total, batch_size=4, spare=None, **options):
    """Training gets all samples and so many `spare` ones at most, and an evaluation each once."""
    loader = accelerator.prepare(DataLoader(stream, batch_size, **options))
    what = vars(stream), batch_size, options
    (model,) = accelerator._learner.models
    for _ in range(2):
        model.train()
        random.seed(hs.rank())
        batches = [torch.atleast_1d(torch.as_tensor(batch)).tolist() for batch in loader]
        assert len(set(hs.allgather_object(len(batches)))) == 1, what
        assert not isinstance(stream, Sized) or len(loader) == len(batches), what
        seen = of_all_ranks([number for batch in batches for number in batch])
        assert options.get("drop_last") or set(seen) == set(range(total)), what
        assert spare is None or len(seen) <= total + spare, what
    model.eval()
    tensors, objects = [], []
    for batch in map(torch.as_tensor, loader):
        tensors += accelerator.gather_for_metrics({"x": batch})["x"].tolist()
        objects += accelerator.gather_for_metrics(torch.atleast_1d(batch).tolist())
    assert sorted(tensors) == list(range(total)) and objects == tensors, what
    return tensors


def start():
    accelerator = horosign.accelerate.Accelerator()
    accelerator.prepare(torch.nn.Linear(1, 1))
    return accelerator


def streams():
    accelerator, spare, large = start(), 4 * hs.size() - 1, {"batch_size": 64, "spare": 191}
    assert check(accelerator, Numbers(range(301)), 301, **large) == list(range(301))
    check(accelerator, Numbers(range(301), random.shuffle), 301, **large)
    check(accelerator, Numbers(range(41), by_entropy), 41, spare=spare)
    check(accelerator, Numbers(range(601), by_entropy), 601, **large)
    check(accelerator, Sized(range(13)), 13, spare=spare)
    check(accelerator, Numbers(range(13)), 13, drop_last=True, spare=0)
    check(accelerator, Numbers(range(1)), 1)
    check(accelerator, Numbers(range(7)), 7, None)
    check(accelerator, Numbers(torch.arange(11).split(4)), 11, None)
    for counts in [(8, 8, 8), (5, 18, 2), (300, 310, 1), (0, 6, 0)]:
        for kind in (Numbers, Sized):
            check(accelerator, kind(own_part(*counts)), sum(counts[: hs.size()]), max(counts) // 4)
    if hs.size() == 3:  # As if two of them were on one host.
        check(accelerator, Numbers(range(16) if hs.rank() else range(16, 24)), 24, spare=0)


def streams_in_workers():
    accelerator = start()
    check(accelerator, Numbers(range(13), by_worker=True), 13, 2, num_workers=2)
    assert check(accelerator, Numbers(range(301)), 301, 16, num_workers=2) == list(range(301))
    check(accelerator, Sized(range(13), by_worker=True), 13, 2, num_workers=2, drop_last=True)
    check(accelerator, Sized(own_part(3, 14), by_worker=True), 17, 2, num_workers=2)
    check(accelerator, Numbers(range(41), by_entropy), 41, num_workers=2)
    shuffled = Numbers(range(700), random.shuffle, by_worker=True)
    check(accelerator, shuffled, 700, 32, spare=128, num_workers=2, persistent_workers=True)


def streams_that_part():
    list(start().prepare(DataLoader(Numbers(range(300 + 10 * hs.rank())), 4)))


class Noting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x, labels):
        self.seen += labels.tolist() * self.training
        return {"loss": (super().forward(x[:, None]) * 0).sum() + x.mean(), "logits": x}


def streams_under_trainer():
    import datasets

    hs.init()
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    rows = datasets.Dataset.from_list(list(Numbers(range(40), rows=True)))
    for stream, steps in [
        (Numbers(own_part(12, 28), rows=True), 7),
        (rows.to_iterable_dataset().shuffle(), 5),
        (rows.to_iterable_dataset(num_shards=4).shuffle(buffer_size=3), 5),
    ]:
        args = transformers.TrainingArguments("out", max_steps=steps, **sizes, **QUIET)
        own = horosign.transformers.Trainer(
            Noting(), args, train_dataset=stream, schedule=SCHEDULES["local"]
        )
        own.train()
        assert set(of_all_ranks(own.model.seen)) == set(range(40))
    for numbers in (range(11), own_part(2, 9)):
        found = own.predict(Numbers(numbers, by_entropy, rows=True))
        assert sorted(found.label_ids) == sorted(found.predictions) == list(range(11))
        assert abs(found.metrics["test_loss"] - 5) < 1e-5


class Task(lightning.LightningModule):
    def __init__(self, step, kind=torch.optim.SGD):
        super().__init__()
        self.weight, self.step, self.kind = torch.nn.Parameter(torch.zeros(1)), step, kind
        self.seen = []

    def training_step(self, batch, _):
        return self.step(self, batch)

    def on_before_optimizer_step(self, _):
        self.mean = self.weight.grad.item()

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.01)


def fit(task, loader, schedule=None, **options):
    options = {"logger": False, "max_epochs": 1, "enable_checkpointing": False, **options}
    strategy = HorosignStrategy(schedule=schedule)
    lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options).fit(task, loader)
    return task


def streams_under_lightning():
    def step(task, batch):
        task.seen += batch.tolist()
        task.log("rank", float(hs.rank()), sync_dist=True)
        return task.weight.sum()

    hs.init()
    for kind in (Numbers, Sized):
        task = fit(Task(step), DataLoader(kind(own_part(3, 14)), 2), max_epochs=2)
        assert set(of_all_ranks(task.seen)) == set(range(17)) and task.global_step == 14
    task = fit(
        Task(step), DataLoader(Numbers(own_part(3, 14)), 2), SCHEDULES["local"], max_epochs=2
    )
    assert of_all_ranks(task.seen) == sorted([*range(17)] * 2)
    batches = torch.tensor(own_part(3, 14)).split(2)
    for bare in (Numbers(batches), iter(batches), DataLoader(own_part(3, 14), 2)):
        task = fit(Task(step), bare, use_distributed_sampler=False)
        assert set(of_all_ranks(task.seen)) == set(range(17)) and task.global_step == 7


def empty_batches():
    constant = torch.ones(3, requires_grad=True).sum

    def step(task, number):
        return constant() if hs.rank() == number // 2 else task.weight.sum() * 8

    task = fit(Task(step), list(range(4)), gradient_clip_val=1.0)
    assert task.mean == 4 and abs(task.weight.item() + 0.04) < 1e-6

    accelerator, model = horosign.accelerate.Accelerator(), torch.nn.Linear(1, 1, bias=False)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(constant() if hs.rank() else model.weight.sum() * 8)
    assert model.weight.grad.item() == 4


class Listing(Logger):
    name = version = "listing"

    def __init__(self):
        self.losses = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.losses += [metrics["loss"]] if "loss" in metrics else []


def lightnings_logs():
    def step(task, number):
        if hs.rank() and number % 2:
            task.log("of one rank", 1.0, sync_dist=True)
        task.log("loss", number + 4.0 * hs.rank(), sync_dist=True, batch_size=1 + 2 * hs.rank())
        return task.weight.sum()

    for schedule, expected in [(None, [4, 6, 8]), (SCHEDULES["local"], [3, 4, 8])]:
        task, logger = Task(step, hs.optim.SignAdamW), Listing()
        fit(task, list(range(7)), schedule, logger=logger, log_every_n_steps=2)
        assert hs.rank() or logger.losses == expected, logger.losses
        assert task.trainer.callback_metrics["loss"] == 9

    def step_without_tokens(task, _):
        loss, tokens = (math.nan, 0) if hs.rank() else (4.0, 5)
        task.log("loss", loss, sync_dist=True, batch_size=tokens)
        task.log("all", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=tokens)
        return task.weight.sum()

    for kind, callbacks in [(torch.optim.SGD, []), (hs.optim.SignAdamW, [EarlyStopping("loss")])]:
        task, logger = Task(step_without_tokens, kind), Listing()
        fit(task, [0, 1, 2], logger=logger, log_every_n_steps=1, callbacks=callbacks)
        assert hs.rank() or logger.losses == [4, 4, 4], logger.losses
        assert task.trainer.callback_metrics["all"] == 4

    def step_of_one_rank(task, _):
        task.log(f"of {hs.rank()}", 1.0 + hs.rank(), on_step=False, on_epoch=True, sync_dist=True)
        return task.weight.sum()

    task = fit(Task(step_of_one_rank), DataLoader(Numbers(own_part(1, 2))), SCHEDULES["local"])
    assert task.trainer.callback_metrics == {"of 0": 1, "of 1": 2}


class Evaluated(Task):
    def __init__(self, collective=lambda task, batch: None):
        super().__init__(lambda task, _: task.weight.sum())
        self.collective = collective
        self.sums = torch.nn.ModuleList(torchmetrics.SumMetric() for _ in range(6))

    def validation_step(self, batch, _, dataloader_idx=0):
        batch, options = batch.float(), {"sync_dist": True, "batch_size": len(batch)}
        self.collective(self, batch)
        self.log("mean", batch.mean(), on_step=True, **options)
        self.log("min", batch.min(), reduce_fx="min", **options)
        self.log("own", 7.0)
        self.sums[dataloader_idx].update(batch)
        self.log("sum", self.sums[dataloader_idx])

    test_step = validation_step


def lightnings_evaluations():
    hs.init()
    cases = [
        (DataLoader([9, 1, 2], 1), [9, 1, 2]),
        (DataLoader(Numbers(own_part(0, 3)), 2), range(3)),
        (DataLoader([5], 2), [5]),
        (DataLoader(range(1, 8), 3, drop_last=True), range(1, 8)),
        (DataLoader(range(9), 2, sampler=[8, 1, 3]), [8, 1, 3]),
        (DataLoader(Sized(own_part(5, 0)), 2), range(5)),
    ]
    expected = [
        {"mean_epoch": sum(own) / len(own), "min": min(own), "own": 7, "sum": sum(own)}
        for _, own in cases
    ]
    task = Evaluated()
    task.val_dataloader = lambda: cases[2][0]
    callbacks = [EarlyStopping("own"), ModelCheckpoint("out", monitor="mean_epoch")]
    options = {"callbacks": callbacks, "enable_checkpointing": True, "max_epochs": 2}
    own = fit(task, [0], **options).trainer
    assert own.callback_metrics["mean"] == own.callback_metrics["sum"] == 5
    for _ in range(2):
        found = own.test(task, [loader for loader, _ in cases], verbose=False)
        found = [{key.partition("/")[0]: n for key, n in one.items()} for one in found]
        assert found == [pytest.approx(one) for one in expected], found

    def gather(task, batch):
        gathered.append(task.all_gather(batch).tolist())

    # all_gather gives what it does under DDP's padding.
    for size, expected in [(2, [[[0, 2], [1, 0]]]), (1, [[[0], [1]], [[2], [2]]])]:
        gathered = []
        own.validate(Evaluated(gather), DataLoader(range(3), size), verbose=False)
        assert gathered == expected[: 1 if hs.rank() else None]
    with pytest.raises(hs.MismatchError, match="first dimension at most"):
        ragged = Evaluated(lambda task, _: task.all_gather(torch.ones(1, 1 + hs.rank())))
        own.validate(ragged, DataLoader(range(2)))

    def barrier(*_):
        torch.distributed.barrier()

    with pytest.raises(hs.MismatchError, match="DistributedSampler"):
        own.validate(Evaluated(barrier), DataLoader(range(3)))
    padded = DataLoader(range(3), sampler=DistributedSampler(range(3)))
    own.validate(Evaluated(barrier), padded, verbose=False)


def trainers_logs(schedules):
    """With a rate of 0, all runs have the losses of the one that averages."""
    rows = trainer.texts(28)
    for row in rows[9:12:2]:  # All that rank 1 has in the third step.
        row["labels"] = torch.full_like(row["labels"], -100)

    class Bypassing(horosign.transformers.Trainer):
        def training_step(self, *args):
            with self.accelerator._gathering_alone():
                return transformers.Trainer.training_step(self, *args)

    def losses(logging_steps, **options):
        torch.manual_seed(0)
        args = transformers.TrainingArguments(
            "out",
            learning_rate=0,
            num_train_epochs=1,
            logging_steps=logging_steps,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            train_sampling_strategy="sequential",
            **QUIET,
        )
        optimizer = hs.optim.Signum, {"lr": 0}
        own = (Bypassing if logging_steps > 1 else horosign.transformers.Trainer)(
            trainer.gpt(0), args, train_dataset=rows, optimizer_cls_and_kwargs=optimizer, **options
        )
        result, (*logs, last) = own.train(), own.state.log_history
        assert result.training_loss == result.metrics["train_loss"] == last["train_loss"]
        return [(log["step"], log["epoch"], log["loss"]) for log in logs], last["train_loss"]

    for logging_steps, names in schedules.items():
        expected = losses(logging_steps, op=hs.Average)
        for name in names:
            found = losses(logging_steps, schedule=SCHEDULES.get(name))
            torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)

    class Masked(torch.nn.Linear):
        def forward(self, targets):
            return {"loss": self.weight.sum() * 0 + 4 * targets.ne(-100).any()}

    rows = [{"targets": torch.full((4,), label)} for label in (1, -100)]
    sizes = {"per_device_train_batch_size": 1, "max_steps": 1}
    args = transformers.TrainingArguments("out", label_names=["targets"], **sizes, **QUIET)
    own = horosign.transformers.Trainer(Masked(1, 1), args, train_dataset=rows)
    assert own.train().training_loss == 4


def muon_as_a_class():
    def muons(optimizer):
        return {p for group in optimizer.param_groups if group["muon"] for p in group["params"]}

    def train(folder, steps, resume=None, **chosen):
        args = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=steps, save_steps=1, weight_decay=0.1
        )
        own = horosign.transformers.Trainer(model, args, train_dataset=trainer.texts(8), **chosen)
        own.train(resume)
        return own.optimizer

    model, recipe = trainer.gpt(), {"optimizer_cls_and_kwargs": (hs.optim.Muon, {"lr": 0.01})}
    for steps, resume in [(1, None), (2, "out/checkpoint-1")]:
        optimizer = train("out", steps, resume, **recipe)
        assert muons(optimizer) == muons(hs.optim.Muon(model, 0.01)) != set()
        decays = {(p.dim(), g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
        assert decays == {(2, 0.1), (1, 0)}

    groups = [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (2, 1)]
    train("unsplit", 1, optimizers=(hs.optim.Muon(groups, 0.01), None))
    assert len(train("unsplit", 2, "unsplit/checkpoint-1", **recipe).param_groups) == 2
