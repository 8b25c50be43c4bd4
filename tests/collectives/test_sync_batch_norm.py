"""SyncBatchNorm against torch's batch norm on all ranks' batches joined."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import horosign.torch as hvd
from support.samples import assert_job_is_usable, of_rank, own

pytestmark = pytest.mark.ranks(2, 3)

CHANNELS = 3
STOCK = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def batches(rows, tail, dtype, seed):
    return [of_rank(r, (rows[r], CHANNELS, *tail), dtype, seed) + r for r in range(hvd.size())]


def layers(tail, dtype, device, **options):
    ours = hvd.SyncBatchNorm(CHANNELS, **options)
    for seed, parameter in enumerate(ours.parameters()):
        parameter.data = of_rank(0, CHANNELS, seed=seed)
    stock = STOCK[len(tail)](CHANNELS, **options)
    stock.load_state_dict(ours.state_dict())
    return ours.to(device, dtype), stock.double()


@pytest.mark.parametrize(
    ("rows", "tail", "options"),
    [
        ((4, 4, 4), (), {}),
        ((1, 5, 2), (), {"momentum": None}),
        ((0, 2, 3), (4,), {"momentum": 0.3, "eps": 0.1}),
        ((2, 1, 3), (3, 2), {"affine": False}),
        ((2, 0, 1), (2, 2, 2), {"track_running_stats": False}),
    ],
)
def test_it_equals_batch_norm_on_the_joined_batch(rows, tail, options, device):
    ours, stock = layers(tail, torch.float64, device, **options)
    rows = rows[: hvd.size()]
    for step in range(3):
        for layer in (ours, stock):
            layer.train(step < 2).zero_grad()
        inputs, slopes = (batches(rows, tail, torch.float64, 2 * step + i) for i in range(2))
        x, joined = own(inputs, device).requires_grad_(), torch.cat(inputs).requires_grad_()
        output, expected = ours(x), stock(joined)
        assert_close(output.cpu(), expected.split(rows)[hvd.rank()])
        assert_close(ours.state_dict(), stock.state_dict(), check_device=False)
        output.backward(own(slopes, device))
        (of_joined,) = torch.autograd.grad(expected, joined, torch.cat(slopes), retain_graph=True)
        assert_close(x.grad.cpu(), of_joined.split(rows)[hvd.rank()])
        expected.split(rows)[hvd.rank()].backward(slopes[hvd.rank()])
        for local, reference in zip(ours.parameters(), stock.parameters(), strict=True):
            assert_close(local.grad.cpu(), reference.grad)


@pytest.mark.parametrize("layer_dtype", [torch.float32, None], ids=["fp32 layer", "16-bit layer"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_batches_keep_their_dtype_and_layout(dtype, layer_dtype, device):
    ours, stock = layers((4, 4), layer_dtype or dtype, device)
    stock.load_state_dict(ours.state_dict())
    inputs, slopes = (batches((2, 2, 2), (4, 4), dtype, seed) for seed in range(2))
    x = own(inputs, device).contiguous(memory_format=torch.channels_last).requires_grad_()
    joined = torch.cat(inputs).double().requires_grad_()
    output, expected = ours(x), stock(joined)
    output.backward(own(slopes, device))
    expected.backward(torch.cat(slopes).double())
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_close(output.cpu(), expected.split(2)[hvd.rank()].to(dtype))
    assert_close(x.grad.cpu(), joined.grad.split(2)[hvd.rank()].to(dtype))
    assert ours.weight.grad.dtype == ours.weight.dtype


def test_a_large_mean_does_not_swamp_the_variance(device):
    ours, _ = layers((), torch.float64, device, momentum=1.0)
    inputs = [x + 1e9 for x in batches((8, 8, 8), (), torch.float64, 0)]
    ours(own(inputs, device))
    assert_close(ours.running_var.cpu(), (torch.cat(inputs) - 1e9).var(0), rtol=1e-6, atol=0)


def test_one_rank_may_evaluate_alone(device):
    layer = hvd.SyncBatchNorm(CHANNELS, eps=1e-12).to(device).eval()
    assert isinstance(layer, nn.modules.batchnorm._BatchNorm)
    if hvd.rank() == 1:
        x = of_rank(0, (2, CHANNELS)).to(device)
        assert_close(layer(x), x)


def test_bad_batches_are_refused_and_leave_the_statistics(device):
    layer = hvd.SyncBatchNorm(CHANNELS).to(device)
    for shape, cause in [
        ((CHANNELS,), "at least 2 dimensions"),
        ((2, CHANNELS + 1), f"the second of size {CHANNELS}"),
        ((int(hvd.rank() == 0), CHANNELS), "it needs at least 2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            layer(torch.ones(shape, device=device))
    assert layer.num_batches_tracked == 0
    assert_job_is_usable(device)
