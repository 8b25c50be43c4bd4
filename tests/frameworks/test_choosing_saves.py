"""Which of a framework's checkpoints a resume takes, completes and keeps, on separate disks."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import horosign as hs
from frameworks.test_resumes import RELEASED, assert_same_replicas, on_ranks
from saved import tiny
from saved.tiny import train


def on_own_disk(name):
    os.chdir("out")
    globals()[name]()


def assert_same(net, twin):
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


def harm(rank, path, how):
    if hs.rank() == rank:
        os.remove(path) if how == "lost" else os.truncate(path, os.path.getsize(path) // 2)


# The framework, the rank, its file, what befalls that, and whether the resume is still exact.
HARMS = [
    ("trainer", 1, "checkpoint-2/optimizer.pt", "lost", True),
    ("trainer", 0, "checkpoint-2/model.safetensors", "lost", True),
    ("trainer", 0, "checkpoint-2/optimizer.pt", "cut", False),
    ("trainer", 1, "checkpoint-2/horosign_rank_1.pt", "cut", False),
    ("trainer", 1, "checkpoint-2/horosign_rank_1.pt", "lost", False),
    ("accelerate", 1, "checkpoints/checkpoint_1/optimizer.bin", "cut", True),
    ("accelerate", 0, "checkpoints/checkpoint_1/scheduler.bin", "lost", True),
    ("lightning", 1, "last.ckpt", "cut", True),
    ("lightning", 0, "last.ckpt", "cut", False),
    ("lightning", 1, "last.ckpt.rank1", "cut", False),
]
OPTIONS = {"trainer": {}, "accelerate": {"automatic": True}, "lightning": {"save_top_k": 0}}


def lose_one_file():
    twins = {name: train(name, name, 4, **more) for name, more in OPTIONS.items()}
    for number, (framework, rank, name, how, is_exact) in enumerate(HARMS):
        train(framework, out := f"out{number}", 2, **OPTIONS[framework])
        harm(rank, f"{out}/{name}", how)
        assert_same_replicas(net := train(framework, out, 4, True, **OPTIONS[framework]))
        assert net.steps == 2, HARMS[number]
        if is_exact:
            assert_same(net, twins[framework])
    shutil.copytree(RELEASED / "trainer", "released")  # It has no list of its files.
    harm(1, "released/checkpoint-2/model.safetensors", "lost")
    assert_same(train("trainer", "released", 4, True), twins["trainer"])


def test_a_file_that_one_host_has_lost_comes_from_another(apart):
    on_ranks(apart, on_own_disk, "lose_one_file", PYTHONWARNINGS="always")
    assert apart.err[0].count("will not match") == sum(not harm[-1] for harm in HARMS)


def lose_a_file_everywhere():
    train("trainer", "out", 2, save_total_limit=2)
    shutil.copytree(RELEASED / "trainer", "released")
    for path in ("out/checkpoint-2", "released/checkpoint-2"):
        os.remove(f"{path}/optimizer.pt")
        with pytest.raises(ValueError, match=r"on rank 0: its optimizer\.pt is missing"):
            train("trainer", "out", 3, path)
    assert train("trainer", "out", 3, True).steps == 2


def test_a_file_that_all_have_lost_is_named_or_an_earlier_checkpoint_is_taken(apart):
    on_ranks(apart, on_own_disk, "lose_a_file_everywhere")
    assert "checkpoint-2' is unfinished or damaged" in apart.err[0]


def leave_an_earlier_run():
    train("trainer", "out", 4, save_total_limit=2)
    if hs.rank() == 0:
        shutil.rmtree("out")
    train("trainer", "out", 1, save_total_limit=2)
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-4"][: hs.rank() + 1]
    assert train("trainer", "out", 2, True, save_total_limit=2).steps == 1
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-2"]

    train("accelerate", "earlier", 2, automatic=True)
    train("accelerate", "later", 1, automatic=True)
    os.rename("earlier/checkpoints/checkpoint_1", "later/checkpoints/checkpoint_1")
    assert train("accelerate", "later", 3, True, automatic=True).steps == 2


def test_the_last_save_wins_over_a_higher_step_of_an_earlier_run(apart):
    on_ranks(apart, on_own_disk, "leave_an_earlier_run")
    assert "checkpoint-4' is left from an earlier run" in apart.err[0]


def interrupt_a_rotation():
    def die_in_checkpoint(path, *args, **kwargs):
        if Path(path, "optimizer.pt").exists():
            os.remove(f"{path}/horosign_rank_{hs.rank()}.pt")
            raise OSError(5, "as if killed")
        remove(path, *args, **kwargs)

    remove = shutil.rmtree
    with mock.patch("shutil.rmtree", die_in_checkpoint), pytest.raises(OSError, match="killed"):
        train("trainer", "out", 3, save_total_limit=2)
    assert train("trainer", "out", 4, True, save_total_limit=3).steps == 1
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    os.remove("out/checkpoint-3/model.safetensors")
    train("trainer", "out", 5, True, save_total_limit=3)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]


def test_a_half_deleted_checkpoint_never_takes_the_place_of_a_whole_one(apart):
    on_ranks(apart, on_own_disk, "interrupt_a_rotation")


def train_with_the_first_as_best(out, steps, resume=None):
    import transformers

    from horosign.transformers import Trainer

    class Worsening(Trainer):
        def evaluate(self, *_, **__):
            return {"eval_loss": self.state.global_step}

    settings = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "use_cpu": True}
    settings |= {"load_best_model_at_end": True, "save_total_limit": 2, "learning_rate": 0.01}
    args = transformers.TrainingArguments(out, max_steps=steps, **settings)
    data = [{"x": row} for row in tiny.ROWS]
    Worsening(net := tiny.Net(), args, train_dataset=data, eval_dataset=data).train(resume)
    return net


def lead_without_the_best():
    best = train_with_the_first_as_best("out", 2)
    if hs.rank() == 0:
        shutil.rmtree("out")
    # In a folder of its own, and with no further save.
    assert_same(train_with_the_first_as_best("out" if hs.rank() else "moved", 2, True), best)
    assert_same(train_with_the_first_as_best("out", 4, True), best)


def test_a_newcomer_as_rank_0_ends_with_the_best_model(apart):
    on_ranks(apart, on_own_disk, "lead_without_the_best")
