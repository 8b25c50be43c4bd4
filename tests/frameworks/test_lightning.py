import math

import pytest
import torch

from frameworks.stock_scripts.runs import FIRST_CHECKPOINT, assert_same_weights, records_in


@pytest.mark.parametrize("schedule", [None, "local"])
def test_manual_optimization_with_two_optimizers_resumes_exactly(run, schedule):
    whole = run("lightning", manual=True, schedule=schedule)
    assert_same_weights(*whole)
    resumed = run("lightning", manual=True, schedule=schedule, resume=FIRST_CHECKPOINT["lightning"])
    assert_same_weights(whole[0], resumed[1])


def test_two_averaging_optimizers_give_the_weights_of_ddp(run):
    settings = {"manual": True, "optimizer": "sgd", "dropout": 0}
    theirs = run("lightning", stock="ddp_find_unused_parameters_true", **settings)
    ours = run("lightning", **settings)
    torch.testing.assert_close(ours[0]["weights"], theirs[0]["weights"], rtol=1e-4, atol=1e-6)


def test_float16_unscales_clips_and_lowers_every_scale(run):
    records = run("lightning", overflow=True)
    assert_same_weights(*records)
    assert [own["scale"] for own in records] == [512, 512]
    assert max(norm for norm in records[1]["norms"] if math.isfinite(norm)) < 1000


def test_early_stopping_and_the_best_model_need_no_shared_disk(apart):
    first, second = apart("lightning", schedule="local", patience=2, keep=1, max_epochs=9)
    assert len(first["samples"]) == 3 * 12
    assert first["tested"] == [{"rank": pytest.approx(3 / 7)}]  # Rank 1 has 3 of the 7 samples.
    assert_same_weights(first, second)
    bits = 1.25 * 18 / 4 + 4 * 3  # The steps and a flush for each epoch, but no broadcast.
    assert apart.where[1].tx_bytes() < 1.25 * first["trainable"] / 8 * bits


def test_a_checkpoint_that_is_dropped_takes_the_ranks_files_along(run):
    with_callbacks(run, "ModelCheckpoint('kept', '{epoch}-{loss}')", schedule="local")
    name, *others = sorted(path.name for path in (run.folder / "kept").iterdir())
    assert name.startswith("epoch=1") and others == [f"{name}.rank0", f"{name}.rank1"]
    assert b"horosign." not in (run.folder / "kept" / name).read_bytes()


def test_an_option_of_ddp_or_a_misspelt_one_is_refused(run):
    source = "hs.lightning.HorosignStrategy(shedule=None, static_graph=True)"
    (line,) = run.source(source, lambda process: process.fails(), where=1)
    assert "takes no shedule, static_graph" in line


def test_a_trainer_alone_does_not_start_mpi(run):
    source = "import lightning; lightning.Trainer(); print('mpi4py.MPI' in sys.modules)"
    assert run.source(source, where=1) == ["False\n"]


def with_callbacks(run, callbacks, **settings):
    source = f"""
        from lightning.pytorch.callbacks import *
        from frameworks.stock_scripts.lit import main
        main(callbacks=[{callbacks}], **{settings!r})
    """
    run.source(source)
    return records_in(run.folder, 2)


def test_a_monitored_number_is_the_mean_of_all_ranks(run):
    first, second = with_callbacks(run, "EarlyStopping('loss')", schedule="local")
    assert first["loss"] == second["loss"]
    first, second = run("lightning", schedule="local")
    assert first["loss"] == second["loss"]


def test_all_hosts_keep_the_checkpoints_that_rank_0_finds_best(apart):
    best = "ModelCheckpoint('out', '{epoch}', monitor='unsynced', save_top_k=2)"
    with_callbacks(apart, best, max_epochs=3, logger=False)
    first, second = (host.shell(f"ls '{apart.folder}/out'").split() for host in apart.where)
    assert len(first) == 4 and [name.replace("rank0", "rank1") for name in first] == second


def test_replicas_end_identical_after_a_callback_has_averaged_local_weights(run):
    assert_same_weights(*with_callbacks(run, "WeightAveraging()", schedule="local"))


def test_a_checkpoint_resumes_though_a_weight_is_frozen_until_training_starts(run):
    freeze = "on_fit_start=lambda _, module: module.net[0].requires_grad_(False)"
    thaw = "on_train_start=lambda _, module: module.requires_grad_(True)"
    whole, resume = run("lightning"), FIRST_CHECKPOINT["lightning"]
    resumed = with_callbacks(run, f"LambdaCallback({freeze}, {thaw})", resume=resume)
    assert_same_weights(whole[0], resumed[1])
