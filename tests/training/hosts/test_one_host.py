"""voters="hosts" on any device and MPI. The other files here have jobs of several hosts."""

import pytest
import torch

import horosign as hs
from support.training import build, push, weights, whole_numbers

pytestmark = pytest.mark.ranks(2, 3)
SHAPES = [(5, 27), (700,), (3,), (27, 5)]


def mean(parameter, _, *seed):
    return sum(whole_numbers(parameter, rank, *seed) for rank in range(hs.size())) / hs.size()


@pytest.mark.parametrize("name", ["SignAdamW", "SignMuon", "SGD"])
@pytest.mark.parametrize("schedule", [None, hs.Delayed(), hs.Local(2)], ids=str)
def test_the_ranks_of_one_host_step_as_one_rank_would_on_their_mean(device, name, schedule):
    alone = [hs.add_process_set([rank]) for rank in range(hs.size())]
    models = weights(device, SHAPES), weights(device, SHAPES)
    ways = ({"voters": "hosts"}, whole_numbers), ({"process_set": alone[hs.rank()]}, mean)
    for model, (options, make) in zip(models, ways, strict=True):
        inner = build(name, model.parameters())
        optimizer = hs.DistributedOptimizer(inner, schedule=schedule, **options)
        for step in range(4):
            optimizer.zero_grad()
            push(step, make=make)(model)
            optimizer.step()
        optimizer.flush()
    for process_set in alone:
        hs.remove_process_set(process_set)
    assert all(map(torch.equal, *models))
