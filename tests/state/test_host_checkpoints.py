"""Each host saves on its own disk, which is the folder `own`."""

import copy
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import horosign as hs
from horosign._state.checkpoints import folder, search, temporary
from support import hosted
from support.hosted import (
    SHAPES,
    Weights,
    assert_equal,
    assert_replicas_equal,
    on_hosts,
    sharded,
    train,
    warnings_of,
    whole,
    wrap,
)

SHARDABLE = [shape for shape in SHAPES if shape]
PATH = "own/run"
RECIPES = [
    ("SignAdamW", {"exchange": "sharded"}),
    ("SignMuon", {"schedule": "Delayed(1)"}),
    ("AdamW", {"schedule": "Local(3, 0.8, 0.6)"}),
    ("AdamW", {}),
]


def made(is_sharded, name="SignAdamW", seed=7, dtype=torch.float32, **options):
    model = Weights(SHARDABLE, dtype, seed)
    model = sharded(model) if is_sharded else model
    return model, wrap(model, name, **options)


def resumes_exactly(is_sharded):
    for name, options in [*RECIPES, ("Signum", {"dtype": torch.bfloat16})]:
        model, optimizer = made(is_sharded, name, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, range(4))
        scheduler.step()
        torch.manual_seed(hs.rank())
        hs.save_checkpoint(PATH, model, optimizer, scheduler=scheduler, rank=hs.rank())
        drawn = torch.rand(3)
        again, resumed = made(is_sharded, name, seed=8, **options)
        other = torch.optim.lr_scheduler.ExponentialLR(resumed, 0.5)
        assert hs.load_checkpoint(PATH, again, resumed, scheduler=other) == {"rank": hs.rank()}
        assert torch.equal(torch.rand(3), drawn) and other.last_epoch == 1
        for pair in ((model, optimizer), (again, resumed)):
            train(*pair, range(4, 9))
            pair[1].flush()
        assert_equal(whole(again), whole(model))
        assert len(os.listdir(PATH)) == 1


@on_hosts((3, 1), (2, 2, 2))
def test_a_run_resumes_exactly_with_no_shared_disk():
    resumes_exactly(is_sharded=False)


@on_hosts((2, 2))
def test_a_sharded_run_resumes_exactly_with_no_shared_disk():
    resumes_exactly(is_sharded=True)
    assert len(list(Path(PATH).glob(f"*/host-{hs.cross_rank()}/*.distcp"))) == 2


@on_hosts((2, 2))
def test_hosts_may_share_a_disk():
    model, optimizer = made(is_sharded=True)
    hs.save_checkpoint("run", Weights())  # A file, whose name the folder then takes.
    for step in range(2):
        train(model, optimizer, [step])
        hs.save_checkpoint("run", model, optimizer, step=step)
    assert hs.load_checkpoint("run", model, optimizer) == {"step": 1}
    assert sorted(path.name for path in Path("run").glob("*/*")) == ["host-0", "host-1"]


def moments(model, optimizer, name="exp_avg"):
    """The host's, in the order of the elements."""
    found = []
    for state in optimizer.state_dict()["state"].values():
        own = state.get(name, torch.empty(0))
        own = own.full_tensor() if hasattr(own, "full_tensor") else own
        parts = hs.allgather_object(own.flatten())[hs.rank() - hs.local_rank() :]
        found.append(torch.cat(parts[: hs.local_size() if "held_elements" in state else 1]))
    return found


def save_a_run(is_sharded, name, voters="hosts"):
    model, optimizer = made(is_sharded, name, voters=voters)
    # The same on all ranks, so that it makes no difference whose state a host takes.
    train(model, optimizer, range(3), ranks=[0])
    hs.save_checkpoint(PATH, model, optimizer, step=3)


def go_on(is_sharded, name, voters="hosts"):
    model, optimizer = made(is_sharded, name, seed=8, voters=voters)
    assert hs.load_checkpoint(PATH, model, optimizer) == {"step": 3}
    train(model, optimizer, range(3, 5), ranks=[0])
    twin, unbroken = made(False, name, voters="ranks")
    train(twin, unbroken, range(5), ranks=[0])
    torch.testing.assert_close(whole(model), whole(twin), rtol=0, atol=1e-6)
    torch.testing.assert_close(moments(model, optimizer), moments(twin, unbroken))
    hs.save_checkpoint(PATH, model, optimizer, step=5)
    assert hs.load_checkpoint(PATH) == {"step": 5}


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("SignAdamW", ((2, 2), False), ((3, 1), False)),
        ("SignMuon", ((3, 1), False), ((2,), False)),
        ("SignAdamW", ((2,), False), ((2, 2, 2), True)),
        ("SignAdamW", ((3, 3), True), ((2, 2, 2), True)),
        ("AdamW", ((2, 2), True), ((3,), True)),
        ("SignMuon", ((2, 2), True), ((1, 2), False)),
        ("SignAdamW", ((2, 2), False), ((2, 1), False, "ranks")),
        ("SignAdamW", ((2, 1), False, "ranks"), ((2, 2), False)),
        ("AdamW", ((1, 1), False, "ranks"), ((2, 2), True)),
    ],
    ids=str,
)
def test_it_loads_on_other_ranks_hosts_and_voters(cluster, name, before, after):
    for function, (layout, is_sharded, *voters) in ((save_a_run, before), (go_on, after)):
        options = dict(zip(["voters"], voters, strict=False))
        cluster.run(layout, function, is_sharded=is_sharded, name=name, **options)


def die_while_saving(victim, where, is_sharded):
    model, optimizer = made(is_sharded)
    train(model, optimizer, range(2))
    hs.save_checkpoint(PATH, model, optimizer, step=2)
    train(model, optimizer, [2])

    def die(*_):
        time.sleep(0.5)  # The other host gets as far as it can.
        os.kill(os.getpid(), signal.SIGKILL)

    if hs.rank() == victim:
        setattr(folder, where, die)
    hs.save_checkpoint(PATH, model, optimizer, step=3)


def resume_after_the_kill(step, is_sharded):
    model, optimizer = made(is_sharded, seed=8)
    assert warnings_of(lambda: hs.load_checkpoint(PATH, model, optimizer)) == []
    assert hs.load_checkpoint(PATH, model, optimizer) == {"step": step}
    twin, unbroken = made(is_sharded)
    train(model, optimizer, range(step, 5))
    train(twin, unbroken, range(5))
    assert_equal(whole(model), whole(twin))
    hs.save_checkpoint(PATH, model, optimizer)
    assert len(os.listdir(PATH)) == 1


@pytest.mark.parametrize(
    ("victim", "where", "step", "is_sharded"),
    [
        (3, "checksum", 2, True),
        (2, "seal", 2, False),
        (0, "seal", 2, True),
        (2, "keep_only", 3, False),
    ],
)
def test_a_kill_while_saving_leaves_a_step_that_all_hosts_have(
    cluster, victim, where, step, is_sharded
):
    ranks = cluster.start(
        (2, 2), die_while_saving, victim=victim, where=where, is_sharded=is_sharded
    )
    assert [rank.wait() for rank in ranks] == [
        -signal.SIGKILL if n == victim else 1 for n in range(4)
    ]
    cluster.run((2, 2), resume_after_the_kill, step=step, is_sharded=is_sharded)


@pytest.mark.parametrize(
    ("listings", "chosen"),
    [
        ([{"save-9-a": (2, [0]), "save-10-b": (2, [0])}, {"save-9-a": (2, [1])}], "save-9-a"),
        ([{"save-10-b": (2, [0])}, {"save-9-a": (2, [1]), "save-10-b": (2, [1])}], "save-10-b"),
        ([{"save-10-b": (2, [0])}, {"save-3-c": (1, [0])}], "save-10-b"),
        ([{"save-9-a": (3, [0]), "save-10-b": (3, [0])}, {}], "save-10-b"),
    ],
)
def test_the_newest_whole_save_counts_and_no_leftover(listings, chosen):
    assert search.newest(listings) == chosen


@on_hosts((2, 2))
def test_a_bad_checkpoint_is_refused_on_all_ranks_and_nothing_changes():
    for is_sharded in (False, True):
        model, optimizer = made(is_sharded)
        with pytest.raises(FileNotFoundError):
            hs.load_checkpoint("own/missing", model, optimizer)
        with pytest.raises(FileNotFoundError, match="on rank 0"):
            hs.save_checkpoint("own/missing/run", model, optimizer)
        with pytest.raises(ValueError, match="odd= holds something"):
            hs.save_checkpoint(PATH, model, optimizer, odd=Path())
        train(model, optimizer, range(2))
        hs.save_checkpoint(PATH, model, optimizer)
        other = Weights([*SHARDABLE[:-1], (41, 33)])
        other = sharded(other) if is_sharded else other
        with pytest.raises(ValueError, match=r"shape \[40, 33\], not \[41, 33\]"):
            hs.load_checkpoint(PATH, other, wrap(other, "SignAdamW"))
        train(model, optimizer, [2])
        before = [tensor.clone() for tensor in whole(model)]
        if hs.rank() == 2:
            victim = max(Path(PATH).glob("*/*/*"), key=lambda path: path.stat().st_size)
            data = bytearray(victim.read_bytes())
            data[len(data) // 2] ^= 1
            victim.write_bytes(data)
        with pytest.raises(ValueError, match=r"host-1/.* is missing, truncated or damaged"):
            hs.load_checkpoint(PATH, model, optimizer)
        assert_equal(whole(model), before)
        if hs.rank() == 2:
            shutil.rmtree(victim.parent)
        (text,) = warnings_of(lambda m=model, o=optimizer: hs.load_checkpoint(PATH, m, o))
        assert "not every host has its own part" in text
        train(model, optimizer, [2])
        assert_replicas_equal(model)


@on_hosts((2, 2))
def test_what_an_older_run_has_left_on_one_host_does_not_count():
    model, optimizer = made(is_sharded=False)
    for run, path, saves in (("old", "own/old", 3), ("new", PATH, 1)):
        for _ in range(saves):
            hs.save_checkpoint(path, model, optimizer, run=run)
    if hs.rank() == 2:
        shutil.rmtree(PATH)
        os.rename("own/old", PATH)
    warnings_of(lambda: assert_loads({"run": "new"}))


@on_hosts((1, 1))
def test_leftovers_go_before_a_save_needs_the_room_and_a_live_writers_save_stays():
    model, optimizer = made(is_sharded=False)
    hs.save_checkpoint(PATH, model, optimizer, step=1)
    (last,) = Path(PATH).iterdir()
    number = folder.number_of(last.name)
    unfinished, half, live = (Path(PATH, f"save-{number + n}-0000000{n}") for n in (1, 2, 3))
    for save in (unfinished, live):
        folder.part_of(save, hs.rank()).mkdir(parents=True)
    if hs.rank() == 0:
        shutil.copytree(last, half)
    seal = folder.seal

    def checking(*arguments):
        assert last.exists() and not unfinished.exists() and not half.exists()
        seal(*arguments)

    folder.seal = checking
    with temporary.create(live):
        hs.save_checkpoint(PATH, model, optimizer, step=2)
    assert live.exists() and not last.exists()
    folder.seal = lambda *_: 1 / hs.rank()
    with pytest.raises(ValueError, match="division by zero"):
        hs.save_checkpoint(PATH, model, optimizer, step=3)
    assert len(os.listdir(PATH)) == 1
    assert_loads({"step": 2})


@on_hosts((1, 1))
def test_the_newer_of_a_file_and_a_folder_wins_on_whichever_host():
    model, optimizer = made(is_sharded=False)
    hs.save_checkpoint("own/file", step=1)
    hs.save_checkpoint(PATH, model, optimizer, step=2)
    if hs.rank() == 0:
        shutil.rmtree(PATH)
        os.rename("own/file", PATH)
    warnings_of(lambda: assert_loads({"step": 2}))
    hs.save_checkpoint(PATH, model, optimizer, step=3)
    hs.save_checkpoint("own/file", step=4)
    if hs.rank() == 0:
        shutil.rmtree(PATH)
        os.rename("own/file", PATH)
    assert_loads({"step": 4})


@pytest.mark.long
@on_hosts((2, 2))
def test_hosts_that_stepped_alone_go_on_averaging_from_one_state():
    for is_sharded in (False, True):
        for name in ("AdamW", "SignAdamW"):
            model, optimizer = made(is_sharded, name, schedule="Local(2)")
            train(model, optimizer, range(3))
            hs.save_checkpoint(PATH, model, optimizer)
            model, optimizer = made(is_sharded, name, op=hs.Average)
            hs.load_checkpoint(PATH, model, optimizer)
            train(model, optimizer, range(3, 6))
            assert_replicas_equal(model)


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@on_hosts((2,))
def test_no_file_of_a_folder_runs_code():
    from torch.distributed.checkpoint.metadata import BytesStorageMetadata

    def as_bytes(path):
        """torch would unpickle such an entry."""
        index = pickle.loads(path.read_bytes())
        index.state_dict_metadata = dict.fromkeys(index.state_dict_metadata, BytesStorageMetadata())
        path.write_bytes(pickle.dumps(index))

    model, optimizer = made(is_sharded=True)
    for name, spoil in [
        (".metadata", lambda path: path.write_bytes(pickle.dumps(Marker()))),
        (".metadata", as_bytes),
        ("__0_0.distcp", lambda path: torch.save(Marker(), path)),
        ("rank-1.pt", lambda path: torch.save(Marker(), path)),
        ("manifest.pt", lambda path: torch.save(Marker(), path)),
    ]:
        hs.save_checkpoint(PATH, model, optimizer)
        if hs.rank() == 0:
            (part,) = Path(PATH).glob("*/host-0")
            torch.save(folder.manifest(part) | {"checksums": {}}, part / "manifest.pt")
            spoil(part / name)
        with pytest.raises(ValueError, match="cannot load"):
            hs.load_checkpoint(PATH, model, optimizer)
        assert not os.path.exists("marker")
    hs.save_checkpoint(PATH, model, optimizer, step=1)
    assert_loads({"step": 1})


def assert_loads(values):
    assert hs.load_checkpoint(PATH) == values


@on_hosts((2, 2))
def test_state_follows_a_change_of_memory_format():
    models = [Weights([(8, 5, 3, 3)]) for _ in range(2)]
    models[1].to(memory_format=torch.channels_last)
    pairs = [(model, wrap(model, "Signum", abstain=True)) for model in models]
    train(*pairs[0], range(3))
    hs.save_checkpoint(PATH, *pairs[0])
    hs.load_checkpoint(PATH, *pairs[1])
    for pair in pairs:
        train(*pair, [3])
    assert_equal(*map(whole, models))


@on_hosts((2,))
def test_a_sharded_model_loads_alone_while_an_evaluation_has_left_it_gathered():
    saved, model = (sharded(Weights(SHARDABLE, seed=seed)) for seed in (1, 2))
    hs.save_checkpoint(PATH, saved)
    with torch.no_grad():
        model([1.0] * len(SHARDABLE))
    hs.load_checkpoint(PATH, model)
    assert_equal(whole(model), whole(saved))


@on_hosts((1, 1))
def test_for_one_file_only_rank_0s_path_counts():
    path = "x" * 5000 if hs.rank() else PATH
    with pytest.raises(FileNotFoundError):
        hs.load_checkpoint(path)
    hs.save_checkpoint(path, step=1)
    assert hs.load_checkpoint(path) == {"step": 1}


@on_hosts((2, 2))
def test_format_3_goes_on_opening():
    for name in ("whole", "sharded"):
        model = Weights(SHARDABLE[:3], seed=8)
        optimizer = wrap(sharded(model) if name == "sharded" else model, "SignAdamW")
        hs.load_checkpoint(Path(__file__).parent.parent / "saved/format_3" / name, model, optimizer)
        twin = Weights(SHARDABLE[:3])
        train(twin, wrap(twin, "SignAdamW"), range(4))
        train(model, optimizer, range(2, 4))
        assert_equal(whole(model), whole(twin))


@on_hosts((2, 2))
def test_frozen_shards_can_be_left_out():
    def adapted(seed):
        model = Weights([(400, 50), (9,)], seed=seed)
        model.all[0].requires_grad_(False)
        return sharded(model), wrap(model, "SignAdamW")

    model, optimizer = adapted(7)
    train(model, optimizer, range(2))
    hs.save_checkpoint(PATH, model, optimizer, trainable_only=True)
    assert sum(path.stat().st_size for path in Path(PATH).glob("*/*/*")) < 400 * 50 * 4
    again, resumed = adapted(7)
    hs.load_checkpoint(PATH, again, resumed)
    assert_equal(whole(again), whole(model))
    with pytest.raises(ValueError, match="frozen weights differ"):
        hs.load_checkpoint(PATH, *adapted(8))


@on_hosts((2, 2))
def test_a_rank_takes_its_own_state_dict_and_refuses_anothers():
    model, optimizer = made(False, "Signum")
    train(model, optimizer, range(2))
    again, resumed = made(False, "Signum")
    again.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    hs.broadcast_optimizer_state(resumed, 0)
    for pair in ((model, optimizer), (again, resumed)):
        train(*pair, range(2, 4))
    assert_equal(whole(again), whole(model))
    _, fresh = made(False, "Signum")
    with pytest.raises(ValueError, match="only a shard of the optimizer state"):
        hs.broadcast_optimizer_state(optimizer if hs.rank() == 0 else fresh, 0)
    resumed.load_state_dict(hs.allgather_object(optimizer.state_dict())[hs.rank() ^ 1])
    with pytest.raises(ValueError, match=r"only its elements \d+ to \d+.*hs.load_checkpoint"):
        train(again, resumed, [4])


@on_hosts((2,))
def test_the_inner_optimizer_of_a_host_gets_its_own_spans_back_from_one_file():
    model = hosted.Weights()
    inner = hs.optim.Signum(model.parameters(), 1e-3)
    hosted.train(model, hs.DistributedOptimizer(inner, voters="hosts"), range(2))
    before = copy.deepcopy(inner.state_dict()["state"])
    hs.save_checkpoint("run.pt", model, inner)
    inner.state.clear()
    hs.load_checkpoint("run.pt", model, inner)
    torch.testing.assert_close(inner.state_dict()["state"], before, rtol=0, atol=0)
