"""hs.optim on its own: a world of one rank, without MPI."""

import copy
import gc
import inspect
import math

import pytest
import torch

import horosign as hs
from horosign.optim._bucket import Bucket
from support import reference
from support.reference import array, same_bits
from support.training import (
    DTYPES,
    SIGN_OPTIMIZERS,
    assert_same,
    awkward,
    build,
    push,
    snapshot,
    weights,
)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        push(step, make=awkward, rank=0, only=None if step % 3 else [1])(model)
        optimizer.step()


@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_equal_the_reference(name, dtype):
    model = weights("cpu", [(), (65,), (0,), (2, 3, 4, 5)], dtype)
    model[3].data = model[3].data.contiguous(memory_format=torch.channels_last)
    optimizer = getattr(hs.optim, name)(model.parameters(), lr=1e-3)
    references = [reference.Training(name, array(p), 1, 1e-3, dtype=dtype) for p in model]
    for step in range(6):
        train(model, optimizer, [step])
        for parameter, expected in zip(model, references, strict=True):
            gradient = None if parameter.grad is None else array(parameter.grad)
            assert same_bits(array(parameter), expected.step([gradient]))
    assert not hs.is_initialized()


@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
def test_a_state_dict_or_a_copy_goes_on_with_the_same_bits(name):
    model = weights("cpu", dtype=torch.bfloat16)
    optimizer = build(name, model.parameters(), lr=1e-3)
    train(model, optimizer, range(3))
    twin = copy.deepcopy(model)
    loaded = build(name, twin.parameters())
    loaded.load_state_dict(optimizer.state_dict())
    runs = [(model, optimizer), (twin, loaded), copy.deepcopy((model, optimizer))]
    for run in runs:
        train(*run, range(3, 6))
        assert_same(snapshot(*run), snapshot(*runs[0]))


def test_momentum_decays_to_zero_rather_than_sticking_at_a_denormal():
    (parameter,) = weights("cpu", [(3,)])
    optimizer = hs.optim.Signum([parameter], lr=1e-3)
    for value in [1e-36] + [0] * 30:
        parameter.grad = torch.full((3,), float(value))
        optimizer.step()
    assert optimizer.state[parameter]["momentum_buffer"].tolist() == [0, 0, 0]


def test_a_nan_skips_the_step():
    model = weights("cpu")
    optimizer = build("SignAdamW", model.parameters())
    train(model, optimizer, range(2))
    before = snapshot(model, optimizer)
    model[2].grad[0] = math.nan
    with pytest.warns(UserWarning, match=r"parameter\.2.*skipped"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


def test_autograd_notices_that_a_step_changed_the_weights():
    model = weights("cpu")
    loss = model[1].square().sum()
    train(model, build("SignSGD", model.parameters()), [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SignSGD", {"lr": -1}),
        ("SignSGD", {"lr": math.nan}),
        ("SignSGD", {"weight_decay": -1}),
        ("Signum", {"momentum": 1}),
        ("Lion", {"betas": (0.9,)}),
        ("SignAdamW", {"betas": (0.9, 1)}),
        ("SignAdamW", {"eps": 0}),
    ],
)
def test_options_out_of_range_are_refused_by_name(name, options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        build(name, weights("cpu").parameters(), **options)


def test_sign_adamw_takes_the_arguments_of_adamw_and_stores_no_more():
    theirs = inspect.signature(torch.optim.AdamW).parameters
    assert list(inspect.signature(hs.optim.SignAdamW).parameters) == list(theirs)
    runs = []
    usual = {name: theirs[name].default for name in ("amsgrad", "maximize", "differentiable")}
    rate = torch.tensor(theirs["lr"].default, dtype=torch.float64)
    for options in [{}, {"lr": rate, "fused": True, "foreach": False, "capturable": True, **usual}]:
        model = weights("cpu")
        optimizer = hs.optim.SignAdamW(model.parameters(), **options)
        train(model, optimizer, range(3))
        runs.append(snapshot(model, optimizer))
        (group,) = optimizer.state_dict()["param_groups"]
        assert group.keys() == {"params", "lr", "betas", "eps", "weight_decay"}
    assert_same(*runs)


@pytest.mark.parametrize("name", ["amsgrad", "maximize", "differentiable"])
def test_sign_adamw_refuses_what_would_change_the_result_also_in_a_group(name):
    first, second, _ = weights("cpu")
    with pytest.raises(ValueError, match=f"{name}=True; "):
        hs.optim.SignAdamW([first], **{name: True})
    optimizer = hs.optim.SignAdamW([{"params": [first], name: False, "fused": True}])
    with pytest.raises(ValueError, match=f"{name}=True; "):
        optimizer.add_param_group({"params": [second], name: True})
    assert len(optimizer.param_groups) == 1


def test_under_sign_adamw_a_padding_row_steps_back_and_forth_by_the_rate():
    table = torch.nn.Embedding(3, 2, padding_idx=0)
    optimizer, seen = hs.optim.SignAdamW(table.parameters(), lr=2**-7, weight_decay=0), []
    for _ in range(4):
        table(torch.arange(3)).sum().backward()
        optimizer.step()
        seen.append(table.weight[0, 0].item())
    assert seen == [-(2**-7), 0, -(2**-7), 0]


def test_the_state_of_another_rule_or_model_is_refused_and_changes_nothing():
    model, other = weights("cpu"), weights("cpu", [(5, 27), (71,), (3,)])
    lion, signum = build("Lion", model.parameters()), build("Signum", model.parameters())
    foreign = build("Lion", other.parameters())
    train(model, lion, range(2))
    train(other, foreign, range(2))
    before = snapshot(model, lion)
    with pytest.raises(ValueError, match="not a Lion's"):
        lion.load_state_dict(signum.state_dict())
    with pytest.raises(ValueError, match="another model"):
        lion.load_state_dict(foreign.state_dict())
    assert_same(snapshot(model, lion), before)


@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
def test_tensors_that_change_their_form_in_place_after_steady_steps_are_noticed(name):
    ends = []
    for transposes in (False, True):
        model = weights("cpu", [(9, 9), (70,)])
        optimizer = build(name, model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            push(step, make=awkward, rank=0)(model)
            state = [own for own in optimizer.state[model[0]].values() if torch.is_tensor(own)]
            chosen = {2: [model[0].grad], 3: state, 4: [model[0]]}.get(step, [])
            for tensor in chosen if transposes else ():
                tensor.data = tensor.data.t().contiguous().t()
            optimizer.step()
        ends.append(snapshot(model, optimizer))
    assert_same(*ends)


@pytest.mark.parametrize("name", [*SIGN_OPTIMIZERS, "Muon", "SignMuon"])
def test_torchs_default_dtype_changes_no_bit(name):
    """bfloat16 cannot count past 256."""

    def run(default):
        model = weights("cpu")
        optimizer = build(name, model.parameters())
        train(model, optimizer, [1])
        for state in optimizer.state.values():
            state["step"] = 300
        torch.set_default_dtype(default)
        try:
            train(model, optimizer, range(4))
        finally:
            torch.set_default_dtype(torch.float32)
        return snapshot(model, optimizer)

    assert_same(run(torch.bfloat16), run(torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sign_muon_holds_four_bytes_a_matrix_weight_between_cast_and_commit(dtype, monkeypatch):
    def alive():
        tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        return sum(storage.nbytes() for storage in storages.values())

    def commit(*args, stock=Bucket.commit):
        at_commits.append(alive())
        stock(*args)

    model, at_commits = weights("cpu", [(128, 128)], dtype), []
    optimizer = hs.optim.SignMuon(model.parameters(), lr=1e-3)
    train(model, optimizer, [1])
    monkeypatch.setattr(Bucket, "commit", commit)
    gc.collect()
    before = alive()
    optimizer.step()
    assert round((at_commits[0] - before) / 128**2) == 4
