"""Each mistake raises its own type with its cause, and the next call works."""

import warnings

import pytest
import torch

import horosign.torch as hvd
from support.samples import assert_job_is_usable

pytestmark = pytest.mark.ranks(2, 3)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def splits(*first):
    return [*first, *[0] * (hvd.size() - 1)]


def sparse_sum(x, op=hvd.Sum):
    return hvd.sparse_allreduce_async(x.to_sparse(), "x", op)()


# Each is given a tensor of 7 rows.
AT_THE_CALL = [
    (lambda x: hvd.allreduce(x, average=True, op=hvd.Sum), "both average and op"),
    (lambda x: hvd.allreduce(x, op=9), "op is 9"),
    (lambda x: hvd.allreduce(x.bool()), "does not support torch.bool"),
    (lambda x: hvd.reducescatter(x.bool()), "does not support torch.bool"),
    (lambda x: hvd.allgather(x.cfloat()), "does not support torch.complex64"),
    (lambda x: hvd.allreduce(x.tolist(), name="loss"), "'loss' was given a list"),
    (lambda x: hvd.allreduce(x.to_sparse()), "needs a dense tensor"),
    (lambda x: hvd.allreduce(x.to("meta")), "device 'meta'"),
    (lambda x: hvd.allreduce(freed(x)), "storage has been freed"),
    (lambda x: hvd.allreduce(x, prescale_factor=float("nan")), "must be finite"),
    (lambda x: hvd.allreduce(x, name=3), "name must be a string"),
    (lambda x: hvd.allreduce(x, name="x" * 4097), "up to 4096 characters"),
    (lambda x: hvd.allreduce(x, name="\ud800"), "surrogates"),
    (lambda x: hvd.allgather_object(x, name="x" * 4097), "up to 4096 characters"),
    (lambda x: hvd.grouped_allreduce([]), "has no tensors"),
    (lambda x: hvd.allgather(x[0]), "0-d"),
    (lambda x: hvd.alltoall(x[0]), "0-d"),
    (lambda x: hvd.reducescatter(x[0]), "0-d"),
    (lambda x: hvd.alltoall(x), "cannot split 7 rows"),
    (lambda x: hvd.alltoall(x, splits(1.0)), "has splits"),
    (lambda x: hvd.alltoall(x, torch.tensor(splits(1.0))), "has splits"),
    (lambda x: hvd.alltoall(x, splits(1, True)), "has splits"),
    (lambda x: hvd.alltoall(x, splits(-1)), "has splits"),
    (lambda x: hvd.alltoall(x, splits(1, 1)), "has splits"),
    (lambda x: hvd.alltoall(x, splits(8)), "has splits"),
    (lambda x: hvd.broadcast(x, hvd.size()), "root_rank"),
    (lambda x: hvd.broadcast_object(x, -1), "root_rank"),
    (lambda x: hvd.broadcast_parameters([x], hvd.size()), "root_rank"),
    (lambda x: hvd.broadcast_parameters(x, 0), "params is a Tensor"),
    (lambda x: hvd.broadcast_parameters(torch.nn.ReLU(), 0), "params is a ReLU"),
    (lambda x: hvd.broadcast_parameters({"epoch": 3}, 0), "int at 'epoch'"),
    (lambda x: hvd.allreduce(x, process_set=hvd.ProcessSet([0])), "not registered"),
    (lambda x: hvd.sparse_allreduce_async(x, "x", hvd.Sum), "needs a COO tensor"),
    (lambda x: sparse_sum(x, hvd.Max), "op=Max"),
    (lambda x: sparse_sum(x.bool()), "does not support torch.bool"),
    (lambda x: hvd.majority_vote(x.int()), "cannot vote on torch.int32"),
    (lambda x: hvd.majority_vote(x, exchange="ring"), "exchange is 'ring'"),
    (lambda x: hvd.majority_vote(x, step=-1), "step=-1"),
    (lambda x: hvd.allreduce(x, op=hvd.MajorityVote, prescale_factor=2), "takes no prescale"),
    (lambda x: hvd.start_timeline("a\0b"), "null character"),
]


def test_a_mistake_that_one_rank_can_see_raises_there_at_the_call(device):
    for call, cause in AT_THE_CALL if hvd.rank() == 1 else []:
        with pytest.raises(ValueError, match=cause):
            call(torch.ones(7, device=device))
    assert_job_is_usable(device)
    assert hvd.allgather_object(1) == [1] * hvd.size()


def test_some_mistakes_are_both_a_value_error_and_a_runtime_error(device):
    x = torch.ones(6, device=device)
    for call, cause in [
        (lambda: hvd.grouped_allreduce([x, x.to("meta")]), "different devices"),
        (lambda: hvd.reducescatter(x, op=hvd.Min), "op=Min"),
        (lambda: hvd.reducescatter_async(x, op=hvd.Max), "op=Max"),
        (lambda: hvd.grouped_reducescatter([x], op=hvd.Product), "op=Product"),
    ]:
        with pytest.raises(ValueError, match=cause) as raised:
            call()
        assert isinstance(raised.value, RuntimeError)
    assert_job_is_usable(device)


def test_adasum_is_refused_everywhere(device):
    x = torch.ones(6, device=device)
    for call in (hvd.allreduce, hvd.allreduce_async_, hvd.grouped_allreduce, hvd.reducescatter):
        with pytest.raises(NotImplementedError, match="Adasum"):
            call(x, op=hvd.Adasum)
    with pytest.raises(NotImplementedError, match="Adasum"):
        sparse_sum(x, hvd.Adasum)
    assert_job_is_usable(device)


# Each is given a 6 by 2 tensor, and `odd`, which is 1 on rank 1 and 0 on the others.
DISAGREEMENTS = [
    (
        lambda x, odd: hvd.allreduce(x.half() if odd else x, name="fc.weight"),
        "rank 1 submitted allreduce 'fc.weight' as float16, rank 0 as float32; use one dtype",
    ),
    (lambda x, odd: hvd.allreduce_(x[odd:]), r"shape \[5, 2\], rank 0 with shape \[6, 2\]"),
    (lambda x, odd: hvd.allreduce(x.t() if odd else x), "one shape"),
    (lambda x, odd: hvd.allreduce(x, op=odd), "op Sum, rank 0 with op Average"),
    (lambda x, odd: hvd.allreduce(x, op=odd * hvd.MajorityVote), "one op"),
    (lambda x, odd: hvd.allreduce(x, prescale_factor=1 + odd), "prescale_factor 2"),
    (lambda x, odd: hvd.allreduce(x, postscale_factor=1 + odd), "postscale_factor 2"),
    (lambda x, odd: hvd.grouped_allreduce([x] * (1 + odd)), "number of tensors"),
    (lambda x, odd: hvd.grouped_allreduce([x, x[odd:]]), "tensor 1 of"),
    (lambda x, odd: hvd.allgather(x[:, odd:]), "past dimension 0"),
    (lambda x, odd: hvd.allgather(x[:, 0] if odd else x), "past dimension 0"),
    (lambda x, odd: hvd.allgather(x.int() if odd else x), "one dtype"),
    (lambda x, odd: hvd.alltoall(x[:, odd:]), "past dimension 0"),
    (lambda x, odd: hvd.broadcast(x, odd), "one root_rank"),
    (lambda x, odd: hvd.broadcast_(x[odd:], 0), "one shape"),
    (lambda x, odd: hvd.broadcast_object(x, odd), "one root_rank"),
    (lambda x, odd: hvd.reducescatter(x[odd:]), "one shape"),
    (lambda x, odd: hvd.reducescatter(x, op=odd), "one op"),
    (lambda x, odd: sparse_sum(x[odd:]), "one shape"),
    (lambda x, odd: sparse_sum(x, odd), "one op"),
    (lambda x, odd: hvd.majority_vote_(x[odd:]), "one shape"),
    (lambda x, odd: hvd.majority_vote(x.double() if odd else x), "one dtype"),
    (lambda x, odd: hvd.majority_vote(x, abstain=odd), "abstain True"),
    (lambda x, odd: hvd.majority_vote(x, abstain=False, step=odd), "step 1"),
    (lambda x, odd: hvd.majority_vote(x, exchange="sharded" if odd else "auto"), "'sharded'"),
]


def test_a_disagreement_raises_on_every_member_and_changes_nothing(device):
    x = torch.full((6, 2), hvd.rank() + 2.0, device=device)
    for call, cause in DISAGREEMENTS:
        with pytest.raises(hvd.MismatchError, match=cause):
            call(x, int(hvd.rank() == 1))
        assert (x == hvd.rank() + 2).all()
        assert_job_is_usable(device)


def test_a_disagreement_shows_at_the_wait_and_spares_its_neighbours(device):
    x = torch.ones(4, device=device)
    handles = [hvd.allreduce_async(tensor) for tensor in (x, x[hvd.rank() :], x)]
    assert torch.equal(hvd.synchronize(handles[2]), x)
    with pytest.raises(hvd.MismatchError):
        hvd.synchronize(handles[1])
    assert hvd.synchronize(handles[1]) is None
    assert torch.equal(hvd.synchronize(handles[0]), x)


def test_cpu_against_cuda_is_a_disagreement(device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    with pytest.raises(hvd.MismatchError, match="kind of device"):
        hvd.allreduce(torch.ones(2, device=device if hvd.rank() else "cpu"))
    assert_job_is_usable(device)


@pytest.mark.ranks(2)
def test_a_warning_points_at_the_users_call(device):
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = hvd.DistributedOptimizer(hvd.optim.Signum([weight], lr=0.5), num_groups=2)
        weight.grad = weight.detach() / 0
        optimizer.step()
        hvd.allreduce(weight.detach(), average=True)
    assert [w.filename for w in caught] == [__file__] * (4 if hvd.rank() == 0 else 2)
