"""What could go wrong only on a GPU. Without one, tests/support/gpu_habits.py stands in for it."""

import inspect
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import horosign as hs
from horosign._collectives import requests
from horosign._job.session import Copying
from support.gpu_habits import DividingAsCuda, HostReads, other_than_the_cpu
from support.samples import FLOATS, assert_same, of_rank
from support.training import build, push, weights

pytestmark = pytest.mark.ranks(2)

OPTIMIZERS = [
    pytest.param(kind, {option: True} if option else {}, id=f"{name}-{option or 'plain'}")
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
    for option in ("", "foreach", "fused", "capturable")
    if not option or option in inspect.signature(kind).parameters
]


def stepped(kind, options, device, steps):
    weight = torch.nn.Parameter(torch.ones(4, 4, device=device))
    if kind is torch.optim.SGD:
        options = {**options, "momentum": 0.9}
    optimizer = kind([weight], **options)
    if options.get("capturable") and kind is torch.optim.Adam and steps:
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=device)

    def closure():
        weight.grad = torch.full_like(weight, 0.5)
        return 1.0

    if kind is torch.optim.SparseAdam:  # It cannot step on the stand-in.
        moments = {key: torch.ones_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": 1, **moments} if steps else {}
        return optimizer
    for _ in range(steps):
        optimizer.step(closure)
    return optimizer


def on_the_cpu(tree):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def whereabouts(optimizer):
    leaves, _ = pytree.tree_flatten_with_path(optimizer.state_dict())
    return {str(path): (x.device.type, x.dtype) for path, x in leaves if torch.is_tensor(x)}


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("through", ["a broadcast", "a checkpoint"])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_state_ends_where_the_optimizer_itself_puts_it(kind, options, through, device, tmp_path):
    with other_than_the_cpu(device) as device:
        trained, fresh = (stepped(kind, options, device, steps) for steps in (2, 0))
        expected = whereabouts(trained)
        if through == "a broadcast":
            fresh = fresh if hs.rank() else trained
            hs.broadcast_optimizer_state(fresh, 0)
        else:
            if device == "meta":  # A file can hold no such tensor.
                trained.register_state_dict_post_hook(lambda _, saved: on_the_cpu(saved))
            hs.save_checkpoint(tmp_path / "c.pt", optimizer=trained)
            hs.load_checkpoint(tmp_path / "c.pt", optimizer=fresh)
    assert expected and whereabouts(fresh) == expected


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sparse_average_is_a_true_division(dtype, device):
    values = of_rank(0, (500,), dtype)
    own = (values if hs.rank() == 0 else values * 0).to(device).to_sparse()
    with DividingAsCuda():
        mean = hs.sparse_allreduce_async(own, "mean", hs.Average)()
    assert_same(mean.to_dense(), values / 3, device)


def test_batch_statistics_are_true_divisions(device):
    layer = hs.SyncBatchNorm(200, momentum=1.0).to(device, torch.float64)
    batch = torch.zeros(2 + hs.rank(), 200, dtype=torch.float64)
    batch[:] = torch.arange(200) * hs.rank()
    with DividingAsCuda():
        layer(batch.to(device))
    assert_same(layer.running_mean, torch.arange(200.0, dtype=torch.float64) * 3 / 5, device)


def test_a_poll_leaves_a_copy_on_the_device_to_itself_and_keeps_its_source(device):
    event, sources = mock.Mock(**{"query.return_value": False}), []

    def once_copied(result, *_):
        return Copying(result, [event])

    with mock.patch.object(requests, "once_copied", once_copied):
        source = torch.ones(1, device=device)
        sources.append(weakref.ref(source.untyped_storage()))
        handle = hs.allgather_async(source)
        del source
        hs.allreduce(torch.ones(1, device=device))  # This one ends after it.
        assert not hs.poll(handle) and sources[0]() is not None
        event.synchronize.assert_not_called()
        assert hs.synchronize(handle).tolist() == [1, 1]
        event.synchronize.assert_called_once()
        event.query.return_value = True
        hs.barrier()
    assert sources[0]() is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SignAdamW", {}),
        ("SGD", {"op": hs.MajorityVote}),
        ("SignAdamW", {"op": hs.Average}),
        ("SGD", {}),
        ("SignAdamW", {"schedule": hs.Delayed()}),
        ("SGD", {"schedule": hs.Delayed()}),
        ("Signum", {"schedule": hs.Async()}),
        ("SGD", {"schedule": hs.Local(3, 0.8, 0.6)}),
        ("SignMuon", {}),
    ],
    ids=str,
)
def test_a_steady_step_reads_from_the_device_at_most_once_and_in_step(name, options, device):
    model = weights(device)
    optimizer = hs.DistributedOptimizer(build(name, model.parameters()), groups=3, **options)
    for step in range(8):
        optimizer.zero_grad()
        with HostReads() as in_backward:
            push(step)(model)
        with HostReads() as in_step:
            optimizer.step()
    optimizer.flush()
    assert in_backward.calls == [] and len(in_step.calls) <= 1, in_step.calls
