"""SignMuon is SignAdamW's vote, with both carries, on each rank's own Muon direction."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import horosign as hs
from horosign.optim import _matrices
from support import reference as ref
from support.scheduling import assert_equal, assert_replicas_equal, values
from support.training import fit, network, normal, push, warns, weights

pytestmark = pytest.mark.ranks

SHAPES = [(5, 27), (5, 27), (9, 2, 2), (70,)]
LR, DECAY = 2**-7, 0.1


def noise(parameter, *seed):
    return normal(parameter.shape, *seed).to(parameter)


class Reference(ref.DelayedTraining):
    """Takes each rank's direction as given, since matrix products have no one rounding."""

    def __init__(self, parameter, warmup_steps):
        options = {"dtype": parameter.dtype, "weight_decay": DECAY, "warmup_steps": warmup_steps}
        super().__init__("SignAdamW", ref.array(parameter), hs.size(), LR, **options)
        self.is_matrix = parameter.dim() > 1

    def _rule(self, g, state):
        return ref.carry_rule(g, state) if self.is_matrix else super()._rule(g, state)


def direction(momentum, gradient):
    """Nesterov's momentum with the polynomial applied to its singular values, in fp64."""
    momentum += 0.1 * (gradient - momentum)
    ahead = (0.9 * momentum + 0.1 * gradient).reshape(len(gradient), -1)
    u, s, v = np.linalg.svd(ahead / np.linalg.norm(ahead), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.4 * math.sqrt(max(ahead.shape)) * (u * s @ v).reshape(gradient.shape)


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("schedule", [None, hs.Delayed(2)], ids=["synchronous", "delayed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_step_equals_the_reference(device, dtype, schedule, exchange):
    model = weights(device, SHAPES, dtype)
    optimizer = hs.optim.SignMuon(model.parameters(), LR, weight_decay=DECAY)
    optimizer = hs.DistributedOptimizer(optimizer, schedule=schedule, exchange=exchange)
    references = [Reference(p, 2 if schedule else 99) for p in model]
    momenta, seen = [np.zeros(shape) for shape in SHAPES], {}

    def spy(entries, *others):
        found = _matrices.directions(entries, *others)
        seen.update({e.index: ref.array(d) for e, d in zip(entries, found, strict=True)})
        return found

    for step in range(6):
        optimizer.zero_grad()
        with mock.patch("horosign.optim._muon.directions", spy):
            push(step, make=noise)(model)
            optimizer.step()
        for n, (parameter, reference) in enumerate(zip(model, references, strict=True)):
            own = ref.array(parameter.grad)
            if n in seen:
                expected, own = direction(momenta[n], own), seen[n]
                assert np.linalg.norm(own - expected) < 0.06 * np.linalg.norm(expected)
            reference.step(hs.allgather_object(own))
        assert_equal(model, [reference.weights[hs.rank()] for reference in references])
    optimizer.flush()
    assert sorted(seen) == [0, 1, 2]
    assert_equal(model, [reference.flush() for reference in references])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Muon", "SignMuon"])
def test_matrices_of_one_shape_are_orthogonalised_together_once_a_step(device, name):
    model = network(device, (6, 16, 16, 16, 16, 3))
    optimizer = hs.DistributedOptimizer(getattr(hs.optim, name)(model, LR))
    for step in range(6):
        with mock.patch.object(
            _matrices, "_orthogonalised", wraps=_matrices._orthogonalised
        ) as spy:
            optimizer.zero_grad()
            fit(device, step)(model)
            optimizer.step()
    assert sorted(call.args[0].shape for call in spy.call_args_list) == [(1, 16, 6), (3, 16, 16)]
    assert_replicas_equal(list(model.parameters()))


@pytest.mark.ranks(2)
def test_a_nan_skips_the_step_and_a_missing_gradient_counts_as_zeros(device):
    model = weights(device, SHAPES)
    optimizer = hs.optim.SignMuon(model.parameters(), LR)
    optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters())
    push(0, make=noise, only=[0, 3] if hs.rank() else None)(model)
    optimizer.step()
    before = values([*model, *(optimizer.state[p]["exp_avg"] for p in model)])
    model[0].grad[2, 2] = math.inf if hs.rank() else 0
    with warns("'0' on rank 1", "skipped"):
        optimizer.step()
    assert_equal([*model, *(optimizer.state[p]["exp_avg"] for p in model)], before)
    assert_replicas_equal(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["Muon", "SignMuon"])
def test_a_checkpoint_resumes_exactly(device, name, tmp_path):
    models = [weights(device, SHAPES, torch.bfloat16) for _ in range(2)]
    kind = getattr(hs.optim, name)
    pairs = [(m, hs.DistributedOptimizer(kind(m.parameters(), LR))) for m in models]

    def train(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            push(step, make=noise)(model)
            optimizer.step()

    train(*pairs[0])
    hs.save_checkpoint(tmp_path / "c.pt", *pairs[0])
    hs.load_checkpoint(tmp_path / "c.pt", *pairs[1])
    for pair in pairs:
        train(*pair)
    assert_equal(models[1], values(models[0]))


@pytest.mark.ranks(1)
def test_async_is_refused_for_the_carry(device):
    with pytest.raises(ValueError, match="SignMuon makes up for each ballot"):
        hs.DistributedOptimizer(hs.optim.SignMuon(network(device), LR), schedule=hs.Async())
