"""What the tests of both schedules share: a model whose gradients every rank can foresee."""

import gc

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference as ref

SHAPES = [(65,), (3, 50), (1,)]


@pytest.fixture
def wreck_cleared():
    """A traceback keeps an optimizer alive, which a later test's broadcast would then flush."""
    yield
    gc.collect()


leaves_a_wreck = pytest.mark.usefixtures("wreck_cleared")


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def gradient(parameter, rank, step):
    """A fifth of it is zeros."""
    rng = np.random.default_rng([rank, step, parameter.numel()])
    values = rng.standard_normal(parameter.shape) * (rng.random(parameter.shape) > 0.2)
    return ref.rounded(values, parameter.dtype)


def give(parameter, values):
    parameter.grad = None if values is None else torch.tensor(values).to(parameter)


def wrap(params, schedule, rule="Signum", lr=0.01, weight_decay=0.1, **options):
    kind = torch.optim.SGD if rule == "SGD" else getattr(hs.optim, rule)
    more = {"momentum": 0.9} if rule == "SGD" else {}
    optimizer = kind(params, lr=lr, weight_decay=weight_decay, **more)
    names = [
        (f"p{i}", p) for i, p in enumerate(p for g in optimizer.param_groups for p in g["params"])
    ]
    return hs.DistributedOptimizer(optimizer, names, schedule=schedule, **options)


def take_steps(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                give(parameter, gradient(parameter, hs.rank(), step))
        optimizer.step()


def values(params):
    return [ref.array(parameter) for parameter in params]


def assert_equal(params, expected):
    for actual, wanted in zip(values(params), expected, strict=True):
        assert ref.same_bits(actual, wanted), (actual, wanted)


def assert_replicas_equal(params):
    for theirs in hs.allgather_object(values(params)):
        assert_equal(params, theirs)


class Twins:
    """Plain SGD under hs.Local, whose steps are exact, and a reference for each dtype."""

    def __init__(self, params, schedule, exchange="allgather"):
        self.params, self.steps = params, 0
        sgd = torch.optim.SGD(params, lr=2**-4)
        self.optimizer = hs.DistributedOptimizer(sgd, schedule=schedule, exchange=exchange)
        kinds = [[p for p in params if p.dtype == dtype] for dtype in {p.dtype for p in params}]
        settings = hs.size(), schedule, exchange == "sharded"
        self.pairs = [(k, ref.LocalTraining(values(k), k[0].dtype, *settings)) for k in kinds]

    def _gradient(self, parameter, rank):
        # Far from the denormals, so that a sixteenth of it is exact.
        return np.round(gradient(parameter, rank, self.steps) * 8) / 8

    def step(self, idle=()):
        """The `idle` ranks only follow it in the reference."""
        for own, reference in self.pairs:
            changes = ([-self._gradient(p, rank) / 16 for p in own] for rank in range(hs.size()))
            reference.step([None if rank in idle else own for rank, own in enumerate(changes)])
        if hs.rank() not in idle:
            for parameter in self.params:
                give(parameter, self._gradient(parameter, hs.rank()))
            self.optimizer.step()
            self.check()
        self.steps += 1

    def check(self):
        for own, reference in self.pairs:
            actual, exists = reference.laid_out(values(own)), reference.exists
            assert ref.same_bits(actual[exists], reference.w[hs.rank()][exists])

    def run(self, *counts, end=None):
        """Each count is the steps up to a flush: of all ranks, or a list with each one's."""
        for count in counts:
            own = count if isinstance(count, list) else [count] * hs.size()
            for step in range(max(own)):
                self.step([rank for rank, steps in enumerate(own) if step >= steps])
            (end or self.optimizer.flush)()
            for _, reference in self.pairs if max(own) else ():
                reference.flush()
            self.check()
            assert_replicas_equal(self.params)
