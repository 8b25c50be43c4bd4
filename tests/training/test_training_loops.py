"""The loops that people write, each when voting and when averaging, against the reference."""

import contextlib
import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import horosign as hs
from support.reference import array
from support.training import (
    DTYPES,
    Rig,
    awkward,
    batch,
    build,
    every_mode,
    fit,
    in_turn,
    network,
    normal,
    push,
    seeded,
    warns,
    weights,
)

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(2)
@every_mode
def test_parameter_groups_may_differ_and_be_added(device, mode):
    model = weights(device)
    groups = [{"params": [model[1]], "lr": 2**-9, "weight_decay": 0.5}, {"params": [model[0]]}]
    rig = Rig(model, mode, groups_of=groups)
    for step in range(6):
        if step == 3:
            rig.optimizer.add_param_group({"params": [model[2]], "lr": 2**-6})
        model.zero_grad()
        rig.step(push(step))
    assert rig.references[model[2]].commits == 3
    assert rig.optimizer._parameter_names[model[2]] == "2"


@pytest.mark.ranks(2)
@every_mode
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scheduler_may_be_made_before_or_after_wrapping(device, capsys, mode, when):
    def schedule(optimizer):  # This one changes the momentum too.
        return lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=10)

    rig = Rig(network(device), mode, before=schedule if when == "before" else None)
    scheduler = rig.made_before or schedule(rig.optimizer)
    plain = schedule(build(mode[0], [torch.zeros(1)]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        warnings.filterwarnings("error", "Seems like")
        for step in range(4):
            rig.step(fit(device, step))
            scheduler.step()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(4):
            plain.step()
    assert [rig.optimizer.param_groups[0]["lr"]] == plain.get_last_lr()
    assert "no longer sends" not in capsys.readouterr().err


@pytest.mark.ranks(2)
@every_mode
def test_step_takes_a_closure_and_returns_its_loss(device, mode):
    rig = Rig(network(device), mode)

    def closure():
        rig.optimizer.zero_grad()
        fit(device, step)(rig.model)
        return step

    for step in range(3):
        local = rig.local(fit(device, step))
        with torch.no_grad():
            assert rig.optimizer.step(closure=closure) == step
        rig.check(local)


@pytest.mark.ranks(3)
@every_mode
@pytest.mark.parametrize("way", ["backward_passes_per_step", "no_sync", "several backwards"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate(device, capsys, mode, way, set_to_none):
    passes_per_step = 3 if way == "backward_passes_per_step" else 1
    rig = Rig(weights(device), mode, backward_passes_per_step=passes_per_step)
    for step, passes in enumerate([3, 3, 2, 3]):  # One accumulation is short.
        runs = [push(step, n) for n in range(passes)]
        local = rig.local(in_turn(*runs))
        rig.optimizer.zero_grad(set_to_none=set_to_none)
        for n, run in enumerate(runs):
            holds_back = way == "no_sync" and n < 2
            with rig.optimizer.no_sync() if holds_back else contextlib.nullcontext():
                run(rig.model)
        rig.optimizer.step()
        rig.check(local)
    loses_overlap = rig.votes and way == "several backwards" and hs.rank() == 0
    assert ("no longer sends" in capsys.readouterr().err) == loses_overlap


@pytest.mark.ranks(3)
@every_mode
def test_clipping_by_norm_acts_on_what_the_gradients_hold(device, mode):
    rig = Rig(network(device), mode)

    def clip(model):
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01

    def clip_the_mean(means):
        twin = copy.deepcopy(rig.model)
        for parameter, mean in zip(twin.parameters(), means, strict=True):
            parameter.grad = torch.tensor(mean, device=device)
        clip(twin)
        return [array(parameter.grad) for parameter in twin.parameters()]

    for step in range(4):
        run = in_turn(fit(device, step), clip)
        local = rig.local(run if rig.votes else fit(device, step))
        rig.optimizer.zero_grad()
        run(rig.model)
        rig.optimizer.step()
        rig.check(local, after_reducing=clip_the_mean)


@pytest.mark.ranks(2)
@every_mode
def test_autocast(device, mode):
    def run(model):
        with torch.autocast(device, torch.bfloat16):
            output = model(batch(device, step))
        assert output.dtype == torch.bfloat16
        output.float().square().mean().backward()

    rig = Rig(network(device), mode)
    for step in range(3):  # noqa: B007
        rig.step(run)


@pytest.mark.ranks(2)
@every_mode
def test_parameters_may_be_frozen_and_unfrozen(device, mode):
    model = network(device)
    model[0].requires_grad_(False)
    start = array(model[0].weight)
    rig = Rig(model, mode, options={"weight_decay": 0.1})
    for step in range(6):
        if step == 2:
            assert np.array_equal(array(model[0].weight), start)
            model[0].requires_grad_(True)
        if step == 4:
            model[2].requires_grad_(False)
        rig.step(fit(device, step))
    assert [rig.references[model[n].weight].commits for n in (0, 2, 4)] == [4, 4, 6]


@pytest.mark.ranks(2)
@every_mode
def test_tied_weights(device, mode):
    model = network(device, (6, 6, 6, 6))
    model[4].weight = model[0].weight
    rig = Rig(model, mode, groups=4)
    for step in range(3):
        rig.step(fit(device, step))


@pytest.mark.ranks(2)
@every_mode
@pytest.mark.parametrize("shapes", [[(0,)], [(0, 3), (5,), (0,)]])
def test_empty_parameters(device, mode, shapes):
    rig = Rig(weights(device, shapes), mode, groups=[[]])
    for step in range(3):
        rig.step(push(step))


@pytest.mark.ranks(3)
@every_mode
def test_each_rank_may_leave_other_parameters_unused(device, mode):
    model = weights(device, [(70,), (9,), (130,), (4,), (6,)])
    rig = Rig(model, mode, options={"weight_decay": 0.1}, groups=3)
    for step in range(12):
        only = np.flatnonzero(seeded(hs.rank(), step).random_sample(4) < 0.4).tolist()
        rig.step(push(step, only=[] if step == 5 else only))
    assert model[4].grad is None and rig.references[model[4]].commits == 0


def embedding(device, rows=20):
    return torch.nn.Embedding.from_pretrained(
        normal((rows, 4), 0, device=device), freeze=False, sparse=True
    )


def look_up(device, step):
    tokens = torch.tensor(seeded(hs.rank(), step).randint(0, 10, 6), device=device)
    return lambda model: model(tokens).backward(60 * normal((6, 4), step, device=device).round())


@pytest.mark.ranks(3)
@every_mode
def test_sparse_embedding_gradients(device, mode):
    options = {"momentum": 0} if mode[0] == "SGD" else {}
    rig = Rig(embedding(device), mode, options=options)
    for step in range(4):
        is_idle = (step, hs.rank()) == (2, 1)
        rig.step((lambda _: None) if is_idle else look_up(device, step))
        assert rig.model.weight.grad.is_sparse if not is_idle else True


@pytest.mark.ranks(2)
@every_mode
def test_dtypes_may_mix_in_one_model(device, mode):
    model = torch.nn.ParameterList(p for dtype in DTYPES for p in weights(device, dtype=dtype))
    rig = Rig(model, mode)
    for step in range(3):
        rig.step(push(step, make=awkward))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [("SignSGD", None), ("SGD", None)])
def test_the_model_may_be_converted_between_steps(device, mode):
    rig = Rig(weights(device), mode, options={"momentum": 0} if mode[0] == "SGD" else {})
    for step in range(2):
        rig.step(push(step))
    rig.model.double()
    rig.model[2].data = normal((8,), 1, device=device, dtype=torch.float64)
    for parameter, old in rig.references.items():
        rig.references[parameter] = rig._reference(parameter)
        rig.references[parameter].commits = old.commits
    for step in range(2):
        rig.step(push(step))


@pytest.mark.ranks(2)
@every_mode
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_is_one_pass(device, capsys, mode, reentrant):
    def run(model):
        hidden = batch(device, step).requires_grad_()
        for block in (model[:2], model[2:4], model[4:]):
            hidden = checkpoint(block, hidden, use_reentrant=reentrant)
        hidden.square().mean().backward()

    # A second round would raise under Sum.
    rig = Rig(network(device), (mode[0], hs.Sum) if mode == ("SGD", None) else mode, groups=3)
    for step in range(3):  # noqa: B007
        rig.step(run)
    assert "no longer sends" not in capsys.readouterr().err


@pytest.mark.ranks(2)
@every_mode
def test_a_weight_may_be_shared_by_reentrant_checkpoints(device, mode):
    def run(model):
        hidden = batch(device, step).requires_grad_()
        for _ in range(2):
            hidden = checkpoint(model, hidden, use_reentrant=True)
        hidden.square().mean().backward()

    rig = Rig(network(device, (6, 6)), mode)
    for step in range(3):  # noqa: B007
        rig.step(run)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [("SignAdamW", None), ("SGD", None)])
def test_torch_compile_around_the_whole_step(device, mode):
    rig = Rig(network(device, (6, 4, 3)), mode)

    @torch.compile(backend="aot_eager")
    def train(inputs):
        rig.optimizer.zero_grad()
        rig.model(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_value_(rig.model.parameters(), 1e9)
        rig.optimizer.step()

    for step in range(3):
        local = rig.local(fit(device, step))
        train(batch(device, step))
        rig.check(local)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [("SignAdamW", None), ("SGD", None)])
def test_a_data_loader_with_workers(device, mode):
    rig = Rig(network(device), mode)
    rig.step(fit(device, 0))
    loader = torch.utils.data.DataLoader(batch("cpu", 1), batch_size=2, num_workers=1)
    for inputs in loader:
        rig.step(lambda model, x=inputs: model(x.to(device)).square().mean().backward())
    assert rig.references[rig.model[0].weight].commits == 5


@pytest.mark.ranks(2)
@every_mode
def test_a_backward_that_raises_loses_only_its_own_step(device, mode):
    def fail(_):
        raise MemoryError

    rig = Rig(network(device), mode, groups=3)
    for step in range(4):
        if (step, hs.rank()) == (2, 1):
            rig.optimizer.zero_grad()
            hidden = rig.model[0](batch(device, 9))
            hidden.register_hook(fail)
            with pytest.raises(MemoryError):
                rig.model[1:](hidden).sum().backward()
        rig.step(fit(device, step))


@pytest.mark.ranks(4)
@every_mode
def test_a_gan_applies_the_mean_or_majority_of_gradients_that_differ(device, mode):
    generator = Rig(network(device, (6, 8, 5), seed=1), mode)
    discriminator = Rig(network(device, (5, 8, 1), seed=2), mode)
    softplus = torch.nn.functional.softplus

    def judge(critic, maker):
        # Not detached, so this backward fills the generator's gradients too.
        real, fake = batch(device, step, 0, width=5), maker(batch(device, step, 1))
        (softplus(-critic(real)) + softplus(critic(fake))).mean().backward()

    def fool(maker, critic):
        softplus(-critic(maker(batch(device, step, 2)))).mean().backward()

    for step in range(4):  # noqa: B007
        for rig, other, run in (discriminator, generator, judge), (generator, discriminator, fool):
            local = rig.local(lambda twin, o=other, r=run: r(twin, copy.deepcopy(o.model)))
            rig.optimizer.zero_grad()
            run(rig.model, other.model)
            assert all(p.grad is not None for p in other.model.parameters())
            rig.optimizer.step()
            for gradients in rig.check(local):
                assert len({gradient.tobytes() for gradient in gradients}) == 4
            other.compare()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("first", [0, 1])
def test_one_optimizer_votes_beside_one_that_averages(device, first):
    body = Rig(network(device, (4, 3)), ("SignAdamW", None))
    table = Rig(embedding(device), ("SGD", None), options={"momentum": 0})

    def run(layers, rows):
        if (step, hs.rank()) == (2, 1):  # This rank meets the others' round in a step.
            return fit_on(layers, batch(device, step, width=4))
        return fit_on(layers, rows(torch.tensor([hs.rank(), 5 + hs.rank() + step], device=device)))

    def fit_on(layers, inputs):
        layers(inputs).square().mean().backward()

    for step in range(4):  # noqa: B007
        body_local = body.local(lambda twin: run(twin, copy.deepcopy(table.model)))
        table_local = table.local(lambda twin: run(copy.deepcopy(body.model), twin))
        rigs = [body, table][:: 1 - 2 * first]
        for rig in rigs:
            rig.optimizer.zero_grad()
        run(body.model, table.model)
        for rig in rigs:
            rig.optimizer.step()
        body.check(body_local)
        table.check(table_local)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", [None, hs.Average])
def test_small_steps_of_bf16_weights_do_not_vanish(device, op):
    model = torch.nn.ParameterList([torch.ones(70, dtype=torch.bfloat16, device=device)])
    rig = Rig(model, ("Signum", op), options={"lr": 2**-11})
    for _ in range(16):
        rig.step(push(make=lambda parameter, *_: torch.ones_like(parameter)))
    assert model[0].tolist() == [1 - 16 * 2**-11] * 70


@pytest.mark.ranks(2)
@every_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_may_be_loaded_or_clamped_between_steps(device, mode, dtype):
    rig = Rig(weights(device, dtype=dtype), mode, options={"lr": 2**-10})
    saved = copy.deepcopy(rig.model.state_dict())
    for step in range(6):
        rig.step(push(step))
        if step == 3:
            rig.model.load_state_dict(saved)
        else:
            rig.model[0].data.clamp_(-0.5, 0.5)
        rig.weights_were_set()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", [None, hs.Average])
def test_a_token_seen_once_moves_about_as_far_as_under_adamw(device, op):
    distances = []
    for name in ("AdamW", "SignAdamW"):
        model = embedding(device, rows=3)
        model.sparse, start = False, array(model.weight)
        inner = build(name, model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0)
        optimizer = hs.DistributedOptimizer(inner, op=op if name == "SignAdamW" else None)
        for step in range(80):
            optimizer.zero_grad()
            model(torch.tensor(int(step == 20), device=device)).sum().backward()
            optimizer.step()
        distances.append(np.abs(array(model.weight) - start)[1:].mean(axis=1))
    (dense_seen, _), (seen, never_seen) = distances
    # A weight is always within a step or two of where exact directions would have put it.
    assert dense_seen > 4e-3 and abs(seen - dense_seen) <= 2e-3 and never_seen <= 2e-3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_model_that_ddp_also_reduces_is_noticed(device, monkeypatch, is_wrapped):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = network(device)
        ddp = torch.nn.parallel.DistributedDataParallel(model if is_wrapped else network(device))
        optimizer = hs.DistributedOptimizer(build("Signum", model.parameters()))
        with warns("DistributedDataParallel", "saves no bytes", times=int(is_wrapped)):
            for step in range(2):
                fit(device, step)(ddp if is_wrapped else model)
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.ranks(2)
@every_mode
def test_wrapping_keeps_class_state_and_hooks(device, mode):
    model = weights(device)
    inner = build(mode[0], model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        push(0, rank=0)(model)
        inner.step()
    inner._step = 17  # Some optimizers count their steps under this name.
    state, calls = inner.state[model[0]], []
    inner.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer = hs.DistributedOptimizer(inner, op=mode[1])
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    assert isinstance(optimizer, type(inner))
    assert state and optimizer.state[model[0]] is state
    optimizer.load_state_dict(inner.state_dict())
    assert optimizer.param_groups is inner.param_groups
    optimizer.step()
    assert calls == ["pre", "post"]
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert type(twin) is type(inner)
        torch.testing.assert_close(twin.state_dict()["state"], inner.state_dict()["state"])
