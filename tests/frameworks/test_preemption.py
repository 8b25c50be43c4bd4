"""A SIGTERM to any rank stops all at one step, with a checkpoint that resumes."""

import os

import pytest

from frameworks.stock_scripts import ACCUMULATION
from frameworks.stock_scripts.runs import MODULES, assert_same_weights, records_in

long = pytest.mark.long
BATCHES = 36  # In three epochs.
PREEMPTIBLE = {
    "trainer": {"enable_jit_checkpoint": True, "save_strategy": "no", "max_steps": 18},
    "accelerate": {"preemptible": True, "epochs": 3},
    "lightning": {"preemptible": True, "max_epochs": 3},
}
WAYS = {
    "average": {"optimizer": "sgd"},
    "vote": {},
    "local": {"optimizer": "adamw", "schedule": "local"},
    "warming": {"schedule": "warming"},
    "delayed": {"optimizer": "signum", "schedule": "delayed"},
    "async": {"optimizer": "signum", "schedule": "async"},
}
QUICK = {("trainer", "local"), ("accelerate", "async"), ("lightning", "vote")}


def stop(run, framework, way, signals, **settings):
    """The number of batches after which all ranks stopped."""
    run.variables = {"SIGNALS": signals, "SLOW": 1}
    first, *others = run(framework, **PREEMPTIBLE[framework] | WAYS[way] | settings)
    run.variables = {}
    for other in others:
        assert len(other["samples"]) == len(first["samples"])
        assert_same_weights(first, other)
    assert len(first["samples"]) % ACCUMULATION == 0 and "Warning: horosign" not in run.err[0]
    return len(first["samples"])


def resume(run, framework, way, batches):
    path = {
        "trainer": f"out/checkpoint-{batches // ACCUMULATION}",
        "accelerate": "out/stopped",
        "lightning": "out/stopped.ckpt",
    }[framework]
    assert not list(run.folder.rglob("*incomplete*"))
    first, second = run(framework, resume=path, **PREEMPTIBLE[framework] | WAYS[way])
    assert_same_weights(first, second)
    assert "Warning: horosign" not in run.err[0]
    # Under Accelerate, the script itself says where in the data it goes on.
    assert framework == "accelerate" or batches + len(first["samples"]) == BATCHES


@pytest.mark.parametrize(
    ("framework", "way"),
    [
        pytest.param(framework, way, marks=[] if (framework, way) in QUICK else long)
        for framework in MODULES
        for way in WAYS
    ],
)
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint_that_resumes(run, framework, way):
    batches = stop(run, framework, way, "1:3:TERM")
    assert 3 < batches <= (8 if way in ("average", "vote") else 14)
    resume(run, framework, way, batches)


@long
@pytest.mark.parametrize("framework", MODULES)
@pytest.mark.parametrize("way", ["local", "async"])
def test_several_signals_to_three_ranks_are_one_stop(run, framework, way):
    assert stop(run, framework, way, "0:3:TERM 1:3:TERM 2:4:TERM 0:5:TERM", where=3) < 24


@long
@pytest.mark.parametrize("way", ["local", "async"])
def test_ranks_stop_in_the_middle_of_a_long_run_though_one_is_far_behind(run, way):
    settings = {"eval_strategy": "no", "max_steps": 400, "where": 3}
    assert 30 < stop(run, "trainer", way, "2:30:TERM", **settings) < 400


@long
@pytest.mark.parametrize("framework", MODULES)
def test_a_signal_in_an_evaluation_lets_it_end(run, framework):
    first = int(framework == "lightning")  # After its sanity check.
    batches = stop(run, framework, "local", f"0:evaluation{first}:TERM")
    assert batches == (14 if framework == "accelerate" else 12)
    resume(run, framework, "local", batches)


@long
@pytest.mark.parametrize(
    ("framework", "settings", "saved"),
    [
        ("trainer", {"eval_strategy": "no"}, "checkpoint-18/trainer_state.json"),
        ("lightning", {"limit_val_batches": 0}, "stopped.ckpt"),
    ],
)
def test_a_signal_in_the_last_step_is_not_lost(run, framework, settings, saved):
    assert stop(run, framework, "delayed", f"1:{BATCHES}:TERM", **settings) == BATCHES
    assert (run.folder / "out" / saved).exists()


@long
def test_hosts_with_no_shared_disk_each_write_the_checkpoint(apart):
    resume(apart, "trainer", "local", stop(apart, "trainer", "local", "1:3:TERM"))


@long
def test_slurms_signal_saves_on_all_ranks_and_requeues_once(run):
    scontrol = run.folder / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    source = """
        import os
        from lightning.pytorch.plugins.environments import SLURMEnvironment
        from frameworks.stock_scripts.lit import HorosignStrategy, main
        os.environ.update(SLURM_PROCID=os.environ["RANK"], SLURM_LOCALID=os.environ["RANK"])
        strategy = HorosignStrategy(schedule=hs.Local(4), cluster_environment=SLURMEnvironment())
        main(strategy=strategy, preemptible=True)
    """
    slurm = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NODEID": 0, "SLURM_JOB_ID": 7}
    slurm |= {"PATH": f"{run.folder}:{os.environ['PATH']}", "SLURM_JOB_NAME": "job"}
    run.source(source, SIGNALS="1:3:USR1 1:15:TERM", **slurm)
    assert (run.folder / "requeued").read_text() == "requeue 7\n"
    run.source(source, **slurm)
    first, second = records_in(run.folder, 2)
    assert_same_weights(first, second)
    assert 12 <= len(first["samples"]) < 24 and "Warning: horosign" not in run.err[0]
