"""`majority_vote` against the reference, bit for bit, in jobs of every size."""

import itertools
import random

import pytest
import torch

import horosign as hs
from support.samples import (
    FLOATS,
    assert_all_same,
    assert_job_is_usable,
    assert_same,
    of_all,
    own,
    voted,
)

pytestmark = pytest.mark.ranks

EXCHANGES = ["allgather", "sharded"]
# Around a byte, a vector, a word, a word for each rank, and the blocks of the tally.
EDGES = (8, 16, 32, 64, 128, 192, 256, 320, 512, 1024, 4096)
LENGTHS = [0, 1, 2, *(edge + offset for edge in EDGES for offset in (-1, 0, 1)), 70_001]


def awkward(shape, dtype, seed=0):
    """For each rank, a draw of both zeros, denormals and extremes, among which ties are common."""
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny / 2, limits.tiny, 1, limits.max]
    values = torch.tensor(sizes, dtype=torch.float64).to(dtype)
    values = torch.cat([values, -values])
    generator = torch.Generator().manual_seed(seed)
    draws = (torch.randint(len(values), shape, generator=generator) for _ in range(hs.size()))
    return [values[draw] for draw in draws]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_length_and_option_gives_the_reference_verdict(dtype, device):
    """All are in flight at once, and each rank submits them in an order of its own."""
    inputs = {length: awkward((length,), dtype, length) for length in LENGTHS}
    cases = list(itertools.product(LENGTHS, EXCHANGES, (True, False)))
    random.Random(hs.rank()).shuffle(cases)
    handles = [
        hs.majority_vote_async(
            own(inputs[length], device),
            f"{length} {exchange} {abstain}",
            exchange=exchange,
            abstain=abstain,
            step=length,
        )
        for length, exchange, abstain in cases
    ]
    for handle, (length, _, abstain) in zip(handles, cases, strict=True):
        assert_same(hs.synchronize(handle), voted(inputs[length], abstain, length), device)


@pytest.mark.parametrize("exchange", [*EXCHANGES, "auto"])
def test_every_mix_of_signs_gives_the_sign_of_their_sum(exchange, device):
    mixes = torch.tensor(list(itertools.product([-2.0, -0.0, 0.0, 3.0], repeat=hs.size())))
    inputs = list(mixes.t())
    verdict = hs.majority_vote(own(inputs, device), exchange=exchange)
    assert torch.equal(verdict.cpu(), mixes.sign().sum(1).sign())
    for step in range(2 * hs.size()):
        verdict = hs.majority_vote(own(inputs, device), exchange=exchange, abstain=False, step=step)
        assert_same(verdict, voted(inputs, False, step), device)


def test_one_bit_zeros_cancel_and_a_lone_voter_gets_its_way(device):
    lone = -torch.eye(hs.size() + 1, device=device)[hs.rank()]  # The last is zero everywhere.
    steps = range(2 * hs.size())
    moved = torch.stack([hs.majority_vote(lone, abstain=False, step=t) for t in steps]).cumsum(0)
    assert moved[:, -1].abs().max() == hs.size() % 2
    assert (moved[-1, :-1] < 0).all()


VIEWS = [
    lambda x: x.flatten()[1:],
    lambda x: x.flatten()[3:70],
    lambda x: x.flatten()[::3],
    lambda x: x.transpose(0, 3),
    lambda x: x[:, 1:, ::2],
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x[1, 2, 3, 4],
    lambda x: x[:, :0],
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_views_vote_by_their_elements_and_in_place_touch_nothing_else(dtype, device):
    inputs = awkward((2, 3, 5, 7), dtype)
    for number, view in enumerate(VIEWS):
        options = {"exchange": EXCHANGES[number % 2], "abstain": number % 4 < 2}
        expected = voted([view(x) for x in inputs], options["abstain"])
        whole, untouched = own(inputs, device), own(inputs, "cpu")
        part = view(whole)
        assert_same(hs.majority_vote(part, **options), expected, device)
        assert_same(whole, untouched, device)
        assert hs.majority_vote_(part, **options) is part
        assert_same(part, expected, device)
        view(untouched).copy_(expected)
        assert_same(whole, untouched, device)


def test_ranks_may_lay_out_one_tensor_differently(device):
    inputs = awkward((2, 3, 5, 7), torch.float32)
    layout = torch.channels_last if hs.rank() % 2 else torch.contiguous_format
    verdict = hs.majority_vote(own(inputs, device).contiguous(memory_format=layout))
    assert_same(verdict, voted(inputs), device)


@pytest.mark.ranks(2, 3)
def test_every_form_votes_alike(device):
    inputs = [awkward((100 + i,), dtype) for i, dtype in enumerate(FLOATS * 2)]
    expected = [voted(x) for x in inputs]
    group = [own(x, device) for x in inputs]
    assert_all_same(hs.grouped_allreduce(group, op=hs.MajorityVote), expected, device)
    # Narrowing would turn the denormals into zeros.
    narrowed = hs.allreduce(group[0], op=hs.MajorityVote, compression=hs.Compression.fp16)
    assert_same(narrowed, expected[0], device)
    assert hs.synchronize(hs.majority_vote_async_(group[0])) is group[0]
    hs.grouped_allreduce_(group[1:], op=hs.MajorityVote)
    assert_all_same(group, expected, device)
    assert not hs.majority_vote(group[0].requires_grad_()).requires_grad


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nonfinite_value_raises_everywhere_and_changes_nothing(dtype, device):
    culprit = hs.size() - 1
    for value, place in [(torch.nan, 0), (torch.inf, 64), (-torch.inf, 130)]:
        inputs = of_all(131, dtype)
        inputs[culprit][place] = value
        tensor = own(inputs, device)
        with pytest.raises(hs.NonFiniteError, match=f"rank {culprit} .*'fc.weight' with a NaN"):
            hs.majority_vote_(tensor, "fc.weight")
        assert_same(tensor, inputs[hs.rank()], device)
    assert_job_is_usable(device)


@pytest.mark.ranks(2, 3, 4, 5)
@pytest.mark.parametrize("abstain", [False, True])
@pytest.mark.parametrize("exchange", [*EXCHANGES, "auto"])
def test_an_exchange_sends_exactly_its_bits(exchange, abstain, device):
    n, planes = hs.size(), 1 + abstain
    numel = 64 * 1024 * n
    verdict_planes = 2 if abstain or n % 2 == 0 else 1
    bits = {"allgather": planes * (n - 1), "sharded": (planes + verdict_planes) * (n - 1) / n}
    before = hs.comm_stats()
    hs.majority_vote(torch.ones(numel, device=device), exchange=exchange, abstain=abstain)
    spent = hs.comm_stats() - before
    expected = bits.get(exchange, min(bits.values())) * numel / 8
    assert spent.bytes_sent - spent.control_bytes_sent == round(expected)
    assert spent.fp32_allreduce_bytes == 8 * numel * (n - 1) // n
