"""horosign.signs, and the way that tensors reach the kernels of the installed extension."""

import doctest
from pathlib import Path

import numpy as np
import pytest
import torch

from horosign import _core, _kernels, signs
from horosign._errors import NonFiniteError
from support import DEVICE
from support import reference as ref

each_dtype = pytest.mark.parametrize("dtype", _kernels.VOTING_DTYPES, ids=ref.name_of)


@pytest.fixture(autouse=True, params=_core.cpu_paths() if DEVICE == "cpu" else ["portable"])
def cpu_path(request, monkeypatch):
    monkeypatch.setenv("HOROSIGN_CPU_PATH", request.param)
    _kernels.cpu_path.cache_clear()
    torch.manual_seed(0)
    yield
    _kernels.cpu_path.cache_clear()


def sample(*shape, dtype=torch.float32):
    """Random values, with zeros of both signs."""
    return (torch.randn(shape) * (torch.rand(shape) < 0.8)).to(DEVICE, dtype)


def votes_of(tensor):
    return ref.ballot(ref.array(tensor)).ravel()


def test_the_examples_in_the_docstrings_are_true():
    failed, tried = doctest.testmod(signs)
    assert tried
    assert not failed


@each_dtype
def test_pack_and_unpack_equal_the_reference_at_any_length_and_offset(dtype):
    for numel in (0, 1, 7, 8, 9, 63, 64, 65, 1000, 20001):
        tensor = sample(numel + 3, dtype=dtype)[3:]
        ballot = signs.pack(tensor)
        assert ballot.device == tensor.device
        assert ref.same_bits(ref.array(ballot), ref.pack(votes_of(tensor)))
        votes = signs.unpack(ballot, numel, dtype=dtype)
        assert (votes.dtype, votes.device) == (dtype, tensor.device)
        np.testing.assert_array_equal(ref.array(votes), votes_of(tensor))


def test_any_strides_pack_in_row_major_order():
    x = sample(3, 4, 5, 6)
    views = [x.transpose(0, 2), x[:, ::2, 1:], x.to(memory_format=torch.channels_last)]
    views += [x[0, 0, 0, 0], x[0, 0, 0].expand(9, 6), x.clone().requires_grad_()]
    for view in views:
        assert ref.same_bits(ref.array(signs.pack(view)), ref.pack(votes_of(view)))


def test_a_lazily_negated_view_packs_as_it_reads():
    view = torch.tensor([1j], device=DEVICE).conj().imag
    assert signs.pack(view).tolist() == [1]


def test_a_slice_of_a_ballot_is_the_ballot_of_a_slice():
    x = sample(400)
    votes = signs.unpack(signs.pack(x)[3:19], 128)
    np.testing.assert_array_equal(ref.array(votes), votes_of(x[24:152]))


@pytest.mark.parametrize("numel", [0, 1, 64, 77, 1024])
def test_count_takes_a_list_or_the_rows_of_a_tensor(numel):
    tensors = sample(6, numel)
    ballots = [signs.pack(row) for row in tensors]
    expected = np.sum([votes_of(row) for row in tensors], axis=0).astype(np.int32)
    for given in (ballots, torch.stack(ballots), torch.stack(ballots, dim=1).T):
        assert ref.same_bits(ref.array(signs.count(given, numel)), expected)


@each_dtype
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_nan_or_an_infinity_is_named_with_its_place(dtype, value):
    tensor = sample(5, 30, dtype=dtype)
    tensor[3, 29] = float(value)
    with pytest.raises(NonFiniteError, match=rf"found {value} at index \(3, 29\)"):
        signs.pack(tensor)


BYTE = torch.zeros(1, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: signs.pack([1.0]), TypeError, "must be a torch.Tensor, not list"),
        (lambda: signs.pack(torch.arange(3)), TypeError, "not torch.int64"),
        (lambda: signs.pack(torch.eye(2).to_sparse()), TypeError, "make it dense"),
        (lambda: signs.pack(torch.ones(2, device="meta")), ValueError, "device 'meta'"),
        (lambda: signs.unpack(BYTE, 9), ValueError, r"9 elements pack into shape \(2,\)"),
        (lambda: signs.unpack(BYTE, 0), ValueError, "0 elements"),
        (lambda: signs.unpack(BYTE, -1), ValueError, "numel is -1"),
        (lambda: signs.unpack(BYTE, 2.0), TypeError, "integer"),
        (lambda: signs.unpack(BYTE.float(), 8), TypeError, "the uint8 tensor"),
        (lambda: signs.unpack(BYTE, 8, dtype=torch.int8), TypeError, "not torch.int8"),
        (lambda: signs.count([], 8), ValueError, "1 to 65535 ballots, not 0"),
        (lambda: signs.count([BYTE] * 65536, 8), ValueError, "not 65536"),
        (lambda: signs.count(BYTE, 8), ValueError, "2-d tensor"),
        (lambda: signs.count([BYTE, BYTE.repeat(2)], 8), ValueError, "ballot 1 has shape"),
        (lambda: signs.count([BYTE, BYTE.to("meta")], 8), ValueError, "ballot 1 is on meta"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_thread_that_flushes_denormals_gets_the_same_bits_and_keeps_its_setting():
    gradient = torch.full((9,), -1e-39, device=DEVICE)
    momentum, flag = torch.zeros_like(gradient), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    ballot = torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)
    slot = np.zeros(1, _kernels.SLOT)
    assert slot.itemsize == _core.SLOT_BYTES
    slot[["gradient", "state0", "numel", "beta1"]] = (
        gradient.data_ptr(),
        momentum.data_ptr(),
        9,
        0.5,
    )
    table = _kernels.table(slot, torch.float32, _kernels.Rule.MOMENTUM)
    denormal = torch.tensor(1e-39)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        _kernels.kernels(gradient.device).cast(table, _kernels.planes(ballot), flag.data_ptr(), 0)
        product = denormal * 2
    finally:
        torch.set_flush_denormal(False)
    assert (ballot.item(), product.item()) == (0x1FF, 0)


def test_avx512_is_the_first_choice_exactly_where_the_processor_has_it():
    if not (info := Path("/proc/cpuinfo")).exists():
        pytest.skip("the processor's flags are unknown")
    has_it = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= set(info.read_text().split())
    assert (_core.cpu_paths()[0] == "avx512") == has_it


def test_an_unknown_cpu_path_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"no CPU path 'sse9' here; use one of: .*portable"):
        _core.cpu_kernels("sse9")
