"""A bad rank is named, and a healthy one is not."""

import warnings

import pytest
import torch

import horosign as hs

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(3)
@pytest.mark.parametrize("inverts", [True, False])
def test_signadamw_names_a_rank_that_inverts_and_no_other(device, inverts):
    weight = torch.nn.Parameter(torch.zeros(2000, device=device))
    optimizer = hs.DistributedOptimizer(hs.optim.SignAdamW([weight], lr=1e-3))
    generator = torch.Generator().manual_seed(hs.rank())
    sign = -1 if inverts and hs.rank() == 2 else 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(52):
            weight.grad = sign * (0.5 + torch.randn(2000, generator=generator)).to(device)
            optimizer.step()
    named = [rank for rank in range(3) for w in caught if f"rank {rank} agreed" in str(w.message)]
    assert named == ([2] if inverts and hs.rank() == 0 else [])


def named_ranks(name, device, gradient, prepare=None):
    """After a window in which `gradient(shared, own)` makes this rank's from two kinds of noise."""
    weight = torch.nn.Parameter(torch.zeros(4000, device=device))
    optimizer = hs.DistributedOptimizer(getattr(hs.optim, name)([weight], lr=1e-3))
    generators = [torch.Generator().manual_seed(seed) for seed in (99, hs.rank())]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(52):
            weight.grad = gradient(*(torch.randn(4000, generator=g) for g in generators)).to(device)
            optimizer.step()
            if step == 0 and prepare:
                prepare(optimizer.state[weight])
    texts = hs.broadcast_object([str(w.message) for w in caught])
    named = [n for n in range(hs.size()) for text in texts if f"rank {n} agreed" in text]
    return named, optimizer.agreement()


def is_last():
    return hs.rank() == hs.size() - 1


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["Signum", "SignAdamW"])
def test_zeros_count_against_no_rank(name, device):
    rare = torch.arange(4000) % 5 > 0  # Only rank 0 has gradients there.
    named, shares = named_ranks(
        name, device, lambda shared, own: (shared + own / 9) * (~rare | (hs.rank() == 0))
    )
    assert named == [] and max(shares[1:]) - min(shares[1:]) < 0.02


@pytest.mark.ranks(3, 5)
@pytest.mark.parametrize("name", ["Signum", "SignAdamW"])
def test_a_rank_with_noisier_data_is_not_named(name, device):
    named, shares = named_ranks(
        name, device, lambda all_, own: all_ + own * (3 if is_last() else 0.1)
    )
    assert named == [] and shares[-1] < shares[0] - (0.08 if name == "Signum" else 0.03)


@pytest.mark.ranks(3)
def test_a_rank_whose_momentum_has_another_history_is_not_named(device):
    def prepare(state):
        state["exp_avg"].normal_(std=10 * is_last())

    named, shares = named_ranks("Lion", device, lambda shared, own: shared + own / 9, prepare)
    assert named == [] and shares[-1] < shares[0] - 0.08


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", ["Signum", "SignAdamW"])
@pytest.mark.parametrize(
    "fault", [torch.neg, torch.randn_like, torch.ones_like], ids=["inverts", "random", "stuck"]
)
def test_a_bad_rank_is_named_among_many_zeros(name, fault, device):
    def gradient(shared, own):
        honest = (shared + own / 2) * (torch.arange(4000) % 2)
        return fault(honest) if is_last() else honest

    assert named_ranks(name, device, gradient)[0] == [hs.size() - 1]
