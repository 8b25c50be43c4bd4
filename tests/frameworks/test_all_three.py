"""What Trainer, Accelerate and Lightning must all do with the one change."""

import pytest
import torch

from frameworks.stock_scripts import EPOCHS, SAMPLES, SCHEDULES, STEPS_AN_EPOCH
from frameworks.stock_scripts.runs import (
    FIRST_CHECKPOINT,
    MODULES,
    assert_same_weights,
    assert_shared_out,
    scalars,
)

pytestmark = pytest.mark.parametrize("framework", MODULES)
STEPS = EPOCHS * STEPS_AN_EPOCH
# For finding each other, evaluation and checkpoints: a seventh of one of these models in fp32.
OTHER_BYTES = 150_000
ON_CPU = {"trainer": {"use_cpu": True}, "accelerate": {"cpu": True}, "lightning": {}}
SECOND_CHECKPOINT = {
    "trainer": "out/checkpoint-12",
    "accelerate": "out/epoch1",
    "lightning": "out/epoch=1.ckpt",
}


def own_file(run, framework, rank, checkpoints=FIRST_CHECKPOINT):
    ending = f".rank{rank}" if framework == "lightning" else f"/horosign_rank_{rank}.pt"
    return run.folder / (checkpoints[framework] + ending)


@pytest.mark.parametrize("schedule", [None, "local"])
def test_two_hosts_send_only_ballots_and_resume_exactly(apart, framework, schedule):
    settings = {"schedule": schedule} | ({"optimizer": "adamw"} if schedule else {})
    whole = apart(framework, **settings)
    assert_shared_out(whole, SAMPLES)
    assert_same_weights(*whole)
    assert whole[0]["evaluated"] == whole[1]["evaluated"] != []
    bits = 1.25 * STEPS / SCHEDULES["local"].steps + 4 * EPOCHS  # Each epoch ends with a flush.
    ballots = whole[0]["trainable"] / 8 * (bits if schedule else STEPS)
    for host, record in zip(apart.where, whole, strict=True):
        assert ballots <= host.tx_bytes() <= 1.1 * ballots + OTHER_BYTES
        assert len(set(record["collectives"][1 : 2 * STEPS_AN_EPOCH])) == 1

    resumed = apart(framework, resume=FIRST_CHECKPOINT[framework], **settings)
    for first, second in zip(whole, resumed, strict=True):
        assert second["samples"] == first["samples"][2 * STEPS_AN_EPOCH :]
        assert_same_weights(first, second)


def test_hosts_vote_and_resume_exactly_or_on_other_ranks(apart, framework):
    first, second = apart.where
    apart.where, apart.variables = [first, first, second, second], {"VOTERS": "hosts"}
    # The logits that an evaluation gathers would count as payload.
    whole = apart(framework, **{"prediction_loss_only": True} if framework == "trainer" else {})
    assert_shared_out(whole, SAMPLES)
    steps = STEPS if framework == "trainer" else STEPS // 2  # The others count epochs.
    ballots = whole[0]["trainable"] / 8 * steps
    payloads = [own["sent"].bytes_sent - own["sent"].control_bytes_sent for own in whole]
    assert [round(sent / ballots, 1) for sent in payloads] == [1, 0, 1, 0]
    # Four pairs of ranks find each other across the link, where two hosts of one rank have one.
    assert second.tx_bytes() <= 1.1 * ballots + 4 * OTHER_BYTES
    resume = FIRST_CHECKPOINT[framework].replace("-6", "-3")
    for resumed in apart(framework, resume=resume):
        assert_same_weights(whole[0], resumed)
    fewer = apart(framework, where=[first, first, second], resume=resume)
    assert_same_weights(fewer[0], fewer[2])
    assert fewer[0]["samples"] and "Warning: horosign" not in apart.err[0]


def test_averaging_gives_the_weights_of_ddp(run, framework):
    settings = {"optimizer": "sgd", "seeds_differ": True, "dropout": 0, **ON_CPU[framework]}
    settings |= {} if framework == "trainer" else {"norm": True}
    theirs, ours = run(framework, stock=True, **settings), run(framework, **settings)
    assert [own["samples"] for own in ours] == [own["samples"] for own in theirs]
    torch.testing.assert_close(ours[0]["weights"], theirs[0]["weights"], rtol=1e-4, atol=1e-6)
    assert_same_weights(*ours)
    # The broadcast, and one round for each accumulation.
    assert ours[0]["sent"].bytes_sent < (STEPS + 1.2) * 4 * ours[0]["trainable"]
    assert "as much as under DDP" in run.err[0]


@pytest.mark.parametrize("schedule", ["delayed", "async"])
def test_the_other_schedules_end_with_identical_replicas(run, framework, schedule):
    assert_same_weights(*run(framework, optimizer="signum", schedule=schedule, seeds_differ=True))
    assert "Warning: horosign" not in run.err[0]


def test_bfloat16_takes_effect(run, framework):
    switch = {
        "trainer": {"bf16": True, "use_cpu": True, "activation_checkpointing": True},
        "accelerate": {"mixed_precision": "bf16"},
        "lightning": {"precision": "bf16-mixed"},
    }[framework]
    exact, mixed = run(framework), run(framework, **switch)
    assert_same_weights(*mixed)
    assert mixed[0]["evaluated"][-1] != exact[0]["evaluated"][-1]


def test_plain_python_is_a_job_of_one(run, framework):
    settings = {"optimizer": "signadamw"} | ({"devices": 1} if framework == "lightning" else {})
    (record,) = run(framework, where=1, **settings)
    assert record["sent"].steps >= STEPS and record["sent"].bytes_sent == 0
    # It skips the exchange, which an optimizer that comes wrapped does not.
    assert_same_weights(record, *run(framework, where=1, wrapped=True, **settings))


def test_metrics_reach_tensorboard_from_rank_0_alone(run, framework):
    switch = {
        "trainer": {"report_to": "tensorboard", "logging_steps": 3},
        "accelerate": {"log_with": "tensorboard"},
        "lightning": {},
    }[framework]
    first, _ = run(framework, **switch)
    found = {tag.removeprefix("train/"): own for tag, own in scalars(run.folder / "out").items()}
    assert sum(found["horosign/steps"]) == STEPS and set(found["horosign/ranks"]) == {2}
    assert 0.97 < sum(found["horosign/bytes_sent"]) / first["sent"].bytes_sent <= 1
    assert all(25 < saving < 32 for saving in found["horosign/saving"])
    assert all(0.5 < share < 1 for share in found["horosign/agreement"])
    assert not any(found["horosign/same_data"] + found["horosign/skipped_steps"])
    assert len(list(run.folder.rglob("events.out*"))) == 1
    assert run.out[1] == "" and "%|" not in run.err[1]


def test_a_wrapped_optimizer_is_taken_as_it_is(run, framework):
    ours, theirs = (run(framework, optimizer="signum", wrapped=w) for w in (False, True))
    assert_same_weights(ours[0], theirs[1])
    assert "stock classes" not in run.err[0]
    lines = run.failure(framework, optimizer="signum", wrapped=True, schedule="local")
    assert all("is a DistributedOptimizer already, so schedule cannot" in line for line in lines)


def test_a_stock_class_with_a_wrapped_optimizer_names_ours(run, framework):
    assert_same_weights(*run(framework, stock=True, optimizer="signum", wrapped=True))
    assert run.err[0].count("stock classes") == 1
    assert f"horosign.{framework.replace('trainer', 'transformers')}." in run.err[0]


def test_a_rank_without_its_file_stops_all_and_is_named(run, framework):
    run(framework)
    resume, path = FIRST_CHECKPOINT[framework], own_file(run, framework, 1)
    path.write_bytes(own_file(run, framework, 1, SECOND_CHECKPOINT).read_bytes())
    lines = run.failure(framework, resume=resume)
    assert all("on rank 1" in line and "saved with other weights" in line for line in lines)
    path.unlink()
    lines = run.failure(framework, resume=resume)
    assert all("on rank 1" in line and "is missing" in line for line in lines)

    own_file(run, framework, 0).unlink()
    (run.folder / "out/epoch=1.ckpt").unlink(missing_ok=True)
    assert_same_weights(*run(framework, resume=resume))
    assert "lacks horosign's per-rank files" in run.err[0]


def test_a_checkpoint_resumes_on_another_number_of_ranks(run, framework):
    run(framework, schedule="local", optimizer="adamw")
    resume = FIRST_CHECKPOINT[framework]
    first, *others = run(framework, where=3, schedule="local", optimizer="adamw", resume=resume)
    for other in others:
        assert_same_weights(first, other)
    assert first["samples"] and "Warning: horosign" not in run.err[0]
