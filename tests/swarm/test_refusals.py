"""Bad input gets a clear error, and harms no run."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

import horosign as hs
from horosign._swarm import rules
from horosign._swarm.run import Run
from support import ROOT, forks, minio
from swarm import sites
from swarm.test_runs import fit, loss_of, network, regression


def join(model=None, url="run", **options):
    model, swarm = model or network(), hs.Swarm(url, **options)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    return model, swarm, hs.DistributedOptimizer(sgd, model.named_parameters(), schedule=swarm)


def train(model, optimizer, steps=20):
    fit(model, optimizer, [regression(8).tensors] * steps, lambda: 0)


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def partly_frozen(seed=0, width=64):
    model = network(seed)
    model[0].requires_grad_(False)
    model[3] = torch.nn.Linear(width, 4)
    return model


def misfits():
    model, swarm, optimizer = join(partly_frozen())
    loader = swarm.loader(regression(64), epochs=2, batch_size=8)
    known = {Path("run/run.json"): Path("run/run.json").read_bytes()}
    for other, options, words in [
        (
            partly_frozen(width=8),
            {},
            r"another model: the weight '3.weight' is \[4, 64\] there, but",
        ),
        (network(), {}, "another model: the weight '0.bias' is missing there"),
        (partly_frozen(seed=1), {}, "the frozen weight '0.weight' on this site is not that of"),
        (partly_frozen(), {"outer_lr": 2}, "has outer_lr=1.0, but this site has 2.0"),
    ]:
        before = torch.nn.utils.parameters_to_vector(other.parameters())
        with pytest.raises(ValueError, match=words):
            join(other, **options)
        assert torch.equal(before, torch.nn.utils.parameters_to_vector(other.parameters()))
    os.environ["HOROSIGN_SECRET"] = "one"
    with pytest.raises(ValueError, match="is not encrypted, though this site has a secret"):
        join(partly_frozen())
    del os.environ["HOROSIGN_SECRET"]
    _, second, other = join(partly_frozen())
    for length, epochs in ((65, 2), (64, 3)):
        with pytest.raises(ValueError, match=f"length 64, but this site has {epochs} epoch"):
            second.loader(regression(length), epochs=epochs)
    second._participant.close("it is done")
    fit(model, optimizer, loader, lambda: 0)
    assert swarm.steps == 16 and known.items() <= files().items()
    with pytest.raises(hs.HorosignError, match="has left its run"):
        other.step()


def test_a_site_that_does_not_fit_is_refused_and_the_run_goes_on(alone):
    alone(misfits)


def wrong_places():
    Path("photos").mkdir()
    Path("photos/cat.jpg").touch()
    with pytest.raises(ValueError, match=r"holds other things, such as 'cat\.jpg'"):
        join(url="photos")
    assert os.listdir("photos") == ["cat.jpg"]
    Path("mine/snapshots").mkdir(parents=True)
    Path("mine/snapshots/1-model.pt").touch()
    for url, words in [
        ("mine", "holds other things, such as 'snapshots/1-model.pt'"),
        ("photos/cat.jpg", "is not a folder"),
        ("ftp://host/run", "is not a URL that hs.Swarm supports"),
        (7, "pass a URL or an obstore store"),
        ("s3://key:hush@bucket/run", "give the keys in the environment"),
        ("http://store.invalid:9000/bucket/run", "plain http.*set HOROSIGN_SECRET"),
        ("http://127.0.0.1:9/bucket/run", "there are no keys for the store"),
    ]:
        with pytest.raises(ValueError, match=words) as caught:
            join(url=url)
        assert "hush" not in str(caught.value)
    os.environ["AWS_ENDPOINT_URL"] = "http://store.invalid:9000"
    with pytest.raises(ValueError, match="plain http"):
        join(url="s3://bucket/run")
    os.environ["HOROSIGN_SECRET"] = "one"
    join()
    for secret, words in (("two", "does not open the run"), ("", "set HOROSIGN_SECRET to its")):
        os.environ["HOROSIGN_SECRET"] = secret
        with pytest.raises(ValueError, match=words):
            join()
    head = json.loads(Path("run/run.json").read_text())
    for text, words in [
        (json.dumps(head | {"version": 2}), "has format 2, and this horosign reads 1; upgrade"),
        ('{"name": "my own"}', "is damaged, or is not horosign's"),
        ("", "is damaged, or is not horosign's"),
    ]:
        Path("run/run.json").write_text(text)
        with pytest.raises(ValueError, match=words):
            join()


def test_a_place_that_is_no_run_of_ours_is_refused(alone):
    alone(wrong_places, AWS_ACCESS_KEY_ID="")


def misuses():
    for options in ({"min_steps": 0}, {"outer_lr": 0}, {"name": "a\x1b[2J"}, {"name": "a" * 65}):
        with pytest.raises(ValueError, match=next(iter(options))):
            hs.Swarm("run", **options)
    with pytest.raises(ValueError, match=r"call DistributedOptimizer\(..., schedule=swarm\) first"):
        iter(hs.Swarm("run").loader(range(3)))
    model, swarm, optimizer = join()
    for other, words in (
        (swarm, "already used by another optimizer"),
        (hs.Swarm("run"), "pass named_parameters"),
    ):
        with pytest.raises(ValueError, match=words):
            hs.DistributedOptimizer(torch.optim.SGD(model.parameters()), schedule=other)
    for data, keywords in (
        ([], {}),
        (iter([1]), {}),
        ([1], {"shuffle": False}),
        ([1], {"epochs": 0}),
    ):
        with pytest.raises(ValueError, match=r"is empty|cannot share out|leave out shuffle|epochs"):
            swarm.loader(data, **keywords)
    model.load_state_dict(network(seed=1).state_dict())
    with pytest.raises(ValueError, match="load weights before wrapping"):
        optimizer.step()
    optimizer.flush()
    hs.broadcast_parameters(model.state_dict(), 0)
    train(model, optimizer, 1)
    with optimizer.shared_weights(), pytest.raises(ValueError, match="inside shared_weights"):
        optimizer.step()
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    with pytest.raises(ValueError, match="parameters were added"):
        optimizer.step()


def test_a_misuse_names_its_remedy(alone):
    alone(misuses)


def damage():
    model, swarm, optimizer = join()
    train(model, optimizer)
    swarm._participant.close("it is done")
    head = sites.in_store(Run.head, "run")
    moves = (sites.in_store(lambda run, n=n: run.verdict(n), "run") for n in range(head.turn))
    verdict = next(own for own in moves if own.counted)
    victims = [
        f"verdicts/{verdict.turn:010}",
        f"ballots/000000/{verdict.counted[0].message:010}",
        str(min(Path("run/snapshots").glob("*/*")).relative_to("run")),
    ]
    for name in victims:
        content = Path("run", name).read_bytes()
        for state in ("damaged", "missing"):
            Path("run", name).write_bytes(content[:20] + bytes([content[20] ^ 1]) + content[21:])
            if state == "missing":
                Path("run", name).unlink()
            before = files()
            for reader in (lambda: join(network(seed=1)), lambda: sites.export("run")):
                with pytest.raises(hs.HorosignError, match=f"'{name}' in 'run' is {state}"):
                    reader()
            assert files() == before
        Path("run", name).write_bytes(content)
    torch.testing.assert_close(join(network(seed=1))[0].state_dict(), model.state_dict())


def test_a_damaged_or_missing_object_is_named_and_nothing_is_written(alone):
    alone(damage)


def overwriting_store():
    from obstore.store import MemoryStore

    class Careless:
        def __init__(self):
            self.inner = MemoryStore()

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def put_async(self, name, content, **_):
            return self.inner.put_async(name, content)

    with pytest.raises(ValueError, match="ignores create-only writes"):
        join(url=(store := Careless()))
    assert store.inner.list().collect() == []
    model, swarm, optimizer = join(url=store.inner)
    train(model, optimizer)
    assert swarm.steps == 20


def test_a_store_that_ignores_create_only_writes_is_refused(alone):
    alone(overwriting_store)


def fork_the_log():
    join()[1]._participant.close("it is done")
    shutil.copytree("run", "other")
    model, swarm, optimizer = join(url="other")
    train(model, optimizer, 200)
    swarm._participant.close("it is done")
    model, _, optimizer = join()
    last = sites.in_store(Run.head, "run").turn
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    for path in sorted(Path("other/verdicts").iterdir())[last:]:
        path.replace(Path("run/verdicts", path.name))
    time.sleep(0.5)
    for reader in (optimizer.flush, join, lambda: sites.export("run")):
        with pytest.raises(hs.HorosignError, match=f"has forked at turn {last}"):
            reader()
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(model.parameters()))
    loss_of(model, *regression(8).tensors).backward()
    with pytest.raises(hs.HorosignError, match="has forked"):
        optimizer.step()


def test_a_fork_in_the_log_is_never_trained_through(alone):
    alone(fork_the_log)


def too_many():
    rules.MAX_SITES = 2
    (model, swarm, optimizer), _ = join(), join()
    with pytest.raises(ValueError, match="has 2 sites, which is the limit"):
        join()
    train(model, optimizer)
    assert swarm.sites == 2


def test_a_site_beyond_the_limit_is_refused(alone):
    alone(too_many)


def wrong_access():
    with pytest.raises(ValueError, match="the bucket of 's3://nowhere/run' does not exist"):
        join(url="s3://nowhere/run")
    model, swarm, optimizer = join(url=f"{os.environ['AWS_ENDPOINT_URL']}/{minio.BUCKET}/keys")
    train(model, optimizer)
    assert swarm.steps == 20
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        os.environ[name] = "hush-hush"
        with pytest.raises(ValueError, match=r"refuses this site \(\w+\); give it keys") as caught:
            join(url=f"s3://{minio.BUCKET}/keys")
        assert "hush" not in str(caught.value) and minio.USER not in str(caught.value)
        assert caught.value.__suppress_context__


def test_a_missing_bucket_and_wrong_keys_are_told_apart_and_no_key_is_shown(alone, server):
    alone(wrong_access, **server.variables)


def test_a_store_that_stays_away_ends_the_wait(job):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "HOROSIGN_TIMEOUT_SECONDS": 1}
    url = f"http://127.0.0.1:{job.port}/bucket/run"
    line = job.start(forks.calling(join, url=url), **keys).fails()
    assert f"the store '{url}' cannot be used" in line and "the run itself is not harmed" in line


def test_the_command_makes_no_folder_and_says_what_is_wrong(job):
    assert "'typo' is not a folder" in job.command("status", "typo").fails()
    assert not (job.folder / "typo").exists()
    (job.folder / "empty").mkdir()
    assert "there is no run in 'empty'" in job.command("export", "empty", "file").fails()
    assert "a folder that exists" in job.command("export", "empty", "no/file").fails()


def go_on_from_the_saved_run():
    saved = torch.load("weights.pt")
    torch.testing.assert_close(sites.export("run"), saved, rtol=0, atol=0)
    model, swarm, optimizer = join(network(seed=1, norm=torch.nn.BatchNorm1d))
    torch.testing.assert_close(
        {key: model.state_dict()[key] for key in saved}, saved, rtol=0, atol=0
    )
    assert 0 < swarm.progress < 1
    fit(model, optimizer, swarm.loader(regression(256), epochs=4, batch_size=8), lambda: 0)
    assert swarm.steps == 128


@pytest.mark.parametrize("secret", ["", "open sesame"])
def test_a_run_of_format_1_opens_and_goes_on(job, alone, secret):
    folder = "encrypted" if secret else "plain"
    shutil.unpack_archive(ROOT / f"tests/saved/swarm_1/{folder}.tar.xz", job.folder, filter="data")
    alone(go_on_from_the_saved_run, HOROSIGN_SECRET=secret)
