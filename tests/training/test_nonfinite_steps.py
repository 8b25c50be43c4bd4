"""A NaN or an overflow on one rank reaches no rank's weights or state."""

import pytest
import torch

import horosign as hs
from support.training import (
    DTYPES,
    SIGN_OPTIMIZERS,
    Rig,
    assert_same,
    batch,
    every_mode,
    fit,
    network,
    push,
    snapshot,
    voting,
    warns,
    weights,
    whole_numbers,
)

pytestmark = pytest.mark.ranks


def spoiled_step(rig, value=torch.nan):
    """The last rank's backward gives `value` to one element of parameter '1'."""

    def make(parameter, rank, number, *seed):
        gradient = whole_numbers(parameter, rank, number, *seed)
        if (rank, number) == (hs.size() - 1, 1):
            gradient[-1] = value
        return gradient

    rig.optimizer.zero_grad()
    push(9, make=make)(rig.model)
    rig.optimizer.step()


def culprit():
    return f"'1' on rank {hs.size() - 1}"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("mode", [(n, None) for n in SIGN_OPTIMIZERS] + [("SGD", hs.MajorityVote)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_by_default_every_rank_skips_the_step(device, mode, dtype):
    rig = Rig(weights(device, dtype=dtype), mode, groups=2)
    for step, value in enumerate([torch.nan, -torch.inf]):
        with warns(culprit(), "skipped"):
            spoiled_step(rig, value)
        rig.compare()
        rig.step(push(step))


@pytest.mark.ranks(2)
def test_a_finite_gradient_that_would_overflow_the_state_is_skipped(device):
    rig = Rig(weights(device), ("SignAdamW", None))
    rig.step(push(0))
    with warns(culprit(), "skipped"):
        spoiled_step(rig, 1e30)
    rig.step(push(1))


@pytest.mark.ranks(2)
def test_a_sign_optimizer_skips_a_mean_that_is_not_finite(device):
    rig = Rig(weights(device), ("Lion", hs.Average))
    rig.step(push(0))
    with warns("'1'", "skipped"):
        spoiled_step(rig)
    rig.step(push(1))


@pytest.mark.ranks(2, 3)
@voting
def test_with_zero_the_bad_ranks_gradients_count_as_zeros(device, mode):
    rig = Rig(weights(device), mode, on_nonfinite="zero")
    for step in range(2):
        with warns(culprit(), "count as zeros"):
            spoiled_step(rig)
        rig.check([None] * 3 if hs.rank() == hs.size() - 1 else rig.local(push(9)))
        rig.step(push(step))


@pytest.mark.ranks(2)
def test_with_zero_a_state_that_is_not_finite_still_skips(device):
    rig = Rig(weights(device), ("Signum", None), on_nonfinite="zero")
    rig.step(push(0))
    if hs.rank() == 1:
        rig.optimizer.state[rig.model[1]]["momentum_buffer"][0] = torch.inf
    before = snapshot(rig.model, rig.optimizer)
    with warns(culprit(), "skipped"):
        rig.optimizer.step()
    assert_same(snapshot(rig.model, rig.optimizer), before)


@pytest.mark.ranks(3)
@voting
def test_with_raise_every_rank_raises_and_training_can_go_on(device, mode):
    rig = Rig(weights(device), mode, on_nonfinite="raise")
    for step in range(2):
        with pytest.raises(hs.NonFiniteError, match=culprit()):
            spoiled_step(rig)
        rig.step(push(step))


@pytest.mark.ranks(2)
def test_the_fiftieth_skip_in_a_row_raises(device):
    rig = Rig(weights(device), ("Signum", None))
    for step in range(2):  # A good step starts the count again.
        rig.step(push(step))
        with warns("skipped", times=49):
            for _ in range(49):
                spoiled_step(rig)
    with pytest.raises(hs.NonFiniteError, match=f"50 steps in a row.*{culprit()}"):
        spoiled_step(rig)
    rig.step(push(2))


def scaled_step(rig, scaler, step, device, *, overflows=False, unscales=False):
    rig.optimizer.zero_grad()
    loss = rig.model(batch(device, step)).square().mean()
    scaler.scale(loss * torch.inf if overflows else loss).backward()
    if unscales:
        scaler.unscale_(rig.optimizer)
    try:
        scaler.step(rig.optimizer)
    finally:
        scaler.update()


@pytest.mark.ranks(3)
@every_mode
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("policy", ["raise", "zero"])
def test_one_ranks_overflow_skips_the_step_and_lowers_every_scale(device, mode, unscales, policy):
    rig = Rig(network(device), mode, on_nonfinite=policy)
    scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=3)
    scales = []
    for step in range(6):
        local, is_bad = rig.local(fit(device, step)), step in (0, 2)
        overflows = is_bad and hs.rank() == 1
        scaled_step(rig, scaler, step, device, overflows=overflows, unscales=unscales)
        rig.compare() if is_bad else rig.check(local)
        scales.append(scaler.get_scale())
    assert scales == [512, 512, 256, 256, 256, 512]


@pytest.mark.ranks(2)
@every_mode
def test_a_scaler_works_with_a_short_accumulation(device, mode):
    rig = Rig(network(device), mode, backward_passes_per_step=2)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    local = rig.local(fit(device, 1))
    scaled_step(rig, scaler, 0, device, overflows=hs.rank() == 1)
    scaled_step(rig, scaler, 1, device)
    rig.check(local)
    assert scaler.get_scale() == 512


@pytest.mark.ranks(2)
def test_a_fused_optimizer_is_unscaled_once(device):
    rig = Rig(network(device), ("Adam", None), options={"fused": True})
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for step in range(2):
        local = rig.local(fit(device, step))
        scaled_step(rig, scaler, step, device)
        rig.check(local)


@pytest.mark.ranks(2)
def test_a_scaler_still_works_after_a_step_has_raised(device):
    rig = Rig(network(device), ("Signum", None))
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    rig.optimizer.param_groups[0]["lr"] = 1e-3 * (1 + hs.rank())
    with pytest.raises(hs.MismatchError):
        scaled_step(rig, scaler, 0, device)
    rig.optimizer.param_groups[0]["lr"] = 1e-3
    local = rig.local(fit(device, 1))
    scaled_step(rig, scaler, 1, device)
    rig.check(local)
