"""The lines that `python -m horosign.bench` offers to paste."""

import pytest
import torch

import horosign as hs
from horosign._collectives.forecast import Job, lines_to_paste, recipes
from support.training import network, push

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(3)
def test_every_line_trains(device):
    job = Job(1e6, 1.0, 1e4, round_trip=30, voters=3, ranks=3)
    for recipe in recipes(job):
        for use in recipe.uses.values():
            model = network(device)
            names = {"hs": hs, "torch": torch, "model": model, "lr": 1e-3}
            exec(lines_to_paste(job, use)[0], names)
            optimizer = names["optimizer"]
            push()(model)
            optimizer.step()
            optimizer.flush()
            assert not torch.equal(model[0].weight, network(device)[0].weight)
