"""torch.distributed on horosign's back end."""

import functools
import operator
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import horosign as hs
from horosign import _torch
from horosign._backend import starting

pytestmark = [pytest.mark.ranks(1, 2, 3), pytest.mark.filterwarnings("ignore::FutureWarning")]
CARRIED = [torch.float32, torch.bool, torch.complex64, torch.uint16, torch.float8_e4m3fn]
FOLDS = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}


@pytest.fixture(autouse=True)
def _backend():
    starting.start()
    yield
    dist.destroy_process_group()


@pytest.fixture
def of(device):
    """The tensor of a rank, which is strided where it has two dimensions."""

    def make(rank, dtype=torch.float32, shape=(2, 3)):
        values = (torch.arange(torch.Size(shape).numel(), device=device) + rank) % 4
        return values.to(dtype).view(shape[::-1]).t()

    return make


def assert_equal(found, expected):
    if isinstance(found, torch.Tensor):
        found, expected = [found], [expected]
    for one, other in zip(found, expected, strict=True):
        assert (one.dtype, one.device, one.tolist()) == (other.dtype, other.device, other.tolist())


def ranks():
    return range(hs.size())


def test_it_has_the_ranks_of_the_job_and_leaves_nccl_to_horosign():
    assert (dist.get_backend(), dist.group.WORLD.name()) == ("horosign", "horosign")
    assert (dist.get_rank(), dist.get_world_size()) == (hs.rank(), hs.size())
    assert not _torch.has_nccl_group()


def test_all_reduce_takes_every_op(of):
    for dtype in (torch.bfloat16, torch.int32, torch.uint8, torch.bool):
        for name, fold in FOLDS.items():
            own, op = of(hs.rank(), dtype), getattr(ReduceOp, name)
            if dtype.is_floating_point and name.startswith("B"):
                with pytest.raises(
                    ValueError, match=f"rank {hs.rank()}: .* cannot take the {name}"
                ):
                    dist.all_reduce(own, op)
                continue
            dist.all_reduce(own, op)
            assert_equal(own, functools.reduce(fold, [of(rank, dtype) for rank in ranks()]))


def test_sums_and_means_of_any_dtype(of, device):
    for dtype in (torch.complex64, torch.uint16, torch.uint64, torch.float8_e4m3fn):
        dist.all_reduce(own := of(hs.rank(), dtype))
        assert_equal(own, sum(map(of, ranks())).to(dtype))
    for dtype in (torch.float64, torch.int8):
        own = torch.tensor(100 + hs.rank(), dtype=dtype, device=device)
        dist.all_reduce(own, ReduceOp.AVG)
        assert_equal(own, torch.tensor(100 + (hs.size() - 1) / 2, device=device).to(dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)], ids=["scalar", "empty", "strided"])
def test_what_only_moves_takes_any_dtype(of, shape):
    last = hs.size() - 1
    for dtype in CARRIED:
        each = functools.partial(of, dtype=dtype, shape=shape)
        everyones = [each(rank) for rank in ranks()]
        dist.all_gather(found := [each(9) for _ in ranks()], each(hs.rank()))
        assert_equal(found, everyones)
        dist.scatter(own := each(9), everyones if hs.rank() == last else None, src=last)
        assert_equal(own, each(hs.rank()))
        dist.all_to_all(found, [each(hs.rank() + 2 * rank) for rank in ranks()])
        assert_equal(found, [each(rank + 2 * hs.rank()) for rank in ranks()])
        dist.broadcast(own, last)
        assert_equal(own, each(last))
        dist.gather(each(hs.rank()), found if hs.rank() == last else None, dst=last)
        if hs.rank() == last:
            assert_equal(found, everyones)


def test_the_forms_with_one_tensor(of, device):
    stacked = torch.stack(list(map(of, ranks())))
    for shape in (stacked.shape, (2 * hs.size(), 3), (stacked.numel(),)):
        dist.all_gather_into_tensor(found := stacked.new_empty(shape), of(hs.rank()))
        assert_equal(found, stacked.reshape(shape))
    for op, factor in ((ReduceOp.SUM, hs.size()), (ReduceOp.AVG, 1), (ReduceOp.MAX, 1)):
        dist.reduce_scatter_tensor(own := of(9), stacked, op)
        torch.testing.assert_close(own, of(hs.rank()) * factor)
    rows, found = [rank + 1 for rank in ranks()], stacked.new_empty(hs.size() * (hs.rank() + 1))
    sent = torch.full((sum(rows),), float(hs.rank()), device=device)
    dist.all_to_all_single(found, sent, [hs.rank() + 1] * hs.size(), rows)
    assert found.tolist() == [rank for rank in ranks() for _ in range(hs.rank() + 1)]


def test_parts_may_differ_in_size(of):
    parts = [of(rank, shape=(rank,)) for rank in ranks()]
    dist.all_gather(found := list(map(torch.empty_like, parts)), parts[hs.rank()])
    assert_equal(found, parts)
    dist.reduce_scatter(found[hs.rank()], parts)
    assert_equal(found[hs.rank()], parts[hs.rank()] * hs.size())


def test_reduce_changes_the_root_alone(of):
    dist.reduce(own := of(hs.rank()), dst=0)
    assert_equal(own, of(hs.rank()) if hs.rank() else sum(map(of, ranks())))


def test_objects_of_any_kind_travel_among_ranks_that_trust_each_other():
    found = [None] * hs.size()
    dist.all_gather_object(found, {"rank": hs.rank(), "call": functools.partial(max, 1)})
    assert [own["call"](own["rank"]) for own in found] == [max(1, rank) for rank in ranks()]
    dist.broadcast_object_list(pair := [hs.rank(), torch.tensor(hs.rank())], src=hs.size() - 1)
    assert pair == [hs.size() - 1] * 2
    dist.gather_object("x" * hs.rank(), found if hs.rank() == 0 else None)
    dist.scatter_object_list(own := [None], found)
    assert own == ["x" * hs.rank()]


def test_asynchronous_calls_end_in_their_order(of):
    first, second, total = of(hs.rank()), of(hs.rank()), sum(map(of, ranks()))
    dist.all_reduce(first, async_op=True)
    dist.all_reduce(first, async_op=True)
    work = dist.all_reduce(second, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert_equal([first, second], [total * hs.size(), total])
    assert work.wait() and work.get_future().wait()[0] is second
    dist.broadcast(third := of(hs.rank()), 0, async_op=True)
    dist.barrier()
    assert_equal(third, of(0))


def test_neither_autograd_nor_inference_mode_minds_the_write(of):
    leaf = of(0).requires_grad_()
    dist.all_reduce(saved := leaf.exp())
    saved.sum().backward()
    dist.broadcast(leaf, 0)
    with torch.inference_mode():
        dist.all_reduce(own := of(hs.rank()), ReduceOp.MAX)
    dist.all_reduce(own)


@pytest.mark.ranks(2, 3)
def test_groups_are_horosigns_even_if_they_ask_for_gloo(of):
    members = [0, hs.size() - 1]
    groups = [dist.new_group(members), dist.new_group(members, backend="gloo")]
    if hs.rank() not in members:
        return
    assert [dist.get_backend(group) for group in groups] == ["horosign"] * 2
    tensors = [of(hs.rank()), of(hs.rank() + 1)]
    order = (0, 1) if hs.rank() else (1, 0)
    works = [dist.broadcast(tensors[n], members[1], groups[n], async_op=True) for n in order]
    assert all(work.wait() for work in works)
    assert_equal(tensors, [of(members[1]), of(members[1] + 1)])
    groups[1].monitored_barrier()
    dist.destroy_process_group(groups[1])


@pytest.mark.ranks(2, 3)
def test_two_ranks_send_to_each_other(of):
    after, before = (hs.rank() + 1) % hs.size(), (hs.rank() - 1) % hs.size()
    calls = [dist.P2POp(dist.isend, of(hs.rank()), after), dist.P2POp(dist.irecv, of(9), before)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert_equal(calls[1].tensor, of(before))


@pytest.mark.ranks(2, 3)
def test_mistakes_name_their_remedy_and_leave_the_group_usable(of):
    with pytest.raises(hs.MismatchError, match=r"torch.distributed.all_reduce.*use one dtype"):
        dist.all_reduce(of(0, torch.float64 if hs.rank() else torch.float32))
    with pytest.raises(ValueError, match="give each output the size"):
        dist.all_gather([of(0) for _ in ranks()], of(0, shape=(2, 3 + hs.rank())))
    with pytest.raises(ValueError, match="pass one for each rank"):
        dist.all_gather([of(0)], of(0))
    with pytest.raises(ValueError, match="use to_dense"):
        dist.all_reduce(of(0).to_sparse())
    with pytest.raises(ValueError, match="pass src"):
        dist.recv(of(0))
    if hs.rank() == 0:
        with pytest.raises(hs.HorosignError, match=r"barrier has not ended within .* 0.05 s"):
            dist.barrier(async_op=True).wait(timedelta(seconds=0.05))
    hs.barrier()
    if hs.rank():
        dist.barrier()
    dist.all_reduce(of(0))


@pytest.mark.ranks(2, 3)
def test_ddp_trains_on_it(of, device):
    torch.manual_seed(hs.rank())
    model = torch.nn.ModuleList([torch.nn.Linear(3, 1), torch.nn.BatchNorm1d(3)]).to(device)
    model.forward = model[0].forward
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(3):
        model.zero_grad()
        ddp(of(hs.rank())).sum().backward()
        mean = sum(map(of, ranks())).sum(0, keepdim=True) / hs.size()
        torch.testing.assert_close(model[0].weight.grad, mean)
    assert len(set(hs.allgather(model[0].bias.detach()).tolist())) == 1


@pytest.mark.ranks(2)
def test_a_dtensor_works_on_it(of, device):
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = dist.init_device_mesh(device, (2,))
    sharded = DTensor.from_local(of(hs.rank()), mesh, [Partial()]).redistribute(mesh, [Shard(0)])
    assert_equal(sharded.full_tensor(), of(0) + of(1))


@pytest.mark.ranks(2, 3)
def test_a_collective_passes_the_exchanges_of_local_steps(of, device):
    model = torch.nn.Linear(3, 300).to(device)
    hs.broadcast_parameters(model.state_dict(), 0)
    optimizer = hs.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.01), schedule=hs.Local(4)
    )
    for step in range(9):
        model(of(hs.rank())).sum().backward()
        own = of(hs.rank() + step)
        # On some ranks before the step's exchange, and on the others after it.
        work = dist.all_reduce(own, async_op=True) if hs.rank() else None
        optimizer.step()
        (work or dist.all_reduce(own, async_op=True)).wait()
        assert_equal(own, sum(of(rank + step) for rank in ranks()))
    work = dist.barrier(async_op=True) if hs.rank() else None
    optimizer.flush()
    (work or dist.barrier(async_op=True)).wait()
