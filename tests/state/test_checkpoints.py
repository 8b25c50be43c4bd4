"""save_checkpoint and load_checkpoint. Each rank has a `tmp_path` of its own: no disk is shared."""

import argparse
import errno
import os
import pickle
import random
import resource
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import horosign as hs
from horosign._state.checkpoints import numbering, temporary, through_root
from saved.make import adapted_model, small_model
from support.reference import array
from support.training import (
    SIGN_OPTIMIZERS,
    Rig,
    assert_goes_on,
    assert_same,
    batch,
    build,
    network,
    push,
    snapshot,
    weights,
)

pytestmark = pytest.mark.ranks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


class Run:
    """Training with all that a resumed run can get wrong: buffers, random numbers, a scheduler."""

    def __init__(self, device, name, op, seed, exchange="auto"):
        torch.manual_seed(seed + hs.rank())
        random.seed(seed + hs.rank())
        np.random.seed(seed + hs.rank())
        self.device = device
        self.model = torch.nn.ModuleDict(
            {
                "body": network(device, seed=seed).insert(1, torch.nn.BatchNorm1d(16).to(device)),
                "rare": weights(device, [(70,)], torch.bfloat16),
            }
        )
        self.optimizer = hs.DistributedOptimizer(
            build(name, self.model.parameters()), op=op, exchange=exchange
        )
        self.more = {
            "scheduler": torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9),
            "noise": torch.Generator().manual_seed(seed + hs.rank()),
        }

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            scale = (
                random.random() + np.random.normal() + torch.rand((), generator=self.more["noise"])
            )
            inputs = torch.nn.functional.dropout(batch(self.device, step)) * scale
            loss = self.model["body"](inputs).square().mean()
            if step % 3 != 2 and hs.rank() == 0:
                loss = loss + self.model["rare"][0][:30].square().sum()
            loss.backward()
            self.optimizer.step()
            self.more["scheduler"].step()

    def everything(self):
        buffers = {name: array(buffer) for name, buffer in self.model.named_buffers()}
        lr = np.array(self.more["scheduler"].get_last_lr())
        return snapshot(self.model, self.optimizer) | buffers | {"lr": lr}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("name", "op", "exchange"),
    [
        *((name, None, "auto") for name in (*SIGN_OPTIMIZERS, "AdamW", "NAdam")),
        ("SignAdamW", None, "sharded"),
        ("SignAdamW", hs.Average, "auto"),
        ("SGD", hs.MajorityVote, "auto"),
    ],
)
def test_a_resumed_run_ends_with_the_bits_of_one_never_stopped(device, path, name, op, exchange):
    whole = Run(device, name, op, 0, exchange)
    whole.train(range(9))
    stopped = Run(device, name, op, 0, exchange)
    stopped.train(range(5))
    hs.save_checkpoint(path, stopped.model, stopped.optimizer, **stopped.more, step=5)
    stopped.train(range(5, 9))
    assert_same(stopped.everything(), whole.everything())
    assert [file.name for file in path.parent.iterdir()] == ["run.pt"] * (hs.rank() == 0)
    # Into a new process's objects, and back into those that have trained on.
    for run in (Run(device, name, op, 100, exchange), stopped):
        assert hs.load_checkpoint(path, run.model, run.optimizer, **run.more) == {"step": 5}
        hs.save_checkpoint(path, run.model, run.optimizer, **run.more, step=5)
        run.train(range(5, 9))
        assert_same(run.everything(), whole.everything())


@pytest.mark.ranks(3)
def test_several_optimizers_a_process_set_a_scaler_and_values_of_each_rank(device, path):
    members = hs.add_process_set([1, 2])
    rigs = [
        Rig(weights(device), ("SignAdamW", None), process_set=s)
        for s in (members, hs.global_process_set)
    ]
    things = {
        "a": rigs[0].model,
        "b": rigs[1].model,
        "x": rigs[0].optimizer,
        "y": rigs[1].optimizer,
    }
    checked = [rig for rig in rigs if rig.members.included()]
    for step in range(3):
        for rig in checked:
            rig.step(push(step))
    values = {"seen": {"rows": [hs.rank(), None, (1.5, "a")]}, "nothing": None}
    hs.save_checkpoint(path, **things, scaler=torch.amp.GradScaler(device, init_scale=8), **values)
    for rig in checked:
        push(9)(rig.model)
        rig.optimizer.step()
    scaler = torch.amp.GradScaler(device)
    assert hs.load_checkpoint(path, **things, scaler=scaler) == values
    assert scaler.get_scale() == 8
    for step in range(3):
        for rig in checked:
            rig.step(push(step))
    hs.remove_process_set(members)


@pytest.mark.ranks(3)
def test_replicated_state_is_stored_once_and_only_rank_0_sees_the_others(device, path):
    rig = Rig(weights(device, [(250_000,)]), ("Signum", None))
    rig.step(push(0))
    hs.barrier()
    before = hs.comm_stats()
    hs.save_checkpoint(str(path), rig.model, rig.optimizer)
    saving = hs.comm_stats() - before
    hs.load_checkpoint(str(path), rig.model, rig.optimizer)
    rig.compare()
    if hs.rank() == 0:
        assert path.stat().st_size == pytest.approx(4e6, rel=0.02)  # Weights, and three momenta.
        parts = torch.load(path, weights_only=True)["ranks"]
        weights(device, [(250_000,)]).load_state_dict(parts[2]["state"]["model"])
    else:
        assert saving.bytes_sent == pytest.approx(1e6, rel=0.05) and saving.bytes_received < 2e4
        assert (hs.comm_stats() - before).bytes_received == pytest.approx(2e6, rel=0.05)


@pytest.mark.ranks(2)
def test_tensors_of_any_kind_come_back_as_they_were(device, path):
    grid = torch.arange(6.0, device=device).view(2, 3)
    tensors = [grid.t(), grid[0, 0], grid[:0], grid > 2, grid * 1j, grid.to_sparse()]
    tensors += [(grid * 1j).conj(), grid[0].expand(4, 3), grid.bfloat16() + hs.rank()]
    hs.save_checkpoint(path, tensors=tensors)
    loaded = hs.load_checkpoint(path)["tensors"]
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_device=False)


@pytest.mark.ranks(2)
def test_a_part_of_what_was_saved_may_be_loaded(device, path):
    rig = Rig(weights(device), ("Lion", None))
    rig.step(push(0))
    hs.save_checkpoint(path, rig.model, rig.optimizer, epoch=3)
    model = weights(device)
    assert hs.load_checkpoint(path, model) == {"epoch": 3}
    assert all(map(torch.equal, model, rig.model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
def test_the_usual_save_on_rank_0_resumes_from_its_state(device, path, name):
    rig = Rig(small_model(device), (name, None))
    for step in range(3):
        rig.step(push(step))
    model = small_model(device)
    optimizer = hs.DistributedOptimizer(build(name, model.parameters(), lr=1e-5))
    if hs.rank() == 0:
        torch.save((rig.model.state_dict(), rig.optimizer.state_dict()), path)
        for thing, state in zip(
            (model, optimizer), torch.load(path, weights_only=True), strict=True
        ):
            thing.load_state_dict(state)
    hs.broadcast_parameters(model.state_dict(), 0)
    hs.broadcast_optimizer_state(optimizer, 0)
    rig.references = dict(zip(model, rig.references.values(), strict=True))
    rig.model, rig.optimizer = model, optimizer
    for expected in rig.references.values():
        expected.states = [expected.states[0]] * 2
    rig.restart_carries()
    for step in range(3):
        rig.step(push(step))


def flip_a_bit_of_a_weight(path, rig):
    data = bytearray(path.read_bytes())
    data[data.index(array(rig.model[1]).tobytes()) + 8] ^= 1
    path.write_bytes(data)


def rewrite(**changes):
    return lambda path, _: torch.save(torch.load(path, weights_only=True) | changes, path)


class Trap:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


DAMAGE = {
    "half": (lambda p, _: p.write_bytes(p.read_bytes()[: p.stat().st_size // 2]), "truncated"),
    "last byte": (lambda p, _: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
    "one bit": (flip_a_bit_of_a_weight, "damaged"),
    "empty": (lambda p, _: p.write_bytes(b""), "empty"),
    "text": (lambda p, _: p.write_text("version https://git-lfs"), "not a horosign checkpoint"),
    "torch.save": (lambda p, rig: torch.save(rig.model.state_dict(), p), "did not write it"),
    "code": (lambda p, _: torch.save(Trap(p.with_name("sprung")), p), "did not write it"),
    "newer": (rewrite(version=3), "format version 3.*upgrade"),
    "relabelled": (rewrite(version=2), "missing for format version 2"),
    "edited": (rewrite(ranks=[]), "parts of it are missing"),
}


def trained_and_saved(device, path, **more):
    """A rig that has moved on from what it saved."""
    rig = Rig(weights(device), ("SignAdamW", None))
    for step in range(2):
        rig.step(push(step))
    hs.save_checkpoint(path, rig.model, rig.optimizer, **more)
    return rig


@pytest.mark.ranks(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(device, path, damage):
    rig = trained_and_saved(device, path)
    spoil, words = DAMAGE[damage]
    if hs.rank() == 0:
        spoil(path, rig)
    rig.step(push(2))
    with pytest.raises(ValueError, match=rf"run\.pt.*{words}"):
        hs.load_checkpoint(path, rig.model, rig.optimizer)
    assert not path.with_name("sprung").exists()
    assert_goes_on(rig)


@pytest.mark.ranks(2)
def test_a_missing_file_is_missing_on_every_rank(device, path):
    with pytest.raises(FileNotFoundError, match=r"run\.pt"):
        hs.load_checkpoint(path, weights(device))


@pytest.mark.ranks(2)
def test_a_file_that_does_not_fit_on_any_one_rank_changes_nothing_on_all(device, path):
    rig = trained_and_saved(
        device, path, other=weights(device), second=build("Lion", weights(device))
    )
    rig.step(push(2))
    shapes = [(5, 27), (70,), (3 + hs.rank(),)]
    for more, words in [
        ({"other": weights(device, shapes)}, r"(?s)rank 1: its other= does not fit.*size mismatch"),
        ({"other": network(device)}, r"(?s)its other= does not fit.*Missing key"),
        ({"second": build("Lion", weights(device, shapes))}, r"rank 1.*shape \[3\], not \[4\]"),
        ({"second": build("Lion", weights(device, shapes[:2]))}, r"groups of \[3\] parameters"),
        ({"second": build("Signum", weights(device))}, "is a Lion, not a Signum"),
        ({"third": weights(device)}, "has no third="),
        ({"epoch": 0}, "plain values are returned"),
    ]:
        random_state = torch.manual_seed(5).get_state()
        with pytest.raises(ValueError, match=words):
            hs.load_checkpoint(path, rig.model, rig.optimizer, **more)
        assert torch.equal(torch.get_rng_state(), random_state)
    assert_goes_on(rig)


class Counter:
    """Takes what it is given, and only then finds that it does not like it."""

    def __init__(self, refuses=False, **values):
        self.refuses, self.values = refuses, values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, state):
        self.values, self.loaded = state, True
        if self.refuses:
            raise KeyError("never")


def refuse(*_):
    raise RuntimeError("never")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fault", ["an option", "a hook", "an object", "the shared state", "NumPy's generator"]
)
def test_a_load_that_one_rank_refuses_late_leaves_everything_as_it_was(device, path, fault):
    voter = Rig(weights(device), ("SGD", hs.MajorityVote))
    more = {
        "plain": build("Lion", weights(device)),
        "voter": voter.optimizer,
        "noise": torch.Generator(),
        "counter": Counter(n=1),
        "scheduler": torch.optim.lr_scheduler.StepLR(build("SGD", weights(device)), 2),
    }
    voter.step(push(0))
    rig = trained_and_saved(device, path, **more)
    for own in (rig, voter):
        own.step(push(2))
    more["noise"].manual_seed(3)
    more["counter"].values["n"] = more["scheduler"].last_epoch = 2
    if hs.rank() == 1 and fault == "an option":
        more["plain"].defaults["beta"] = 0.5
    if hs.rank() == 1 and fault == "a hook":
        more["voter"].register_load_state_dict_post_hook(refuse)
    more["counter"].refuses = hs.rank() == 1 and fault == "an object"
    if hs.rank() == 0:
        content = torch.load(path, weights_only=True)
        if fault == "the shared state":
            content["ranks"][1]["shared"]["voter"]["job"]["commits"] = {99: 1}
        if fault == "NumPy's generator":
            content["ranks"][1]["random"]["numpy"]["bit_generator"] = "PCG64"
        torch.save(content, path)
    random.seed(5)
    randoms, group = (
        (random.getstate(), torch.manual_seed(5).get_state()),
        rig.optimizer.param_groups[0],
    )
    with pytest.raises(ValueError, match=r"run\.pt' on rank 1: .* not fit"):
        hs.load_checkpoint(path, rig.model, rig.optimizer, **more)
    assert random.getstate() == randoms[0] and torch.equal(torch.get_rng_state(), randoms[1])
    assert more["noise"].initial_seed() == 3 and more["scheduler"].last_epoch == 2
    assert more["counter"].values == {"n": 2} and not hasattr(more["counter"], "loaded")
    assert rig.optimizer.param_groups[0] is group
    assert_goes_on(rig)
    assert_goes_on(voter)


@pytest.mark.ranks(2)
def test_buffers_that_torch_cannot_load_are_loaded_and_put_back(device, path):
    def holding(n):
        model = torch.nn.Module()
        model.register_buffer("wide", torch.full((2,), n, device=device).expand(3, 2))
        model.register_buffer("rows", torch.ones(3, 3, device=device).tril(int(n)).to_sparse_csr())
        return model

    hs.save_checkpoint(path, holding(0.0), other=Counter())
    model = holding(1.0)
    with pytest.raises(ValueError, match="other= does not fit"):
        hs.load_checkpoint(path, model, other=Counter(refuses=hs.rank() == 1))
    torch.testing.assert_close(model.state_dict(), holding(1.0).state_dict())
    hs.load_checkpoint(path, model)
    torch.testing.assert_close(model.state_dict(), holding(0.0).state_dict())


@pytest.mark.ranks(2)
def test_a_file_of_trainable_weights_is_small_and_resumes_with_the_same_bits(device, path):
    rig = Rig(weights(device, [(70,), (250_000,)]), ("SignAdamW", None))
    rig.model[1].requires_grad = False
    rig.step(push(0))
    hs.save_checkpoint(path, rig.model, rig.optimizer, trainable_only=True, step=1)
    assert hs.rank() or path.stat().st_size < 50_000
    push(9)(rig.model)
    rig.optimizer.step()
    assert hs.load_checkpoint(path, rig.model, rig.optimizer) == {"step": 1, "trainable_only": True}
    assert_goes_on(rig)


@pytest.mark.ranks(2)
def test_only_what_a_new_run_starts_with_is_left_out(device, path):
    model = adapted_model(device, 1)
    model.view = torch.nn.Parameter(model.adapter.data[:2], requires_grad=False)
    model.early = torch.nn.Parameter(torch.ones(2, device=device))
    optimizer = build("SGD", model.parameters())
    model.early.sum().backward()
    optimizer.step()
    model.early.requires_grad = False
    hs.save_checkpoint(path, model, optimizer, trainable_only=True)
    if hs.rank() == 0:
        part = torch.load(path, weights_only=True)["ranks"][1]
        assert part["state"]["model"].keys() == {"adapter", "count", "view", "early"}
        assert part["frozen"]["model"].keys() == {"base", "tied", "half_base"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [False, "lora"])
def test_any_other_trainable_only_is_a_plain_value_in_a_file_of_format_1(device, path, value):
    hs.save_checkpoint(path, adapted_model(device, 1), trainable_only=value)
    assert hs.rank() or torch.load(path, weights_only=True)["version"] == 1
    assert hs.load_checkpoint(path) == {"trainable_only": value}
    with pytest.raises(hs.MismatchError, match="trainable_only is True on rank 1"):
        hs.save_checkpoint(path, trainable_only=hs.rank() == 1 or value)


@pytest.mark.ranks(2)
def test_ranks_must_give_the_same_keywords(device, path):
    with pytest.raises(hs.MismatchError, match="epoch is a plain value on rank 1 but missing"):
        hs.save_checkpoint(path, weights(device), **({"epoch": 1} if hs.rank() else {}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [argparse.Namespace(), np.float64(1), lambda: 0])
def test_what_would_not_load_is_refused_when_saving(device, path, value):
    rig = trained_and_saved(device, path, extra=1)
    with pytest.raises(ValueError, match=r"extra= holds .*weights_only"):
        hs.save_checkpoint(path, rig.model, extra=[value] if hs.rank() == 1 else 2)
    assert hs.load_checkpoint(path) == {"extra": 1}


@pytest.mark.ranks(2)
def test_a_failure_to_write_raises_on_every_rank_and_keeps_the_old_file(device, path):
    rig = trained_and_saved(device, path, epoch=1)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        hs.save_checkpoint(path.parent / "nowhere" / "run.pt", rig.model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=r"run\.pt") as caught:
            hs.save_checkpoint(path, rig.model, epoch=2, large=torch.zeros(10**6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(path.parent.iterdir()) == [path] * (hs.rank() == 0)
    assert hs.load_checkpoint(path) == {"epoch": 1}


def pass_to(rank, path):
    """Move rank 0's file to the disk of `rank`."""
    content = hs.broadcast_object(path.read_bytes() if hs.rank() == 0 else None)
    if hs.rank() == 0:
        path.unlink()
    if hs.rank() == rank:
        path.write_bytes(content)


@pytest.mark.ranks(3)
def test_a_file_is_found_on_any_rank_and_resumes_with_the_same_bits(device, path):
    rig = trained_and_saved(device, path, rank=hs.rank())
    pass_to(2, path)
    push(9)(rig.model)
    rig.optimizer.step()
    assert hs.load_checkpoint(path, rig.model, rig.optimizer) == {"rank": hs.rank()}
    assert_goes_on(rig)


@pytest.mark.ranks(2)
def test_the_newest_whole_file_wins_whatever_the_clocks_say(path, monkeypatch, recwarn):
    hs.save_checkpoint(path, step=1)
    pass_to(1, path)
    # A new job, whose rank 0 has a slow clock.
    monkeypatch.setattr(numbering, "_highest", 0)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    hs.save_checkpoint(path, step=2, padding=torch.ones(10**4))
    os.utime(path, (0, 0) if hs.rank() == 0 else None)
    assert hs.load_checkpoint(path)["step"] == 2
    if hs.rank() == 0:
        path.write_bytes(path.read_bytes().replace(b"\x80?" + bytes(2), bytes(4), 1))
    assert hs.load_checkpoint(path) == {"step": 1}
    assert hs.rank() or "damaged" in str(recwarn.pop().message)


@pytest.mark.ranks(2)
def test_a_save_removes_what_dead_writers_have_left_and_no_live_writers_file(path):
    if hs.rank() == 0:
        for name in ("run.pt.partial", "earlier.pt.horosign-0123abcd.partial", "notes.partial"):
            path.with_name(name).touch()
    with temporary.create(path) as first, temporary.create(path) as second:
        hs.save_checkpoint(path, step=1)
        kept = {path, path.with_name("notes.partial"), Path(first.name), Path(second.name)}
        assert hs.rank() or (set(path.parent.iterdir()) == kept and len(kept) == 4)


@pytest.mark.ranks(2)
def test_a_peers_part_runs_no_code(path, monkeypatch):
    if hs.rank() == 1:
        trap = Trap(hs.broadcast_object(None))
        monkeypatch.setattr(through_root, "_pack", lambda *_: pickle.dumps(trap))
    else:
        hs.broadcast_object(str(path.with_name("sprung")))
    with pytest.raises(ValueError, match="cannot save"):
        hs.save_checkpoint(path, step=1)
    assert not path.with_name("sprung").exists()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Signum", "SGD"])
def test_any_schedule_goes_on_from_any_other(device, path, name):
    def made(options):
        model = weights(device)
        return model, hs.DistributedOptimizer(build(name, model.parameters()), **options)

    def train(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            push(step)(model)
            optimizer.step()
        optimizer.flush()
        assert all(map(torch.equal, model, (hs.broadcast(p.detach(), 0) for p in model)))

    choices = [hs.Local(2, 0.8, 0.6), hs.Local(2, warmup_steps=5), hs.Delayed()]
    choices += [hs.Async()] * (name == "Signum")
    schedules = [{"op": hs.Average}, {"op": hs.MajorityVote}, *({"schedule": c} for c in choices)]
    for before in schedules:
        train(*(saved := made(before)))
        hs.save_checkpoint(path, *saved)
        for resumed in map(made, schedules):
            hs.load_checkpoint(path, *resumed)
            assert all(map(torch.equal, resumed[0], saved[0]))
            train(*resumed)


@pytest.mark.ranks(2)
def test_a_refused_load_leaves_a_lazy_module_lazy_as_torch_cannot(path):
    saved, model = torch.nn.Linear(3, 2), torch.nn.LazyLinear(2)
    weight = model.weight
    hs.save_checkpoint(path, saved, other=Counter())
    with pytest.raises(ValueError, match="other= does not fit"):
        hs.load_checkpoint(path, model, other=Counter(refuses=True))
    assert model.weight is weight and torch.nn.parameter.is_lazy(weight)
    model.load_state_dict(saved.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)uninitialized"):
        model.load_state_dict(torch.nn.LazyLinear(2).state_dict())
