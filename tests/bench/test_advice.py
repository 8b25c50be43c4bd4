"""The lines that `python -m horosign.bench` offers to paste."""

import pytest
import torch

import horosign as hs
from horosign._collectives.forecast import Job, recipes
from support.training import network, push

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(3)
def test_every_line_trains(device):
    for recipe in recipes(Job(1e6, 1.0, 1e4, round_trip=30, voters=3, ranks=3))[1:]:
        for arguments in (recipe.from_scratch, recipe.to_fine_tune):
            model = network(device)
            names = {"hs": hs, "torch": torch, "model": model, "lr": 1e-3}
            optimizer = eval(f"hs.DistributedOptimizer({arguments})", names)
            push()(model)
            optimizer.step()
            optimizer.flush()
            assert not torch.equal(model[0].weight, network(device)[0].weight)
