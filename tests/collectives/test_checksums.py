"""The checksum by which replicas, and the frozen weights of a checkpoint, are compared."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from horosign._collectives.checksums import checksums, keys
from support.gpu_habits import HostReads
from support.training import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|quantiz|prototype)")

DTYPES = "float32 float64 float16 bfloat16 float8_e5m2 complex64 complex128 int64 uint16 uint8"


def test_no_two_keys_cancel():
    low = keys(torch.device("cpu")) % 2**33
    assert (low % 2).all() and len(torch.cat([low, 2**33 - low]).unique()) == 2 * len(low)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_order_has_a_checksum_of_its_own(dtype):
    orders = torch.tensor(list(itertools.permutations([0.0, 1, 2, 3, 4]))).to(getattr(torch, dtype))
    assert len(set(checksums(orders))) == 120


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_choice_of_signs_has_a_checksum_of_its_own(dtype):
    signs = torch.tensor(list(itertools.product([0.5, -0.5], repeat=8)), dtype=dtype)
    assert len(set(checksums(signs))) == 256


def test_moves_that_cancel_in_a_sum_are_seen_at_any_distance():
    words = torch.arange(2**19 + 5, dtype=torch.int32)
    moved = [words.clone() for _ in range(20)]
    for power, own in enumerate(moved):
        own[0] += 1
        own[2**power] -= 1
    assert len(set(checksums([words, words.roll(2**12), *moved]))) == 22


def test_equal_values_give_one_checksum_in_any_layout():
    values = normal((2, 3, 300, 301), 0)
    with torch.inference_mode():
        inference = values.clone()
    spaced = torch.stack([values, values], -1)[..., 1]
    last = values.contiguous(memory_format=torch.channels_last)
    assert len(set(checksums([values, inference, spaced, last, (values * -1j).conj().imag]))) == 1
    row = torch.complex(values[0, 0, 0], values[0, 0, 1]).conj().expand(4, -1)
    assert len(set(checksums([row, row.resolve_conj().contiguous()]))) == 1
    twice = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 5, 2], (3,), check_invariants=True)
    assert len(set(checksums([twice, torch.tensor([5.0, 3, 0]).to_sparse()]))) == 1


@pytest.mark.parametrize(
    "kind",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda t: t.to_sparse_bsc((1, 1)),
        lambda t: torch.quantize_per_tensor(t, t.max().item(), 0, torch.qint8),
        lambda t: torch.quantize_per_channel(t, t.amax(1), torch.zeros(2), 0, torch.quint8),
        lambda t: torch.nested.nested_tensor(list(t)),
    ],
)
def test_tensors_that_are_not_dense_are_told_apart_by_places_and_values(kind):
    eye = torch.eye(2)
    first, again, *others = checksums(map(kind, [eye, eye.clone(), eye.flip(0), eye * 2]))
    assert first == again and len({first, *others}) == 3


def test_it_reads_once_and_copies_no_weight_whole():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view and torch.is_tensor(result):
                sizes.append(result.nbytes)
            return result

    model = [torch.ones(2**20, 2).t(), torch.ones(()), torch.ones(0, 3), torch.ones(3) > 0]
    with Sizes(), HostReads() as reads:
        checksums(model)
    assert len(reads.calls) == 1 and max(sizes) <= 2**21
