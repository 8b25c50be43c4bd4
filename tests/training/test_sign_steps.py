"""A voting step gives the reference's bits, whenever its ballots were cast."""

import time

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference
from support.reference import array, same_bits
from support.training import (
    DTYPES,
    SIGN_OPTIMIZERS,
    Rig,
    assert_same,
    awkward,
    batch,
    fit,
    in_turn,
    network,
    normal,
    payload_bytes,
    push,
    snapshot,
    voting,
    warns,
    weights,
)

pytestmark = pytest.mark.ranks

EXCHANGES = ("allgather", "sharded")
RULES = [(name, None) for name in SIGN_OPTIMIZERS] + [("SGD", hs.MajorityVote)]


def odd_model(device):
    """Every dtype, in lengths around a word, at an odd offset, strided and channels_last."""
    tensors = []
    for dtype in DTYPES:
        tensors += weights(device, [(0,), (), (63,), (64,), (65,), (517,)], dtype)
        block = normal((4, 3, 5, 6), 1, device=device, dtype=dtype)
        tensors += [
            block.contiguous(memory_format=torch.channels_last),
            block.clone()[:, 1:, ::2],
            block.clone().view(-1)[1:130],
            block.clone().view(12, 30).t(),
        ]
    return torch.nn.ParameterList(tensors)


def local_of(model):
    return [array(parameter.grad) for parameter in model.parameters()]


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize(
    ("mode", "abstain"),
    [(mode, False) for mode in RULES] + [(mode, True) for mode in RULES if mode[0] != "SignAdamW"],
    ids=lambda value: value[0] if isinstance(value, tuple) else f"abstain={value}",
)
def test_steps_equal_the_reference(device, mode, abstain, exchange):
    model = odd_model(device)
    options = {"lr": 2**-7, "weight_decay": 0.1 if mode[1] is None else 0}
    rig = Rig(model, mode, options=options, exchange=exchange, abstain=abstain, groups=7)
    for step in range(3):
        rig.optimizer.zero_grad()
        push(step, make=awkward)(model)
        local = local_of(model)
        rig.optimizer.step()
        rig.check(local)


@pytest.mark.ranks(2, 3)
def test_a_large_model_goes_in_several_buckets_at_one_bit_a_parameter(device):
    rig = Rig(weights(device, [(300_001,), (270_000,), (9,)]), ("SignAdamW", None))
    rig.step(push(0))
    local = rig.local(push(1))
    rig.optimizer.zero_grad()
    rig.optimizer.agreement()
    before = payload_bytes()
    push(1)(rig.model)
    rig.optimizer.step()
    sent = payload_bytes() - before
    rig.check(local)
    assert len(rig.optimizer._driver.reducer.buckets) == 2
    assert sent == pytest.approx(570_010 / 8 * 2 * (hs.size() - 1) / hs.size(), rel=0.01)


@pytest.mark.ranks(2, 3, 4, 5)
def test_weights_without_a_gradient_stay_within_one_step(device):
    model = weights(device, [(40,)])
    start = array(model[0])
    rig = Rig(model, ("SignSGD", None))
    for _ in range(2 * hs.size()):
        rig.step(push(make=lambda parameter, *_: torch.zeros_like(parameter)))
        assert np.abs(array(model[0]) - start).max() <= hs.size() % 2 * 2**-7 * 1.001


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["Signum", "SGD"])
@pytest.mark.parametrize("op", [None, hs.MajorityVote, hs.Average, hs.Sum])
def test_every_cell_of_the_mode_table(device, capsys, name, op):
    rig = Rig(network(device), (name, op))
    for step in range(3):
        rig.step(fit(device, step))
    resolved = op if op is not None else hs.MajorityVote if name == "Signum" else hs.Average
    assert rig.optimizer.op == resolved
    words = {hs.MajorityVote: "votes on", hs.Average: "averages", hs.Sum: "takes the Sum"}[resolved]
    assert capsys.readouterr().err.count(f"{name} {words}") == (hs.rank() == 0)


@pytest.mark.ranks(3)
def test_majority_vote_around_plain_sgd_is_sign_sgd(device):
    rigs = [
        Rig(network(device), ("SGD", hs.MajorityVote), options={"momentum": 0}),
        Rig(network(device), ("SignSGD", None)),
    ]
    for step in range(4):
        for rig in rigs:
            rig.step(fit(device, step))
    assert all(map(torch.equal, *(rig.model.parameters() for rig in rigs)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [("Signum", None), ("SGD", hs.MajorityVote), ("SGD", None)])
def test_the_last_layers_travel_while_backward_still_runs(device, capsys, mode):
    rig = Rig(network(device, (6, 16, 64, 64)), mode, groups=2)
    rig.step(fit(device, 0))
    seen = []

    def wait_for_traffic(_):
        deadline = time.monotonic() + 30
        while payload_bytes() == before and time.monotonic() < deadline:
            time.sleep(0.001)
        seen.append(payload_bytes() > before)

    for step in range(1, 6):
        local = rig.local(fit(device, step))
        rig.optimizer.zero_grad()
        hidden = rig.model[0](batch(device, step))
        hidden.register_hook(wait_for_traffic)
        before = payload_bytes()
        rig.model[1:](hidden).square().mean().backward()
        rig.optimizer.step()
        rig.check(local)
    assert seen == [True] * 5
    assert "no longer sends" not in capsys.readouterr().err


@pytest.mark.ranks(2)
def test_without_overlap_nothing_leaves_before_step(device):
    rig = Rig(network(device), ("Signum", None), overlap=False)
    rig.step(fit(device, 0))
    rig.optimizer.zero_grad()
    before = payload_bytes()
    fit(device, 1)(rig.model)
    local = local_of(rig.model)
    hs.barrier()
    assert payload_bytes() == before
    rig.optimizer.step()
    rig.check(local)


def replace_gradient(model):
    model[0].grad = -model[0].grad


EDITS = {
    "clipping": lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "another backward": push(99),
    "a new gradient": replace_gradient,
    "new memory": lambda model: setattr(model[1].grad, "data", -model[1].grad),
    "a dropped gradient": lambda model: setattr(model[0], "grad", None),
    ".data": lambda model: model[0].grad.data.neg_(),
}


@pytest.mark.ranks(3)
@voting
@pytest.mark.parametrize("edit", EDITS)
def test_a_cast_that_is_stale_on_one_rank_is_made_again(device, capsys, mode, edit):
    rig = Rig(weights(device), mode, groups=2)
    rig.step(push(0))
    for step in range(1, 7):
        rig.step(in_turn(push(step), EDITS[edit]) if hs.rank() == 2 else push(step))
    log = capsys.readouterr().err
    assert log.count("no longer sends during backward, because on rank 2") == (hs.rank() == 0)


@pytest.mark.ranks(2)
def test_an_edit_through_data_is_caught_at_the_hundredth_step(device, capsys):
    rig = Rig(weights(device, [(70,)]), ("SignSGD", None))
    for step in range(100):
        rig.step(push(step))
    rig.step(in_turn(push(100), EDITS[".data"]))
    assert ("through .data" in capsys.readouterr().err) == (hs.rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", ["betas", "state", "lr"])
def test_the_optimizer_may_change_between_backward_and_step(device, capsys, change):
    rig = Rig(weights(device), ("Lion", None))
    for step in range(5):
        rig.step(push(step))
    rig.optimizer.zero_grad()
    push(5)(rig.model)
    if change == "state":
        rig.optimizer.state[rig.model[0]]["exp_avg"].mul_(-64)
        expected = rig.references[rig.model[0]]
        expected.states = [[m * np.float32(-64)] for (m,) in expected.states]
    else:
        rig.optimizer.param_groups[0][change] = (0.999, 0.5) if change == "betas" else 1e-4
    local = local_of(rig.model)
    rig.optimizer.step()
    rig.check(local)
    assert ("no longer" in capsys.readouterr().err) == (change != "lr" and hs.rank() == 0)


@pytest.mark.ranks(2)
@voting
def test_a_cast_changes_neither_gradients_nor_state(device, mode):
    rig = Rig(weights(device), mode)
    rig.step(push(0))
    before = snapshot(rig.model, rig.optimizer)
    rig.optimizer.zero_grad()
    push(1)(rig.model)
    rig.optimizer.synchronize()
    assert all(map(same_bits, local_of(rig.model), rig.local(push(1))))
    assert_same(snapshot(rig.model, rig.optimizer), before)
    with rig.optimizer.skip_synchronize():
        rig.step(push(2))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_the_carry_outlives_changes_of_buckets_and_idle_steps(device, exchange):
    model = weights(device, [(200,), (131,), (321,)])
    rig = Rig(model, ("SignAdamW", None), exchange=exchange)
    for step, only in enumerate([[0], [0], [0, 1], [1], [0, 1, 2], [0, 2]]):
        rig.step(push(step, only=only))
    # Long enough for the others to leave the buckets.
    for step in range(60):
        rig.step(push(step, only=[2]))
    assert [len(bucket.entries) for bucket in rig.optimizer._driver.reducer.buckets] == [1]
    assert rig.references[model[0]].carry.any()
    for step in range(3):
        rig.step(push(step))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", ["a load on one rank", "a broadcast"])
def test_a_load_or_a_broadcast_zeroes_the_carry_on_all_ranks(device, how):
    rig = Rig(weights(device), ("SignAdamW", None))
    for step in range(6):
        if step == 3:
            if how == "a broadcast":
                hs.broadcast_optimizer_state(rig.optimizer, 0)
            elif hs.rank() == 1:
                rig.optimizer.load_state_dict(rig.optimizer.state_dict())
            rig.restart_carries()
        rig.step(push(step))


class MySignum(hs.optim.SignOptimizer):
    state_names = ("momentum_buffer",)

    def direction(self, param, grad, state, group):
        return group["momentum"] * state["momentum_buffer"] + (1 - group["momentum"]) * grad

    def update(self, param, grad, state, group):
        state["momentum_buffer"].copy_(self.direction(param, grad, state, group))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("abstain", [False, True])
def test_signum_written_in_python_matches_the_built_in(device, capsys, abstain):
    results = []
    for rule in (MySignum, hs.optim.Signum):
        model = odd_model(device)
        inner = rule(model.parameters(), lr=1e-3, weight_decay=0.1, momentum=0.8)
        optimizer = hs.DistributedOptimizer(inner, abstain=abstain, groups=3)
        for step in range(4):
            optimizer.zero_grad()
            push(step, make=awkward, only=range(step + hs.rank(), 40))(model)
            optimizer.step()
        results.append(snapshot(model, optimizer))
    assert_same(*results)
    assert "no longer sends" not in capsys.readouterr().err


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["gradient", "direction"])
def test_a_rule_in_python_is_as_safe_from_nans(device, where):
    class Rule(MySignum):
        is_bad = False

        def direction(self, param, grad, state, group):
            value = super().direction(param, grad.nan_to_num(), state, group)
            return value / 0 if self.is_bad and where == "direction" else value

    model = weights(device)
    optimizer = hs.DistributedOptimizer(Rule(model.parameters(), lr=1e-3, momentum=0.9))
    push(0)(model)
    optimizer.step()
    before = snapshot(model, optimizer)
    optimizer.is_bad = hs.rank() == 1
    if optimizer.is_bad and where == "gradient":
        model[0].grad[0] = torch.nan
    with warns("on rank 1", "skipped"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("abstain", [False, True])
def test_agreement_is_each_ranks_share_of_bits_with_the_verdict(device, abstain):
    rig = Rig(weights(device), ("SignSGD", None), abstain=abstain, groups=2)
    assert np.isnan(rig.optimizer.agreement()).all()
    agreed, counted = np.zeros(hs.size()), np.zeros(hs.size())
    for step in range(3):
        for gradients in rig.step(push(step)):
            verdict = reference.vote(gradients, abstain, step)
            for rank, gradient in enumerate(gradients):
                # Zeros do not count. Of two ranks, both agree with any verdict that is no tie.
                zero = 0 if abstain or hs.size() > 2 else reference.zero_vote(rank, 2, step)
                products = reference.ballot(gradient, zero) * verdict
                agreed[rank] += np.sum(products > 0)
                counted[rank] += np.sum(products != 0)
    if hs.rank() == 1:  # One rank may ask alone.
        assert rig.optimizer.agreement() == pytest.approx(agreed / counted, abs=1e-12)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("inverts", [True, False])
def test_a_rank_that_keeps_voting_against_the_others_is_named(device, inverts):
    model = weights(device, [(500,)])
    optimizer = hs.DistributedOptimizer(hs.optim.SignSGD(model.parameters(), lr=1e-3))
    with warns("rank 2 agreed with the verdict in", times=int(inverts)):
        for step in range(52):
            gradient = normal(500, step) + normal(500, hs.rank(), step, 1)
            model[0].grad = (-gradient if inverts and hs.rank() == 2 else gradient).to(device)
            optimizer.step()


@pytest.mark.ranks(3)
@voting
def test_a_process_set_votes_among_its_members(device, mode):
    members = hs.add_process_set([0, 2])
    rig = Rig(weights(device), mode, process_set=members)
    for step in range(3 if members.included() else 0):
        rig.step(push(step))
    if not members.included():
        before, start = hs.comm_stats(), array(rig.model[0])
        push(0)(rig.model)
        rig.optimizer.step()
        assert (hs.comm_stats() - before).bytes_sent == 0
        gradient = array(rig.model[0].grad)
        assert np.all((np.sign(start - array(rig.model[0])) == np.sign(gradient))[gradient != 0])
    hs.remove_process_set(members)


@pytest.mark.ranks(2)
@voting
def test_a_vote_without_a_joined_rank_raises_and_the_job_goes_on(device, mode):
    rig = Rig(weights(device), mode)
    rig.step(push(0))
    if hs.rank() == 1:
        rig.optimizer.zero_grad()
        push(1)(rig.model)
        with pytest.raises(hs.HorosignError, match="rank 0, which has called join"):
            rig.optimizer.step()
    hs.join()
    for step in range(2):
        rig.step(push(step))


@pytest.mark.ranks(2)
def test_an_unwrapped_optimizer_says_once_that_it_is_alone(device):
    model = weights(device)
    optimizer = hs.optim.Signum(model.parameters(), lr=1e-3)
    with warns("2 ranks", "wrap it in hs.DistributedOptimizer"):
        for step in range(2):
            push(step)(model)
            optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("mode", "lr", "times"),
    [
        (("Signum", None), 0.1, 1),
        (("SGD", hs.MajorityVote), 0.1, 1),
        (("Signum", None), 0.003, 0),
        (("SGD", None), 0.1, 0),
    ],
)
def test_a_learning_rate_that_would_wreck_a_sign_step_gets_one_warning(device, mode, lr, times):
    with warns("likely to wreck training", times=times):
        rig = Rig(weights(device), mode, options={"lr": lr})
        for step in range(3):
            rig.step(push(step))
