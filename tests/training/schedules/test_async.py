"""hs.Async equals a replay of its log. A barrier forces the order of ballots where that matters,
since each rank's requests reach the sequencer in the order in which it made them."""

import copy
import gc
import itertools
import math

import numpy as np
import pytest
import torch

import horosign as hs
from horosign._job import session as _session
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

two = pytest.mark.ranks(2)


def in_turn(optimizer, rank, steps):
    take_steps(optimizer, steps if hs.rank() == rank else [])
    hs.barrier()


def voters(optimizer):
    return [each.ballots for each in optimizer.recent_rounds()]


def replay(rounds, start, parameter, rule, has_gradient=lambda rank, step: True):
    """Every step commits its rank's state, whether or not its ballot was accepted."""
    betas = {"SignSGD": (0, 0), "Signum": (0.9, 0.9), "Lion": (0.9, 0.99)}[rule]
    real = ref.arithmetic_type(parameter.dtype)
    ballots = {}
    for rank in range(hs.size()):
        state = [np.zeros(start.shape, real)]
        for step in range(1 + max(each.ballots.get(rank, -1) for each in rounds)):
            if has_gradient(rank, step):
                own = gradient(parameter, rank, step).astype(real)
                value, state = ref.momentum_rule(own, state, *betas)
                ballots[rank, step] = ref.ballot(value, zero=0)
    weight, master = start, None
    for each in rounds:
        ((lr, weight_decay),) = each.rates
        if cast := [ballots[key] for key in each.ballots.items() if key in ballots]:
            move = ref.tally(cast), lr, 1 - lr * weight_decay
            weight, master = ref.apply_verdict(weight, master, *move, parameter.dtype)
    return weight


@pytest.mark.parametrize(
    ("rule", "exchange", "options"),
    [
        ("Signum", "sharded", {}),
        ("Signum", "allgather", {"local_update": False}),
        ("Lion", "allgather", {"max_backlog": 1}),
        ("SignSGD", "sharded", {"quorum": 1, "max_backlog": 3}),
    ],
)
def test_ranks_at_their_own_pace_equal_a_replay_of_the_log(device, rule, exchange, options):
    params = parameters(device) + parameters(device, torch.bfloat16, [(70,)])
    start, optimizer = values(params), wrap(params, hs.Async(**options), rule, exchange=exchange)
    before, steps = hs.comm_stats(), 8 + 3 * hs.rank()

    def has_gradient(index):
        return lambda rank, step: index != 1 or (rank + step) % 3

    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 / (1 + step)
        for index, p in enumerate(params):
            give(p, gradient(p, hs.rank(), step) if has_gradient(index)(hs.rank(), step) else None)
        optimizer.step()
        if step == 4:
            optimizer.flush()
    optimizer.flush()

    rounds = optimizer.recent_rounds()
    assert all(theirs == rounds for theirs in hs.allgather_object(rounds))
    assert [each.number for each in rounds] == list(range(len(rounds)))
    furthest = itertools.accumulate((max(each.ballots.values()) for each in rounds), max)
    assert [each.rates for each in rounds] == [[(0.02 / (1 + step), 0.1)] for step in furthest]
    assert_equal(
        params, [replay(rounds, start[i], p, rule, has_gradient(i)) for i, p in enumerate(params)]
    )
    accepted = [each.ballots[hs.rank()] for each in rounds if hs.rank() in each.ballots]
    assert accepted == sorted(set(accepted))
    assert len(accepted) + (hs.comm_stats() - before).ballots_discarded == steps


@two
@pytest.mark.parametrize(("rule", "steps"), [("Signum", 1 + 0.9), ("Lion", 1)])
def test_the_local_step_reaches_as_far_as_its_ballot_foretells(device, rule, steps):
    (parameter,) = params = parameters(device, shapes=[(300,)])
    (shared,) = values(params)
    optimizer = wrap(params, hs.Async(), rule)
    if hs.rank() == 0:  # Its round cannot close before the barrier.
        take_steps(optimizer, [0])
        own, lr = ref.tally([ref.ballot(gradient(parameter, 0, 0), zero=0)]), 0.01 * steps
        expected = ref.apply_verdict(shared, None, own, lr, 1 - lr * 0.1, parameter.dtype)[0]
        assert_equal(params, [expected])
    hs.barrier()
    optimizer.flush()


@two
@pytest.mark.parametrize("local_update", [True, False])
def test_a_local_step_stands_in_for_the_verdict_and_is_replaced_exactly(device, local_update):
    (parameter,) = params = parameters(device, shapes=[(300,)])
    (shared,) = values(params)
    optimizer = wrap(params, hs.Async(local_update=local_update), "SignSGD")

    def moved(ranks, step):
        ballots = [ref.ballot(gradient(parameter, rank, step), zero=0) for rank in ranks]
        return ref.apply_verdict(shared, None, ref.tally(ballots), 0.01, 0.999, parameter.dtype)[0]

    for step in range(3):
        if hs.rank() == 0:  # Its round cannot close before the barrier.
            take_steps(optimizer, [step])
            own = moved([0], step) if local_update else shared
            assert_equal(params, [own])
            with optimizer.shared_weights():
                assert_equal(params, [shared])
                with pytest.raises(ValueError, match="inside shared_weights"):
                    optimizer.step()
            assert_equal(params, [own])
        hs.barrier()
        in_turn(optimizer, 1, [step])
        shared = moved([0, 1], step)
    optimizer.flush()
    assert_equal(params, [shared])


@two
@pytest.mark.parametrize(
    ("ratio", "commits", "is_discarded"),
    [(1.5, 2, False), (1.5, 3, True), (1.6, 3, False), (1.6, 4, True), (math.inf, 9, False)],
)
def test_a_ballot_is_discarded_from_ratio_times_size_commits_on(
    device, ratio, commits, is_discarded
):
    params = parameters(device)
    optimizer = wrap(params, hs.Async(ratio, quorum=1))
    for _ in range(2):  # The second time, both ranks have seen commits, their own among them.
        before, known = hs.comm_stats(), len(voters(optimizer))
        in_turn(optimizer, 0, range(commits))
        in_turn(optimizer, 1, [0])
        optimizer.flush()
        assert [list(each) for each in voters(optimizer)[known:]] == [[0]] * commits + [[1]] * (
            not is_discarded
        )
        stats = hs.comm_stats() - before
        assert stats.ballots_discarded == (is_discarded and hs.rank() == 1)
        assert stats.discards_by_rank == ({1: 1} if is_discarded else {})
        assert ("1 ballots of rank 1" in stats.report()) == is_discarded
    assert_replicas_equal(params)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("ratio", "is_discarded"), [(1.0, True), (1.01, False)])
def test_a_ballot_is_a_commit_as_soon_as_it_is_accepted(device, ratio, is_discarded):
    optimizer = wrap(parameters(device), hs.Async(ratio))
    for rank in (0, 1, 0, 2):
        in_turn(optimizer, rank, [0])
    optimizer.flush()
    assert voters(optimizer) == [{0: 0, 1: 0}, {0: 1} if is_discarded else {0: 1, 2: 0}]


@pytest.mark.ranks(3, 4, 5)
def test_a_majority_goes_on_while_the_rest_take_no_step(device):
    params = parameters(device, shapes=[(700,)])
    start, optimizer = values(params), wrap(params, hs.Async(), exchange="sharded")
    majority = range(hs.size() - 1, (hs.size() - 1) // 2 - 1, -1)
    for step in range(5):
        take_steps(optimizer, [step] * (hs.rank() in majority))
        assert hs.rank() not in majority or len(voters(optimizer)) >= step
    hs.barrier()
    optimizer.flush()
    assert voters(optimizer) == [dict.fromkeys(majority, step) for step in range(5)]
    assert_equal(params, [replay(optimizer.recent_rounds(), start[0], params[0], "Signum")])


@two
@pytest.mark.parametrize("max_backlog", [2, 3])
def test_rounds_wait_for_a_rank_that_is_max_backlog_behind(device, max_backlog):
    optimizer = wrap(parameters(device), hs.Async(math.inf, quorum=1, max_backlog=max_backlog))
    in_turn(optimizer, 0, range(3))
    in_turn(optimizer, 1, [0])
    optimizer.flush()
    rest = [{0: 2, 1: 0}] if max_backlog == 2 else [{0: 2}, {1: 0}]
    assert voters(optimizer) == [{0: 0}, {0: 1}, *rest]


@two
def test_a_rank_whose_ballots_are_discarded_is_warned_once(device):
    optimizer = wrap(parameters(device), hs.Async(0.5, quorum=1))
    with warns("rank 1", "data goes unused", rank=1):
        for step in range(12):
            in_turn(optimizer, 0, [step])
            in_turn(optimizer, 1, [step])
        optimizer.flush()
    assert all(list(each) == [0] for each in voters(optimizer))


@two
def test_a_rank_with_a_nan_keeps_its_state_and_casts_nothing(device):
    params = parameters(device)
    optimizer = wrap(params, hs.Async(quorum=1))
    in_turn(optimizer, 1, [0])
    if hs.rank() == 1:
        state = copy.deepcopy(optimizer.state_dict()["state"])
        params[2].grad[0] = torch.inf
        with warns("'p2' on rank 1", "skipped", rank=1):
            optimizer.step()
        torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    optimizer.flush()
    assert voters(optimizer) == [{1: 0}]
    assert_replicas_equal(params)


@two
@pytest.mark.parametrize("quorum", [1, 2])
@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("weights", "checksum of 'p2'"),
        ("lr", "lr of parameter group 0"),
        ("model", "parameter 'p0'"),
    ],
)
@leaves_a_wreck
def test_ranks_that_differ_are_told_how(device, fault, text, quorum):
    differs = hs.rank() == 1 and fault
    params = parameters(device, shapes=[(200 if differs == "model" else 65,), (3, 50), (1,)])
    params[2].data += differs == "weights"
    optimizer = wrap(params, hs.Async(quorum=quorum), lr=0.02 if differs == "lr" else 0.01)
    with pytest.raises(hs.MismatchError, match=text):
        take_steps(optimizer, [0])
        optimizer.flush()


@two
@leaves_a_wreck
def test_checksums_are_compared_at_equal_numbers_of_verdicts(device):
    params = parameters(device, shapes=[(5,)])
    optimizer = wrap(params, hs.Async(quorum=1, max_backlog=200))
    in_turn(optimizer, 0, range(110))
    optimizer.flush()
    in_turn(optimizer, 1, [0])
    params[0].data += hs.rank()
    with pytest.raises(hs.MismatchError, match="checksum of 'p0'"):
        optimizer.flush()


@two
@leaves_a_wreck
def test_the_model_may_change_after_a_flush_only(device):
    params = parameters(device)
    optimizer = wrap(params[:2], hs.Async())
    take_steps(optimizer, range(2))
    optimizer.flush()
    optimizer.add_param_group({"params": params[2:]})
    start = values(params[2:])
    take_steps(optimizer, range(2))
    optimizer.flush()
    assert_replicas_equal(params)
    assert not ref.same_bits(values(params[2:])[0], start[0])
    take_steps(optimizer, [0])
    optimizer.add_param_group({"params": parameters(device)})
    with pytest.raises(ValueError, match=r"call optimizer.flush\(\) on every rank first"):
        take_steps(optimizer, [1])


@two
def test_a_checkpoint_flushes_and_resumes(device, tmp_path):
    path = hs.broadcast_object(tmp_path / "run.pt")
    models = [torch.nn.ParameterList(parameters(device, torch.bfloat16)) for _ in range(2)]
    optimizers = [wrap(model.parameters(), hs.Async(math.inf)) for model in models]
    take_steps(optimizers[0], range(2 + 3 * hs.rank()))
    hs.save_checkpoint(path, models[0], optimizers[0])
    assert_replicas_equal(models[0])
    models[1][0].data += hs.rank()  # As in a script that leaves it to the load to equal them.
    hs.load_checkpoint(path, models[1], optimizers[1])
    for optimizer in optimizers:
        take_steps(optimizer, range(3))
        optimizer.flush()
    assert_equal(models[1], values(models[0]))


@two
def test_rounds_go_on_after_a_broadcast_and_a_join(device):
    params = parameters(device)
    params[0].data += hs.rank()
    optimizer = wrap(params, hs.Async(quorum=1))
    hs.broadcast_parameters(params, 0)
    in_turn(optimizer, 1, range(2))
    hs.broadcast_parameters(params, 1)
    assert len(voters(optimizer)) == 2
    hs.join()
    take_steps(optimizer, [2])
    optimizer.flush()
    assert sum(map(len, voters(optimizer))) == 4
    assert_replicas_equal(params)


@pytest.mark.ranks(3)
def test_a_process_set_votes_without_the_sequencers_rank(device):
    process_set, params = hs.add_process_set([1, 2]), parameters(device)
    start, optimizer = values(params), wrap(params, hs.Async(), process_set=process_set)
    take_steps(optimizer, range(3))
    optimizer.flush()
    if hs.rank():
        assert voters(optimizer) == [{1: step, 2: step} for step in range(3)]
        assert_equal(params[:1], [replay(optimizer.recent_rounds(), start[0], params[0], "Signum")])
    hs.remove_process_set(process_set)


@pytest.mark.ranks(3)
def test_agreement_shows_a_rank_that_inverts(device):
    (parameter,) = parameters(device, shapes=[(100,)])
    optimizer = wrap([parameter], hs.Async(quorum=3), "SignSGD")
    for step in range(5):
        give(parameter, gradient(parameter, 0, step) * (-1 if hs.rank() == 2 else 1))
        optimizer.step()
    optimizer.flush()
    assert optimizer.agreement() == [1, 1, 0]


@two
def test_a_dropped_optimizer_leaves_nothing_in_the_engine(device):
    def in_flight():
        gc.collect()
        hs.barrier()
        return len(_session.current()._in_flight)

    before, optimizer = in_flight(), wrap(parameters(device), hs.Async())
    take_steps(optimizer, range(2))
    optimizer.flush()
    del optimizer
    assert in_flight() <= before


@two
def test_what_cannot_be_right_is_refused_at_wrapping(device):
    params = parameters(device)
    for schedule, rule, options, text in [
        (hs.Async(), "SignAdamW", {}, "makes up for each ballot"),
        (hs.Async(), "SGD", {}, "does not support SGD"),
        (hs.Async(), "SGD", {"op": hs.MajorityVote}, "does not support SGD"),
        (hs.Async(), "Lion", {"op": hs.Average}, "op=Average"),
        (hs.Async(quorum=3), "Lion", {}, "only 2"),
        (hs.Async(0.5), "Lion", {}, "raise the ratio above 0.5"),
    ]:
        with pytest.raises(ValueError, match=text):
            wrap(params, schedule, rule, **options)
    for name, bad in [
        ("lagged_grad_discard_ratio", (0, -1, math.nan, "1")),
        ("quorum", (0, 1.5)),
        ("max_backlog", (0, 10**6, None)),
        ("local_update", ("yes", None)),
    ]:
        for value in bad:
            with pytest.raises(ValueError, match=name):
                hs.Async(**{name: value})
