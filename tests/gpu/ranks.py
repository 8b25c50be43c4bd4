"""What the ranks of test_gpu_jobs.py do: `python -m gpu.ranks FUNCTION RANKS_OF_EACH_HOST...`."""

import functools
import sys
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import horosign as hs
from support import hosted
from support.hosted import DEVICE, assert_equal, assert_replicas_equal, whole
from support.training import normal


def join(layout):
    hs.init()
    if DEVICE == "cuda":
        torch.cuda.set_device(hs.local_rank() % torch.cuda.device_count())
    assert not hs.mpi_enabled() and tuple(map(len, hosted.ranks_by_host())) == layout


def assert_on_device(model):
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE}


def vote(layout):
    from state import test_host_checkpoints
    from training.hosts import test_host_votes

    join(layout)
    with mock.patch.object(test_host_votes, "normal", functools.partial(normal, device=DEVICE)):
        assert_on_device(test_host_votes.odd_model())
        test_host_votes.test_a_step_has_the_bits_of_the_reference_vote_among_the_hosts_means.body()
    test_host_votes.test_every_recipe_equals_that_of_one_rank_for_each_host.body()
    test_host_votes.test_an_average_is_that_of_all_ranks.body()
    test_host_votes.test_clipping_and_accumulation_see_the_hosts_mean.body()
    test_host_checkpoints.resumes_exactly(is_sharded=False)


def shard(layout):
    from state import test_host_checkpoints
    from training.hosts import test_host_shards

    join(layout)
    for model in test_host_shards.pair():
        assert_on_device(model)
    test_host_shards.test_every_recipe_gives_the_weights_of_whole_replicas.body(layout)
    test_host_shards.test_weights_of_16_bits_and_mixed_precision_give_the_same.body()
    test_host_checkpoints.resumes_exactly(is_sharded=True)
    torch.distributed.destroy_process_group()


def _trained(folder, schedule, resume=None):
    """A GPT-2 that has learnt to count, for two epochs of twelve steps, and its losses."""
    import transformers

    import horosign.transformers
    from frameworks.stock_scripts.trainer import gpt

    texts = [(start + torch.arange(12)) % 64 for start in range(96)]
    samples = [{"input_ids": text, "labels": text} for text in texts]
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=0.002,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        eval_strategy="epoch",
        save_strategy="epoch",
        disable_tqdm=True,
        report_to="none",
    )
    torch.manual_seed(1 if resume else 0)  # So only the checkpoint can bring the same weights.
    trainer = horosign.transformers.Trainer(
        gpt(), args, train_dataset=samples, eval_dataset=samples[:16], schedule=schedule
    )
    # The backward of a GPU's fused attention may add in another order in each run.
    with sdpa_kernel(SDPBackend.MATH):
        trainer.train(resume_from_checkpoint=resume)
    logs = trainer.state.log_history
    return trainer.model, [entry["eval_loss"] for entry in logs if "eval_loss" in entry]


def trainer(layout):
    for folder, schedule in (("votes", None), ("local", hs.Local(4, 0.8, 0.6))):
        model, (halfway, last) = _trained(folder, schedule)
        assert tuple(map(len, hosted.ranks_by_host())) == layout
        assert_on_device(model)
        assert_replicas_equal(model)
        assert last < halfway < 3, "a guess among the 64 tokens has a loss of 4.16"
        resumed, _ = _trained(f"{folder}-resumed", schedule, f"{folder}/checkpoint-12")
        assert_equal(whole(resumed), whole(model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](tuple(map(int, sys.argv[2:])))
