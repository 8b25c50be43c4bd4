"""FSDP2 inside each host gives the weights that whole replicas get."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import horosign as hs
from support.hosted import (
    SHAPES,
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
from support.training import batch, network

# FSDP2 takes no scalar. Shards of these are uneven, and some are empty.
SHARDABLE = [shape for shape in SHAPES if shape]
RECIPES = [
    ("SignAdamW", {"groups": 7}),
    ("Signum", {"exchange": "sharded"}),
    ("SignMuon", {}),
    ("Muon", {}),
    ("SGD", {"op": hs.MajorityVote}),
    ("AdamW", {}),
    ("SignAdamW", {"op": hs.Average}),
    ("SignAdamW", {"schedule": "Delayed(1)"}),
    ("SGD", {"schedule": "Delayed()"}),
    # Shards put other elements in a block of 64, or in a turn, and that changes the rounding.
    ("Muon", {"schedule": "Local(1, 0.8, 0.6, bits=32, warmup_steps=1)"}),
    ("SignAdamW", {"schedule": "Local(1, bits=32)"}),
]


def pair(dtype=torch.float32, **options):
    return sharded(Weights(SHARDABLE, dtype), **options), Weights(SHARDABLE, dtype)


@on_hosts((2, 2), (2, 2, 2), (3, 3), (1, 1), (2,))
def test_every_recipe_gives_the_weights_of_whole_replicas(layout):
    for name, options in RECIPES if layout == (2, 2) else RECIPES[:3]:
        models = pair()
        for model in models:
            optimizer = wrap(model, name, **options)
            train(model, optimizer, range(4))
            optimizer.flush()
        # The hosts' means are exact, and then a mean of three need not be; and torch's
        # optimizers round the tail of a tensor otherwise than its vectors.
        if name.startswith("Sign") and "Local" not in options.get("schedule", ""):
            assert_equal(*map(whole, models))
        torch.testing.assert_close(*map(whole, models), rtol=0, atol=1e-6, msg=f"{name} {options}")
        assert_replicas_equal(models[0])


@on_hosts((2, 2))
def test_weights_of_16_bits_and_mixed_precision_give_the_same():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for models in (pair(torch.bfloat16), pair(mp_policy=policy)):
        for model in models:
            train(model, wrap(model, "SignAdamW"), range(3))
        assert_equal(*map(whole, models))


@on_hosts((2, 2))
def test_accumulation_and_clipping_give_the_same():
    for name in ("SignAdamW", "SGD"):
        models, norms = pair(), []
        for model in models:
            optimizer = wrap(model, name)
            for step in range(3):
                optimizer.zero_grad()
                for last in (False, True):
                    if model is models[0]:
                        model.set_requires_gradient_sync(last or step == 1)
                    model(gradients(model, 2 * step + last)).backward()
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                norms.append(float(norm.full_tensor() if model is models[0] else norm))
                optimizer.step()
        assert norms[:3] == pytest.approx(norms[3:]) and min(norms) > 1
        torch.testing.assert_close(*map(whole, models), rtol=0, atol=1e-6)


@on_hosts((2, 2))
def test_layers_train_under_local_steps_and_show_their_shared_weights():
    model = network("cpu")
    for layer in model[::2]:
        sharded(layer)
    model = sharded(torch.nn.Sequential(model, network("cpu", (3, 3))))
    optimizer, losses = wrap(model, "AdamW", schedule="Local(3)"), []
    probe = hs.broadcast_object(batch("cpu", 99))
    for step in range(12):
        optimizer.zero_grad()
        losses.append(loss := model(batch("cpu", step)).square().mean())
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        own = model(probe)
        with optimizer.shared_weights():
            shared = model(probe)
        assert torch.equal(model(probe), own)
        optimizer.flush()
        flushed = model(probe)
    assert not torch.equal(own, shared) and losses[-1] < losses[0] / 2
    assert_equal([shared, flushed], hs.broadcast_object([shared, flushed]))


@on_hosts((2, 2))
def test_broadcasts_and_replica_checks_act_between_counterparts():
    model = Weights(SHARDABLE, seed=hs.cross_rank())
    model.register_buffer("own", torch.tensor(float(hs.rank())))
    optimizer = wrap(sharded(model), "SignAdamW")
    with pytest.raises(hs.MismatchError, match=f"'all.0' is .* on rank {2 + hs.local_rank()} but"):
        train(model, optimizer, [0])
    hs.broadcast_parameters(model.state_dict(), root_rank=3)
    hs.broadcast_optimizer_state(optimizer, 0)
    assert_equal(
        [*whole(model), model.own], [*whole(Weights(SHARDABLE, seed=1)), torch.tensor(3.0)]
    )
    train(model, optimizer, range(2))
    assert len(shares := optimizer.agreement()) == 4 and shares[0] == shares[1] != shares[2]

    for inner in (torch.optim.AdamW(model.parameters()), hs.optim.Muon(model.parameters(), 0.01)):
        if hs.cross_rank() == 1:
            train(model, inner, range(2))
        hs.broadcast_optimizer_state(inner, 2)
        moments = [state["exp_avg"].full_tensor() for state in inner.state_dict()["state"].values()]
        assert len(moments) == len(SHARDABLE)
        assert_equal(moments, hs.broadcast_object(moments, 2))


@on_hosts((2, 2))
def test_a_nan_in_one_shard_stops_all_shards():
    for schedule in (None, "Delayed()", "Local(1)"):
        model = sharded(Weights(SHARDABLE))
        optimizer, own = wrap(model, "SignAdamW", schedule=schedule), gradients(model, 0)
        own[1][-1] = torch.nan if hs.rank() == 2 else 0

        def step(model=model, optimizer=optimizer, own=own):
            model(own).backward()
            optimizer.step()
            optimizer.flush()

        (text,) = warnings_of(step)
        assert "'all.1' in the shard of rank 3 on host1" in text
        assert_replicas_equal(model)
        if schedule != "Local(1)":  # There the other host goes on.
            assert_equal(whole(model), whole(Weights(SHARDABLE)))


@on_hosts((2, 2))
def test_what_cannot_work_is_refused_with_the_remedy():
    mesh = hs.host_mesh("cpu")
    assert mesh is hs.host_mesh("cpu") and mesh.mesh.tolist() == [hs.rank() & 2, hs.rank() | 1]
    spanning = fully_shard(Weights(SHARDABLE))
    for call in (
        lambda: wrap(spanning, "Signum"),
        lambda: hs.broadcast_parameters(spanning.state_dict(), 0),
        lambda: hs.save_checkpoint("run", spanning),
    ):
        with pytest.raises(ValueError, match=r"ranks \[0, 1, 2, 3\].*spans hosts.*hs.host_mesh"):
            call()
    hybrid = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "inside"))
    with pytest.raises(ValueError, match=r"more than one flat mesh.*hs.host_mesh"):
        wrap(fully_shard(Weights(SHARDABLE), mesh=hybrid), "Signum")
    with pytest.raises(ValueError, match=r"'all.0' is sharded.*voters=\"hosts\""):
        wrap(sharded(Weights(SHARDABLE)), "Signum", voters=None)
    with pytest.raises(ValueError, match="op=Sum"):
        wrap(sharded(Weights(SHARDABLE)), "SGD", op=hs.Sum)
    with pytest.raises(ValueError, match="--max-restarts"):
        hs.elastic.TorchState(sharded(Weights(SHARDABLE)))
    half = network("cpu")
    sharded(half[0])
    with pytest.raises(ValueError, match=r"'2.weight' is not sharded"):
        wrap(half, "Signum")
    with pytest.raises(ValueError, match="'tpu'"):
        hs.host_mesh("tpu")


@on_hosts((2, 1))
def test_a_mesh_needs_hosts_of_one_size():
    with pytest.raises(ValueError, match="2 on host0, 1 on host1"):
        hs.host_mesh("cpu")


@on_hosts((1,))
def test_a_world_of_one_has_a_mesh_too():
    models = pair()
    for model in models:
        train(model, wrap(model, "SignMuon"), range(2))
    assert_equal(*map(whole, models))
