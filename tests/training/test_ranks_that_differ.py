"""Ranks that differ are told in what, on every rank, and the job stays usable."""

import warnings

import pytest
import torch

import horosign as hs
from support.training import Rig, build, every_mode, push, voting, warns, weights

pytestmark = pytest.mark.ranks(3)

SHAPES = [(5, 27), (70,), (3,)]


def step(model, optimizer):
    optimizer.zero_grad()
    push(0)(model)
    optimizer.step()


def assert_refused(device, words, name, shapes=SHAPES, dtype=torch.float32, **wrapping):
    model = weights(device, shapes, dtype)
    optimizer = hs.DistributedOptimizer(
        build(name, model.parameters()), model.named_parameters(), **wrapping
    )
    for _ in range(2):
        with pytest.raises(hs.MismatchError, match=words):
            step(model, optimizer)
    assert all(map(torch.equal, model, weights(device, shapes, dtype)))


@every_mode
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shapes": SHAPES[:2]}, "number of parameters is 2 on rank 2 but 3 on rank 0"),
        ({"shapes": [(27, 5), *SHAPES[1:]]}, r"'0' is torch.float32 \[27, 5\] on \w+ on rank 2"),
        ({"dtype": torch.float64}, "'0' is torch.float64 .* on rank 2 but torch.float32"),
        ({"groups": 3}, "buckets' layout"),
        ({"on_nonfinite": "zero"}, "on_nonfinite is zero on rank 2 but skip on rank 0"),
    ],
)
def test_models_or_arguments_that_differ(device, mode, change, words):
    assert_refused(device, words, mode[0], op=mode[1], **(change if hs.rank() == 2 else {}))


@pytest.mark.parametrize(
    ("usual", "other"), [("Signum", "Lion"), ("SGD", "Adam"), ("Signum", "SGD"), ("SGD", "Signum")]
)
def test_optimizers_that_differ(device, usual, other):
    words = f"the optimizer is {other} on rank 1 but {usual} on rank 0"
    assert_refused(device, words, other if hs.rank() == 1 else usual)


def test_memory_layouts_that_differ_cannot_vote(device):
    model = weights(device, [(2, 3, 4, 5)])
    if hs.rank() == 1:
        model.to(memory_format=torch.channels_last)
    with pytest.raises(hs.MismatchError, match=r"in memory order \[0, 2, 3, 1\] on rank 1"):
        step(model, hs.DistributedOptimizer(build("Signum", model.parameters())))


@every_mode
def test_a_group_added_on_one_rank(device, mode):
    model = weights(device)
    rig = Rig(model, mode, groups_of=list(model)[:2])
    rig.step(push(0, only=[0, 1]))
    if hs.rank() == 1:
        rig.optimizer.add_param_group({"params": [model[2]]})
    with pytest.raises(hs.MismatchError, match="number of parameters is 3 on rank 1"):
        step(model, rig.optimizer)
    if hs.rank() != 1:
        rig.optimizer.add_param_group({"params": [model[2]]})
    rig.step(push(1))


@voting
def test_a_learning_rate_that_differs_stops_a_vote_at_once(device, mode):
    rig = Rig(weights(device), mode)
    for number in range(5):
        rig.step(push(number))
    if hs.rank() == 2:
        rig.optimizer.param_groups[0]["lr"] = 0.002
    with pytest.raises(hs.MismatchError, match=r"lr of parameter group 0 is 0\.002 on rank 2"):
        step(rig.model, rig.optimizer)
    rig.optimizer.param_groups[0]["lr"] = 0.002
    rig.step(push(5))


def nudge(parameter):
    """By the least possible amount, on rank 1."""
    if hs.rank() == 1:
        parameter.data[-1] = parameter.data[-1].nextafter(parameter.new_tensor(100))


@voting
def test_a_forgotten_broadcast_is_named_in_the_first_step(device, mode):
    rig = Rig(weights(device), mode)
    nudge(rig.model[1])
    with pytest.raises(hs.MismatchError, match=r"of '1' is .* on rank 1 .*broadcast_parameters"):
        step(rig.model, rig.optimizer)
    hs.broadcast_parameters(rig.model.state_dict(), 0)
    rig.step(push(1))


@pytest.mark.parametrize(
    "change", [lambda w: w.flip(0), torch.neg], ids=["another order", "other signs"]
)
def test_replicas_whose_bits_have_the_same_sum_are_named(device, change):
    rig = Rig(weights(device), ("SignSGD", None))
    if hs.rank() == 1:
        rig.model[1].data = change(rig.model[1].data)
    with pytest.raises(hs.MismatchError, match=r"of '1' is .* on rank 1"):
        step(rig.model, rig.optimizer)


def test_replicas_that_drift_later_are_named_within_a_hundred_steps(device):
    rig = Rig(weights(device), ("SignSGD", None))
    rig.step(push(0))
    if hs.rank() == 1:
        rig.model[2].data[0] += 0.1
    with pytest.raises(hs.MismatchError, match=r"of '2' is .* on rank 1"):
        for _ in range(100):
            rig.optimizer.step()


def test_averaging_warns_once_of_rates_that_differ_and_ends_with_rank_0s_weights(device):
    rig = Rig(weights(device), ("SGD", None))
    rig.optimizer.param_groups[0]["lr"] = 1e-3 * (1 + hs.rank())
    with warns("lr of parameter group 0", "on rank 1"):
        for number in range(3):
            rig.step(push(number))
    first = hs.broadcast_object([p.detach().cpu() for p in rig.model])
    with warns("checksum of '0'", "copy the weights of one rank"):
        rig.optimizer.flush()
    assert all(torch.equal(p.cpu(), own) for p, own in zip(rig.model, first, strict=True))


def test_averaging_mends_a_forgotten_broadcast_before_the_first_update(device):
    rig = Rig(weights(device), ("SGD", None))  # Its reference keeps rank 0's weights.
    nudge(rig.model[1])
    with warns("checksum of '1'", "on rank 1", "copy the weights of one rank"):
        for number in range(3):
            rig.step(push(number))


def test_mended_replicas_of_16_bits_stay_equal(device):
    model = weights(device, dtype=torch.bfloat16)
    optimizer = hs.DistributedOptimizer(hs.optim.Signum(model.parameters(), 1e-3), op=hs.Average)
    with warns("checksum", "copy the weights of one rank"):
        for number in range(24):
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 + hs.rank() * (number == 2))
            optimizer.zero_grad()
            push(number)(model)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*lr of parameter group")
                optimizer.step()
            if number == 3:
                optimizer.flush()
    own = [parameter.tolist() for parameter in model]
    assert own == hs.broadcast_object(own)


def test_after_a_join_averaging_goes_on_from_the_rank_that_has_trained_longest(device):
    model = weights(device)
    optimizer = hs.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=2**-7))
    for number in range(2 + (hs.rank() == 1)):
        optimizer.zero_grad()
        push(number)(model)
        optimizer.step()
    hs.join()
    longest = hs.broadcast_object([p.detach().cpu() for p in model], 1)
    with warns("checksum of 'parameter.0'", "copy the weights of one rank"):
        optimizer.flush()
    assert all(torch.equal(p.cpu(), own) for p, own in zip(model, longest, strict=True))


@every_mode
def test_stepping_optimizers_in_another_order(device, mode):
    rigs = [Rig(weights(device), mode) for _ in range(2)]
    for rig in rigs:
        rig.step(push(0))
    with pytest.raises(hs.MismatchError, match=r"rank 2 steps the \d+\w\w optimizer that it has"):
        rigs[hs.rank() == 2].optimizer.step()
    for rig in rigs:
        rig.step(push(1))
