"""How operations find each other: names, handles, barriers, join and process sets."""

import gc

import pytest
import torch
from mpi4py import MPI

import horosign.torch as hvd
from support.samples import assert_job_is_usable, assert_same, of_all, own, reduced, terms, voted

pytestmark = pytest.mark.ranks(2, 3)

# Orders the ranks without touching horosign's handles, names or counts.
outside_barrier = MPI.COMM_WORLD.Barrier


@pytest.fixture
def one(device):
    return torch.ones(2, device=device)


def test_a_handle_is_pending_then_done_then_spent(one):
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(one, op=hvd.Sum)
        assert type(handle) is int and hvd.poll(handle) is False
    outside_barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(one, op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    assert hvd.poll(handle) is True
    assert torch.equal(hvd.synchronize(handle), one * hvd.size())
    assert hvd.synchronize(handle) is None
    with pytest.raises(ValueError, match="already been passed to synchronize"):
        hvd.poll(handle)


def test_an_abandoned_operation_completes_without_its_caller(one):
    if hvd.rank() == 0:
        hvd.allreduce_async(one.repeat(100_000), name="abandoned", op=hvd.Sum)
        gc.collect()
        outside_barrier()
    else:
        outside_barrier()
        total = hvd.allreduce(one.repeat(100_000), name="abandoned", op=hvd.Sum)
        assert (total == hvd.size()).all()
    outside_barrier()


def test_a_name_is_taken_until_a_poll_or_wait_sees_it_finished(one):
    tensor = one.clone()
    handle = hvd.allreduce_async_(tensor, name="taken", op=hvd.Sum)
    while tensor[-1] == 1:  # The engine gets done, unobserved.
        pass
    outside_barrier()
    with pytest.raises(ValueError, match=f"rank {hvd.rank()} already has allreduce 'taken'"):
        hvd.allreduce_async(one, name="taken")
    while not hvd.poll(handle):
        pass
    assert torch.equal(hvd.allreduce(one, name="taken"), one)
    assert hvd.synchronize(handle) is tensor


def test_names_are_scoped_by_kind_and_process_set(one):
    alone = hvd.add_process_set([0])
    rows = one.repeat(hvd.size())
    handles = [
        hvd.allreduce_async(rows, name="x"),
        hvd.allgather_async(rows, name="x"),
        hvd.broadcast_async(rows, 0, name="x"),
        hvd.alltoall_async(rows, name="x"),
        hvd.reducescatter_async(rows, name="x"),
    ]
    if alone.included():
        handles.append(hvd.allreduce_async(rows, name="x", process_set=alone))
    sparse = hvd.sparse_allreduce_async(rows.to_sparse(), "x", hvd.Average)
    assert hvd.broadcast_object(hvd.rank(), name="x") == 0
    assert torch.equal(sparse().to_dense(), rows)
    assert all(hvd.synchronize(handle) is not None for handle in handles)
    hvd.remove_process_set(alone)


def test_unnamed_operations_count_per_kind_and_a_rejected_call_does_not(one):
    if hvd.rank() == 1:
        with pytest.raises(ValueError):
            hvd.allreduce(one.bool())
        gathered = hvd.allgather_async(one)
    first, second = (hvd.allreduce_async(one * factor) for factor in (1, 2))
    if hvd.rank() != 1:
        gathered = hvd.allgather_async(one)
    assert [hvd.synchronize(handle)[0] for handle in (second, first, gathered)] == [2, 1, 1]


def test_a_barrier_waits_for_every_member_but_not_for_their_operations(one, tmp_path):
    folder = MPI.COMM_WORLD.bcast(tmp_path)
    if hvd.rank() == 0:
        early = hvd.allreduce_async(one, name="early")
    (folder / str(hvd.rank())).touch()
    hvd.barrier()
    assert len(list(folder.iterdir())) == hvd.size()
    if hvd.rank() != 0:
        early = hvd.allreduce_async(one, name="early")
    assert torch.equal(hvd.synchronize(early), one)


@pytest.mark.parametrize("busiest", [0, 1])
def test_joined_ranks_add_zeros_and_all_learn_who_came_last(busiest, device):
    steps = [1 + (rank - busiest - 1) % hvd.size() for rank in range(hvd.size())]
    for step in range(steps[hvd.rank()]):
        for numel in (3, 50_000):
            inputs = terms(numel, device, seed=step)
            present = [x for x, last in zip(inputs, steps, strict=True) if step < last]
            padded = [x * (step < last) for x, last in zip(inputs, steps, strict=True)]
            for op in (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product):
                expected = reduced(padded if op == hvd.Average else present, op)
                assert_same(hvd.allreduce(own(inputs, device), op=op), expected, device)
        hvd.barrier()
    assert hvd.join() == busiest
    assert_job_is_usable(device)  # Unnamed, although the ranks' counts had drifted apart.


@pytest.mark.parametrize("joiner", [0, 1])
def test_what_needs_a_joined_rank_raises_on_the_others(joiner, one):
    rows = one.repeat(hvd.size())
    calls = [
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        hvd.majority_vote,
        lambda tensor: hvd.broadcast(tensor, 1 - joiner),
        lambda tensor: hvd.sparse_allreduce_async(tensor.to_sparse(), "x", hvd.Sum)(),
    ]
    # A third rank may be through with its own errors, and have joined too.
    cause = rf"needs rank [^{hvd.rank()}], which has called join\(\)"
    for call in calls if hvd.rank() != joiner else []:
        with pytest.raises(hvd.HorosignError, match=cause):
            call(rows)
    assert hvd.join(0) != joiner
    for call in calls:
        call(rows)


def test_process_sets_get_equal_ids_which_are_reused():
    everyone, last = hvd.global_process_set, hvd.size() - 1
    assert (everyone.process_set_id, everyone.ranks) == (0, list(range(hvd.size())))
    assert (everyone.size(), everyone.rank(), everyone.included()) == (hvd.size(), hvd.rank(), True)
    first = hvd.ProcessSet([0])
    assert (first.process_set_id, first.size(), first.rank(), first.mpi_comm) == (None,) * 4
    assert hvd.add_process_set(first) is first
    second = hvd.add_process_set([last])
    assert (first.process_set_id, second.process_set_id, second.size()) == (1, 2, 1)
    assert second.included() == (hvd.rank() == last)
    if second.included():
        assert second.rank() == 0
    else:
        with pytest.raises(ValueError, match="is not in"):
            second.rank()
    assert hvd.remove_process_set(first) is True and first.process_set_id is None
    assert hvd.remove_process_set(first) is False and hvd.remove_process_set(everyone) is False
    assert hvd.add_process_set(first).process_set_id == 1
    assert hvd.remove_process_set(first) and hvd.remove_process_set(second)
    assert hvd.ProcessSet([2, 0, 1]).ranks == [0, 1, 2]


def test_bad_process_sets_are_refused(device):
    known = hvd.add_process_set([1])
    for ranks in ([0, 0], [-1], [hvd.size()], [], [1], range(hvd.size()), [0.5], known):
        with pytest.raises(ValueError, match="process set"):
            hvd.add_process_set(ranks)
    with pytest.raises(ValueError, match=r"init\(process_sets"):
        hvd.add_process_set(hvd.ProcessSet(MPI.COMM_SELF))
    with pytest.raises(ValueError, match="not a ProcessSet"):
        hvd.remove_process_set([1])
    with pytest.raises(hvd.MismatchError, match="same sets in one order"):
        hvd.add_process_set([hvd.rank()])
    assert hvd.remove_process_set(known)
    assert_job_is_usable(device)


@pytest.mark.ranks(2, 3, 5)
def test_members_run_every_collective_while_the_rest_do_not_call(device):
    ranks = {2: [1], 3: [1, 2], 5: [1, 3, 4]}[hvd.size()]  # Without rank 0, which sequences.
    group = hvd.add_process_set(ranks)
    if group.included():
        within, place, n = {"process_set": group}, group.rank(), len(ranks)
        everyones = of_all((2 * n, 5000))
        x, inputs = own(everyones, device), [everyones[rank] for rank in ranks]
        mean = reduced(inputs, hvd.Average)
        summed = terms(x.shape, device)
        expected = reduced([summed[rank] for rank in ranks], hvd.Average)
        assert_same(hvd.allreduce(own(summed, device), **within), expected, device)
        assert_same(hvd.allgather(x, **within), torch.cat(inputs), device)
        assert_same(hvd.broadcast(x, ranks[-1], **within), inputs[-1], device)
        assert_same(hvd.reducescatter(x, **within), mean.chunk(n)[place], device)
        shuffled = torch.cat([tensor.chunk(n)[place] for tensor in inputs])
        assert_same(hvd.alltoall(x, **within), shuffled, device)
        sparse = hvd.sparse_allreduce_async(x[:, :2].to_sparse(), "x", hvd.Average, group)()
        assert torch.allclose(sparse.to_dense().cpu(), mean[:, :2], atol=1e-5)
        for exchange in ("allgather", "sharded"):
            verdict = hvd.majority_vote(x.relu(), exchange=exchange, abstain=False, **within)
            assert_same(verdict, voted([tensor.relu() for tensor in inputs], False), device)
        assert hvd.broadcast_object(hvd.rank(), ranks[-1], **within) == ranks[-1]
        assert hvd.allgather_object(hvd.rank(), **within) == ranks
        hvd.broadcast(x.requires_grad_(), ranks[-1], **within).sum().backward()
        assert (x.grad == (hvd.rank() == ranks[-1])).all()
        hvd.barrier(group)
        with pytest.raises(ValueError, match="root_rank=0"):
            hvd.broadcast(x, 0, **within)
    else:
        with pytest.raises(ValueError, match=f"rank {hvd.rank()} is not in"):
            hvd.barrier(group)
    outside_barrier()
    hvd.remove_process_set(group)


@pytest.mark.ranks(3)
def test_a_set_never_waits_on_another(one):
    left, right = hvd.add_process_set([0, 1]), hvd.add_process_set([1, 2])
    if hvd.rank() == 1:
        stuck = hvd.allreduce_async(one, process_set=left)
    if right.included():
        assert torch.equal(hvd.allreduce(one, op=hvd.Sum, process_set=right), 2 * one)
    outside_barrier()
    if hvd.rank() == 0:
        stuck = hvd.allreduce_async(one, process_set=left)
    if left.included():
        assert torch.equal(hvd.synchronize(stuck), one)
    assert hvd.remove_process_set(left) and hvd.remove_process_set(right)
