"""A script for each framework as its users write them, with switches and a record of the run.

    python -m frameworks.stock_scripts.trainer '{"schedule": "local"}'

With `stock`, a script leaves out its one change.
"""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import horosign as hs

SAMPLES, BATCH, ACCUMULATION, EPOCHS = 46, 2, 2, 2
HELD_OUT = 7
STEPS_AN_EPOCH = 6  # On 2 ranks.
FEATURES = 256
SCHEDULES = {"local": hs.Local(4, 0.8, 0.6), "delayed": hs.Delayed(), "async": hs.Async()}
SCHEDULES["warming"] = hs.Local(4, warmup_steps=100)
OPTIMIZERS = {"signadamw": hs.optim.SignAdamW, "signum": hs.optim.Signum, "sgd": torch.optim.SGD}
OPTIMIZERS["adamw"] = torch.optim.AdamW


def rank():
    return dist.get_rank() if dist.is_initialized() else int(os.getenv("RANK", 0))


def options_for(schedule):
    voters = {"voters": os.environ["VOTERS"]} if "VOTERS" in os.environ else {}
    return voters | ({"schedule": SCHEDULES[schedule]} if schedule else {})


def optimizer_for(name, model, wrapped=False):
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
    if wrapped:
        hs.init()
    return hs.DistributedOptimizer(optimizer) if wrapped else optimizer


def network(norm=False, dropout=0.1):
    channels = [torch.nn.Unflatten(1, (4, -1)), torch.nn.BatchNorm1d(4), torch.nn.Flatten()]
    return torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 1024),
        *channels * norm,
        torch.nn.Tanh(),
        torch.nn.Dropout(dropout),
        torch.nn.Linear(1024, 1),
    )


def points(count):
    """Each with its number."""
    values = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(torch.arange(count), values, values[:, :1])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[number] for number in range(len(self.samples)))


def disturb(place):
    """SIGNALS lists RANK:PLACE:NAME, where a place is a batch's number. SLOW names a rank."""
    time.sleep(0.03 * (os.getenv("SLOW") == str(rank())))
    for who, where, name in (own.split(":") for own in os.getenv("SIGNALS", "").split()):
        if (who, where) == (str(rank()), str(place)):
            signal.raise_signal(signal.Signals[f"SIG{name}"])


class Record(dict):
    def __init__(self):
        super().__init__(samples=[], collectives=[], evaluated=[])

    def batch(self, numbers):
        self["samples"].append(numbers.tolist())
        disturb(len(self["samples"]))
        world = dist.group.WORLD
        if world and dist.get_backend() == "undefined":  # An older torch counts only in its parts.
            world = world._get_backend(torch.device("cpu"))
        self["collectives"].append(world._get_sequence_number_for_group() if world else 0)

    def evaluation(self, model):
        disturb(f"evaluation{len(self['evaluated'])}")
        self["evaluated"].append(sum(float(p.detach().double().sum()) for p in model.parameters()))

    def save(self, model, **more):
        weights = {key: value.clone() for key, value in model.state_dict().items()}
        sent = hs.comm_stats() if hs.is_initialized() else None
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        record = {**self, **more, "weights": weights, "sent": sent, "trainable": trainable}
        torch.save(record, f"record{rank()}.pt")


def from_command_line(main):
    main(**json.loads(sys.argv[1]))
