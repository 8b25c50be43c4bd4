"""The kernels of local steps."""

import numpy as np
import pytest

from support import reference as ref
from support.kernel_cases import OFFSETS, Bucket, assert_same, awkward, each_float, stored
from support.kernel_codes import CODES, KINDS, decoded, distances, packed

each_code = pytest.mark.parametrize("code", CODES)


def stretches_of(rng, bucket):
    """Weight, master, shared weight, momentum, size and first block, with a block between two."""
    stretches, word = [], 1
    for t in bucket.tensors:
        more = [None if rng.random() < 0.2 else awkward(rng, t.numel, t.real) for _ in range(2)]
        stretches.append((*t.memory()[1:3], *more, t.numel, word))
        word += -(-t.numel // 64) + 1
    return stretches, word


def measured(server, d, code):
    """The ballot and the flag of one tensor whose distances are `d`."""
    ballot, flag = packed(ref.in_blocks(np.zeros_like(d)), 64, code), np.zeros(1, np.int32)
    stretch = np.zeros_like(d), None, d.copy(), None, d.size, 0
    server.call(
        "measure", [stretch], ref.FLOATS.index(d.dtype.name), CODES.index(code), ballot, flag
    )
    return ballot, flag.item()


def unpacked(server, ballot, dtype, code):
    """What one ballot says, with +0 for both zeros."""
    weight = np.ones((len(ballot), 64), dtype)
    stretches = [(weight, None, None, None, weight.size, 0)]
    step = ballot, 1, len(ballot), None, 0.0, 0.0, True
    server.call("outer_step", stretches, ref.FLOATS.index(dtype), CODES.index(code), *step)
    return 0 - weight


@each_float
@each_code
def test_measure_codes_the_distances(server, rng, dtype, code):
    bucket = Bucket(rng, dtype, "sign")
    kinds = bucket.codes[0], CODES.index(code)
    spoilt = [i % 7 == 0 and t.numel > 0 for i, t in enumerate(bucket.tensors)]
    stretches, words = stretches_of(rng, bucket)
    expected = packed(np.full((words, 64), -3, bucket.tensors[0].real), 64, code)
    ballot, flags = expected.copy(), np.full(len(stretches), 7, np.int32)
    for t, (_, _, shared, _, numel, word) in zip(bucket.tensors, stretches, strict=True):
        w = ref.exact(t.weight, t.master, dtype)
        if shared is not None and rng.random() < 0.5:
            shared[:] = w + rng.standard_normal(numel)
        d = (0 if shared is None else shared) - w
        q = packed(ref.in_blocks(d), ref.in_blocks(np.ones(numel)).sum(1), code).ravel()
        q = q[:numel] if code == "whole" else q
        expected[word:].ravel()[: q.size] = q
    if code == "compact":
        assert 0.2 < np.mean(expected[:, 4] >> 15) < 0.8, "both signs and peaks should occur"
    for offsets in OFFSETS:
        server.call("measure", stretches, *kinds, ballot, flags, offsets=offsets)
        assert_same(ballot, expected)
    assert (flags == 7).all()
    for i in np.flatnonzero(spoilt):
        stretches[i][0][-1:] = stored(ref.rounded([(np.nan, np.inf)[i % 2]], dtype), dtype)
    server.call("measure", stretches, *kinds, ballot, flags)
    assert flags.tolist() == [1 if is_spoilt else 7 for is_spoilt in spoilt]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("code", ["compact", "fine"])
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_of_every_kind_and_size_are_coded_and_decoded(server, rng, dtype, code, kind):
    exponents = [*range(-152, -112), *range(-112, 112, 16), *range(112, 131), -1070, -600, 600]
    exponents = np.repeat(exponents, 8)[:, None]
    d = ref.rounded(np.ldexp(distances(rng, kind, len(exponents)), exponents), dtype)
    ballot, _ = measured(server, d, code)
    assert_same(ballot, packed(d, 64, code))
    assert_same(unpacked(server, ballot, dtype, code), decoded(d, 64, code) + 0)


@pytest.mark.parametrize("code", ["compact", "fine"])
def test_bytes_that_are_all_zero_say_zero(server, code):
    ballot, flag = measured(server, np.zeros(64, np.float32), code)
    assert not ballot.any()
    assert not flag
    assert not unpacked(server, ballot, "float32", code).any()


@pytest.mark.parametrize("code", ["compact", "fine"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_block_that_is_not_finite_stays_so_when_decoded(server, rng, code, value):
    d = np.where(np.eye(64), value, distances(rng, "spiky", 64)).astype(np.float32)
    ballot, flag = measured(server, d, code)
    assert flag
    assert not np.isfinite(unpacked(server, ballot, "float32", code)).any()


def test_a_distance_too_large_for_a_fine_scale_is_flagged(server):
    d = np.eye(1, 64) * 1e40
    assert [measured(server, d, code)[1] for code in CODES] == [0, 0, 1]


@each_float
@each_code
@pytest.mark.parametrize("settles", [False, True])
def test_the_outer_step_applies_the_mean_ballot(server, rng, dtype, code, settles):
    bucket = Bucket(rng, dtype, "sign")
    kinds, real = (bucket.codes[0], CODES.index(code)), bucket.tensors[0].real
    for offsets, voters in zip(OFFSETS, (3, 0, 1), strict=True):
        stretches, words = stretches_of(rng, bucket)
        d = awkward(rng, (voters + 1) * words * 64, real).reshape(-1, 64)
        d = np.where(rng.random((len(d), 1)) < 0.5, d, distances(rng, "ordinary", len(d)))
        d = d.astype(real)
        own, *ballots = decoded(d, 64, code).reshape(voters + 1, -1)
        own = np.zeros_like(own) if voters == 1 else own
        expected = []
        for t, (_, _, s, m, numel, word) in zip(bucket.tensors, stretches, strict=True):
            part = slice(word * 64, word * 64 + numel)
            a, s = ref.mean_of(ballots, own)[part], np.zeros(numel, real) if s is None else s.copy()
            if settles:
                w, m = s - a, m is None or m.copy()
            else:
                move, m = ref.outer_step(a, m, 0.7, 0.6)
                w, s = ref.exact(t.weight, t.master, dtype) + (own[part] - move), s - move
            expected.append((stored(ref.rounded(w, dtype), dtype), w, s, m))
        given = packed(d[words:], 64, code), voters, words
        given += (None if voters == 1 else packed(d[:words], 64, code), 0.7, 0.6, settles)
        server.call("outer_step", stretches, *kinds, *given, offsets=offsets)
        for stretch, wanted in zip(stretches, expected, strict=True):
            for actual, values in zip(stretch, wanted, strict=False):
                if actual is not None:
                    assert_same(actual, values)
