"""A framework's checkpoint outlives a kill, is found on any host, and runs no code."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import horosign as hs
from horosign._training.handle import Handle
from saved import tiny
from saved.tiny import LOCAL, train
from support import forks

RELEASED = Path(tiny.__file__).with_name("released")
FRAMEWORKS = ("trainer", "accelerate", "lightning")
long = pytest.mark.long


def on_ranks(runs, function, *arguments, **options):
    return runs.source(forks.calling(function, *arguments), **options)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def assert_as_unbroken(net, framework, steps):
    twin = train(framework, f"twin/{framework}{hs.broadcast_object(os.getpid())}", steps)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


def assert_same_replicas(net):
    torch.testing.assert_close(net.weight, hs.broadcast_object(net.weight.data), rtol=0, atol=0)


def die_in_third_save(framework, victim, pattern, more):
    """Just before the victim does to a file what fits `pattern`."""
    steps = []

    def watch(event, arguments):
        is_due = len(steps) == 3 and event.startswith(("open", "os.", "shutil."))
        if is_due and re.search(pattern, " ".join(map(str, (event, *arguments[:2])))):
            os.kill(os.getpid(), signal.SIGKILL)

    if hs.rank() == victim:
        torch.nn.modules.module.register_module_forward_hook(lambda *_: steps.append(None))
        sys.addaudithook(watch)
    train(framework, "out", 3, **more)


def resume_after_the_kill(framework, step, more):
    net = train(framework, "out", 4, resume=True, **more)
    assert net.steps == 4 - step
    assert_as_unbroken(net, framework, 4)
    assert not [name for name in names_in("out") if ".horosign-" in name]


POINTS = {
    "writing": r"^open .*rank_?1.*partial",
    "finishing": r"^open .*obsolete",
    "sealing": r"^open .*sealed",
    "moving": r"^os.rename .*/files/(last.ckpt|checkpoint[-_]\d|model.safetensors) ",
    "cleaning": r"^shutil.rmtree .*horosign-save",
    "linking": r"^os.symlink",
}


@pytest.mark.parametrize(
    ("framework", "disks", "victim", "point", "step", "more"),
    [
        ("lightning", "run", 0, "moving", 3, {}),
        *(
            pytest.param(*case, marks=long)
            for case in [
                *((name, "run", 1, "writing", 2, {}) for name in FRAMEWORKS),
                *((name, "apart", 1, "moving", 3, {}) for name in FRAMEWORKS),
                ("accelerate", "apart", 1, "finishing", 2, {}),
                ("accelerate", "run", 0, "moving", 3, {}),
                ("accelerate", "run", 1, "writing", 2, {"automatic": True}),
                ("trainer", "run", 0, "cleaning", 3, {}),
                ("trainer", "run", 0, "sealing", 2, {}),
                ("lightning", "apart", 0, "linking", 2, {"save_last": "link"}),
            ]
        ),
    ],
)
def test_a_killed_save_leaves_the_old_or_the_new(
    request, framework, disks, victim, point, step, more
):
    runs = request.getfixturevalue(disks)
    ends = on_ranks(
        runs, die_in_third_save, framework, victim, POINTS[point], more, end=forks.Process.wait
    )
    assert ends[victim] == -signal.SIGKILL, runs.err[victim]
    on_ranks(runs, resume_after_the_kill, framework, step, more)


def each(function, *arguments):
    for framework in FRAMEWORKS:
        function(framework, f"out/{framework}", *arguments)


def newcomer_leads(framework, out):
    """Rank 0's disk is empty, and later has an older save with a later time."""
    train(framework, out, 1)
    if hs.rank() == 0:
        os.rename(out, f"{out}.old")
    for steps in (2, 3):
        net = train(framework, out, steps, resume=True)
        assert net.steps == 1
        assert_same_replicas(net)
        hs.barrier()
        if hs.rank() == 0:
            shutil.rmtree(out)
            shutil.copytree(f"{out}.old", out, copy_function=shutil.copy)


def newcomers_lead():
    each(newcomer_leads)


def test_the_newest_save_is_found_on_any_host(apart):
    on_ranks(apart, newcomers_lead)
    assert apart.err[0].count("lacks the newest") == 2 * len(FRAMEWORKS)


def change_places(framework, out):
    train(framework, out, 2)
    shutil.move(out, f"{framework}{hs.rank()}")
    hs.barrier()
    shutil.move(f"{framework}{1 - hs.rank()}", out)
    assert_same_replicas(net := train(framework, out, 3, resume=True))
    assert net.steps == 1


def all_change_places():
    each(change_places)


@long
def test_hosts_may_change_places(apart):
    on_ranks(apart, all_change_places)
    assert "lacks the newest" not in apart.err[0] and "old order" in apart.err[0]


def damaged_last():
    for name in ("horosign_rank_1.pt", "model.safetensors", "optimizer.pt", "trainer_state.json"):
        train("trainer", out := f"out/{name}", 2, save_total_limit=2)
        if hs.rank() == 0:
            os.truncate(path := f"{out}/checkpoint-2/{name}", os.path.getsize(path) - 9)
        hs.barrier()
        net = train("trainer", out, 3, resume=True)
        assert net.steps == 2


@long
def test_a_damaged_checkpoint_gives_way_to_the_last_whole_one(run):
    on_ranks(run, damaged_last)
    assert "checkpoint-2' is unfinished or damaged" in run.err[0]


def change(framework, changes):
    for number, (before, after, words) in enumerate(changes):
        train(framework, out := f"out/{framework}{number}", 3, None, *before)
        if words is None:
            assert_same_replicas(net := train(framework, out, 6, True, *after))
            assert net.steps == 3 and net.weight.isfinite().all()
        else:
            with pytest.raises(ValueError, match=words):
                train(framework, out, 6, True, *after)


VOTE = ("SignAdamW", None)
CHANGES = [
    (("AdamW", LOCAL), VOTE, None),
    (VOTE, ("AdamW", LOCAL), None),
    (("Signum", None), ("AdamW", LOCAL), "was Signum, whose state AdamW cannot use"),
    (("AdamW", LOCAL), ("AdamW", "Local(3)"), None),
    (("AdamW", LOCAL), ("AdamW", None), None),
    (("AdamW", None), ("SignAdamW", "Delayed()"), None),
    (("SignAdamW", "Delayed()"), ("SignAdamW", LOCAL), None),
    (("SignAdamW", LOCAL), VOTE, None),
    (("Signum", None), ("Signum", "Async()"), None),
    (("AdamW", LOCAL), ("AdamW", "Local(2, warmup_steps=2)"), None),
    (("Signum", "Async()"), ("Signum", "Delayed()"), None),
    (("AdamW", None), ("Adamax", None), "was AdamW, whose state Adamax cannot use"),
    (("Muon", LOCAL), ("SignMuon", None), None),
    (("SignMuon", None), ("Muon", LOCAL), None),
    (("SGD", LOCAL), VOTE, "optimizer and schedule that saved it"),
]


@pytest.mark.parametrize(
    ("framework", "count"),
    [("trainer", 3), *(pytest.param(name, len(CHANGES), marks=long) for name in FRAMEWORKS)],
)
def test_another_schedule_or_optimizer_resumes_or_is_refused_on_all_ranks(run, framework, count):
    on_ranks(run, change, framework, CHANGES[:count])


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)

    def state_dict(self):
        return {"marker": self}

    def load_state_dict(self, state):
        pass


def load_markers():
    from horosign.accelerate import Accelerator

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    for framework in FRAMEWORKS:
        train(framework, framework, 1)
        if hs.rank() == 1:
            (path,) = Path(framework).rglob("last*1" if framework == "lightning" else "*rank_1*")
            torch.save(torch.load(path, weights_only=True) | {"extra": Marker()}, path)
        hs.barrier()
        wish = "trainer/checkpoint-1" if framework == "trainer" else True
        with pytest.raises(ValueError, match=r"on rank 1: .*more than tensors and plain data"):
            train(framework, framework, 2, resume=wish)
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(Marker())
    accelerator.save_state("custom")
    with pytest.raises(ValueError, match="weights_only"):
        accelerator.load_state("custom")


def test_no_file_runs_code(run):
    on_ranks(run, load_markers)
    assert not (run.folder / "marker").exists()


def resume_released():
    for framework in FRAMEWORKS:
        net = train(framework, framework, 4, resume=True)
        assert net.steps == 2
        assert_as_unbroken(net, framework, 4)
    name = f"accelerate_local/state/horosign_rank_{hs.rank()}.pt"
    (saved,) = torch.load(name, weights_only=True)["optimizers"]
    from horosign.accelerate import Accelerator

    net, accelerator = tiny.Net(), Accelerator(cpu=True, schedule=eval(LOCAL, vars(hs)))
    _, optimizer = accelerator.prepare(net, tiny.optimizer_for("AdamW", net))
    accelerator.load_state("accelerate_local/state")
    momenta = Handle(optimizer.optimizer).shared_state()["outer_momenta"]
    assert momenta
    torch.testing.assert_close(momenta, saved["job"]["outer_momenta"], rtol=0, atol=0)
    assert train("accelerate", "accelerate_local", 4, resume=True).steps == 1


def test_version_1_of_a_ranks_file_goes_on_opening(run):
    shutil.copytree(RELEASED, run.folder, dirs_exist_ok=True)
    on_ranks(run, resume_released)
    assert "Warning: horosign" not in run.err[0]


def other_stores():
    from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

    class Failing(TorchCheckpointIO):
        def remove_checkpoint(self, path):
            raise OSError(5, "the store is away")

    def fit(out, steps, resume=None, plugin=None):
        return train("lightning", out, steps, resume, plugin=plugin, save_top_k=0)

    url = f"local://{os.getcwd()}/url"
    fit(url, 1)
    with pytest.raises(OSError, match="the store is away"):  # Before the ranks' files have moved.
        fit(url, 2, resume=f"{url}/last.ckpt", plugin=Failing())
    assert_as_unbroken(fit(url, 3, resume=f"{url}/last.ckpt"), "lightning", 3)
    fit("later", 2, plugin=AsyncCheckpointIO())
    assert fit("later", 3, resume=True, plugin=AsyncCheckpointIO()).steps == 1
    for folder in ("url", "later"):
        assert names_in(folder) == ["last.ckpt", "last.ckpt.rank0", "last.ckpt.rank1"]


@long
def test_lightning_saves_at_a_url_and_through_a_plugin(run):
    on_ranks(run, other_stores)


def keep_one():
    train("accelerate", "out", 2, automatic=True)
    assert train("accelerate", "out", 4, resume=True, automatic=True).steps == 2
    assert os.listdir("out/checkpoints") == ["checkpoint_3"]


@long
def test_accelerate_numbers_on_after_a_resume_and_keeps_its_limit_on_every_host(apart):
    on_ranks(apart, keep_one)
