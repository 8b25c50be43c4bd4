"""Whole runs through a folder."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import horosign as hs
from horosign._swarm import layout, rules
from horosign._swarm.run import Run
from support import forks, hosted
from swarm import sites

QUICK = {"HOROSIGN_SWARM_PATIENCE_SECONDS": 3}


def test_unequal_sites_use_each_sample_once_an_epoch_and_end_with_the_same_bits(job):
    ways = {
        "fast": {"pause": 0.004, "num_workers": 1},
        "slow": {"pause": 0.03, "batch_size": 3},
        "two ranks": {"ranks": 2, "batch_size": 5},
    }
    started = [
        job.site(sites.mark, "run", n, 1001, epochs=2, company=3, **w) for n, w in ways.items()
    ]
    for site in started:
        site.succeeds()
        assert "Warning" not in site.err
    # The last batch of a site with two ranks may repeat a sample, so that each rank has one.
    assert sorted(job.uses().values()) in ([2] * 1001, [2] * 1000 + [3])
    job.assert_one_history()
    assert job.final_weights("run", ways)["marks"][:, 0].min() > 0
    table = job.command("status", "run").succeeds()
    assert "has finished: 100.0% of 2 epoch(s)" in table
    steps = [int(re.search(rf"{name} +(\d+) ", table)[1]) for name in ways]
    assert min(steps) > 0 and sum(steps) + steps[-1] == len(job.lines("samples"))


def test_the_run_outlives_its_sites_and_a_finished_one_trains_nothing(job):
    first = job.site(sites.mark, "run", "first", 1000, variables=QUICK)
    forks.until(lambda: job.progress() > 0.4)
    first.signal(signal.SIGKILL)
    second = job.site(sites.mark, "run", "second", 1000)
    second.succeeds()
    assert "has founded" in first.err and "has joined the run in 'run' at step" in second.err
    uses = job.uses()
    assert len(uses) == 1000 and uses.total() < 1300
    job.site(sites.mark, "run", "late", 1000).succeeds()
    assert job.uses() == uses
    assert job.final_weights("run", ["second", "late"])["marks"][:, 0].min() > 0
    assert re.search(r"first .* left out: it was silent", job.command("status", "run").succeeds())


def test_a_frozen_site_holds_nobody_up_and_says_what_it_gives_up(job):
    frozen, other = (
        job.site(sites.mark, "run", name, 2400, company=2, variables=QUICK, num_workers=workers)
        for name, workers in (("a", 1), ("b", 0))
    )
    forks.until(lambda: job.progress() > 0.05)
    frozen.signal(signal.SIGSTOP)
    forks.until(lambda: "left out" in job.command("status", "run").succeeds())
    frozen.signal(signal.SIGCONT)
    frozen.succeeds(), other.succeeds()
    assert re.search(r"\(a\) was left out, as it was silent.* gives up its own last", frozen.err)
    assert "left out" not in other.err
    job.assert_one_history()
    assert job.final_weights("run", "ab")["marks"][:, 0].min() > 0


def regression(samples=2048):
    generator = torch.Generator().manual_seed(0)
    x, teacher = (torch.randn(shape, generator=generator) for shape in ((samples, 16), (16, 4)))
    noise = 0.3 * torch.randn(samples, 4, generator=generator)
    return torch.utils.data.TensorDataset(x, (x @ teacher).tanh() + noise)


def network(seed=0, dtype=torch.float32, norm=nn.Identity):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 64), norm(64), nn.ReLU(), nn.Linear(64, 4)).to(dtype)


def loss_of(model, x, y):
    return nn.functional.mse_loss(model(x.to(next(model.parameters()).dtype)).float(), y)


def fit(model, optimizer, loader, progress, each_step=lambda: None):
    """Gives the loss on all the data."""
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - progress())
    for x, y in loader:
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()
        rates.step()
        each_step()
    getattr(optimizer, "flush", tuple)()
    return loss_of(model.eval(), *regression().tensors).item()


def join(model, optimizer, url="run", **options):
    swarm = hs.Swarm(url, **options)
    return swarm, hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=swarm)


OPTIMIZERS = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9),
    "Muon": lambda model: hs.optim.Muon(model, 1e-2),
    "SignAdamW": lambda model: hs.optim.SignAdamW(model.parameters(), 5e-3),
}


def train_alone(name, dtype):
    model, batches = network(dtype=getattr(torch, dtype)), []
    swarm, optimizer = join(model, OPTIMIZERS[name](model))
    loader = swarm.loader(regression(), epochs=4, batch_size=32)
    ours = fit(
        model, optimizer, (batches.append(own) or own for own in loader), lambda: swarm.progress
    )
    assert optimizer.metrics()["bytes_sent"] > 0 == optimizer.metrics()["bytes_sent"]
    assert (len(batches), swarm.steps, swarm.sites, swarm.number) == (256, 256, 1, 0)
    plain, seen = network(dtype=getattr(torch, dtype)), []
    again = (seen.append(own) or own for own in batches)
    theirs = fit(plain, OPTIMIZERS[name](plain), again, lambda: len(seen) / 256)
    print(f"{ours / theirs - 1:+.3%}")
    assert ours == pytest.approx(theirs, rel=0.005) and ours < 0.3  # It starts at about 1.
    torch.testing.assert_close(sites.export("run"), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in OPTIMIZERS), ("Muon", "bfloat16")]
)
def test_a_lone_site_ends_within_half_a_percent_of_the_same_script_alone(alone, name, dtype):
    print(alone(train_alone, name, dtype))


def regress(name, lr=1e-2, nan_at=None, pause=0.005, starts_after=0):
    if starts_after:
        forks.until(lambda: len(list(Path().glob("joined.*"))) >= starts_after)
    model, steps = network(seed=len(name)), []
    swarm, optimizer = join(model, torch.optim.AdamW(model.parameters(), lr), name=name)
    Path(f"joined.{name}").touch()
    sites.wait_for_company(swarm, optimizer, 3)

    def each_step():
        time.sleep(pause)
        steps.append(1)
        if len(steps) == nan_at:
            model[3].weight.data[1, 1] = torch.nan

    loader = swarm.loader(regression(), epochs=8, batch_size=32)
    print(fit(model, optimizer, loader, lambda: swarm.progress, each_step))


@pytest.fixture(scope="module")
def loss_of_honest_sites(tmp_path_factory):
    with sites.Sites(tmp_path_factory.mktemp("honest")) as job:
        started = [job.site(regress, name) for name in ("a", "bb", "ccc")]
        (loss,) = {site.succeeds() for site in started}
    return float(loss)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"lr": 1.0}, r"its steps were \d+ times as long as the other sites'"),
        ({"nan_at": 20}, "'.*' held a NaN or an infinity"),
    ],
)
def test_a_bad_site_is_named_and_does_the_others_no_harm(job, loss_of_honest_sites, fault, reason):
    good = [job.site(regress, name) for name in ("a", "bb")]
    bad = job.site(regress, "bad", starts_after=2, **fault)
    for site in good:
        assert float(site.succeeds()) < 1.1 * loss_of_honest_sites
        assert "left out" not in site.err
    bad.wait()
    assert re.search(rf"\(bad\) was left out, as {reason}", bad.err)
    assert re.search(rf"bad .* {reason}", job.command("status", "run").succeeds())


def test_a_site_that_is_eight_times_slower_or_faster_is_not_left_out(job):
    started = [
        job.site(regress, n, pause=p) for n, p in (("a", 0.005), ("bb", 0.05), ("ccc", 0.05))
    ]
    assert len({site.succeeds() for site in started}) == 1
    assert not any("left out" in site.err for site in started)


class Awkward(nn.Module):
    """Tensors that lie across pieces, a strided one, an empty one, a frozen one and buffers."""

    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(16), nn.Linear(16, 16).requires_grad_(False)
        self.strided = nn.Parameter(torch.randn(37, 16).t().contiguous().t())
        self.empty, self.out = nn.Parameter(torch.ones(0, 3)), nn.Linear(37, 4)
        self.register_buffer("mask", torch.tensor([-torch.inf, 0.0]))

    def forward(self, x):
        return self.out((self.frozen(self.norm(x)) @ self.strided.t()).relu())


def awkward(name, shift=0.0, shards=False):
    layout.PIECE_ELEMENTS = 128
    torch.manual_seed(0)
    model = Awkward()
    nn.init.normal_(model.out.weight, std=0.01 * len(name))  # Only the founder's counts.
    if shards:
        model.strided = nn.Parameter(model.strided.detach().contiguous())
        hosted.sharded(model)
    swarm, optimizer = join(model, torch.optim.AdamW(model.parameters(), 1e-2), name=name)
    sites.wait_for_company(swarm, optimizer, 2)
    x, y = regression().tensors
    generator = torch.Generator().manual_seed(swarm.number * 10 + hs.rank())
    for step in range(100):
        optimizer.zero_grad()
        batch = torch.randint(len(x), [64], generator=generator)
        loss_of(model, x[batch] + shift, y[batch]).backward()
        optimizer.step()
        time.sleep(0.004)
        if step == 50:
            own = [weight.clone() for weight in hosted.whole(model)]
            with optimizer.shared_weights():
                shared = [weight.clone() for weight in hosted.whole(model)]
                hosted.assert_replicas_equal(model)
            hosted.assert_equal(hosted.whole(model), own)
            assert not torch.equal(own[0], shared[0])
    optimizer.flush()
    Path(f"flushed.{name}").touch()
    forks.until(lambda: len(list(Path().glob("flushed.*"))) == 2)
    optimizer.flush()
    hosted.assert_replicas_equal(model)
    state = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }
    assert loss_of(model.train(), x, y) < y.var() / 2
    if hs.rank() == 0:
        torch.save(state, f"{name}.pt")


@pytest.mark.parametrize("shards", [False, True])
def test_a_site_of_two_ranks_and_one_of_one_share_weights_and_buffers(job, shards):
    two = job.site(awkward, "two", shift=2.0, shards=shards, ranks=2)
    for rank in (job.site(awkward, "single"), two, *two.others):
        rank.succeeds()
    ours, theirs = (torch.load(job.folder / f"{name}.pt") for name in ("two", "single"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours["mask"].tolist() == [-torch.inf, 0]
    # One site has seen a mean of 0 and the other of 2, and their speeds weigh them.
    assert 0.1 < ours["norm.running_mean"].mean() < 1.9


def outlast_clean_ups():
    rules.BALLOTS_PER_SNAPSHOT = 5
    model, paused, newcomer = (sites.Marks(64) for _ in range(3))
    _, optimizer = join(model, torch.optim.SGD(model.parameters(), 1.0))
    _, pauses = join(paused, torch.optim.SGD(paused.parameters(), 1.0))
    # It takes one step, and then looks away for longer than ballots are kept.
    paused.marks.grad = torch.zeros(64, 64).index_fill(1, torch.arange(32, 64), -1)
    time.sleep(0.2)
    pauses.step()
    forks.until(lambda: sites.in_store(Run.head, "run").sites[1].voted)
    while sites.in_store(Run.head, "run").moves < 150:
        for step in range(64):
            optimizer.zero_grad()
            model(torch.tensor([step])).backward()
            optimizer.step()
            time.sleep(0.002)
    optimizer.flush()
    head = sites.in_store(Run.head, "run")
    assert rules.oldest_needed_turn(head) > 50
    assert len(list(Path("run/snapshots").glob("*/*"))) <= 2 * 4 + 1
    assert len(list(Path("run/ballots").glob("*/*"))) < head.moves / 2
    assert len(list(Path("run/verdicts").iterdir())) >= head.turn
    pauses.flush()
    torch.testing.assert_close(paused.marks[:, 32:], torch.ones(64, 32), rtol=0, atol=0.1)
    torch.testing.assert_close(paused.marks[:, 1:32], torch.zeros(64, 31), rtol=0, atol=0.1)
    join(newcomer, torch.optim.SGD(newcomer.parameters(), 1.0))
    assert torch.equal(newcomer.marks, paused.marks)
    assert torch.equal(sites.export("run")["marks"], paused.marks)


def test_old_objects_are_deleted_and_a_paused_or_new_site_takes_a_snapshot(alone):
    alone(outlast_clean_ups)


def join_pretrained():
    for model in (network(), network()):
        join(model, torch.optim.SGD(model.parameters(), 1.0))
        for path in Path("run/snapshots").glob("*/*"):
            path.unlink()
    other = network(seed=1)
    with pytest.raises(hs.HorosignError, match=r"snapshots/0+/0-0-.* is missing"):
        join(other, torch.optim.SGD(other.parameters(), 1.0))


def test_a_site_that_has_the_first_weights_does_not_fetch_them(alone):
    alone(join_pretrained)


def resume_from_a_checkpoint():
    model = network()
    swarm, optimizer = join(model, OPTIMIZERS["AdamW"](model))
    for step, (x, y) in enumerate(swarm.loader(regression(), batch_size=32)):
        loss_of(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 5:
            hs.save_checkpoint("early.pt", model, optimizer)
    optimizer.flush()
    final = [weight.clone() for weight in hosted.whole(model)]
    hs.load_checkpoint("early.pt", model, optimizer)
    hosted.assert_equal(hosted.whole(model), final)
    assert optimizer.state[model[0].weight]["step"] == 6


def test_a_checkpoint_gives_back_the_optimizer_and_never_takes_the_run_back(alone):
    alone(resume_from_a_checkpoint)


def leave_loops_early():
    model, seen = sites.Marks(200), []
    swarm, optimizer = join(model, torch.optim.SGD(model.parameters(), 1.0))
    loader = swarm.loader(range(200), batch_size=7, num_workers=1, drop_last=True)
    for limit in (3, None):
        for number, batch in enumerate(loader):
            seen += batch.tolist()
            model(batch).backward()
            if number % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
            if number == limit:
                break
    optimizer.step()
    optimizer.flush()
    assert len(seen) == 203 and sorted(seen[:200]) == list(range(200)) != seen[:200]
    assert model.marks[:, 0].sum().item() == pytest.approx(203, rel=0.01)
    with pytest.raises(ValueError, match="pass epochs= there rather than loop again"):
        next(iter(loader))


def test_accumulation_an_early_break_and_drop_last_lose_no_sample(alone):
    alone(leave_loops_early)


def look_at_batches_first(is_stream):
    data = [{"n": n} for n in range(60)]
    if is_stream:
        import datasets

        data = datasets.Dataset.from_list(data).to_iterable_dataset(num_shards=10)
    model = sites.Marks(60)
    swarm, optimizer = join(model, torch.optim.SGD(model.parameters(), 1.0))
    loader, seen = swarm.loader(data, batch_size=4), []
    for _ in range(2):
        model(next(iter(loader))["n"])
    # In loops of one batch, of which the first three make one step.
    while (batch := next(iter(loader), None)) is not None:
        seen += batch["n"].tolist()
        model(batch["n"]).backward()
        if len(seen) > 8:
            optimizer.step()
            optimizer.zero_grad()
    optimizer.flush()
    assert sorted(seen) == list(range(60))


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_batch_that_is_looked_at_before_training_is_still_trained_on(job, is_stream):
    if is_stream:
        pytest.importorskip("datasets")
    job.site(look_at_batches_first, is_stream).succeeds()


def stream(name):
    import datasets

    data = datasets.Dataset.from_dict({"n": range(600)}).to_iterable_dataset(num_shards=6)
    model = sites.Marks(600)
    swarm, optimizer = join(model, torch.optim.SGD(model.parameters(), 1.0))
    sites.wait_for_company(swarm, optimizer, 2)
    loader = swarm.loader(data, epochs=2, batch_size=10)
    # In loops of one batch, as when a script leaves the loop to evaluate.
    while (batch := next(iter(loader), None)) is not None:
        optimizer.zero_grad()
        model(batch["n"]).backward()
        sites.append("samples", " ".join(map(str, batch["n"].tolist())))
        optimizer.step()
        time.sleep(0.01)
    optimizer.flush()
    if hs.rank() == 0:
        torch.save(model.state_dict(), f"{name}.pt")


def test_the_shards_of_a_stream_are_shared_out(job):
    pytest.importorskip("datasets")
    for site in (job.site(stream, "one"), job.site(stream, "two", ranks=2)):
        site.succeeds()
    assert job.uses() == dict.fromkeys(range(600), 2)
    assert len(list(job.folder.glob("samples.*"))) == 3
    assert job.final_weights("run", ["one", "two"])["marks"][:, 0].min() > 0


def restart_inside_a_shard():
    import datasets

    data = datasets.Dataset.from_dict({"n": range(200)}).to_iterable_dataset(num_shards=2)
    model = sites.Marks(200)
    swarm, optimizer = join(model, torch.optim.SGD(model.parameters(), 1.0))
    with pytest.warns(UserWarning, match="held a NaN"):
        for step, batch in enumerate(swarm.loader(data, batch_size=2)):
            optimizer.zero_grad()
            (model(batch["n"]) * (torch.nan if step == 3 else 1)).backward()
            optimizer.step()
            time.sleep(0.005)
        optimizer.flush()
    assert model.marks[:, 0].min() > 0


def test_a_restart_inside_a_shard_loses_no_sample(alone):
    pytest.importorskip("datasets")
    alone(restart_inside_a_shard)


def encrypted():
    model = network()
    nn.init.constant_(model[0].weight, 1.25)
    swarm, optimizer = join(model, OPTIMIZERS["AdamW"](model), name="a telling name")
    fit(model, optimizer, swarm.loader(regression(), batch_size=64), lambda: 0)
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    weights = torch.full([4], 1.25).numpy().tobytes()
    assert not any(own in stored for own in (b"telling", b"weight", weights, b"sesame"))
    torch.testing.assert_close(sites.export("run"), dict(model.state_dict()), rtol=0, atol=0)
    # An object is of no use under another name.
    last = max(Path("run/verdicts").iterdir())
    os.link(last, last.with_name(f"{int(last.name) + 100:010}"))
    with pytest.raises(hs.HorosignError, match="is damaged"):
        sites.export("run")


def test_with_a_secret_the_store_shows_nothing(alone):
    alone(encrypted, HOROSIGN_SECRET="open sesame")


def test_a_script_that_ends_without_a_flush_is_told_and_releases_its_data(job):
    site = job.start("""
        model, swarm = torch.nn.Linear(1, 1), hs.Swarm("run", name="hasty")
        optimizer = torch.optim.SGD(model.parameters())
        optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=swarm)
        next(iter(swarm.loader(range(100))))
        optimizer.step()
    """)
    site.succeeds()
    assert "has left without optimizer.flush()" in site.err
    assert "left: its script ended without a flush" in job.command("status", "run").succeeds()
