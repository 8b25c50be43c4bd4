"""Sites under Trainer, Accelerate and Lightning."""

import json
import os
import signal

import pytest
import safetensors.torch
import torch

from horosign._swarm.run import Run
from support import forks
from swarm import sites

for _name in ("transformers", "accelerate", "lightning"):
    pytest.importorskip(_name)
scripts = pytest.importorskip("swarm.framework_sites")

pytestmark = pytest.mark.xdist_group("swarm under frameworks")
SAMPLES, RATE = scripts.SAMPLES, scripts.RATE
ALL = pytest.mark.parametrize("script", [scripts.trainer, scripts.accelerate, scripts.fit])
IMPATIENT = {"HOROSIGN_SWARM_PATIENCE_SECONDS": 3}
# Only a site that has said goodbye lets the others finish in time.
PATIENT = {"HOROSIGN_SWARM_PATIENCE_SECONDS": 600}


@pytest.fixture
def job(tmp_path):
    with sites.Sites(tmp_path, (*sites.PRELOAD, "swarm.framework_sites", "datasets")) as job:
        yield job


def records(job, name):
    return json.loads((job.folder / f"{name}.json").read_text())


def head(job):
    return sites.in_store(Run.head, str(job.folder / "run"))


def final_weights(job, *names):
    exported = sites.export(str(job.folder / "run"), job.folder / "exported.safetensors")
    exported = {key.removeprefix("model."): own for key, own in exported.items()}
    for name in names:
        saved = torch.load(job.folder / f"{name}.pt")
        torch.testing.assert_close({key: saved[key] for key in exported}, exported, rtol=0, atol=0)
    return exported


def assert_rate_follows_run(found, tolerance=0.02):
    assert max(abs(rate / RATE - (1 - progress)) for progress, rate in found["rates"]) < tolerance


def until_progress(job, site, least, also=lambda: True):
    forks.until(lambda: "Traceback" in site.err or (job.progress() > least and also()))
    assert "Traceback" not in site.err, site.err


def has_saved(job, name):
    paths = job.folder.glob(f"{name}/**/*")
    return any("rank" in path.name and ".horosign" not in str(path) for path in paths)


@ALL
def test_unequal_sites_that_come_and_go_end_with_one_model(job, script):
    def site(name, pause, **options):
        return job.site(script, "run", name, pause, epochs=4, variables=IMPATIENT, **options)

    pair, killed = site("pair", 0.04, ranks=2), site("killed", 0.03, batch=3)
    until_progress(job, killed, 0.15, lambda: has_saved(job, "killed"))
    killed.signal(signal.SIGKILL)
    killed.wait()
    for process in (site("killed", 0.02), site("late", 0.05, accumulation=2), pair, *pair.others):
        process.succeeds()

    weights = final_weights(job, "pair", "killed", "late")
    assert weights["marks"][:, 0].min() > 0 and min(job.uses().values()) >= 4
    assert weights["layers.1.running_mean"].abs().max() > 0
    job.assert_one_history()
    found = {name: records(job, name) for name in ("pair", "killed", "late")}
    assert [own["had_state"] for own in found.values()] == [False, True, False]
    assert found["late"]["rates"][0][0] > 0.1
    for own in found.values():
        assert_rate_follows_run(own, 0.1)
        assert own["evaluations"] and all(own["evaluations"])
    logs = [log for own in found.values() for log in own["logs"] if "horosign/sites" in log]
    assert max(log["horosign/sites"] for log in logs) >= 3
    assert any(0 < log["horosign/share"] < 1 and log["horosign/round_steps"] > 0 for log in logs)
    assert max(log["horosign/progress"] for log in logs) > 0.8

    site("pair", 0).succeeds()
    assert records(job, "pair")["rates"] == []
    torch.testing.assert_close(final_weights(job, "pair"), weights, rtol=0, atol=0)


@ALL
@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_has_the_work_counted_and_the_data_released(job, script, number, ranks):
    first = job.site(script, "run", "first", 0.02, ranks=ranks, variables=PATIENT)
    until_progress(job, first, 0.1)
    (first.others[0] if ranks > 1 else first).signal(number)
    first.wait()
    (former,) = head(job).former
    assert former.cause == "left" and 0.1 < head(job).progress() < 0.9
    assert former.steps >= len(job.lines("samples")) // ranks - 1
    job.site(script, "run", "second", variables=PATIENT).succeeds()
    # Only a batch that was in the middle of its step is trained on again.
    assert min(job.uses().values()) == 2 and job.uses().total() <= 2 * SAMPLES + 2
    assert final_weights(job, "second")["marks"][:, 0].min() > 0


def test_a_sigterm_to_the_loaders_workers_too_loses_no_step(job):
    site = job.site(scripts.with_workers, variables=PATIENT)
    until_progress(job, site, 0.1)
    os.killpg(site.pid, signal.SIGTERM)
    assert site.wait() == 128 + signal.SIGTERM, site.err
    assert head(job).former[0].steps >= len(job.lines("samples")) - 1


def test_a_sigterm_that_lightning_has_taken_ends_a_wait_for_another_site(job):
    frozen = job.site(scripts.fit, "run", "frozen", 0.05, batch=8, variables=PATIENT)
    until_progress(job, frozen, 0)
    frozen.signal(signal.SIGSTOP)
    site = job.site(scripts.fit, "run", "site", batch=40)
    forks.until(lambda: "waiting for data" in site.err, lambda: site.err)
    site.signal(signal.SIGTERM)
    site.wait()
    assert head(job).former[0].reason == "it got SIGTERM"


def test_a_site_alone_has_the_stock_steps_epochs_and_rates(job):
    options = {"batch": 4, "accumulation": 2, "epochs": 2.5, "warmup_steps": 5}
    job.site(scripts.trainer, "run", "site", logging_strategy="epoch", **options).succeeds()
    found = records(job, "site")
    assert found["step"] == found["max_steps"] == found["steps"] == 75
    assert found["epochs"] == [1, 2, 2.5] and job.uses().total() == 2.5 * SAMPLES
    expected = [RATE * min(step / 5, (75 - step) / 70) for step in range(75)]
    assert [rate for _, rate in found["rates"]] == pytest.approx(expected)
    assert [log["step"] for log in found["logs"] if "loss" in log] == [30, 60, 75]
    assert [log["step"] for log in found["logs"] if "eval_loss" in log] == [40, 75]
    weights = final_weights(job, "site")
    for folder in ("site", "site/checkpoint-75"):
        saved = safetensors.torch.load_file(job.folder / folder / "model.safetensors")
        assert torch.equal(saved["marks"], weights["marks"])
    assert head(job).former[0].reason == "the run had finished"


@pytest.mark.parametrize("shards", [None, 8])
def test_max_steps_are_those_of_all_sites_together(job, shards):
    options = {"max_steps": 40, "shards": shards, "skip": 20, "pause": 0.1, "muon": True}
    both = [
        job.site(scripts.trainer, "run", name, batch=batch, **options)
        for name, batch in (("small", 1), ("large", 3))
    ]
    for process in both:
        process.succeeds()
    found = [records(job, name) for name in ("small", "large")]
    assert sum(len(own["rates"]) for own in found) == 40
    assert max(job.uses().values()) == 1 and (shards is None or min(job.uses()) >= 20)
    for own in found:
        assert (own["step"], own["steps"], own["optimizer"]) == (40, 40, "Muon")
        assert_rate_follows_run(own, 0.2)
    final_weights(job, "small", "large")
    other = job.site(scripts.trainer, "run", "other", **options | {"max_steps": 50})
    assert "has 40 steps over data of length" in other.fails()


def test_early_stopping_ends_one_site_whose_script_goes_on(job):
    first = job.site(scripts.trainer, "run", "first", stop_at=30, lingers=True, variables=PATIENT)
    first.says("finished")
    assert records(job, "first")["steps"] == 30
    final_weights(job, "first")
    job.site(scripts.trainer, "run", "first", learning_rate=RATE / 2).succeeds()
    found = records(job, "first")
    assert set(job.uses().values()) == {2}
    # The checkpoint of step 20 has given back the optimizer's state, and nothing else.
    assert found["had_state"] and found["rates"][0] == pytest.approx([1 / 8, RATE / 2 * 7 / 8])


def test_only_a_checkpoint_of_the_same_run_is_resumed(job):
    job.site(scripts.trainer, "old", "site", epochs=0.3).succeeds()
    for had_state in (False, True):
        options = {"stop_at": 12, "save_steps": 9, "save_total_limit": None}
        job.site(scripts.trainer, "run", "site", epochs=0.3, **options).succeeds()
        assert records(job, "site")["had_state"] == had_state


def test_a_scheduler_that_is_given_ends_with_the_run_at_any_batch_size(job):
    for name, options in (("first", {"stop_at": 4}), ("second", {"batch": 8})):
        job.site(scripts.trainer, "run", name, epochs=1, has_scheduler=True, **options).succeeds()
        assert_rate_follows_run(records(job, name), 0.04)


def test_sites_with_one_output_dir_keep_their_checkpoints_apart(job):
    first = job.site(scripts.trainer, "run", "first", 0.05, batch=8, folder="out")
    until_progress(job, first, 0)
    first.signal(signal.SIGSTOP)
    job.site(scripts.trainer, "run", "second", folder="out", stop_at=9, save_steps=1).succeeds()
    assert list(job.folder.glob("out/site-2/checkpoint-*"))


def test_a_classifiers_random_head_keeps_no_site_out(job):
    pytest.importorskip("peft")
    job.site(scripts.classifier).succeeds()
    job.site(scripts.classifier).succeeds()


def test_a_checkpoint_for_preemption_is_still_written(job):
    site = job.site(
        scripts.trainer, "run", "site", 0.02, enable_jit_checkpoint=True, save_steps=999
    )
    until_progress(job, site, 0.1)
    site.signal(signal.SIGTERM)
    site.succeeds()
    steps = len(records(job, "site")["rates"])
    assert head(job).former[0].steps == steps < SAMPLES
    assert f"checkpoint-{steps}" in os.listdir(job.folder / "site")


def test_lightnings_epochs_are_the_runs(job):
    job.site(scripts.fit, "run", "first", epochs=4, batch=8, stops_early=True).succeeds()
    assert records(job, "first")["epochs"] == [0, 1]
    job.site(scripts.fit, "run", "second", epochs=4, batch=7, max_epochs=1).succeeds()
    assert records(job, "second")["epochs"] == [2, 3]
    assert set(job.uses().values()) == {4}
    saved = torch.load(job.folder / "second.epochs/end.ckpt")["state_dict"]
    assert torch.equal(saved["model.marks"], final_weights(job, "second")["marks"])


@pytest.mark.parametrize(
    ("script", "options", "remedy"),
    [
        (scripts.accelerate, {"is_plain": True}, "make it with swarm.loader("),
        (scripts.fit, {"is_plain": True}, "make it with swarm.loader("),
        (scripts.fit, {"limit_train_batches": 4}, "give swarm.loader a Subset"),
        (scripts.fit, {"max_epochs": 5}, "pass the same to both"),
        (scripts.trainer, {"train_sampling_strategy": "sequential"}, "leave train_sampling"),
        (scripts.trainer, {"shards": 2}, "max_steps"),
        (scripts.trainer, {"muon": True, "optim": "sgd"}, "leave out one of the two"),
    ],
)
def test_a_script_that_cannot_be_a_site_is_refused_and_harms_no_run(job, script, options, remedy):
    assert remedy in job.site(script, "run", "site", **options).fails()
    assert not (job.folder / "run").exists() or (head(job).steps, head(job).plan) == (0, None)


def test_lightnings_estimate_of_the_steps_names_what_to_use_instead(job):
    site = job.site(scripts.fit, "run", "estimates")
    assert site.wait() == 1 and "let a LambdaLR follow swarm.progress" in site.err
