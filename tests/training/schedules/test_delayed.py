"""hs.Delayed equals the reference bit for bit, and never waits for the step that it sends."""

import copy

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference as ref
from support.scheduling import (
    assert_equal,
    assert_replicas_equal,
    give,
    gradient,
    leaves_a_wreck,
    parameters,
    take_steps,
    values,
    wrap,
    wreck_cleared,  # noqa: F401
)
from support.training import warns

pytestmark = pytest.mark.ranks

RULES = ("SignSGD", "Signum", "Lion", "SignAdamW")
two = pytest.mark.ranks(2)
either_mode = pytest.mark.parametrize("rule", ["Signum", "SGD"])


class Twins:
    """An optimizer, and the reference for each of its parameters."""

    def __init__(self, params, rule="Signum", schedule=None, abstain=False, **options):
        schedule = schedule or hs.Delayed()
        self.params, self.steps = params, 0
        self.optimizer = wrap(params, schedule, rule, abstain=abstain, **options)
        settings = {"weight_decay": 0.1, "abstain": abstain, **vars(schedule)}
        self.references = [
            ref.DelayedTraining(rule, ref.array(p), hs.size(), 0.01, dtype=p.dtype, **settings)
            for p in params
        ]

    def step(self, has_gradient=lambda index, rank: True):
        """Every step has a learning rate of its own."""
        lr = self.optimizer.param_groups[0]["lr"] = 0.02 / (1 + self.steps)
        for index, (p, reference) in enumerate(zip(self.params, self.references, strict=True)):
            ranks = range(hs.size())
            all_ranks = [
                gradient(p, r, self.steps) if has_gradient(index, r) else None for r in ranks
            ]
            give(p, all_ranks[hs.rank()])
            reference.lr = lr
            reference.step(all_ranks)
        self.optimizer.step()
        self.steps += 1
        self.check()

    def check(self):
        assert_equal(self.params, [reference.weights[hs.rank()] for reference in self.references])

    def flush(self):
        self.optimizer.flush()
        assert_equal(self.params, [reference.flush() for reference in self.references])


@pytest.mark.parametrize("exchange", ["allgather", "sharded"])
@pytest.mark.parametrize("rule", RULES)
def test_every_step_equals_the_reference(device, rule, exchange):
    twins = Twins(parameters(device), rule, exchange=exchange)
    hs.broadcast_optimizer_state(twins.optimizer, 0)
    for _ in range(2):
        for _ in range(4):
            twins.step()
        twins.flush()
    twins.flush()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    "schedule", [hs.Delayed(), hs.Delayed(3), hs.Delayed(1, local_update=False)], ids=str
)
def test_warm_up_and_local_update_equal_the_reference_in_every_dtype(device, dtype, schedule):
    twins = Twins(parameters(device, dtype), "SignAdamW", schedule, exchange="sharded")
    for _ in range(6):
        twins.step()
    twins.flush()


@two
def test_two_bit_ballots_mixed_dtypes_and_strided_weights_equal_the_reference(device):
    params = parameters(device) + parameters(device, torch.bfloat16, [(70,)])
    params.append(torch.nn.Parameter(parameters(device, shapes=[(6, 8)])[0].data.t()[::2]))
    twins = Twins(params, "SignSGD", abstain=True)
    for _ in range(4):
        twins.step()
    twins.flush()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("rule", ["Lion", "SignAdamW"])
def test_a_missing_gradient_counts_as_zeros_unless_all_miss_it(device, rule):
    twins = Twins(parameters(device), rule)
    for step in range(8):
        twins.step(lambda index, rank, step=step: (step * (index + 1) + rank) % 3 and step % 4)
    twins.flush()


@two
@either_mode
def test_a_step_returns_before_any_other_rank_has_taken_it(device, rule):
    params = parameters(device)
    optimizer = wrap(params, hs.Delayed(), rule)
    for step in range(3):
        for turn in range(2):
            take_steps(optimizer, [step] * (hs.rank() == turn))
            hs.barrier()
    optimizer.flush()
    assert_replicas_equal(params)


@two
def test_one_rank_can_take_the_local_step_off_without_a_trace(device):
    twins = Twins(parameters(device) + parameters(device, torch.bfloat16, [(70,)]))
    for _ in range(3):
        twins.step()
        if hs.rank() == 1:
            with twins.optimizer.shared_weights(), twins.optimizer.shared_weights():
                assert_equal(twins.params, [reference.weight for reference in twins.references])
                with pytest.raises(ValueError, match="inside shared_weights"):
                    twins.optimizer.step()
            twins.check()
    twins.flush()


@two
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("local_update", [True, False])
def test_an_edit_through_data_is_adopted(device, dtype, local_update):
    twins = Twins(parameters(device, dtype), schedule=hs.Delayed(local_update=local_update))
    for step in range(5):
        twins.step()
        if step in (1, 4):
            twins.params[1].data[0] = twins.references[1].weight[0] = 7 + step
    twins.flush()


@two
@either_mode
def test_an_edit_that_sees_the_local_step_leaves_the_replicas_identical(device, rule):
    params = parameters(device)
    optimizer = wrap(params, hs.Delayed(), rule)
    with warns("'p0'", "shared_weights()"):
        for step in range(5):
            take_steps(optimizer, [step])
            params[0].data.mul_(0.5)
        optimizer.flush()
    assert_replicas_equal(params)
    assert params[0].abs().max() < 0.3


@two
def test_an_edit_of_the_shared_weights_is_exact(device):
    twins = Twins(parameters(device))
    for _ in range(4):
        twins.step()
        with twins.optimizer.shared_weights(), torch.no_grad():
            twins.params[0].clamp_(-0.5, 0.5)
        reference = twins.references[0]
        reference.weight = reference.weight.clip(-0.5, 0.5)
    twins.flush()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5, "nesterov": True}]
)
def test_sgd_applies_the_average_late_and_its_own_gradient_meanwhile(device, options):
    (weight,), (shared,) = (parameters(device, shapes=[(70,)]) for _ in range(2))
    plain = torch.optim.SGD([shared], lr=0.1, **options)
    optimizer = torch.optim.SGD([weight], lr=0.1, **options)
    optimizer = hs.DistributedOptimizer(optimizer, schedule=hs.Delayed(2))
    for step in range(6):
        optimizer.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 / (1 + step)
        take_steps(optimizer, [step])
        assert ref.same_bits(ref.array(weight.grad), gradient(weight, hs.rank(), step)) or step < 2
        if step >= 2:
            with optimizer.shared_weights():
                assert_equal([weight], values([shared]))
            alone = copy.deepcopy(plain)
            take_steps(alone, [step])
            torch.testing.assert_close(weight, alone.param_groups[0]["params"][0])
        all_ranks = [gradient(weight, rank, step) for rank in range(hs.size())]
        give(shared, ref.reduce(all_ranks, divisor=hs.size()))
        plain.step()
    optimizer.flush()
    assert_equal([weight], values([shared]))


def spoiled_step(optimizer, params, step):
    for parameter in params:
        give(parameter, gradient(parameter, hs.rank(), step))
    if hs.rank() == 1:
        params[1].grad[0, 0] = torch.nan
    optimizer.step()


@two
@pytest.mark.parametrize("rule", ["Signum", "SignAdamW", "SGD"])
def test_a_nan_on_one_rank_keeps_its_state_and_drops_the_verdict_everywhere(device, rule):
    params = parameters(device)
    optimizer = wrap(params, hs.Delayed(), rule)
    take_steps(optimizer, range(2))
    optimizer.flush()
    weights, state = values(params), copy.deepcopy(optimizer.state_dict()["state"])
    with warns("'p1' on rank 1", "skipped"):
        spoiled_step(optimizer, params, 2)
        if hs.rank() == 1:
            assert_equal(params, weights)
        optimizer.flush()
    assert_equal(params, weights)
    after = optimizer.state_dict()["state"]
    name = "exp_avg" if rule == "SignAdamW" else "momentum_buffer"
    assert torch.equal(after[0][name], state[0][name]) == (hs.rank() == 1 or rule == "SGD")
    if hs.rank() == 1:
        torch.testing.assert_close(after, state, rtol=0, atol=0)
    if rule == "Signum":
        assert after[0]["step"] == 2  # Or the ranks' zeros would no longer cancel.


@two
def test_a_nan_can_count_as_zeros_or_raise_on_every_rank(device):
    twins = Twins(parameters(device), on_nonfinite="zero")
    with warns("on rank 1", "zeros"):
        spoiled_step(twins.optimizer, twins.params, 0)
        for p, reference in zip(twins.params, twins.references, strict=True):
            reference.step([gradient(p, 0, 0), np.zeros(p.shape)])
        twins.flush()
    optimizer, weights = (
        wrap(twins.params, hs.Delayed(), on_nonfinite="raise"),
        values(twins.params),
    )
    spoiled_step(optimizer, twins.params, 0)
    with pytest.raises(hs.NonFiniteError, match="'p1' on rank 1"):
        take_steps(optimizer, [1])
    optimizer.flush()
    assert_equal(twins.params, weights)


@two
@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("weights", "checksum of 'p2'"),
        ("lr", "lr of parameter group 0"),
        ("model", "parameter 'p0'"),
        ("local_update", "local_update"),
    ],
)
@leaves_a_wreck
def test_ranks_that_differ_are_told_how(device, fault, text):
    differs = hs.rank() == 1 and fault
    params = parameters(device, shapes=[(200 if differs == "model" else 65,), (3, 50), (1,)])
    params[2].data += differs == "weights"
    schedule = hs.Delayed(local_update=differs != "local_update")
    optimizer = wrap(params, schedule, lr=0.02 if differs == "lr" else 0.01)
    with pytest.raises(hs.MismatchError, match=text):
        take_steps(optimizer, range(2))


@two
@leaves_a_wreck
def test_checksums_pass_over_local_steps_and_find_a_drift(device):
    params = parameters(device, shapes=[(5,)])
    optimizer = wrap(params, hs.Delayed())
    take_steps(optimizer, range(105))
    with optimizer.shared_weights():
        params[0].data += hs.rank()
    with pytest.raises(hs.MismatchError, match="checksum of 'p0'"):
        take_steps(optimizer, range(100))


@two
@leaves_a_wreck
def test_unequal_numbers_of_steps_are_an_error(device):
    optimizer = wrap(parameters(device), hs.Delayed())
    take_steps(optimizer, range(1 + hs.rank()))
    with pytest.raises(hs.MismatchError, match="rank 1 steps where rank 0 flushes"):
        optimizer.flush()


@two
def test_parameters_may_be_added_and_unfrozen(device):
    twins = Twins(parameters(device), "SignAdamW", exchange="sharded")
    twins.params[0].requires_grad_(False)
    for _ in range(2):
        twins.step(lambda index, _: index > 0)
    twins.params[0].requires_grad_(True)
    twins.step()
    (added,) = parameters(device, shapes=[(9,)])
    twins.optimizer.add_param_group({"params": [added], "lr": 0.01})
    reference = ref.DelayedTraining("SignAdamW", ref.array(added), 2, 0.01, weight_decay=0.1)
    for step in range(2):
        give(added, gradient(added, hs.rank(), step))
        reference.step([gradient(added, rank, step) for rank in range(2)])
        twins.step()
    twins.flush()
    assert_equal([added], [reference.flush()])


@two
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [("SignAdamW", torch.bfloat16), ("SignAdamW", torch.float32), ("SGD", torch.float32)],
)
def test_a_checkpoint_flushes_and_resumes_bit_for_bit(device, tmp_path, rule, dtype):
    path = hs.broadcast_object(tmp_path / "run.pt")
    models = [torch.nn.ParameterList(parameters(device, dtype)) for _ in range(2)]
    first, fresh = (wrap(model.parameters(), hs.Delayed(1), rule) for model in models)
    take_steps(first, range(4))
    hs.save_checkpoint(path, models[0], first)
    assert_replicas_equal(models[0])
    take_steps(first, range(4, 8))
    expected = values(models[0])
    for model, optimizer in zip(models, (first, fresh), strict=True):
        hs.load_checkpoint(path, model, optimizer)
        take_steps(optimizer, range(4, 8))
        assert_equal(model, expected)
        optimizer.flush()


@two
def test_a_broadcast_flushes_first(device):
    twins = Twins(parameters(device))
    twins.step()
    hs.broadcast_parameters(twins.params, 0)
    assert_equal(twins.params, [reference.flush() for reference in twins.references])


@pytest.mark.ranks(1)
@leaves_a_wreck
def test_what_cannot_be_delayed_is_refused(device):
    params = parameters(device)
    for optimizer, op in [
        (torch.optim.Adam(params), None),
        (torch.optim.SGD(params), hs.MajorityVote),
        (torch.optim.SGD(params), hs.Sum),
        (hs.optim.Lion(params, 1e-3), hs.Average),
    ]:
        with pytest.raises(ValueError, match="cannot take back a step"):
            hs.DistributedOptimizer(optimizer, op=op, schedule=hs.Delayed())
    with pytest.raises(ValueError, match="schedule is"):
        wrap(params, hs.Delayed)
    for steps in (-1, 0.5, None):
        with pytest.raises(ValueError, match="warmup_steps"):
            hs.Delayed(steps)
    optimizer = wrap(params, hs.Delayed())
    take_steps(optimizer, [0])
    params[0].data = params[0].data.double()
    with pytest.raises(ValueError, match=r"flush\(\) before converting"):
        take_steps(optimizer, [1])
    params[0].data = params[0].data.float()
    optimizer.flush()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("schedule", [hs.Delayed(1), hs.Async()], ids=str)
def test_a_grad_scaler_is_refused(device, schedule):
    params, scaler = parameters(device), torch.amp.GradScaler(torch.device(device).type)
    optimizer, before = wrap(params, schedule), values(params)
    scaler.scale(params[0].sum()).backward()
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.step(optimizer)
    assert_equal(params, before)


@pytest.mark.ranks(1)
def test_without_a_schedule_flush_and_shared_weights_do_nothing(device):
    params = parameters(device)
    optimizer = wrap(params, None)
    take_steps(optimizer, [0])
    before = values(params)
    optimizer.flush()
    with optimizer.shared_weights():
        assert_equal(params, before)
