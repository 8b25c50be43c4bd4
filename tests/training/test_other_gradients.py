"""What is in `.grad` at `step()` is reduced once and in its own dtype, however it got there."""

import contextlib

import pytest
import torch

import horosign as hs
from horosign._training.gradients import in_backward
from support.training import assert_same, build, payload_bytes, push, snapshot, warns, weights

pytestmark = pytest.mark.ranks(2)
has_grad_dtype = pytest.mark.skipif(
    not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10"
)


def pair(device, dtype=torch.float32, **wrapping):
    """Two weights of 0, on which a step of SGD leaves minus their gradient."""
    model = torch.nn.ParameterList(torch.zeros(64, device=device, dtype=dtype) for _ in range(2))
    return model, hs.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), **wrapping)


def backward(model):
    """Gradients of 1 on rank 0, and 3 on rank 1."""
    sum(p.sum() * (1 + 2 * hs.rank()) for p in model).backward()


def steps_taken(model):
    return [-p.unique().item() for p in model]


EDITS = {
    "assigned": lambda p, new: setattr(p, "grad", new),
    "copied": lambda p, new: p.grad.copy_(new),
    "through .data": lambda p, new: setattr(p.grad, "data", new),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_gradient_that_is_put_in_place_of_the_mean_is_averaged_alone(edit, device):
    model, optimizer = pair(device, groups=2)
    for _ in range(7):  # Past the first steps, in which gradients are compared anyhow.
        optimizer.zero_grad()
        backward(model)
        before = payload_bytes()
        EDITS[edit](model[0], torch.full_like(model[0], 10 * hs.rank()))
        optimizer.step()
        assert payload_bytes() - before == model[0].nbytes
    assert steps_taken(model) == [7 * 5, 7 * 2]


def test_gradients_that_differ_only_in_their_places_are_averaged(device):
    model, optimizer = pair(device)
    backward(model)
    for number, parameter in enumerate(model):
        parameter.grad.zero_()[(hs.rank() + number) % 2] = 2
    optimizer.step()
    assert [p[:3].tolist() for p in model] == [[-1, -1, 0]] * 2


def test_gradients_that_differ_only_in_their_signs_are_averaged(device):
    model, optimizer = pair(device)
    backward(model)
    for parameter in model:
        parameter.grad.mul_(1 - 2 * hs.rank())
    optimizer.step()
    assert steps_taken(model) == [0, 0]


@pytest.mark.parametrize("cause", ["an edit", "another pass"])
def test_a_difference_that_left_a_trace_costs_later_steps_nothing(cause, device, monkeypatch):
    model, optimizer = pair(device)
    for step in range(6):
        if step == 5:
            monkeypatch.delattr(in_backward, "quick_checksum")
        optimizer.zero_grad()
        backward(model)
        if step == hs.rank() == 0 and cause == "an edit":
            model[0].grad.add_(1)
        elif step == hs.rank() == 0:
            with optimizer.no_sync():
                backward(model)
        optimizer.step()
    assert steps_taken(model)[0] == 12.5


def test_a_step_in_inference_mode_fills_in_a_missing_gradient(device):
    model, optimizer = pair(device)
    model[0].grad = torch.ones_like(model[0]) if hs.rank() else None
    with torch.inference_mode():
        optimizer.step()
    assert steps_taken(model) == [0.5, 0]


@pytest.mark.parametrize("op", [hs.Average, hs.Sum])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_result_that_all_ranks_clip_alike_is_not_reduced_again(op, in_place, device):
    model, optimizer = pair(device, op=op)
    backward(model)
    model[0].grad = model[0].grad.clamp_(max=1) if in_place else model[0].grad.clamp(max=1)
    before = payload_bytes()
    optimizer.step()
    assert payload_bytes() == before and steps_taken(model) == [1, 4 if op == hs.Sum else 2]


def test_a_sum_takes_in_a_new_gradient_and_refuses_one_that_may_hold_its_result(device):
    model, optimizer = pair(device, op=hs.Sum)
    backward(model)
    model[0].grad = torch.full_like(model[0], 10 * hs.rank())
    optimizer.step()
    assert steps_taken(model) == [10, 4]
    optimizer.zero_grad()
    backward(model)
    model[1].grad.add_(hs.rank())
    with pytest.raises(AssertionError, match="would be reduced again"):
        optimizer.step()
    assert steps_taken(model) == [10, 4]


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_sum_that_synchronize_has_made_may_be_zeroed_but_not_added_to(zeroes, device):
    model, optimizer = pair(device, op=hs.Sum)
    backward(model)
    optimizer.synchronize()
    if zeroes:
        model.zero_grad(set_to_none=False)
    with contextlib.nullcontext() if zeroes else pytest.raises(AssertionError, match="again"):
        backward(model)
        optimizer.step()
    assert steps_taken(model) == [4 * zeroes] * 2


def test_an_edit_under_delayed_follows_its_parameter_when_groups_are_reordered(device):
    model = weights(device, [(9,), (9,)])
    inner = build("Signum", [{"params": [p]} for p in model])
    optimizer = hs.DistributedOptimizer(inner, schedule=hs.Delayed())
    with warns("an edit left"):
        for step in range(4):
            if step == 1:
                model[0].data.add_(1 + hs.rank())
            if step == 3:
                optimizer.param_groups.reverse()
            optimizer.zero_grad()
            push(step)(model)
            optimizer.step()
        optimizer.flush()
    assert hs.allgather(torch.cat([*model]).detach()[None]).std(0).max() == 0


def test_a_parameter_that_is_added_after_backward_brings_its_gradient_along(device):
    model, optimizer = pair(device, op=hs.Sum)
    model.append(torch.zeros(3, device=device))
    backward(model)
    optimizer.add_param_group({"params": [model[2]]})
    optimizer.step()
    assert steps_taken(model) == [4, 4, 4]


def test_after_a_swap_of_tensors_the_mean_is_there_when_backward_returns(device):
    model, optimizer = pair(device)
    for parameter in model:
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.zeros_like(parameter)))
    optimizer.zero_grad()
    backward(model)
    assert [p.grad.unique().item() for p in model] == [2, 2]


def test_a_parameter_that_two_optimizers_step_is_summed_once(device):
    model, first = pair(device, op=hs.Sum)
    model.append(torch.zeros(3, device=device))
    second = hs.DistributedOptimizer(torch.optim.SGD([model[1], model[2]], lr=1), op=hs.Sum)
    for _ in range(3):
        first.zero_grad()
        second.zero_grad()
        backward(model)
        first.step()
        second.step()
    assert steps_taken(model) == [12, 24, 12]


@pytest.mark.parametrize("edit", ["assigned", "copied"])
def test_an_idle_optimizer_does_not_keep_a_gradient_from_being_summed(edit, device):
    model, _idle = pair(device)
    optimizer = hs.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), op=hs.Sum)
    model[0].grad = torch.zeros_like(model[0])
    for _ in range(3):
        EDITS[edit](model[0], torch.ones_like(model[0]))
        optimizer.step()
    assert steps_taken(model) == [6, 0]


def test_only_the_optimizer_in_use_sends_and_an_earlier_one_may_come_back(device):
    model, dense = pair(device)
    signs = hs.DistributedOptimizer(build("Signum", model.parameters()))
    for optimizer, gradient, most in [(dense, 2, 512), (signs, 1 + 2 * hs.rank(), 64)] * 2:
        for _ in range(3):
            before = payload_bytes()
            optimizer.zero_grad()
            backward(model)
            assert model[0].grad.unique().item() == gradient
            optimizer.step()
        assert payload_bytes() - before <= most


@has_grad_dtype
@pytest.mark.parametrize("schedule", [None, hs.Delayed()], ids=str)
def test_wide_gradients_of_narrow_weights_are_averaged_wide(schedule, device):
    model, optimizer = pair(device, torch.float16, schedule=schedule)
    optimizer.param_groups[0]["lr"] = 2**-10
    model[0].grad_dtype = model[1].grad_dtype = torch.float32
    model[0].grad = torch.full((64,), 2.0**19 * (1 + hs.rank()), device=device)  # Beyond fp16.
    model[1].grad = model[0].grad.clone() if hs.rank() else None
    optimizer.step()
    optimizer.flush()
    assert steps_taken(model) == [768, 512]


@has_grad_dtype
@pytest.mark.parametrize("name", ["Signum", "SignAdamW", "SGD"])
def test_a_vote_reads_wide_gradients_of_narrow_weights_as_they_are(name, device):
    runs = []
    for dtype in (torch.float16, torch.float32):
        model = torch.nn.ParameterList([torch.zeros(70, device=device, dtype=dtype)])
        model[0].grad_dtype = torch.float32
        inner = build(name, model.parameters(), weight_decay=0)
        optimizer = hs.DistributedOptimizer(inner, op=hs.MajorityVote)
        for step in range(3):
            model[0].grad = torch.linspace(-1e-8, 3e-8 * step, 70, device=device)  # 0 in fp16.
            optimizer.step()
        runs.append(snapshot(model.float(), optimizer))
        runs[-1].pop("master 0", None)
    assert_same(*runs)
    assert runs[0]["weight 0"].any()


@pytest.mark.parametrize("name", ["SGD", "Signum"])
def test_compiled_autograd_gives_the_steps_of_plain_autograd(name, device, capsys):
    def train(compiles):
        model = weights(device)
        optimizer = hs.DistributedOptimizer(build(name, model.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            with torch._dynamo.config.patch(compiled_autograd=compiles and step > 0):
                loss = sum(p.sum() for p in model) * (hs.rank() - 0.25)
                torch.compile(lambda x: x.backward(), backend="eager", disable=not compiles)(loss)
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.125)
            assert name != "SGD" or model[0].grad.eq(0.125).all()
            optimizer.step()
        torch._dynamo.reset()
        return snapshot(model, optimizer)

    assert_same(train(False), train(True))


@pytest.mark.parametrize("change", ["removed", "reordered", "channels_last"])
@pytest.mark.parametrize("schedule", [None, hs.Delayed()], ids=str)
def test_the_carry_follows_its_parameter(change, schedule, device):
    def train(changes):
        model = weights(device, [(2, 5, 3, 4)] * 2)
        inner = build("SignAdamW", [{"params": [p]} for p in model])
        optimizer = hs.DistributedOptimizer(inner, schedule=schedule)
        for step in range(8):
            if step == 3:
                optimizer.flush()
            if step == 3 and changes and change == "channels_last":
                model.to(memory_format=torch.channels_last)
            elif step == 3 and changes:
                optimizer.param_groups[:] = optimizer.param_groups[::-1][
                    : 2 - (change == "removed")
                ]
            model.zero_grad()
            push(step)(model)
            optimizer.step()
        optimizer.flush()
        return model[1]

    assert torch.equal(train(False), train(True))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("SGD", None), ("Signum", None), ("SGD", hs.Delayed()), ("Lion", hs.Async(quorum=2))],
    ids=str,
)
@pytest.mark.parametrize("same_steps", [(), range(1, 7), range(12)], ids=["none", "few", "all"])
def test_ranks_that_read_the_same_data_are_told_once(name, schedule, same_steps, device):
    model = weights(device)
    optimizer = hs.DistributedOptimizer(build(name, model.parameters()), schedule=schedule)
    with warns("same data", "DistributedSampler", times=len(same_steps) == 12):
        for step in range(12):
            optimizer.zero_grad()
            push(step, rank=0 if step in same_steps else None)(model)
            optimizer.step()
        optimizer.flush()


def test_the_last_rank_to_join_is_not_told_that_it_reads_the_same_data(device):
    model, optimizer = pair(device)
    with warns("same data", times=0):
        for _ in range(2 if hs.rank() else 10):
            optimizer.zero_grad()
            backward(model)
            optimizer.step()
        hs.join()
