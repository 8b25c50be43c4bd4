"""Files that earlier releases wrote still open whole."""

import shutil
from pathlib import Path

import pytest
import torch

import horosign as hs
from saved import tiny
from saved.make import STEPS, adapted_model, small_model
from support.reference import array, same_bits
from support.training import (
    SIGN_OPTIMIZERS,
    Rig,
    assert_goes_on,
    push,
)

FORMAT_1 = Path(__file__).parent.parent / "saved" / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("change", [None, "swapped", "converted", "missing"])
def test_a_checkpoint_of_format_2_opens_beside_its_own_frozen_weights_only(device, path, change):
    if hs.rank() == 0:
        shutil.copy(FORMAT_2 / "checkpoint.pt", path)
    model, last = adapted_model(device, 0), hs.size() - 1
    if change is None:
        hs.load_checkpoint(path, model)
        torch.testing.assert_close(model.state_dict(), adapted_model(device, 1).state_dict())
        return
    if hs.rank() == last and change == "missing":
        del model.base
    elif hs.rank() == last:
        model.base.data = model.base.flip(0) if change == "swapped" else model.base.double()
    with pytest.raises(ValueError, match=rf"rank {last}: .*frozen weights differ: 'base' was"):
        hs.load_checkpoint(path, model)
    assert not model.adapter.any() and model.count == 0


@pytest.mark.ranks(2)
def test_a_released_checkpoint_under_local_opens_with_its_outer_momentum(path):
    released = FORMAT_1.with_name("released") / "local.pt"
    net, optimizer = tiny.under_local(0)
    assert hs.load_checkpoint(released, net, optimizer) == {"step": 5}
    hs.save_checkpoint(path, net, optimizer, step=5)
    if hs.rank() == 0:
        files = (torch.load(own, weights_only=True)["ranks"] for own in (path, released))
        for now, then in zip(*files, strict=True):
            for part in (now, then):
                part["state"]["optimizer"] = part["state"]["optimizer"]["state"]
            job, saved = (part["shared"]["optimizer"]["job"] for part in (now, then))
            assert all(momentum.any() for momentum in saved["outer_momenta"].values())
            assert len(saved["outer_momenta"]) == 2
            same = (now["state"], {key: job[key] for key in saved}), (then["state"], saved)
            torch.testing.assert_close(*same, rtol=0, atol=0)


def history(device, name):
    """A new rig, whose references have been through the steps behind the saved files."""
    rig = Rig(small_model(device), (name, None))
    for number, (parameter, expected) in enumerate(rig.references.items()):
        vars(expected).update(ranks=2, lr=2**-7, states=expected.states[:1] * 2)
        for step in range(STEPS):
            expected.step([rig.local(push(step, rank=rank))[number] for rank in range(2)])
        expected.ranks = hs.size()
        assert not same_bits(array(parameter), expected.weight)
    return rig


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
def test_a_checkpoint_of_format_1_from_two_ranks_opens_at_any_size(device, path, name):
    if hs.rank() == 0:
        shutil.copy(FORMAT_1 / "checkpoint.pt", path)
    rig = history(device, name)
    torch.manual_seed(77)
    values = hs.load_checkpoint(path, **{name: rig.optimizer, f"{name}_model": rig.model})
    assert values == {"step": STEPS, "rank": hs.rank() % 2}
    assert torch.initial_seed() == (hs.rank() if hs.size() == 2 else 77)
    for expected in rig.references.values():
        expected.states = [expected.states[rank % 2] for rank in range(hs.size())]
    if hs.size() != 2:
        rig.restart_carries()
    assert_goes_on(rig)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
def test_a_state_dict_of_format_1_opens_whole(device, name):
    rig = history(device, name)
    rig.optimizer.load_state_dict(torch.load(FORMAT_1 / f"{name}.pt", weights_only=True))
    for parameter, expected in rig.references.items():
        parameter.data.copy_(torch.tensor(expected.weight))
        expected.states = expected.states[:1]
    rig.restart_carries()
    assert_goes_on(rig)
