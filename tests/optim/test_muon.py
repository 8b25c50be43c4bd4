"""Muon on one rank: its direction beside torch's, and which weights take it."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import horosign as hs
from horosign import _torch
from support import DEVICE, training

normal = functools.partial(training.normal, device=DEVICE)
either = pytest.mark.parametrize("kind", [hs.optim.Muon, hs.optim.SignMuon])


def stepped(make, shape, steps=3, dtype=torch.float32):
    """How far a weight moves."""
    weight = nn.Parameter(normal(shape, 9, dtype=dtype))
    start, optimizer = weight.detach().clone(), make([weight])
    for step in range(steps):
        weight.grad = normal(shape, step, dtype=dtype)
        optimizer.step()
    return weight.detach() - start


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has its own from 2.9 on")
@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(48, 48), (20, 90), (96, 32), (1, 30)])
def test_the_direction_is_that_of_torchs_muon(shape, in_bfloat16, monkeypatch):
    monkeypatch.setattr(_torch, "multiplies_bfloat16", lambda _: in_bfloat16)
    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    ours = stepped(lambda p: hs.optim.Muon(p, **options), shape)
    theirs = stepped(
        lambda p: torch.optim.Muon(p, adjust_lr_fn="match_rms_adamw", **options), shape
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch's is always in bfloat16.


@pytest.mark.parametrize("shape", [(30,), (4, 5)])
def test_the_rest_takes_adamws_steps(shape):
    ours = stepped(lambda p: hs.optim.Muon([{"params": p, "muon": False}], 0.01), shape)
    assert torch.equal(ours, stepped(lambda p: torch.optim.AdamW(p, 0.01, (0.9, 0.99)), shape))


@pytest.mark.parametrize("shape", [(30,), (4, 5)])
def test_the_rest_of_sign_muon_takes_sign_adamws_steps(shape):
    ours = stepped(lambda p: hs.optim.SignMuon([{"params": p, "muon": False}], 0.01), shape)
    assert torch.equal(ours, stepped(lambda p: hs.optim.SignAdamW(p, 0.01), shape))


def test_sign_muon_stays_within_a_step_of_muon():
    options = {"lr": 0.01, "weight_decay": 0, "gain": 0.2}
    signs, whole = (
        stepped(lambda p, kind=kind: kind(p, **options), (40, 24), 50)
        for kind in (hs.optim.SignMuon, hs.optim.Muon)
    )
    assert (signs - whole).abs().max() <= 0.01 * 1.001 < whole.abs().max() / 5


@either
def test_matrices_in_a_stack_move_as_they_would_alone(kind, monkeypatch):
    monkeypatch.setattr(_torch, "multiplies_bfloat16", lambda _: False)
    together = [nn.Parameter(normal((12, 18), n, dtype=torch.float64)) for n in range(3)]
    together.append(nn.Parameter(normal((12, 2, 3, 3), 3).to(memory_format=torch.channels_last)))
    alone = [nn.Parameter(p.detach().reshape(12, 18).clone()) for p in together]
    optimizers = [kind(together, 0.01), *(kind([p], 0.01) for p in alone)]
    for step in range(3):
        for n, (first, second) in enumerate(zip(together, alone, strict=True)):
            second.grad = normal((12, 18), step, n, dtype=second.dtype) * 100**n
            first.grad = second.grad.view(first.shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([p.reshape(12, 18) for p in together], alone)


@either
def test_a_zero_gradient_gives_no_nan_and_autocast_changes_nothing(kind):
    weight = nn.Parameter(torch.zeros(4, 6, device=DEVICE))
    weight.grad = torch.zeros_like(weight)
    kind([weight], 0.01).step()
    assert weight.abs().max() <= 0.01
    with torch.autocast(DEVICE):
        inside = stepped(lambda p: kind(p, 0.01), (16, 8))
    assert torch.equal(inside, stepped(lambda p: kind(p, 0.01), (16, 8)))


def test_steps_too_small_for_16_bits_add_up_and_an_edit_is_adopted():
    weight = nn.Parameter(torch.ones(1, 4, dtype=torch.bfloat16, device=DEVICE))
    optimizer = hs.optim.Muon([weight], 1e-3, weight_decay=0)
    for step in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        if step == 50:
            weight.data[0, 0] = 3
    assert weight[0, 0] > 2.9 and 0.95 < weight[0, 1].item() < 0.99


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(4, 12)), nn.Parameter(torch.ones(12))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.embedding = nn.Linear(4, 9), nn.Embedding(9, 4)
        self.positions = nn.Parameter(torch.ones(1, 5, 4))
        self.convolution, self.norm = nn.Conv2d(4, 4, 3), nn.LayerNorm((4, 4))
        self.attention, self.qkv = nn.MultiheadAttention(4, 2), Conv1D()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.lora = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False))


def muons(model, wrap=lambda model: model):
    groups = hs.optim.Muon(wrap(model), 0.01).param_groups
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    chosen = {p for group in groups if group["muon"] for p in group["params"]}
    return {name.removesuffix(".weight") for name, p in model.named_parameters() if p in chosen}


def test_a_module_gives_muon_its_hidden_layers():
    model = Model()
    hidden = {"convolution", "attention.in_proj_weight", "attention.out_proj", "qkv", "lora.0"}
    assert muons(model) == hidden | {"head"}  # The last layer counts as the output,
    model.get_output_embeddings = lambda: model.head  # unless the model says which is.
    assert muons(model) == hidden | {"lora.1"} == muons(model, torch.compile)


@either
def test_the_split_is_logged_once_and_a_group_overrides_it(kind, capsys):
    vector, matrix, other = (nn.Parameter(torch.ones(shape)) for shape in ((7,), (2, 3), (5, 4)))
    groups = [{"params": [vector], "muon": True}, {"params": [matrix], "muon": False}]
    optimizer = kind([*groups, {"params": [other]}], 0.01)
    for _ in range(2):
        (vector.sum() + matrix.sum() + other.sum()).backward()
        optimizer.step()
    (line,) = capsys.readouterr().err.splitlines()
    assert "Muon update for 2 tensor(s) of 27 weights, and the Adam update for 1 tensor(s)" in line
    assert "for 1 tensor(s) of 6 weights; pass the model itself" in line
    assert ["exp_avg_sq" in optimizer.state[p] for p in (vector, matrix, other)] == [0, 1, 0]


@either
@pytest.mark.parametrize("way", ["state_dict", "pickle", "compile"])
def test_a_saved_or_compiled_optimizer_goes_on_exactly(kind, way):
    def train(model, step, steps):
        for number in steps:
            model.zero_grad()
            model(normal((3, 4), number, dtype=torch.bfloat16)).square().sum().backward()
            step()

    place = {"device": DEVICE, "dtype": torch.bfloat16}
    model = nn.Sequential(nn.LazyLinear(8, **place), nn.Linear(8, 2, **place))
    optimizer = kind(model, 0.01)
    train(model, optimizer.step, range(3))
    other, theirs = pickle.loads(pickle.dumps((model, optimizer)))
    if way == "state_dict":
        theirs = kind(other, 0.02)
        theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer.step, range(3))
    step = torch.compile(theirs.step, backend="eager") if way == "compile" else theirs.step
    train(other, step, range(3))
    torch.testing.assert_close(theirs.state_dict()["state"], optimizer.state_dict()["state"])
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)


@either
@pytest.mark.parametrize(
    "option", [{"momentum": 1}, {"gain": -1}, {"eps": 0}, {"lr": -1}, {"muon": "yes"}], ids=str
)
def test_bad_options_are_refused(kind, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kind([{"params": [nn.Parameter(torch.ones(2, 2))], **option}], 0.01)


@pytest.mark.parametrize("rank", [1, 8, 64])
@pytest.mark.parametrize("is_tall", [False, True])
def test_rounds_on_the_gram_matrix_alone_give_the_same_direction(rank, is_tall, monkeypatch):
    # Only the CPU takes these rounds.
    gradient, moves = (normal((64, rank), 0) @ normal((rank, 256), 1)).cpu(), []
    monkeypatch.setattr(_torch, "multiplies_bfloat16", lambda _: False)
    for is_exact in (False, True):
        monkeypatch.setattr(_torch, "multiplies_exactly", lambda _, answer=is_exact: answer)
        moves.append(nn.Parameter(torch.zeros((256, 64) if is_tall else (64, 256))))
        moves[-1].grad = gradient.t().contiguous() if is_tall else gradient
        hs.optim.Muon(moves[-1:], 0.01).step()
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm()


def moves(kind, weights, gradients, **group):
    starts = [weight.detach().clone() for weight in weights]
    optimizer = kind([{"params": weights, **group}], 0.01, weight_decay=0)
    for _ in range(2):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.view(weight.shape)
        optimizer.step()
    return torch.cat([(w.detach() - s).flatten() for w, s in zip(weights, starts, strict=True)])


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64, device=DEVICE))


@either
@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((4, 12, 8), {}),
        ((16, 6, 8), {"muon": True}),
        ((3, 4, 32, 64), {}),
        ((2, 1, 2, 32, 32), {}),
        ((8, 6, 3), {"stacked": True}),
        ((2, 3, 6, 4), {"stacked": True}),
    ],
)
def test_stacked_experts_move_as_they_would_apart(kind, shape, group):
    gradient = normal(shape, 0, dtype=torch.float64)
    experts = gradient.flatten(0, -3)
    experts[0] *= 100
    apart = moves(kind, [zeros(*shape[-2:]) for _ in experts], experts)
    torch.testing.assert_close(moves(kind, [zeros(*shape)], [gradient], **group), apart)


@pytest.mark.parametrize("shape", [(8, 6, 3), (2, 3, 6, 4)])
def test_a_layer_tells_that_it_holds_experts_whatever_their_shape(shape):
    named, counted = type("Experts", (nn.Module,), {})(), nn.Module()
    convolving = type("ConvExperts", (nn.Module,), {})()
    counted.num_experts, named.convolution = shape[0], nn.Conv2d(4, 4, 3)
    for layer in (named, counted, convolving):
        layer.weight = zeros(*shape)
    weights = [named.weight, convolving.weight, counted.weight, named.convolution.weight]
    assert hs.optim.Muon(weights, 0.01).param_groups[0]["stacked"] == [0, 2]


@either
def test_a_kernel_is_one_matrix(kind):
    place = {"dtype": torch.float64, "device": DEVICE}
    layers = [nn.Conv1d(12, 4, 8, **place), nn.ConvTranspose1d(4, 12, 8, **place)]
    layers += [nn.Conv2d(2, 3, (32, 40), **place), nn.ConvTranspose3d(2, 2, (1, 32, 32), **place)]
    cases = [(layer.weight, {}) for layer in layers] + [(zeros(4, 12, 8), {"stacked": False})]
    bare = [(8, 4, 3), (4, 1, 24), (8, 4, 4, 4), (40, 3, 32, 32), (4, 2, 1, 64)]
    for weight, group in [*cases, *((zeros(*shape), {}) for shape in bare)]:
        gradient = normal(weight.shape, 0, dtype=torch.float64)
        flat = moves(kind, [zeros(len(weight), weight[0].numel())], [gradient])
        torch.testing.assert_close(moves(kind, [weight], [gradient], **group), flat)


def test_saved_state_that_names_no_stacks_leaves_them_stacks():
    optimizer = hs.optim.Muon([zeros(3), zeros(4, 12, 8)], 0.01)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["stacked"]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["stacked"] == [1]
