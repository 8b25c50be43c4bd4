"""With voters="hosts", a host acts as one rank would on the mean of its ranks' gradients."""

import itertools
import sys

import numpy as np
import pytest
import torch

import horosign as hs
from support import forks, hosted, jobs, reference
from support.hosted import (
    SHAPES,
    Weights,
    assert_equal,
    assert_replicas_equal,
    gradients,
    on_hosts,
    ranks_by_host,
    train,
    whole,
    wrap,
)
from support.reference import array, same_bits
from support.training import DTYPES, SIGN_OPTIMIZERS, awkward, normal

LAYOUTS = (2, 2), (3, 1), (2, 2, 2)
RECIPES = [
    ("SignAdamW", {}),
    ("SignAdamW", {"exchange": "sharded", "groups": 3}),
    ("Signum", {"abstain": True}),
    ("SignMuon", {}),
    ("SGD", {"op": hs.MajorityVote}),
    ("SignAdamW", {"schedule": "Delayed(2)"}),
    ("SignMuon", {"schedule": "Delayed()"}),
    ("AdamW", {"schedule": "Local(3, 0.8, 0.6)"}),
    ("Muon", {"schedule": "Local(2, delay=0)", "exchange": "sharded"}),
    ("SignAdamW", {"schedule": "Local(3, bits=32, warmup_steps=2)"}),
]


def odd_model():
    model = Weights(())
    for dtype in DTYPES:
        block = normal((4, 3, 5, 6), 1, dtype=dtype)
        model.all.extend(Weights([(0,), (), (64,), (65,), (517,)], dtype).all)
        model.all.extend([block.contiguous(memory_format=torch.channels_last), block[:, 1:, ::2]])
    return model


@on_hosts(*LAYOUTS, (2, 3), (3,))
def test_a_step_has_the_bits_of_the_reference_vote_among_the_hosts_means():
    hosts, likes = ranks_by_host(), odd_model().all
    own = [[awkward(p, hs.rank(), n, step) for n, p in enumerate(likes)] for step in range(3)]
    everyones = hs.allgather_object([list(map(array, step)) for step in own])

    def means(step, n):
        each = [[everyones[rank][step][n] for rank in ranks] for ranks in hosts]
        return [reference.reduce(g, divisor=len(g), dtype=likes[n].dtype) for g in each]

    for name, exchange in zip(SIGN_OPTIMIZERS, itertools.cycle(["allgather", "sharded"])):
        model = odd_model()
        optimizer = wrap(model, name, exchange=exchange, groups=5)
        options = {k: v for k, v in optimizer.param_groups[0].items() if k != "params"}
        expected = [reference.Training(name, array(p), len(hosts), 0, dtype=p.dtype) for p in likes]
        for step in range(3):
            optimizer.zero_grad()
            torch.autograd.backward(list(model.all), [g.clone() for g in own[step]])
            optimizer.step()
            for n, (parameter, training) in enumerate(zip(model.all, expected, strict=True)):
                vars(training).update(options)
                training.step(means(step, n))
                assert same_bits(array(parameter), training.weight), (name, step, n)


@on_hosts(*LAYOUTS, (1, 1, 1))
def test_every_recipe_equals_that_of_one_rank_for_each_host():
    hosts = ranks_by_host()
    is_all = len(hosts) == hs.size()
    firsts = hs.global_process_set if is_all else hs.add_process_set([own[0] for own in hosts])
    mates = next(ranks for ranks in hosts if hs.rank() in ranks)
    for name, options in RECIPES:
        model, twin = Weights(), Weights()
        optimizer = wrap(model, name, **options)
        plain = wrap(twin, name, **options, voters="ranks", process_set=firsts)
        for step in range(7):
            train(model, optimizer, [step])
            train(twin, plain, [step], mates)
            if step == 4:
                optimizer.flush()
                plain.flush()
            expected = hs.allgather_object(whole(twin))[mates[0]]
            assert_equal(whole(model), expected)
        optimizer.flush()
        plain.flush()
        assert_replicas_equal(model)


@on_hosts((2, 2), (3, 1))
def test_an_average_is_that_of_all_ranks():
    for options in (
        {"groups": 3},
        {"op": hs.Sum},
        {"op": hs.Max},
        {"compression": hs.Compression.fp16, "gradient_predivide_factor": 2},
    ):
        model, twin = Weights(), Weights()
        optimizer, plain = (
            wrap(model, "SGD", **options),
            wrap(twin, "SGD", **options, voters="ranks"),
        )
        train(model, optimizer, range(3))
        train(twin, plain, range(3))
        assert_equal(whole(model), whole(twin))
    model, twin = Weights(), Weights()
    for own, voters in ((model, "hosts"), (twin, "ranks")):
        optimizer = wrap(own, "SGD", schedule="Delayed()", voters=voters)
        train(own, optimizer, range(4))
        optimizer.flush()
    assert_equal(whole(model), whole(twin))


@on_hosts((2, 2), (3, 1))
def test_clipping_and_accumulation_see_the_hosts_mean():
    mates = next(ranks for ranks in ranks_by_host() if hs.rank() in ranks)
    model = Weights()
    optimizer = wrap(model, "SignAdamW", groups=3)
    for step in range(3):
        optimizer.zero_grad()
        with optimizer.no_sync():
            model(gradients(model, step)).backward()
        model(gradients(model, step + 9)).backward()
        passes = zip(gradients(model, step, mates), gradients(model, step + 9, mates), strict=True)
        assert_equal([p.grad for p in model.all], [a + b for a, b in passes])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert_replicas_equal(model)


@on_hosts((2, 2))
def test_the_mean_inside_a_host_leaves_during_backward():
    from horosign._job import session

    model, seen = Weights([(300_000,)] * 3), []
    optimizer = wrap(model, "Signum")
    train(model, optimizer, range(2))
    model.all[0].register_hook(lambda _: seen.append(len(session.active.inner._in_flight)))
    train(model, optimizer, [2])
    assert seen == [2]


@on_hosts((2, 2))
def test_gradients_that_only_some_ranks_have_count_as_zeros_on_the_others():
    for schedule in (None, "Delayed()", "Local(2)"):
        model = Weights()
        optimizer, before = wrap(model, "SignAdamW", schedule=schedule), whole(Weights())
        for step in range(4):
            optimizer.zero_grad()
            own = gradients(model, step)
            if hs.rank() != 2:
                model(
                    [g if n == hs.rank() + step % 2 else None for n, g in enumerate(own)]
                ).backward()
            optimizer.step()
        optimizer.flush()
        assert_replicas_equal(model)
        moved = [not torch.equal(*pair) for pair in zip(whole(model), before, strict=True)]
        assert moved == [True] * 5 + [False] * 2


@on_hosts((2, 2))
def test_a_rule_in_python_sees_whole_tensors():
    class Centred(hs.optim.SignOptimizer):
        state_names = ("m",)

        def direction(self, param, grad, state, group):
            assert param.shape == grad.shape == state["m"].shape
            return state["m"] + grad - grad.mean()

        def update(self, param, grad, state, group):
            state["m"].lerp_(grad, 0.5)

    mates = next(ranks for ranks in ranks_by_host() if hs.rank() in ranks)
    model, twin = Weights(), Weights()
    firsts = hs.add_process_set([0, 2])
    optimizer = hs.DistributedOptimizer(Centred(model.parameters(), 0.01), voters="hosts")
    plain = hs.DistributedOptimizer(Centred(twin.parameters(), 0.01), process_set=firsts)
    train(model, optimizer, range(3))
    train(twin, plain, range(3), mates)
    assert_equal(whole(model), hs.broadcast_object(whole(twin)))


@on_hosts((3, 1))
def test_each_rank_holds_its_share_of_the_state():
    for name, shapes, copies in (
        ("SignAdamW", [(1000, 64), (640, 3)], 3),
        ("SignMuon", [(64, 64)] * 6, 2),
    ):
        model = Weights(shapes)
        optimizer = wrap(model, name)
        train(model, optimizer, range(2))
        held = [
            t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
        ]
        share = sum(t.untyped_storage().nbytes() for t in held) / (4 * sum(map(np.prod, shapes)))
        assert share == pytest.approx(copies / hs.local_size(), rel=0.01)


@on_hosts((2, 2))
def test_a_scaler_skips_on_all_when_one_rank_overflows():
    model, scaler = Weights(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, before = wrap(model, "SignAdamW"), whole(Weights())
    for step in range(2):
        own = gradients(model, step)
        own[1][3] = torch.inf if (hs.rank(), step) == (3, 0) else own[1][3]
        optimizer.zero_grad()
        scaler.scale(model(own)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (torch.equal(model.all[0], before[0]), scaler.get_scale()) == (step == 0, 2.0)
    assert_replicas_equal(model)


def vote_over_mpi():
    assert hs.mpi_enabled() and hs.local_size() == 2
    test_a_step_has_the_bits_of_the_reference_vote_among_the_hosts_means.body()
    test_every_recipe_equals_that_of_one_rank_for_each_host.body()
    test_an_average_is_that_of_all_ranks.body()
    model, twin = hosted.sharded(Weights(SHAPES[:5])), Weights(SHAPES[:5])
    for own in (model, twin):
        train(own, wrap(own, "SignAdamW"), range(3))
    assert_equal(whole(model), whole(twin))
    hs.shutdown()
    hs.init()
    train(twin, wrap(twin, "Signum"), range(2))
    print("done")


def test_the_same_holds_over_mpi(hosts):
    command = hosts.horosignrun([sys.executable, "-c", forks.calling(vote_over_mpi)], slots=2)
    done = jobs.run(command, env={"PYTHONPATH": str(jobs.ROOT / "tests")}, timeout=240)
    assert (done.returncode, done.stdout.count("done")) == (0, 4), done.stdout + done.stderr
