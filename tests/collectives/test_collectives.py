"""The dense collectives in every form, dtype and op, against results computed locally."""

import itertools
import random

import pytest
import torch

import horosign.torch as hvd
from support.samples import (
    FLOATS,
    NUMBERS,
    assert_all_same,
    assert_same,
    of_all,
    of_rank,
    own,
    prescale,
    reduced,
    terms,
)

pytestmark = pytest.mark.ranks(2, 3)

OPS = [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product]
MOVABLE = [*NUMBERS, torch.bool]
LARGE = 40_001  # Past the size up to which everyone sends everything to everyone.


def waited(start):
    return lambda *args, **kwargs: hvd.synchronize(start(*args, **kwargs))


def uneven(dtype, tail=(3,), seed=0):
    """Rank 1 has no rows."""
    rows = [2, 0, 5, 1, 3]
    return [of_rank(rank, (rows[rank], *tail), dtype, seed) for rank in range(hvd.size())]


def own_rows(whole):
    return whole.tensor_split(hvd.size())[hvd.rank()]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_allreduce_matches_the_reference_for_every_op_and_factor(dtype, device):
    inputs = [of_all(shape, dtype) for shape in [(), (0,), (2, 0), (1,), (5, 7)]]
    for op, (factor, post) in itertools.product(OPS, [(1, 1), (0.3, 1), (1, 1.7), (2.5, 0.1)]):
        large = [terms(LARGE, device, dtype)], prescale(factor, LARGE, device)
        for group, pre in [(inputs, factor), large]:
            results = hvd.grouped_allreduce(
                [own(x, device) for x in group], op=op, prescale_factor=pre, postscale_factor=post
            )
            assert_all_same(results, [reduced(x, op, pre, post, device) for x in group], device)


@pytest.mark.ranks(1, 4, 5)
def test_every_collective_works_in_jobs_of_other_sizes(device):
    for shape in [(2,), (LARGE,)]:
        inputs = terms(shape, device)
        assert_same(hvd.allreduce(own(inputs, device)), reduced(inputs, hvd.Average), device)
        inputs = of_all(shape)
        mean = reduced(inputs, hvd.Average)
        assert_same(hvd.reducescatter(own(inputs, device)), own_rows(mean), device)
        root = hvd.size() // 2
        assert_same(hvd.broadcast(own(inputs, device), root), inputs[root], device)
    inputs = uneven(torch.int16)
    assert_same(hvd.allgather(own(inputs, device)), torch.cat(inputs), device)
    inputs = of_all((2 * hvd.size(), 3))
    assert_same(hvd.alltoall(own(inputs, device)), torch.cat([*map(own_rows, inputs)]), device)
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))


@pytest.mark.parametrize("numel", [6, LARGE])
def test_every_form_of_allreduce_takes_its_arguments_in_order(numel, device):
    inputs = [terms(numel, device, d) for d in (torch.float32, torch.int16, torch.float64)]
    expected = [reduced(x, hvd.Sum, 2, 0.25) for x in inputs]
    arguments = (hvd.Sum, 2, 0.25, hvd.global_process_set)
    for name in ("allreduce", "allreduce_", "allreduce_async", "allreduce_async_"):
        compression = [hvd.Compression.none] if name == "allreduce" else []
        for grouped in ("", "grouped_"):
            call = getattr(hvd, grouped + name)
            call = waited(call) if "async" in name else call
            group = [own(x, device) for x in inputs]
            if grouped:
                results = call(group, None, "x", *compression, *arguments)
            else:
                results = [call(tensor, None, "x", *compression, *arguments) for tensor in group]
            assert_all_same(results, expected, device)
            if name.endswith("_"):
                assert all(result is tensor for result, tensor in zip(results, group, strict=True))
            else:
                assert_all_same(group, [x[hvd.rank()] for x in inputs], device)


def test_the_default_is_average_and_the_old_flag_warns_at_the_caller(device):
    inputs = of_all(4)
    assert_same(hvd.allreduce(own(inputs, device)), reduced(inputs, hvd.Average), device)
    for average, op in [(True, hvd.Average), (False, hvd.Sum)]:
        with pytest.warns(DeprecationWarning, match="average") as warned:
            assert_same(hvd.allreduce(own(inputs, device), average), reduced(inputs, op), device)
        assert warned[0].filename == __file__


def test_integer_averages_truncate_toward_zero_and_int64_stays_exact(device):
    values = torch.tensor([-7, 7, 2**62 + 1], device=device) * (hvd.rank() == 0)
    quotient = 7 // hvd.size()
    assert hvd.allreduce(values).tolist()[:2] == [-quotient, quotient]
    assert hvd.allreduce(values, op=hvd.Sum).tolist() == [-7, 7, 2**62 + 1]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_passes_through_every_op(dtype, device):
    tensor = torch.ones(hvd.size() + 1, dtype=dtype, device=device)
    tensor[hvd.rank()] = torch.nan
    for op in OPS:
        assert hvd.allreduce(tensor, op=op).isnan().tolist() == [True] * hvd.size() + [False]


def test_in_place_forms_take_a_leaf_and_tell_autograd_of_the_write(device):
    inputs = of_all(5)
    for call, expected in [
        (hvd.allreduce_, reduced(inputs, hvd.Average)),
        (lambda tensor: hvd.broadcast_(tensor, 1), inputs[1]),
    ]:
        leaf = torch.nn.Parameter(own(inputs, device))
        loss = (leaf * leaf).sum()
        assert call(leaf) is leaf
        assert leaf.is_leaf and leaf.requires_grad
        assert_same(leaf, expected, device)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_tensors_work_in_place(device):
    inputs = of_all((4, 3))
    with torch.inference_mode():
        for tensor in (own(inputs, device), own(inputs, device).t().contiguous().t()):
            assert_same(hvd.allreduce_(tensor), reduced(inputs, hvd.Average), device)


@pytest.mark.parametrize("numel", [12, LARGE])
def test_memory_that_is_in_a_group_twice_is_reduced_once(numel, device):
    inputs = terms(numel, device)
    tensor = own(inputs, device)
    hvd.grouped_allreduce_([tensor[3:9], tensor, tensor, tensor[:5]], op=hvd.Sum)
    assert_same(tensor, reduced(inputs, hvd.Sum), device)


def test_strided_tensors_work_everywhere(device):
    wholes = of_all((4, 2 * hvd.size(), 3))
    inputs = [whole[::2].transpose(0, 1) for whole in wholes]
    whole = own(wholes, device)
    view, mean = whole[::2].transpose(0, 1), reduced(inputs, hvd.Average)
    assert_same(hvd.allreduce(view), mean, device)
    assert_same(hvd.allgather(view), torch.cat(inputs), device)
    assert_same(hvd.broadcast(view, 1), inputs[1], device)
    assert_same(hvd.reducescatter(view), own_rows(mean), device)
    assert_same(hvd.alltoall(view), torch.cat([own_rows(x) for x in inputs]), device)
    assert_same(hvd.allreduce(view[:1].expand(5, -1, -1)), mean[:1].expand(5, -1, -1), device)
    assert_same(hvd.allreduce_(view), mean, device)
    assert_same(whole[1::2], wholes[hvd.rank()][1::2], device)


@pytest.mark.parametrize("dtype", MOVABLE, ids=str)
def test_allgather_joins_uneven_rows_in_rank_order(dtype, device):
    cases = [uneven(dtype), uneven(dtype, ()), uneven(dtype, (0,)), uneven(dtype, (2, LARGE))]
    cases += [of_all((0, 2), dtype), of_all((2, 2), dtype), uneven(torch.float64)]
    group, expected = [own(x, device) for x in cases], [torch.cat(x) for x in cases]
    for call in (hvd.allgather, waited(hvd.allgather_async)):
        assert_all_same([call(tensor, "x") for tensor in group], expected, device)
    for call in (hvd.grouped_allgather, waited(hvd.grouped_allgather_async)):
        assert_all_same(call(group, "x", hvd.global_process_set), expected, device)


@pytest.mark.parametrize("dtype", MOVABLE, ids=str)
def test_broadcast_gives_the_tensor_of_any_root(dtype, device):
    forms = [hvd.broadcast, waited(hvd.broadcast_async)]
    in_place_forms = [hvd.broadcast_, waited(hvd.broadcast_async_)]
    for number, shape in enumerate([(), (0, 3), (2, 3), (LARGE,)]):
        inputs = of_all(shape, dtype)
        for place, call in enumerate(forms + in_place_forms):
            root, tensor = (number + place) % hvd.size(), own(inputs, device)
            result = call(tensor, root, "x", hvd.global_process_set)
            assert_same(result, inputs[root], device)
            assert (result is tensor) == (call in in_place_forms)
            if call in forms:
                result.zero_()
                assert_same(tensor, inputs[hvd.rank()], device)


@pytest.mark.parametrize("dtype", MOVABLE, ids=str)
def test_alltoall_sends_each_member_its_rows(dtype, device):
    ranks, me = range(hvd.size()), hvd.rank()
    splits = [[(2 * sender + target) % 3 for target in ranks] for sender in ranks]
    inputs = [of_rank(r, (sum(splits[r]) + r, 2), dtype) for r in ranks]  # r rows stay unsent.
    expected = torch.cat([inputs[r][: sum(splits[r])].split(splits[r])[me] for r in ranks])
    as_tensors = [torch.tensor(splits[me], dtype=d, device=device) for d in NUMBERS[-2:]]
    for given in (splits[me], *as_tensors):
        for call in (hvd.alltoall, waited(hvd.alltoall_async)):
            output, received = call(own(inputs, device), given, "x", hvd.global_process_set)
            assert_same(output, expected, device)
            counts = torch.tensor([splits[r][me] for r in ranks], dtype=torch.int32)
            assert_same(received, counts, "cpu" if given is splits[me] else device)


def test_alltoall_without_splits_shares_rows_equally(device):
    inputs = [of_rank(r, (r * hvd.size(), LARGE)) for r in range(hvd.size())]
    expected = torch.cat([own_rows(x) for x in inputs])
    assert_same(hvd.alltoall(own(inputs, device)), expected, device)
    output, received = hvd.synchronize(hvd.alltoall_async(own(inputs, device)))
    assert_same(output, expected, device)
    assert received.tolist() == list(range(hvd.size()))


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_reducescatter_gives_the_first_members_the_odd_rows(dtype, device):
    cases = [of_all(shape, dtype) for shape in [(0, 2), (1,), (5, 3), (6, 0), (7, LARGE // 7)]]
    cases.append(of_all(4, torch.float64))
    group = [own(x, device) for x in cases]
    mean = hvd.reducescatter(group[2])
    assert_same(mean, own_rows(reduced(cases[2], hvd.Average)), device)
    for op, pre, post in [(hvd.Average, 1, 1), (hvd.Sum, 1.5, 0.3)]:
        expected = [own_rows(reduced(x, op, pre, post, device)) for x in cases]
        rest = (op, hvd.global_process_set, pre, post)
        none = hvd.Compression.none
        for results in (
            [hvd.reducescatter(tensor, "x", none, *rest) for tensor in group],
            [waited(hvd.reducescatter_async)(tensor, "x", *rest) for tensor in group],
            hvd.grouped_reducescatter(group, "x", none, *rest),
            waited(hvd.grouped_reducescatter_async)(group, "x", *rest),
        ):
            assert_all_same(results, expected, device)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_sparse_allreduce_sums_or_averages_uncoalesced_entries(dtype, device):
    def sparse(rank):
        rows = [[0, 3, 3, 5], [], [5, 1]][rank]
        values = of_rank(rank, (len(rows), 2), torch.uint8).to(dtype) - 5 * dtype.is_signed
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, values, (7, 2), check_invariants=True)

    inputs = [sparse(rank) for rank in range(hvd.size())]
    for op in (hvd.Sum, hvd.Average):
        result = hvd.sparse_allreduce_async(own(inputs, device), "x", op)()
        assert result.is_sparse
        assert_same(result.to_dense(), reduced([x.to_dense() for x in inputs], op), device)


@pytest.mark.parametrize(("name", "narrow"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_compression_narrows_floats_in_transit_and_leaves_integers(name, narrow, device):
    compression = getattr(hvd.Compression, name)
    floats, integers = of_all(6000), [x * 10_001 for x in of_all(6, torch.int32)]
    expected = [reduced([x.to(narrow) for x in floats], hvd.Sum).float()]
    expected.append(reduced(integers, hvd.Sum))
    group, options = [own(floats, device), own(integers, device)], {"op": hvd.Sum}
    results = hvd.grouped_allreduce(group, compression=compression, **options)
    assert_all_same(results, expected, device)
    before = hvd.comm_stats()
    part = hvd.reducescatter(group[0], compression=compression, **options)
    spent = hvd.comm_stats() - before
    assert_same(part, own_rows(expected[0]), device)
    assert spent.bytes_sent - spent.control_bytes_sent == 2 * (6000 - len(part))


def test_any_object_with_the_two_methods_compresses(device):
    class Rounding(hvd.compression.Compressor):
        @staticmethod
        def compress(tensor):
            return tensor.round().to(torch.int8), tensor.dtype

        @staticmethod
        def decompress(tensor, ctx):
            return tensor.to(ctx)

    inputs = of_all(9)
    result = hvd.allreduce(own(inputs, device), compression=Rounding, op=hvd.Sum)
    assert torch.equal(result.cpu(), sum(x.round() for x in inputs))


def test_fusion_never_changes_a_result(device):
    kinds = itertools.product([torch.float32, torch.float16, torch.int8], [1, 33, 5000], OPS[:3])
    cases = [(terms(n, device, dtype, seed), op) for seed, (dtype, n, op) in enumerate(kinds)]
    cases = [(x, op, prescale(0.7, x[0].shape, device)) for x, op in cases]
    alone = [hvd.allreduce(own(x, device), op=op, prescale_factor=pre) for x, op, pre in cases]
    handles = {}
    for i in random.Random(hvd.rank()).sample(range(len(cases)), len(cases)):
        x, op, pre = cases[i]
        handles[i] = (
            hvd.allreduce_async(own(x, device), name=str(i), op=op, prescale_factor=pre),
            hvd.allgather_async(own(x, device), name=str(i)),
            hvd.broadcast_async(own(x, device), i % hvd.size(), name=str(i)),
        )
    for i, (x, op, pre) in enumerate(cases):
        assert_same(alone[i], reduced(x, op, pre, device=device), device)
        expected = [alone[i], torch.cat(x), x[i % hvd.size()]]
        assert_all_same([*map(hvd.synchronize, handles[i])], expected, device)


def test_a_steady_step_allocates_no_buffers(device):
    tensors = [torch.ones(numel, device=device) for numel in (6, 600, 120_000)]

    def step():
        hvd.grouped_allreduce_(tensors)
        hvd.grouped_allgather(tensors)
        hvd.grouped_reducescatter(tensors)
        hvd.alltoall(tensors[2])
        hvd.broadcast_(tensors[2], 0)
        for exchange in ("allgather", "sharded"):
            hvd.majority_vote(tensors[2], exchange=exchange)

    for _ in range(3):
        step()
    before = hvd.comm_stats()
    for _ in range(10):
        step()
    assert before.buffer_allocations > 0
    assert hvd.comm_stats().buffer_allocations == before.buffer_allocations
