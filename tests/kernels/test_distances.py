"""The kernels of local steps."""

import numpy as np
import pytest

import reference as ref
from kernel_cases import (
    OFFSETS,
    Bucket,
    assert_same,
    awkward,
    each_float,
    stored,
)

BLOCK = np.dtype([("negative", "u1", 8), ("scale", "u2")])


def packed(q, whole):
    """A ballot of local steps as memory holds it."""
    if whole:
        return q.copy()
    blocks = np.zeros(len(q), BLOCK)
    blocks["negative"] = np.packbits(np.signbit(q), axis=1, bitorder="little")
    blocks["scale"] = stored(np.abs(q[:, 0]).astype(np.float32), "bfloat16")
    return blocks.view(np.uint16)


def stretches_of(rng, bucket):
    """Weight, master, shared weight, momentum, size and first block, with a block between two."""
    stretches, word = [], 1
    for t in bucket.tensors:
        more = [None if rng.random() < 0.2 else awkward(rng, t.numel, t.real) for _ in range(2)]
        stretches.append((*t.memory()[1:3], *more, t.numel, word))
        word += -(-t.numel // 64) + 1
    return stretches, word


@each_float
@pytest.mark.parametrize("whole", [False, True])
def test_measure_gives_distances_or_their_signs_and_scales(server, rng, dtype, whole):
    bucket = Bucket(rng, dtype, "sign")
    spoilt = [i % 7 == 0 and t.numel > 0 for i, t in enumerate(bucket.tensors)]
    stretches, words = stretches_of(rng, bucket)
    expected = np.full((words, 64), -3, bucket.tensors[0].real)
    ballot, flags = packed(expected, whole), np.full(len(stretches), 7, np.int32)
    for t, (_, _, shared, _, numel, word) in zip(bucket.tensors, stretches, strict=True):
        d = (0 if shared is None else shared) - ref.exact(t.weight, t.master, dtype)
        q = ref.scaled_signs(ref.in_blocks(d), ref.in_blocks(np.ones(numel)).sum(1))
        expected[word:].ravel()[: numel if whole else q.size] = d if whole else q.ravel()
    for offsets in OFFSETS:
        server.call("measure", stretches, bucket.codes[0], whole, ballot, flags, offsets=offsets)
        assert_same(ballot, packed(expected, whole))
    assert (flags == 7).all()
    for i in np.flatnonzero(spoilt):
        stretches[i][0][-1:] = stored(ref.rounded([(np.nan, np.inf)[i % 2]], dtype), dtype)
    server.call("measure", stretches, bucket.codes[0], whole, ballot, flags)
    assert flags.tolist() == [1 if is_spoilt else 7 for is_spoilt in spoilt]


@each_float
@pytest.mark.parametrize("whole", [False, True])
def test_the_outer_step_moves_both_weights_by_the_mean_ballot(server, rng, dtype, whole):
    bucket = Bucket(rng, dtype, "sign")
    real = bucket.tensors[0].real
    for offsets, voters in zip(OFFSETS, (3, 0, 1), strict=True):
        stretches, words = stretches_of(rng, bucket)
        q = awkward(rng, (voters + 1) * words * 64, real).reshape(-1, 64)
        q = q if whole else ref.scaled_signs(q, 64)
        own, *ballots = q.reshape(voters + 1, -1)
        own = np.zeros_like(own) if voters == 1 else own
        expected = []
        for t, (_, _, s, m, numel, word) in zip(bucket.tensors, stretches, strict=True):
            part = slice(word * 64, word * 64 + numel)
            move, m = ref.outer_step(ref.mean_of(ballots, own)[part], m, 0.7, 0.6)
            w = ref.exact(t.weight, t.master, dtype) + (own[part] - move)
            expected.append((stored(ref.rounded(w, dtype), dtype), w, s is None or s - move, m))
        given = packed(q[words:], whole), voters, words
        given += (None if voters == 1 else packed(q[:words], whole), 0.7, 0.6)
        server.call("outer_step", stretches, bucket.codes[0], whole, *given, offsets=offsets)
        for stretch, wanted in zip(stretches, expected, strict=True):
            for actual, values in zip(stretch, wanted, strict=False):
                if actual is not None:
                    assert_same(actual, values)
