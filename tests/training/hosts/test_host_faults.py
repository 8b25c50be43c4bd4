"""What goes wrong on one rank is told of its host and of that rank, and hangs nobody."""

import os
import re
import signal

import pytest
import torch

import horosign as hs
from support import forks
from support.hosted import (
    Weights,
    assert_equal,
    assert_replicas_equal,
    gradients,
    on_hosts,
    sharded,
    train,
    warnings_of,
    whole,
    wrap,
)
from support.training import normal


def spoilt_step(model, optimizer, victim, passes=1):
    optimizer.zero_grad()
    for number in range(passes):
        own = gradients(model, number)
        own[4][30, 2] = torch.nan if (hs.rank(), number) == (victim, 0) else 0
        model(own).backward()
    optimizer.step()


@on_hosts((2, 2), (1, 3))
def test_a_nan_names_the_host_and_the_rank():
    for name, schedule, passes in [
        ("SignAdamW", None, 1),
        ("SignAdamW", None, 2),
        ("Signum", "Delayed()", 1),
        ("SignAdamW", "Local(2)", 1),
        ("AdamW", "Local(1)", 1),
    ]:
        model = Weights()
        optimizer = wrap(model, name, schedule=schedule)

        def run(model=model, optimizer=optimizer, passes=passes):
            spoilt_step(model, optimizer, 3, passes)
            optimizer.flush()

        (text,) = warnings_of(run)
        assert "'all.4' on rank 3 of host1" in text
        if "Local" not in str(schedule):
            assert_equal(whole(model), whole(Weights()))
        train(model, optimizer, range(2))
        optimizer.flush()
        assert_replicas_equal(model)
    optimizer = wrap(model, "Signum", on_nonfinite="raise")
    with pytest.raises(hs.NonFiniteError, match="on rank 0 of host0"):
        spoilt_step(model, optimizer, 0)
    optimizer, before = wrap(model, "Signum", on_nonfinite="zero"), whole(model)[0].clone()
    (text,) = warnings_of(lambda: spoilt_step(model, optimizer, 2))
    assert "rank 2 of host1" in text and "zeros" in text and not torch.equal(model.all[0], before)


@on_hosts((2, 1, 2))
def test_agreement_names_the_host_and_the_rank():
    model = Weights([(3000,)])
    optimizer = wrap(model, "SignSGD")

    def run():
        for step in range(52):
            own = normal((3000,), step) + normal((3000,), step, hs.rank()) / 2
            optimizer.zero_grad()
            model([own * (-3 if hs.rank() == 4 else 1)]).backward()
            optimizer.step()

    (text,) = warnings_of(run)
    assert "host2 agreed with the verdict in" in text and "gradients of its rank 4 are" in text
    first, mate, _, *bad = optimizer.agreement()
    assert first == mate > 0.8 and bad[0] == bad[1] < 0.5


@on_hosts((2, 2))
def test_ranks_that_differ_get_an_error():
    with pytest.raises(ValueError, match="'nodes'"):
        wrap(Weights(), "Signum", voters="nodes")
    with pytest.raises(ValueError, match=r"hs.Async.*step together"):
        wrap(Weights(), "Signum", schedule="Async()")
    some = hs.add_process_set([0, 1, 2])
    if some.included():
        with pytest.raises(ValueError, match=r"only \[2\] of host1"):
            wrap(Weights(), "Signum", process_set=some)
    model = Weights(seed=hs.rank() == 3)
    with pytest.raises(hs.MismatchError, match=r"'all.0' is .* on rank 3"):
        warnings_of(lambda: train(model, wrap(model, "Signum"), [0]))
    model = Weights()
    optimizer = wrap(model, "AdamW", schedule="Local(2)")
    train(model, optimizer, range(2))
    with pytest.raises(hs.MismatchError, match=r"rank \d steps where rank \d flushes"):
        train(model, optimizer, [2]) if hs.local_rank() else optimizer.flush()


@on_hosts((2, 2))
def test_hosts_may_take_different_numbers_of_local_steps():
    for joins, counts in ((True, (0, 3)), (False, (5, 2)), (True, (2, 5))):
        for model in (Weights(), sharded(Weights([(40, 33), (1, 9)]))):
            optimizer, start = wrap(model, "AdamW", schedule="Local(2)"), whole(model)[0].clone()
            train(model, optimizer, range(counts[hs.cross_rank()]))
            hs.join() if joins else optimizer.flush()
            assert_replicas_equal(model)
            assert not torch.equal(whole(model)[0], start)


def join_early(name):
    model = Weights()
    train(model, wrap(model, name), range(2 if hs.rank() == 3 else 3))
    hs.join()


@pytest.mark.parametrize("name", ["Signum", "SGD"])
def test_a_rank_that_joins_early_hangs_nobody(cluster, name):
    ranks = cluster.start((2, 2), join_early, name=name)
    assert [rank.wait() for rank in ranks] == [1] * 4
    assert "rank 3, which has called join()" in ranks[2].err


def lose_a_rank(name, schedule):
    model = Weights()
    optimizer = wrap(model, name, schedule=schedule)
    train(model, optimizer, range(2))
    if hs.rank() == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(hs.RankLostError, match="rank 3 on host1"):
        train(model, optimizer, range(9))
    os._exit(0)


@pytest.mark.parametrize(("name", "schedule"), [("Signum", None), ("AdamW", "Local(4)")])
def test_a_death_is_named_on_every_host(cluster, name, schedule):
    *living, _ = cluster.start((2, 2), lose_a_rank, name=name, schedule=schedule)
    for rank in living:
        rank.succeeds()


def outlive_a_host(victim, schedule):
    model, first_rank = Weights([(5, 27), (700,)]), hs.rank()
    optimizer = wrap(model, "SignAdamW", schedule=schedule)

    @hs.elastic.run
    def run(state):
        for state.step in range(state.step, 6):  # noqa: B020
            state.commit()
            if (first_rank, state.step) == (victim, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            train(model, optimizer, [state.step])
        optimizer.flush()

    run(hs.elastic.TorchState(model, optimizer, step=0))
    assert_replicas_equal(model)
    print(hs.size(), hs.local_size(), len(optimizer.agreement()))


@pytest.mark.parametrize(("victim", "schedule"), [(3, None), (0, "Delayed()"), (2, "Local(2)")])
def test_a_rank_that_dies_takes_its_hosts_vote_with_it(cluster, victim, schedule):
    given = {"victim": victim, "schedule": schedule}
    ranks = cluster.start((2, 2, 2), outlive_a_host, {"HOROSIGN_MIN_NP": 4}, **given)
    for number, rank in enumerate(ranks):
        if number // 2 != victim // 2:
            assert rank.succeeds() == "4 2 4\n"
    assert "the other hosts go on without this one" in ranks[victim ^ 1].fails()


def wrap_twice(voters):
    for _ in range(2):
        wrap(Weights(), "Signum", voters=voters)


@pytest.mark.parametrize(
    ("layout", "voters", "times"),
    [((2, 2), None, 1), ((2, 2), "ranks", 0), ((1, 1), None, 0), ((3,), None, 0)],
)
def test_rank_0_says_once_what_hosts_would_save(cluster, layout, voters, times):
    ranks = cluster.run(layout, wrap_twice, voters=voters)
    told = [rank.err.count('Pass voters="hosts" to DistributedOptimizer') for rank in ranks]
    assert told == [times] + [0] * (len(ranks) - 1)


def come_late():
    if hs.rank() == 0:
        forks.until(lambda: os.path.exists("go"))
    hs.barrier()


def test_a_host_that_waits_for_a_late_one_says_so_on_its_own_console(cluster):
    ranks = cluster.start((1, 1), come_late, {"HOROSIGN_STALL_CHECK_TIME_SECONDS": "0.3"})
    forks.until(lambda: re.search(r"on rank 1 has waited \d+ s for rank 0", ranks[1].err))
    cluster.job.release()
    assert [rank.wait() for rank in ranks] == [0, 0]
