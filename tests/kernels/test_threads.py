"""The CPU's kernels share a large tensor among torch's threads, with the bits of one thread."""

import pytest
import torch

import horosign as hs
from horosign import signs
from support import jobs
from support.training import (
    DTYPES,
    SIGN_OPTIMIZERS,
    assert_same,
    awkward,
    build,
    push,
    snapshot,
    weights,
)

SHAPES = [(3, 33_001), (65_536,), (70,)]


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", SIGN_OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_have_the_same_bits_on_any_number(name, dtype):
    ends = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        model = weights("cpu", SHAPES, dtype)
        optimizer = build(name, model.parameters())
        for step in range(2):
            optimizer.zero_grad()
            push(step, make=awkward, rank=0)(model)
            optimizer.step()
        ends.append(snapshot(model, optimizer))
        assert_same(ends[-1], ends[0])


@pytest.mark.parametrize("place", [0, 70_000, 199_999])
def test_a_nan_is_found_in_any_piece(place):
    torch.set_num_threads(3)
    values = torch.randn(200_000).abs_().add_(1).copysign_(torch.randn(200_000))
    assert torch.equal(signs.unpack(signs.pack(values), len(values)), values.sign())
    values[place] = torch.nan
    with pytest.raises(hs.NonFiniteError):
        signs.pack(values)


def test_the_work_goes_to_torchs_own_threads():
    script = """
import os, torch
from horosign import signs
torch.set_num_threads(1)
values, tasks = torch.ones(1 << 20), lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
before = tasks()
signs.pack(values)
started = tasks()
values.mul_(2)
print(started - before, tasks() - started)
"""
    assert jobs.run([*jobs.with_torch(), "-c", script]).stdout.split() == ["2", "0"]
