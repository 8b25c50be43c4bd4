"""What release 0.1.0 offered is still there, and what it pickled still loads."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch

import horosign as hs
from support.jobs import run_script, with_torch

SAVED = Path(__file__).parents[1] / "saved/0.1.0"


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((SAVED / "objects.pickle").read_bytes())


def accepts(new, old):
    """Whether every call that fitted the arguments `old` still means the same."""
    optional = [a for a in new[len(old) :] if "_empty" not in a[2] or a[1].startswith("VAR_")]
    # An argument that had to be passed may have gained a default.
    kept = [[*a[:2], b[2]] if "_empty" in b[2] else a for a, b in zip(new, old, strict=False)]
    return kept + new[len(old) :] == old + optional


def test_every_name_and_signature_is_still_there():
    script = """
        import json, horosign, saved.release
        horosign.init()
        print(json.dumps(saved.release.interface()))
    """
    job = run_script(script, None, python=with_torch(), cwd=SAVED.parent.parent)
    assert job.returncode == 0, job.stderr
    now, released = json.loads(job.stdout), json.loads((SAVED / "interface.json").read_text())
    assert released.keys() - now.keys() == set()
    assert [name for name, old in released.items() if old and not accepts(now[name], old)] == []


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_whole_model_loads_in_a_process_that_has_not_imported_horosign(weights_only):
    script = f"""
        import torch
        if {weights_only}:
            import horosign
            torch.serialization.add_safe_globals([torch.nn.Sequential, horosign.SyncBatchNorm])
        model = torch.load({str(SAVED / "model.pt")!r}, weights_only={weights_only})
        print(type(model[0]).__module__, model[0].running_mean.tolist())
    """
    job = run_script(script, None, python=with_torch())
    assert job.stdout == "horosign [1.0, 3.0]\n", job.stderr


@pytest.mark.parametrize("name", ["SignSGD", "Signum", "Lion", "SignAdamW"])
def test_a_pickled_optimizer_steps_on(objects, name):
    optimizer = objects[name]
    (weight,) = optimizer.param_groups[0]["params"]
    assert type(optimizer) is getattr(hs.optim, name)
    state, before = optimizer.state[weight], optimizer.state[weight]["master"].clone()
    assert state.keys() == {"step", "master", *optimizer.state_names}
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert state["step"] == 2 and (state["master"] != before).all()


def test_the_other_public_classes_and_functions_unpickle(objects):
    assert objects["schedules"] == [hs.Delayed(3, local_update=False), hs.Async(2, quorum=1)]
    assert [(r.number, r.ballots, r.rates) for r in objects["rounds"]] == [
        (0, {0: 0}, [(2**-7, 0)])
    ]
    assert objects["compression"] == [hs.Compression, hs.Compression.fp16, hs.Compression.none]
    errors = [hs.HorosignError, hs.MismatchError, hs.RankLostError, hs.NonFiniteError]
    assert list(map(type, objects["errors"])) == [*errors, hs.elastic.HostsUpdatedInterrupt]
    assert objects["stats"] == hs.CommStats(bytes_sent=7)
    assert [process_set.ranks for process_set in objects["sets"]] == [[0, 2], [0]]
    assert objects["sampler"].state_dict()["processed_num"] == 2
    assert sorted(objects["sampler"]) == list(range(5))
    assert objects["state"].epoch == 4 and objects["state"].model is objects["model"]
    # The release had one function under both names, so its pickles say "mpi_built" for either.
    functions = {name: getattr(hs, name) for name in objects["functions"]}
    assert objects["functions"] == functions | {"mpi_enabled": hs.mpi_built}
    assert objects["base"] is hs.optim.SignOptimizer


def test_a_public_class_gives_its_public_module():
    for module in (hs, hs.optim, hs.elastic, hs.torch.compression):
        for kind in (getattr(module, name) for name in module.__all__):
            if isinstance(kind, type):
                assert "._" not in kind.__module__ and pickle.loads(pickle.dumps(kind)) is kind
    file = io.BytesIO()
    torch.save(hs.SyncBatchNorm(2), file)
    assert b"horosign\nSyncBatchNorm" in file.getvalue()
