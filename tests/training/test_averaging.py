"""Reducing whole gradients: what comes out, and when it happens."""

import copy
import warnings

import numpy as np
import pytest
import torch

import horosign as hs
from support import reference
from support.reference import array, same_bits
from support.training import (
    DTYPES,
    Rig,
    awkward,
    build,
    fit,
    in_turn,
    network,
    normal,
    payload_bytes,
    push,
    weights,
    whole_numbers,
)

pytestmark = pytest.mark.ranks

SGD = ("SGD", None)


def mean_of(parameter, number, *seeds, ranks=None):
    """Of what `push(seed)` gives on `ranks`, summed over `seeds`."""
    ranks = range(hs.size()) if ranks is None else ranks
    total = sum(whole_numbers(parameter, rank, number, seed) for rank in ranks for seed in seeds)
    return total / hs.size()


def holds_mean(model, *seeds, ranks=None):
    return all(torch.equal(p.grad, mean_of(p, n, *seeds, ranks=ranks)) for n, p in enumerate(model))


def holds_own(model, *seeds):
    return all(
        torch.equal(p.grad, hs.size() * mean_of(p, n, *seeds, ranks=[hs.rank()]))
        for n, p in enumerate(model)
    )


def wrap(model, name="SGD", **wrapping):
    return hs.DistributedOptimizer(build(name, model.parameters()), **wrapping)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("normalizes", [False, True])
def test_it_equals_one_process_on_the_joined_batch(device, name, normalizes):
    def train(norm, rows, finish):
        model = network(device)
        if normalizes:
            model.insert(2, norm(16))
        model.to(device, torch.float64)
        optimizer = finish(build(name, model.parameters()))
        for step in range(5):
            inputs = normal((4 * hs.size(), 6), step, device=device, dtype=torch.float64)[rows]
            optimizer.zero_grad()
            (model(inputs) - inputs[:, :3]).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    own_rows = slice(4 * hs.rank(), 4 * hs.rank() + 4)
    together = train(hs.SyncBatchNorm, own_rows, hs.DistributedOptimizer)
    alone = train(torch.nn.BatchNorm1d, slice(None), lambda optimizer: optimizer)
    torch.testing.assert_close(together, alone, rtol=1e-9, atol=1e-9)


@pytest.mark.ranks(3, 5)
@pytest.mark.parametrize("op", [hs.Average, hs.Sum, hs.Min, hs.Max, hs.Product])
def test_every_op_and_dtype_equals_the_reference(device, op):
    model = torch.nn.ParameterList(p for dtype in DTYPES for p in weights(device, dtype=dtype))
    block = normal((2, 3, 4, 5), 0, device=device)
    model.append(block.contiguous(memory_format=torch.channels_last))
    rig = Rig(model, ("SGD", op))
    for step in range(2):
        rig.step(push(step, make=awkward))


@pytest.mark.ranks(2)
def test_pass_k_ends_with_a_round_and_earlier_ones_only_add_up(device):
    model = weights(device)
    optimizer = wrap(model, backward_passes_per_step=2)
    for _ in range(2):
        optimizer.zero_grad()
        push(0)(model)
        assert holds_own(model, 0)
        push(1)(model)
        assert holds_mean(model, 0, 1)
        push(2)(model)  # So does each later pass.
        assert holds_mean(model, 0, 1, 2)
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["step", "synchronize", "zero_grad", "load", "set", "assign"])
def test_the_count_of_passes_restarts(device, call):
    model = weights(device)
    optimizer = wrap(model, backward_passes_per_step=3 if call in ("set", "assign") else 2)
    push(0)(model)
    if call == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    elif call == "set":
        optimizer.set_backward_passes_per_step(2)
    elif call == "assign":
        optimizer.backward_passes_per_step = 2
    else:
        getattr(optimizer, call)()
    model.zero_grad()
    push(1)(model)
    assert holds_own(model, 1) and optimizer.backward_passes_per_step == 2
    push(2)(model)
    assert holds_mean(model, 1, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second_passes", [[0, 1], [1]])
def test_a_second_round_of_a_sum_raises_on_every_member(device, second_passes):
    rig = Rig(weights(device), ("SGD", hs.Sum))
    rig.step(push(0))
    rig.optimizer.zero_grad()
    push(1)(rig.model)
    with pytest.raises(AssertionError, match="would be reduced again"):
        push(2)(rig.model) if hs.rank() in second_passes else rig.optimizer.step()
    rig.step(push(3))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("passes_per_step", [1, 2, 3])
def test_ranks_may_differ_in_their_number_of_passes(device, passes_per_step):
    rig = Rig(weights(device), SGD, backward_passes_per_step=passes_per_step, groups=2)
    for step in range(4):
        rig.step(in_turn(*(push(step, n) for n in range((hs.rank() + step) % 4))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("synchronizes", [False, True])
def test_an_ordinary_step_sends_its_gradients_once(device, synchronizes):
    model = weights(device, [(1000,), (24,)])
    optimizer = wrap(model)
    for step in range(3):
        before = payload_bytes()
        optimizer.zero_grad()
        push(step)(model)
        if synchronizes:
            optimizer.synchronize()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "optimizer.step")
            optimizer.step()
        assert payload_bytes() - before == 4 * 1024


@pytest.mark.ranks(2)
def test_step_reduces_gradients_that_were_set_by_hand(device):
    model = weights(device)
    optimizer = wrap(model)
    for step in range(2):
        for number, parameter in enumerate(model):
            parameter.grad = whole_numbers(parameter, hs.rank(), number, step)
        optimizer.step()
        assert holds_mean(model, step)


@pytest.mark.ranks(2)
def test_each_call_of_a_closure_is_followed_by_a_round(device):
    def solve(rows, finish, share):
        model = weights(device, [(6,)], torch.float64)
        inputs = normal((8 * hs.size(), 6), 0, device=device, dtype=torch.float64)[rows]
        inner = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = finish(inner)

        def closure():
            optimizer.zero_grad()
            loss = (inputs @ model[0] - 1).square().mean()
            loss.backward()
            return share(loss.detach())

        optimizer.step(closure)
        return model[0]

    def never_due(inner):
        return hs.DistributedOptimizer(inner, backward_passes_per_step=5)

    together = solve(slice(8 * hs.rank(), 8 * hs.rank() + 8), never_due, hs.allreduce)
    torch.testing.assert_close(together, solve(slice(None), lambda x: x, lambda x: x))


@pytest.mark.ranks(2)
def test_inside_skip_synchronize_step_sends_nothing(device):
    model = weights(device)
    optimizer = wrap(model, backward_passes_per_step=2)
    push(0)(model)
    optimizer.synchronize()
    assert holds_mean(model, 0)
    if hs.rank() == 1:  # It would wait for ever if it sent anything.
        start = model[0].detach().clone()
        with optimizer.skip_synchronize(), warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()
        assert torch.equal(model[0], start - 2**-7 * model[0].grad)


@pytest.mark.ranks(2)
def test_a_step_straight_after_synchronize_warns_each_time(device):
    model = weights(device)
    optimizer = wrap(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            optimizer.zero_grad()
            push(step)(model)
            if step != 1:
                optimizer.synchronize()
            optimizer.step()
    assert [warning.category for warning in caught] == [UserWarning] * 2
    opening = "optimizer.step() called without optimizer.skip_synchronize()"
    assert all(str(warning.message).startswith(opening) for warning in caught)


@pytest.mark.ranks(3)
def test_a_gradient_missing_on_some_ranks_is_zeros_and_on_all_stays_none(device):
    model = weights(device)
    optimizer = wrap(model)
    push(0)(model)
    optimizer.step()
    optimizer.zero_grad()
    push(1, only=[0, 1] if hs.rank() == 2 else [0])(model)
    assert torch.equal(model[1].grad, mean_of(model[1], 1, 1, ranks=[2]))
    assert model[2].grad is None


@pytest.mark.ranks(2)
def test_a_round_serves_the_optimizers_that_are_due_on_any_rank_and_no_others(device):
    models = [weights(device) for _ in range(3)]
    optimizers = [wrap(model, named_parameters=model.named_parameters()) for model in models]
    for step in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        with optimizers[2].no_sync():
            push(step)(models[2])
        push(step)(models[hs.rank()])
        assert holds_mean(models[0], step, ranks=[0]) and holds_mean(models[1], step, ranks=[1])
        assert holds_own(models[2], step)
        for optimizer in optimizers:
            optimizer.step()
        assert holds_mean(models[2], step)


@pytest.mark.ranks(3)
def test_after_synchronize_a_rank_with_fewer_passes_may_clip_and_call_collectives(device):
    model = weights(device)
    optimizer = wrap(model)
    for step in range(2):
        optimizer.zero_grad()
        if hs.rank() != 1:
            push(step)(model)
        optimizer.synchronize()
        assert holds_mean(model, step, ranks=[0, 2])
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert len(set(hs.allgather_object(float(norm)))) == 1
        with optimizer.skip_synchronize():
            optimizer.step()


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:horosign. the checksum")
def test_a_joined_rank_adds_zeros_and_the_next_epoch_starts_afresh(device):
    model = weights(device)
    optimizer = wrap(model, groups=2)
    for epoch in range(2):
        lengths = [3, 1, 2] if epoch == 0 else [0, 3, 2]
        for step in range(lengths[hs.rank()]):
            optimizer.zero_grad()
            push(step)(model)
            assert holds_mean(model, step, ranks=[r for r in range(3) if lengths[r] > step])
            optimizer.step()
        hs.join()


@pytest.mark.ranks(3)
def test_overlapping_process_sets_average_among_their_members(device):
    sets = [hs.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    models = torch.nn.ModuleList(weights(device, [(70,)]) for _ in sets)
    optimizers = [wrap(m, process_set=s) for m, s in zip(models, sets, strict=True)]
    for step in range(2):
        models.zero_grad()
        push(step)(models)
        for number, (model, members) in enumerate(zip(models, sets, strict=True)):
            ranks = members.ranks if members.included() else [hs.rank()]
            expected = sum(whole_numbers(model[0], rank, number, step) for rank in ranks)
            assert torch.equal(model[0].grad, expected / len(ranks))
            optimizers[number].step()
    assert optimizers[0].process_set is sets[0]
    for members in sets:
        hs.remove_process_set(members)


class Halving:
    @staticmethod
    def compress(tensor):
        return (tensor / 2).flatten(), tensor.shape

    @staticmethod
    def decompress(tensor, ctx):
        return (tensor * 2).view(ctx)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("wrapping", "dtype", "factor"),
    [
        ({"compression": hs.Compression.fp16}, "float16", 1),
        ({"compression": hs.Compression.bf16}, "bfloat16", 1),
        ({"compression": Halving}, "float32", 1),
        ({"gradient_predivide_factor": 7}, "float32", 7),
    ],
)
def test_compression_and_predivision_round_as_stated(device, wrapping, dtype, factor):
    def gradient(parameter, *seed):
        return normal(parameter.shape, *seed, device=device)

    model = weights(device)
    optimizer = wrap(model, **wrapping)
    for step in range(2):
        optimizer.zero_grad()
        push(step, make=gradient)(model)
        for n, parameter in enumerate(model):
            sent = [
                reference.rounded(array(gradient(parameter, r, n, step)), dtype) for r in range(3)
            ]
            mean = reference.reduce(
                sent, prescale=1 / factor, postscale=factor, divisor=3, dtype=dtype
            )
            assert same_bits(array(parameter.grad), mean.astype(np.float32))
        optimizer.step()


@pytest.mark.ranks(2)
def test_compression_and_predivision_do_nothing_to_a_vote(device):
    wrapping = {"compression": hs.Compression.fp16, "gradient_predivide_factor": 7}
    rig = Rig(weights(device), ("Signum", None), **wrapping)
    for step in range(2):
        rig.step(push(step, make=awkward))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("groups", [1, 4, 100, "lists", "old name"])
def test_groups_never_change_results(device, groups):
    model = network(device)
    if groups == "old name":
        with pytest.warns(DeprecationWarning, match="num_groups"):
            rig = Rig(model, SGD, num_groups=2)
    else:
        lists = [[model[0].weight, model[4].bias], [model[2].bias]]
        rig = Rig(model, SGD, groups=lists if groups == "lists" else groups)
    for step in range(2):
        rig.step(fit(device, step))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients_stay_sparse(device, sparse_as_dense):
    model = torch.nn.Embedding.from_pretrained(
        normal((1000, 8), 0, device=device), freeze=False, sparse=True
    )
    twin = copy.deepcopy(model)
    optimizer = wrap(model, "SparseAdam", sparse_as_dense=sparse_as_dense)
    alone = build("SparseAdam", twin.parameters())
    before = payload_bytes()
    for tokens in ([[1, 1], [1, 7], [9]], [[3], None, [3, 4]]):
        optimizer.zero_grad()
        alone.zero_grad()
        for rank, rows in enumerate(tokens):
            if rows is not None:
                twin(torch.tensor(rows, device=device)).sum().backward()
                if rank == hs.rank():
                    (3 * model(torch.tensor(rows, device=device))).sum().backward()
        optimizer.step()
        alone.step()
        assert model.weight.grad.is_sparse and torch.equal(model.weight, twin.weight)
    assert (payload_bytes() - before > 32_000) == sparse_as_dense


def misuses(model):
    named = list(model.named_parameters())
    return {
        "tuples": {"named_parameters": model.parameters()},
        "repeats the name '0'": {"named_parameters": [*named, named[0]]},
        "misses parameter 2": {"named_parameters": named[:2]},
        "backward_passes_per_step is 0": {"backward_passes_per_step": 0},
        "backward_passes_per_step is 1.5": {"backward_passes_per_step": 1.5},
        "needs op=Average": {"gradient_predivide_factor": 2, "op": hs.Sum},
        "gradient_predivide_factor is 0": {"gradient_predivide_factor": 0},
        "groups must": {"groups": 0},
        "positive integer": {"groups": -1},
        "list of lists": {"groups": list(model)},
        "twice": {"groups": [[model[0]], [model[1], model[0]]]},
        "op is 9": {"op": 9},
        "exchange is 'ring'": {"exchange": "ring"},
        "on_nonfinite is 'ignore'": {"on_nonfinite": "ignore"},
        "not registered": {"process_set": hs.ProcessSet([0])},
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["SGD", "Signum"])
def test_a_mistake_raises_at_the_call_and_leaves_the_job_usable(device, name):
    model = weights(device)
    for words, wrapping in misuses(model).items() if hs.rank() == 1 else ():
        with pytest.raises(ValueError, match=words):
            wrap(model, name, **wrapping)
    with pytest.raises(NotImplementedError, match="Adasum"):
        wrap(model, name, op=hs.Adasum)
    with pytest.raises(ValueError, match="abstain"):
        wrap(model, "SignAdamW", abstain=True)
    rig = Rig(model, (name, None))
    with pytest.raises(ValueError, match="not been wrapped"):
        hs.DistributedOptimizer(rig.optimizer)
    with pytest.raises(ValueError, match="backward_passes_per_step is 0"):
        rig.optimizer.set_backward_passes_per_step(0)
    rig.step(push(0))


@pytest.mark.ranks(1)
def test_names_come_from_any_iterable_or_by_position(device):
    model = weights(device)
    extra = ("other", torch.zeros(1))
    named = wrap(model, named_parameters=iter([extra, *model.named_parameters()]))
    assert list(named._parameter_names.values()) == ["0", "1", "2"]
    assert len(set(wrap(model)._parameter_names.values())) == 3
    with pytest.raises(ValueError, match="no vote"):
        named.agreement()


@pytest.mark.ranks(1)
def test_sharded_parameters_and_votes_on_complex_ones_are_refused(device):
    model = weights(device)
    model[1]._fsdp_flattened = True
    with pytest.raises(ValueError, match="'1' is sharded"):
        wrap(model, named_parameters=model.named_parameters())
    with pytest.raises(ValueError, match="complex64"):
        wrap(weights(device, dtype=torch.complex64), op=hs.MajorityVote)
