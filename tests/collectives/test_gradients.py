"""The gradients of the blocking collectives, with the scales that Horovod gives them."""

import pytest
import torch
from torch.testing import assert_close

import horosign.torch as hvd
from support.samples import assert_job_is_usable, of_all, of_rank, own

pytestmark = pytest.mark.ranks(2, 3)


def leaf(shape, device):
    return of_rank(hvd.rank(), shape, seed=9).to(device).requires_grad_()


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_allreduce_reduces_the_gradient_with_the_same_op_and_factors(op, device):
    x, gradients = leaf((2, 3), device), of_all((2, 3))
    hvd.allreduce(x, op=op, prescale_factor=2, postscale_factor=3).backward(own(gradients, device))
    assert_close(x.grad.cpu(), 6 * sum(gradients) / (hvd.size() if op == hvd.Average else 1))


def test_allgather_gives_own_rows_of_the_average(device):
    rows = [2, 0, 3][: hvd.size()]
    x, gradients = leaf((rows[hvd.rank()], 2), device), of_all((sum(rows), 2))
    hvd.allgather(x).backward(own(gradients, device))
    assert_close(x.grad.cpu(), (sum(gradients) / hvd.size()).split(rows)[hvd.rank()])


def test_broadcast_gives_the_root_the_average_and_the_others_zeros(device):
    x, gradients = leaf(4, device), of_all(4)
    hvd.broadcast(x, 1).backward(own(gradients, device))
    assert_close(x.grad.cpu(), sum(gradients) / hvd.size() * (hvd.rank() == 1))


def test_alltoall_sends_the_gradient_back_and_gives_unsent_rows_zeros(device):
    splits = [(hvd.rank() + target) % 3 for target in range(hvd.size())]
    x = leaf((sum(splits) + 2, 2), device)
    output, _ = hvd.alltoall(x, splits)
    output.backward(output.detach() * (hvd.rank() + 1))
    factors = torch.arange(1, hvd.size() + 1).repeat_interleave(torch.tensor(splits)).tolist()
    assert_close(x.grad, x.detach() * torch.tensor([*factors, 0, 0], device=device)[:, None])


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_reducescatter_gathers_the_gradient(op, device):
    x, whole = leaf((5, 2), device), of_rank(0, (5, 2)).to(device)
    output = hvd.reducescatter(x, op=op, prescale_factor=2, postscale_factor=3)
    output.backward(whole.tensor_split(hvd.size())[hvd.rank()])
    assert_close(x.grad, whole * 6 * (hvd.size() if op == hvd.Sum else 1))


@pytest.mark.parametrize("name", ["allreduce", "allgather", "reducescatter"])
def test_the_outputs_of_a_group_backpropagate_in_turn(name, device):
    counts = torch.ones(3, dtype=torch.int64, device=device)
    first, last = leaf((3, 2), device), leaf(4, device)
    outputs = getattr(hvd, f"grouped_{name}")([first, counts, last])
    outputs[0].sum().backward()
    assert_close((first.grad, last.grad), (torch.ones_like(first), torch.zeros_like(last)))
    (2 * outputs[2]).sum().backward()
    assert_close((first.grad, last.grad), (torch.ones_like(first), torch.full_like(last, 2)))


def test_gradients_flow_through_compression_and_can_be_differentiated(device):
    x = leaf(3, device)
    hvd.allreduce(x, op=hvd.Sum, compression=hvd.Compression.fp16).sum().backward()
    assert_close(x.grad, torch.full_like(x, hvd.size()))
    (slope,) = torch.autograd.grad(hvd.allreduce(x, op=hvd.Sum).square().sum(), x, None, True, True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert_close(curvature, torch.full_like(x, 2 * hvd.size() ** 2))


@pytest.mark.parametrize("op", [hvd.Min, hvd.Max, hvd.Product])
def test_other_ops_refuse_backward(op, device):
    output = hvd.allreduce(leaf(3, device), op=op)
    with pytest.raises(RuntimeError, match="has no gradient"):
        output.sum().backward()
    assert_job_is_usable(device)


def test_async_forms_and_no_grad_record_nothing(device):
    x = leaf(3, device)
    assert not hvd.synchronize(hvd.broadcast_async(x, 0)).requires_grad
    assert not hvd.synchronize(hvd.allreduce_async(x)).requires_grad
    with torch.no_grad():
        assert not hvd.allgather(x).requires_grad
