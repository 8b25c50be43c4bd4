"""Under SignAdamW the ranks' shares of agreement lie close together, yet a bad rank is named."""

import warnings

import pytest
import torch

import horosign as hs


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
