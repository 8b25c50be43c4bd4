"""hs.Local equals the reference bit for bit, and serves what a training loop does around it."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
import torch

import horosign as hs
from horosign._training.handle import Handle
from horosign._training.local.turns import Turns
from support import reference as ref
from support import training
from support.scheduling import (
    Twins,
    assert_equal,
    assert_replicas_equal,
    leaves_a_wreck,
    parameters,
    take_steps,
    values,
    wreck_cleared,  # noqa: F401
)
from support.training import build, fit, network, payload_bytes, warns

pytestmark = pytest.mark.ranks

SHAPES = [(65,), (3, 50), (1,), (0,), (701,)]
MOMENTUM = hs.Local(3, 0.8, 0.6)
two = pytest.mark.ranks(2)


def wrap(params, schedule=MOMENTUM, name="AdamW", lr=2**-7, **options):
    named = [(f"p{number}", parameter) for number, parameter in enumerate(params)]
    optimizer = build(name, [parameter for _, parameter in named], lr)
    return hs.DistributedOptimizer(optimizer, named, schedule=schedule, **options)


def train(model, optimizer, steps, device):
    for step in steps:
        optimizer.zero_grad()
        fit(device, step)(model)
        optimizer.step()


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize(
    "schedule",
    [hs.Local(1, delay=0), hs.Local(4), hs.Local(3, 0.8, 0.6, delay=3), hs.Local(40, delay=2)],
    ids=lambda schedule: f"{schedule.steps} steps",
)
def test_every_step_equals_the_reference(device, schedule, exchange):
    Twins(parameters(device, shapes=SHAPES), schedule, exchange).run(8, 0, 2)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
def test_mixed_dtypes_and_strided_weights_equal_the_reference(device, exchange):
    params = [p for dtype in training.DTYPES for p in parameters(device, dtype)]
    params.append(torch.nn.Parameter(parameters(device, shapes=[(60, 16)])[0].data[:, ::2]))
    Twins(params, MOMENTUM, exchange).run(7, 1)


def test_whole_distances_at_every_step_are_averaging(device):
    models = [network(device) for _ in range(2)]
    for model, schedule in zip(models, (hs.Local(1, delay=0, bits=32), None), strict=True):
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hs.DistributedOptimizer(sgd, schedule=schedule)
        train(model, optimizer, range(8), device)
        optimizer.flush()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-6, rtol=0)
    assert not torch.allclose(models[0][0].weight, network(device)[0].weight, atol=1e-3)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
def test_one_huge_tensor_travels_evenly_at_the_stated_cost(device, exchange):
    numel, size = 64 * 4 * 16 * 10, hs.size()
    optimizer = wrap(
        parameters(device, shapes=[(numel,)]), hs.Local(16, delay=0), exchange=exchange
    )
    copies = size - 1 if exchange == "allgather" else 2 * (size - 1) / size
    for step in range(18):
        before, stats = payload_bytes(), hs.comm_stats()
        take_steps(optimizer, [step])
        assert payload_bytes() - before == copies * numel * 1.25 / 8 / 16
        assert (hs.comm_stats() - stats).fp32_allreduce_bytes == 8 * numel * (size - 1) // size
    optimizer.flush()


@two
def test_a_rank_runs_as_far_ahead_as_the_delay(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(8, delay=3))
    for turn in range(2):
        take_steps(optimizer, range(3) if hs.rank() == turn else ())
        hs.barrier()
    optimizer.flush()
    assert_replicas_equal(params)


@two
def test_a_turn_leaves_before_its_rank_waits_for_the_last(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(8))
    take_steps(optimizer, range(2))
    with pytest.MonkeyPatch.context() as patch:

        def send(*args, stock=Turns.send):
            stock(*args)
            if next(sent) == 2:
                hs.barrier()

        sent = itertools.count(1)
        if hs.rank() == 0:
            patch.setattr(Turns, "send", send)
        else:  # It sends neither turn until rank 0 has sent both.
            hs.barrier()
        take_steps(optimizer, range(2, 4))
    optimizer.flush()
    assert_replicas_equal(params)


def restart():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.showwarning", lambda *_: None)
        hs.shutdown()
    hs.init()


@two
@leaves_a_wreck
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("weights", "checksum of 'p0'.*broadcast_parameters"),
        ("shape", "parameter 'p0'.*same model"),
        ("frozen", "what is frozen"),
        ("schedule", "outer_lr is 0.5 on rank 1"),
    ],
)
def test_ranks_that_differ_are_told_how(device, fault, said):
    fault = fault * hs.rank()
    params = parameters(device, shapes=[(900 if fault == "shape" else 300,), (5,)])
    params[0].data += fault == "weights"
    params[0].requires_grad_(fault != "frozen")
    optimizer = wrap(params, hs.Local(2, 0.5 if fault == "schedule" else 1))
    with pytest.raises(hs.MismatchError, match=said):
        for _ in range(3):
            sum(p.sum() * (1 + hs.rank()) for p in params).backward()
            optimizer.step()
        optimizer.flush()
    restart()


@two
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "Muon", "SignMuon", "Lion", "LBFGS"])
def test_any_optimizer_learns_and_ends_with_identical_replicas(device, name, dtype):
    if (name, dtype) == ("LBFGS", torch.bfloat16):
        dtype = torch.float64
    model, inputs = network(device).to(dtype), training.batch(device).to(dtype)
    optimizer = wrap(model.parameters(), hs.Local(4, warmup_steps=2), name, lr=0.02)

    def closure():
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        return hs.allreduce(loss.detach()) if name == "LBFGS" and step < 2 else loss

    first = model(inputs).square().mean()
    for step in range(16):  # noqa: B007
        optimizer.step(closure)
    optimizer.flush()
    assert model(inputs).square().mean() < first / 2
    assert_replicas_equal(list(model.parameters()))


@two
@pytest.mark.parametrize("name", ["AdamW", "SignAdamW"])
def test_the_warm_up_is_synchronous(device, name):
    plain, local = parameters(device), parameters(device)
    take_steps(wrap(plain, None, name), range(3))
    optimizer = wrap(local, hs.Local(4, warmup_steps=3), name)
    take_steps(optimizer, range(3))
    assert_equal(local, values(plain))
    take_steps(optimizer, [3])
    first, second = hs.allgather_object(values(local)[0])
    assert not np.array_equal(first, second)
    optimizer.flush()
    assert_replicas_equal(local)


@two
def test_complex_weights_move_as_pairs_of_real_ones(device):
    reals = parameters(device, shapes=[(70, 2)])
    complexes = [torch.nn.Parameter(torch.view_as_complex(reals[0].detach().clone()))]
    optimizers = [wrap(params, name="SGD") for params in (reals, complexes)]
    for step in range(5):
        take_steps(optimizers[0], [step])
        complexes[0].grad = torch.view_as_complex(reals[0].grad.clone())
        optimizers[1].step()
    for optimizer in optimizers:
        optimizer.flush()
    assert_equal([torch.view_as_real(complexes[0])], values(reals))


@two
def test_steps_too_small_for_16_bits_add_up_in_the_master(device):
    weight = torch.nn.Parameter(torch.ones(64, device=device, dtype=torch.bfloat16))
    optimizer = wrap([weight], hs.Local(2), "SignSGD", lr=2**-12)
    for _ in range(4):
        for _ in range(8):
            weight.grad = torch.full_like(weight, 1 + hs.rank())
            optimizer.step()
        optimizer.flush()
    assert weight.tolist() == [1 - 2**-7] * 64


@two
def test_clipping_accumulation_a_scheduler_and_tied_weights_act_as_on_a_rank_alone(device):
    def run(schedule):
        model = network(device, (6, 16, 16, 16, 3))
        model[4].weight = model[2].weight
        optimizer = build("AdamW", model.parameters())
        if schedule:
            optimizer = hs.DistributedOptimizer(
                optimizer, backward_passes_per_step=2, schedule=schedule
            )
        rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                fit(device, step, part)(model)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            rates.step()
        return list(model.parameters()), optimizer

    (alone, _), (params, optimizer) = run(None), run(hs.Local(3, delay=3, bits=32))
    assert_equal(params, values(alone))
    optimizer.flush()
    for parameter, own in zip(params, alone, strict=True):
        torch.testing.assert_close(parameter, hs.allreduce(own.detach()))


@two
@pytest.mark.parametrize("name", ["AdamW", "SignAdamW"])
def test_an_overflow_skips_the_update_of_its_own_rank_and_no_exchange(device, name):
    params = parameters(device)
    optimizer, scaler = wrap(params, hs.Local(4, delay=4), name), torch.amp.GradScaler(device, 8.0)
    for step in range(3):
        before, overflows = values(params), (step, hs.rank()) == (1, 1)
        optimizer.zero_grad()
        loss = sum(p.square().sum() for p in params) * (math.inf if overflows else 1 + hs.rank())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert np.array_equal(before[0], values(params)[0]) == overflows
    assert scaler.get_scale() == (8, 4)[hs.rank()]
    optimizer.flush()
    assert_replicas_equal(params)


@two
def test_parameters_may_be_frozen_thawed_and_added_between_any_steps(device):
    model, added = network(device), parameters(device)[0]
    frozen = model[0].weight.requires_grad_(False)
    optimizer, start = wrap(model.parameters()), values([frozen])
    train(model, optimizer, range(4), device)
    assert_equal([frozen], start)
    frozen.requires_grad_(True)
    optimizer.add_param_group({"params": [added]})
    train(model, optimizer, range(4), device)
    frozen.requires_grad_(False)
    train(model, optimizer, range(1), device)
    end = values([frozen])
    train(model, optimizer, range(4), device)
    optimizer.flush()
    assert_equal([frozen], end)
    assert not np.array_equal(start, end)
    assert_replicas_equal([*model.parameters(), added])


@two
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_rank_can_look_at_the_shared_weights_and_change_nothing(device, dtype):
    twins = Twins(parameters(device, dtype), MOMENTUM)
    ((params, reference),) = twins.pairs
    for _ in range(5):
        twins.step()
        if hs.rank() == 1:
            with twins.optimizer.shared_weights(), twins.optimizer.shared_weights():
                seen, exists = reference.laid_out(values(params)), reference.exists
                assert ref.same_bits(seen[exists], ref.rounded(reference.s, dtype)[exists])
                with pytest.raises(ValueError, match="inside shared_weights"):
                    twins.optimizer.step()
    with twins.optimizer.shared_weights():
        twins.optimizer.flush()
    reference.flush()
    twins.check()


@two
def test_an_edit_of_the_shared_weights_holds(device):
    params = parameters(device)
    optimizer = wrap(params)
    take_steps(optimizer, range(4))
    with optimizer.shared_weights():
        params[1].data[0] = 50
    assert (params[1][0] - 50).abs().max() < 0.1
    take_steps(optimizer, range(4))
    optimizer.flush()
    assert (params[1][0] - 50).abs().max() < 0.2
    assert_replicas_equal(params)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("bits", [1, 32])
def test_a_rank_with_a_nan_abstains_and_restarts(device, bits):
    model = network(device)
    optimizer = wrap(model.parameters(), hs.Local(3, 0.8, 0.6, delay=2, bits=bits))
    train(model, optimizer, range(3), device)
    optimizer.zero_grad()
    (model(training.batch(device)).sum() * (math.nan if hs.rank() == 1 else 1)).backward()
    with warns("'p0' on rank 1", "goes back to the shared weights", rank=1):
        optimizer.step()
        train(model, optimizer, range(2), device)
        own = values(model.parameters())
        train(model, optimizer, range(5), device)
        optimizer.flush()
    assert all(np.isfinite(x).all() for x in own + values(model.parameters()))
    assert_replicas_equal(list(model.parameters()))


@two
def test_a_restart_gives_16_bit_weights_exactly_the_shared_ones(device):
    params = parameters(device, torch.bfloat16, SHAPES)
    optimizer = hs.DistributedOptimizer(torch.optim.SGD(params, lr=2**-4), schedule=hs.Local(3))
    take_steps(optimizer, range(5))
    for parameter in params:
        parameter.grad.fill_(math.nan if hs.rank() == 1 else 0)
    with warns("goes back to the shared weights", rank=1):
        optimizer.step()
    own = values(params)
    if hs.rank() == 1:
        with optimizer.shared_weights():
            assert_equal(params, own)
    optimizer.flush()


@two
@pytest.mark.parametrize("name", ["AdamW", "Signum"])
def test_a_rank_that_raises_for_a_nan_stays_in_step(device, name):
    params = parameters(device)
    optimizer = wrap(params, hs.Local(1), name, on_nonfinite="raise")
    if hs.rank() == 1:
        params[1].grad = torch.full_like(params[1], math.nan)
        with pytest.raises(hs.NonFiniteError, match="'p1' on rank 1"):
            optimizer.step()
    else:
        take_steps(optimizer, [0])
    take_steps(optimizer, range(2))
    optimizer.flush()
    assert_replicas_equal(params)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("AdamW", torch.float32), ("Muon", torch.bfloat16), ("SignMuon", torch.half)],
)
def test_a_checkpoint_resumes_exactly(device, tmp_path, name, dtype, exchange):
    def make():
        model = torch.nn.ParameterList(parameters(device, dtype))
        schedule = hs.Local(3, 0.8, 0.6, warmup_steps=1)
        return model, wrap(model, schedule, name, exchange=exchange)

    first, second = make(), make()
    take_steps(first[1], range(6))
    hs.save_checkpoint(tmp_path / "c.pt", *first)
    take_steps(second[1], range(10, 13))
    hs.load_checkpoint(tmp_path / "c.pt", *second)
    for _, optimizer in (first, second):
        take_steps(optimizer, range(6, 11))
        optimizer.flush()
    assert_equal(second[0], values(first[0]))


@pytest.mark.ranks(3)
def test_a_checkpoint_of_fewer_ranks_loads_with_its_outer_momentum(device, tmp_path):
    from horosign._state.checkpoints import file as checkpoint_file

    pairs = [(model, wrap(model.parameters())) for model in (network(device), network(device))]
    train(*pairs[0], range(5), device)
    hs.save_checkpoint(path := tmp_path / "c.pt", *pairs[0])
    if hs.rank() == 0:
        kinds, parts = checkpoint_file.read(path)
        checkpoint_file.write(path, 1, kinds, parts[:2])
    hs.load_checkpoint(path, *pairs[1])
    saved, loaded = (Handle(optimizer).shared_state() for _, optimizer in pairs)
    assert loaded["turn"] == 2 and all(m.any() for m in loaded["outer_momenta"].values())
    torch.testing.assert_close(loaded, saved, check_device=False)
    train(*pairs[1], range(5), device)
    pairs[1][1].flush()
    assert_replicas_equal(list(pairs[1][0].parameters()))


@two
@pytest.mark.parametrize(("name", "dtype"), [("AdamW", torch.float32), ("Muon", torch.bfloat16)])
def test_a_shutdown_without_a_flush_warns_and_training_can_go_on(device, name, dtype):
    params = parameters(device, dtype)
    optimizer = wrap(params, name=name)
    take_steps(optimizer, range(5))
    hs.barrier()
    with warns("call optimizer.flush()"):
        hs.shutdown()
    hs.init()
    assert_replicas_equal(params)
    take_steps(optimizer, range(5))
    optimizer.flush()
    assert_replicas_equal(params)


@pytest.mark.ranks(3)
def test_a_process_set_exchanges_and_a_rank_outside_steps_alone(device):
    pair, params = hs.add_process_set([0, 2]), parameters(device)
    alone = copy.deepcopy(params)
    take_steps(build("AdamW", alone), range(5))
    optimizer = wrap(params, process_set=pair)
    take_steps(optimizer, range(5))
    optimizer.flush()
    everyones = hs.allgather_object(values(params))
    assert_equal(params, values(alone) if hs.rank() == 1 else everyones[0])
    hs.remove_process_set(pair)


@two
def test_the_timeline_shows_each_part(device, tmp_path):
    path = hs.broadcast_object(tmp_path / "timeline.json")
    optimizer = wrap(parameters(device))
    hs.start_timeline(str(path))
    take_steps(optimizer, range(3))
    optimizer.flush()
    hs.stop_timeline()
    hs.barrier()
    text = json.dumps(json.loads(path.read_text())) if hs.rank() == 0 else None
    assert all(word in hs.broadcast_object(text) for word in ("blocks 2 to 4", "pack", "apply"))


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"delay": 5}, "delay is 5; pass an integer from 0 to 4"),
        ({"outer_lr": 0}, "outer_lr is 0"),
        ({"outer_lr": math.nan}, "outer_lr is nan"),
        ({"outer_momentum": 1}, "outer_momentum is 1"),
        ({"bits": 16}, "bits is 16"),
        ({"warmup_steps": -1}, "warmup_steps is -1"),
    ],
)
def test_bad_arguments_are_refused(options, said):
    with pytest.raises(ValueError, match=said):
        hs.Local(**{"steps": 4, **options})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("op", [hs.Sum, hs.MajorityVote])
def test_an_op_that_is_no_mean_is_refused(device, op):
    with pytest.raises(ValueError, match=r"hs\.Local .* AdamW with op="):
        wrap(parameters(device), op=op)
