import shutil

import pytest
import safetensors.torch
import torch

from frameworks.stock_scripts import HELD_OUT, SAMPLES
from frameworks.stock_scripts.runs import assert_same_weights, assert_shared_out

# Accelerate finds a job on GPUs by this variable alone.
AS_UNDER_MPIRUN = {"LOCAL_RANK": None}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "SignAdamW"),
        ({"optim": "paged_adamw_8bit"}, "SignAdamW"),
        ({"optim": "adafactor"}, "Adafactor"),
        ({"optim": "adafactor", "schedule": "local"}, "Adafactor"),
        ({"averages": True}, "AdamW"),
    ],
)
def test_the_optimizer_comes_from_the_arguments(run, settings, expected):
    (record,) = run("trainer", where=1, max_steps=1, **settings)
    assert record["optimizer"] == expected
    assert ("takes the place of" in run.err[0]) == (settings == {"optim": "paged_adamw_8bit"})


def test_an_optimizer_that_is_kept_says_what_it_sends_or_is_refused(run):
    run("trainer", max_steps=1, optim="sgd")
    assert "SGD will send as much as under DDP" in run.err[0]
    assert all("during backward" in line for line in run.failure("trainer", optim="lomo"))


def test_under_local_neither_logs_nor_token_counts_make_a_step_wait(run):
    settings = {"logging_steps": 1, "include_num_input_tokens_seen": "all"}
    records = run("trainer", schedule="local", **settings)
    for record in records:
        assert len(set(record["collectives"][:12])) == 1
        assert record["state"].num_input_tokens_seen == 2 * 24 * 2 * 12
        assert record["held_out"] == list(range(HELD_OUT))
    assert records[0]["state"].total_flos == records[1]["state"].total_flos > 0


@pytest.mark.parametrize("limit", [0, 1])
def test_no_ballot_is_sent_twice_whether_or_not_it_clips(run, limit):
    run("trainer", max_grad_norm=limit)
    assert "no longer sends during backward" not in run.err[0]


def test_early_stopping_loads_the_best_model_on_hosts_with_no_shared_disk(apart):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "worse"}
    settings = {"max_steps": 60, "greater_is_better": False, "save_total_limit": 1, **best}
    first, second = apart("trainer", schedule="local", patience=2, **settings)
    assert first["state"].global_step == 18
    assert_same_weights(first, second)
    weights = {key: own for key, own in first["weights"].items() if key != "lm_head.weight"}
    assert sum(float(own.double().sum()) for own in weights.values()) == first["evaluated"][0]
    assert "final" not in apart.where[1].shell(f"ls '{apart.folder}/out'")


def test_resuming_takes_the_last_checkpoint_that_any_host_has_whole(apart):
    whole = apart("trainer", save_strategy="steps", save_steps=4)
    for host in apart.where:
        host.shell(f"rm '{apart.folder}/out/checkpoint-12/trainer_state.json'")
    apart.where[1].shell(f"rm '{apart.folder}/out/checkpoint-8/trainer_state.json'")
    resumed = apart("trainer", save_strategy="steps", save_steps=4, resume=True)
    assert len(resumed[0]["samples"]) == 8
    assert_same_weights(whole[0], resumed[1])


def test_a_checkpoint_of_the_stock_trainer_resumes_with_votes(run):
    run("trainer", stock=True, use_cpu=True)
    shutil.rmtree(run.folder / "out/checkpoint-12")
    assert_same_weights(*run("trainer", resume=True))


def test_only_an_adapter_travels(run):
    first, second = run("trainer", lora=True, prediction_loss_only=True)
    assert_same_weights(first, second)
    assert first["sent"].bytes_sent < 12 * (first["trainable"] / 8 + 2000)
    assert_same_weights(first, run("trainer", lora=True, resume="out/checkpoint-6")[1])


def test_what_is_saved_opens_without_horosign(run):
    first, _ = run("trainer", schedule="local")
    saved = safetensors.torch.load_file(run.folder / "out/final/model.safetensors")
    assert saved and all(torch.equal(own, first["weights"][key]) for key, own in saved.items())
    files = list((run.folder / "out/final").iterdir())
    assert not any(b"horosign." in path.read_bytes() for path in files)


def test_a_stream_of_three_files_is_shared_out_evenly_among_two_ranks(run):
    assert_shared_out(run("trainer", stream="files"), SAMPLES)


def test_sft_with_lora_gathers_nothing_in_a_step(run):
    records = run("sft", schedule="local")
    assert_shared_out(records, SAMPLES)
    assert_same_weights(*records)
    assert len(set(records[1]["collectives"])) == 1
    assert {"mean_token_accuracy", "horosign/bytes_sent"} <= records[0]["logs"][0].keys()


def test_fsdp_is_refused(run):
    for line in run.failure("trainer", fsdp=True):
        assert "FSDP sends gradients itself" in line and "PEFT" in line


def test_the_mixin_must_stand_first(run):
    source = (
        "import transformers\nclass Late(transformers.Trainer, hs.transformers.TrainerMixin): 0"
    )
    (line,) = run.source(source, lambda process: process.fails(), where=1)
    assert "list TrainerMixin first among the bases of Late" in line


def test_arguments_know_the_job_as_they_are_made_and_leave_init_to_the_script(run):
    source = """
        import trl
        config = trl.GRPOConfig("out", per_device_train_batch_size=4, num_generations=8, bf16=False)
        if config.process_index == 0:  # Later ones wait for no other rank.
            trl.SFTConfig("out", bf16=False)
        hs.init(process_sets=[last := hs.ProcessSet([1])])
        print(config.process_index, config.generation_batch_size, last.included())
    """
    for variables in ({}, AS_UNDER_MPIRUN):
        assert run.source(source, **variables) == ["0 8 False\n", "1 8 True\n"]


@pytest.mark.parametrize("is_early", [False, True])
def test_trl_does_not_spread_the_model_of_a_rank_over_all_gpus(run, is_early):
    source = (
        f"from frameworks.stock_scripts.sft import show_device_map; show_device_map({is_early})"
    )
    assert run.source(source, **AS_UNDER_MPIRUN) == ["None\n", "None\n"]
    assert ("SFTConfig was created before" in run.err[0]) == is_early
