"""The kernels of a voting step and of the collectives."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from horosign import _core
from support import reference as ref
from support.kernel_cases import (
    DTYPES,
    LENGTHS,
    OFFSETS,
    OPS,
    PAINT,
    Bucket,
    Tensor,
    assert_same,
    awkward,
    each_float,
    each_rule,
    loaded,
    plane,
    planes,
    stored,
)

seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)


@each_float
@each_rule
def test_cast_packs_the_rules_signs_and_changes_nothing_else(server, rng, dtype, rule):
    bucket = Bucket(rng, dtype, rule)
    for tensor in bucket.tensors[::9]:
        tensor.gradient = None
    for two_bit in (False, True):
        # A zero takes its side in the first plane, which is no vote where the second marks it.
        sides, signs = ([t.ballot(two) for t in bucket.tensors] for two in (False, True))
        expected = bucket.planes(sides, False)[0], bucket.planes(signs, two_bit)[1]
        for offsets in OFFSETS[:: 1 + two_bit]:
            ballot, flags, memories = bucket.cast(server, two_bit, offsets)
            np.testing.assert_equal(ballot, expected)
            assert (flags == 7).all()
    for tensor, memory in zip(bucket.tensors, memories, strict=True):
        for after, before in zip(memory, tensor.memory(), strict=True):
            assert before is None or after.tobytes() == before.tobytes()


@each_float
@each_rule
def test_cast_flags_just_the_tensors_that_are_not_finite(server, rng, dtype, rule):
    places = [(n, n - 1) for n in (1, 7, 8, 65, 8193)] + [(70, i) for i in range(0, 70, 3)]
    places += [(8192, i) for i in (0, 2049, 8191)]
    bucket = Bucket(rng, dtype, rule, [0])
    expected = [7]
    for i, (numel, place) in enumerate(places):
        good, bad = Tensor(rng, numel, dtype, rule), Tensor(rng, numel, dtype, rule)
        spoiled = [bad.gradient, *bad.state]
        spoiled[i % len(spoiled)][place] = (np.nan, np.inf, -np.inf)[i % 3]
        bucket.tensors += [bad, good]
        expected += [1, 7]
    assert bucket.cast(server)[1].tolist() == expected


def test_a_square_that_overflows_is_flagged(server, rng):
    bucket = Bucket(rng, "float32", "adamw", [5])
    bucket.tensors[0].gradient[2] = 1e20
    assert bucket.cast(server)[1] == 1


def test_lanes_past_the_end_raise_no_flag(server, rng):
    """With no eps, a lane of zeros would divide 0 by 0."""
    bucket = Bucket(rng, "float32", "adamw", [3])
    bucket.tensors[0].gradient[:] = 1
    bucket.tensors[0].scalars = (0.9, 0.99, 0.0, 0.1, 0.01)
    assert bucket.cast(server)[1] == 7


@each_float
def test_the_largest_number_is_finite_and_a_nan_votes_by_its_sign_bit(server, rng, dtype):
    largest = 255 * 2.0**120 if dtype == "bfloat16" else np.finfo(dtype).max
    bucket = Bucket(rng, dtype, "sign", [2, 2])
    bucket.tensors[0].gradient[:] = largest, -largest
    bucket.tensors[1].gradient[:] = np.copysign(np.nan, [-1, 1])
    (negative, _), flags, _ = bucket.cast(server)
    assert (negative[1], negative[3], *flags) == (0b10, 0b01, 7, 1)


@each_float
@each_rule
def test_commit_stores_the_state_and_moves_the_weights(server, rng, dtype, rule):
    bucket = Bucket(rng, dtype, rule)
    for tensor in bucket.tensors[::9]:
        tensor.gradient = None
    for tensor in bucket.tensors[::11]:
        tensor.weight = tensor.master = None
    for offsets, two_bit in zip(OFFSETS, (True, False, True), strict=True):
        verdicts = bucket.verdicts(rng, two_bit)
        memories = bucket.run(server, "commit", bucket.planes(verdicts, two_bit), offsets=offsets)
        for t, verdict, memory in zip(bucket.tensors, verdicts, memories, strict=True):
            _, weight, master, *state = memory
            for actual, expected in zip(state, t.update()[1], strict=True):
                assert_same(actual, expected)
            if t.weight is not None:
                moved = ref.apply_verdict(t.weight, t.master, verdict, t.lr, t.decay, dtype)
                assert_same(loaded(weight, dtype), moved[0])
            if t.master is not None:
                assert_same(master, moved[1])


@each_float
def test_advance_replaces_the_local_step_and_flags_just_the_edited_tensors(server, rng, dtype):
    bucket = Bucket(rng, dtype, "sign")
    for offsets, two_bit in zip(OFFSETS, (True, False, True), strict=True):
        signs = [bucket.verdicts(rng, two_bit) for _ in range(3)]
        tracks, expected, word = [], [], 1
        for i, t in enumerate(bucket.tensors):
            moves = [
                None if rng.random() < 0.2 else (s[i], t.lr * (1 + k), t.decay)
                for k, s in enumerate(signs)
            ]
            shared = awkward(rng, t.numel, t.real)
            if t.real != dtype:
                shared = np.where(rng.random(t.numel) < 0.5, shared, t.weight.astype(t.real))
            weight = ref.rounded(shared, dtype)
            weight = ref.advance(weight, shared, None, None, moves[0], dtype)[0]
            if i % 3 == 0:
                weight[-1:] = -weight[-1:]
            expected.append(ref.advance(weight, shared, *moves, dtype))
            factors = tuple((0.0, 1.0) if move is None else move[1:] for move in moves)
            tracks.append((stored(weight, dtype), shared.copy(), t.numel, word, factors))
            word += -(-t.numel // 64) + 1
        flags = np.full(len(tracks), 7, np.int32)
        bits = tuple(bucket.planes(own, two_bit) for own in signs)
        server.call("advance", tracks, bucket.codes[0], bits, flags, offsets=offsets)
        for track, (weight, shared, _) in zip(tracks, expected, strict=True):
            assert_same(loaded(track[0], dtype), weight)
            assert_same(track[1], shared)
        edited = [i % 3 == 0 and t.numel > 0 for i, t in enumerate(bucket.tensors)]
        assert flags.tolist() == [1 if is_edited else 7 for is_edited in edited]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_weight_is_read_and_rounded_exactly(server, rng, dtype):
    """Halving makes ties among denormals, 1.5 among normal numbers, and the largest overflow."""
    patterns = np.arange(2**16, dtype=np.uint16)
    weights = loaded(patterns, dtype) if dtype == "bfloat16" else patterns.view(dtype)
    bucket = Bucket(rng, dtype, "sign", [2**16] * 3)
    for tensor, decay in zip(bucket.tensors, (0.5, 1.5, 1.0003), strict=True):
        tensor.weight, tensor.master, tensor.decay = weights, None, decay
    ties = np.zeros(2**16)
    memories = bucket.run(server, "commit", bucket.planes([ties] * 3, True))
    for t, memory in zip(bucket.tensors, memories, strict=True):
        expected, _ = ref.apply_verdict(weights, None, ties, t.lr, t.decay, dtype)
        assert_same(loaded(memory[1], dtype), expected)


@each_float
def test_unpack_writes_minus_one_plus_zero_or_one(server, rng, dtype):
    bucket = Bucket(rng, dtype, "sign")
    for offsets, two_bit in zip(OFFSETS, (True, False, True), strict=True):
        verdicts = bucket.verdicts(rng, two_bit)
        memories = bucket.run(server, "unpack", bucket.planes(verdicts, two_bit), offsets=offsets)
        for verdict, memory in zip(verdicts, memories, strict=True):
            assert_same(loaded(memory[1], dtype), ref.rounded(verdict, dtype))


def test_a_bucket_may_hold_thousands_of_tensors_or_only_empty_ones(server, rng):
    for lengths in (rng.integers(0, 9, 1100), [0, 0]):
        bucket = Bucket(rng, "float32", "sign", lengths)
        expected = bucket.planes([t.ballot(False) for t in bucket.tensors], False)
        np.testing.assert_equal(bucket.cast(server)[0], expected)


def close_votes(rng, voters, words, two_bit):
    """Ballots where ties, narrow wins and unanimous votes are all common."""
    numel = 64 * words
    zeros = rng.integers(0, voters + 1, numel) * (rng.random(numel) < 0.7) * two_bit
    narrow = (voters - zeros) // 2 + rng.integers(-1, 3, numel)
    against = np.where(rng.random(numel) < 0.6, narrow, rng.integers(-2, voters + 3, numel))
    seat = rng.permuted(np.broadcast_to(np.arange(voters)[:, None], (voters, numel)), axis=0)
    return np.where(seat < zeros, 0, np.where(seat < zeros + against, -1, 1))


def check_tally(server, rng, voters, words, two_bit, in_place=False):
    votes = close_votes(rng, voters, words, two_bit)
    ballots = [planes(row, two_bit) for row in votes]
    can_tie = two_bit or voters % 2 == 0
    negative, nonzero = ballots[rng.integers(voters)] if in_place else (None, None)
    fresh = np.full((2, words), PAINT, np.uint64)
    verdict = (
        fresh[0] if negative is None else negative,
        fresh[1] if nonzero is None and can_tie else nonzero,
    )
    server.call("tally", ballots, words, verdict, False, None, None, offsets=OFFSETS[2])
    np.testing.assert_equal(verdict, planes(ref.tally(votes), can_tie))


def check_carry(server, rng, voters, words, in_place=False):
    def carry_planes(k):
        u = k // 2 + voters // 2
        return np.array([plane(u >> p & 1) for p in range((voters - 1).bit_length())], np.uint64)

    k = 2 * (rng.integers(0, voters, 64 * words) - voters // 2)
    votes = close_votes(rng, voters, words, False)
    ballots = [planes(row, False) for row in votes]
    verdict = ballots[-1] if in_place else (np.full(words, PAINT, np.uint64), None)
    carry, after = carry_planes(k), ~carry_planes(k)
    server.call("tally", ballots, words, verdict, True, carry, after, offsets=OFFSETS[2])
    expected, next_k = ref.tally_with_carry(votes, k)
    np.testing.assert_equal(verdict, planes(expected, False))
    np.testing.assert_equal((carry, after), (carry_planes(k), carry_planes(next_k)))


@pytest.mark.parametrize("in_place", [False, True])
def test_the_tally_of_a_few_voters_is_their_majority_at_any_length(server, rng, in_place):
    for voters in range(1, 18):
        for words in (0, 1, 2, 3, 4, 5, 9, *((255, 257) if voters == 4 else ())):
            check_tally(server, rng, voters, words, False, in_place)
            check_tally(server, rng, voters, words, True, in_place)
            check_carry(server, rng, voters, words, in_place)


@seeded
@given(st.integers(1, 1000), st.integers(1, 5), st.integers(0, 2**32))
@example(255, 5, 0)
@example(256, 5, 0)
@example(1000, 5, 0)
def test_the_tally_is_exact_for_up_to_a_thousand_voters(server, voters, words, seed):
    rng = np.random.default_rng(seed)
    form = seed % 3 if seed else None
    if form in (0, None):
        check_tally(server, rng, voters, words, False)
    if form in (1, None):
        check_tally(server, rng, voters, words, True)
    if form in (2, None):
        check_carry(server, rng, voters, words)


def test_the_counters_hold_the_most_voters(server):
    votes = np.repeat([-1, 0, 1, -1], 16)
    verdict = planes(np.zeros(64), True)
    ballots = [planes(votes, True)] * _core.MAX_VOTERS
    server.call("tally", ballots, 1, verdict, False, None, None)
    np.testing.assert_equal(verdict, planes(votes, True))


def test_count_gives_each_elements_sum(server, rng):
    for numel in LENGTHS:
        votes = rng.choice([-1, 1], (300 if numel == 65 else rng.integers(1, 9), numel))
        sums = np.full(numel, 99, np.int32)
        server.call("count", [planes(v, False) for v in votes], numel, sums, offsets=OFFSETS[2])
        np.testing.assert_array_equal(sums, votes.sum(0))


@pytest.mark.parametrize("words", [0, 1, 257, 128 * 256 + 5])
def test_compare_adds_up_agreement_where_neither_is_zero(server, rng, words):
    a, b = rng.integers(-1, 2, (2, 64 * words), np.int8)
    for two_bits in ((False, False), (True, False), (False, True), (True, True)):
        x, y = (v if two else v | 1 for v, two in zip((a, b), two_bits, strict=True))
        counts = np.array([5, 3], np.int64)
        server.call("compare", planes(x, two_bits[0]), planes(y, two_bits[1]), words, counts)
        assert counts.tolist() == [5 + np.count_nonzero(x * y), 3 + np.count_nonzero(x * y < 0)]


def dense(rng, n, dtype):
    if dtype in ref.FLOATS:
        extreme = rng.choice([np.nan, np.inf, -np.inf, 6e4, 3e38], n)
        return ref.rounded(np.where(rng.random(n) < 0.03, extreme, awkward(rng, n, dtype)), dtype)
    limits = np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, n, dtype, endpoint=True)
    usual = rng.choice([limits.min, limits.max, *range(max(limits.min, -7), 8)], n).astype(dtype)
    return np.where(rng.random(n) < 0.3, anywhere, usual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_reduce_scales_and_combines_in_order(server, rng, dtype, op):
    factors = [(1.0, 1.0, 1), (1.0, 1.0, 3), (0.1, 1.0, 1), (1.0, -2.5, 1), (1.7, 0.3, 7)]
    for i, numel in enumerate([0, 1, 3, 8, 15, 16, 17, 31, 32, 33, 63, 100, 129, 200, 4099]):
        prescale, postscale, divisor = factors[i % 5]
        values = [dense(rng, numel, dtype) for _ in range((2, 1, 3, 8)[i % 4])]
        sources = [stored(x, dtype) for x in values]
        output = sources[-1] if i % 2 else np.zeros_like(sources[0])
        call = (sources, output, numel, DTYPES.index(dtype), OPS.index(op), *factors[i % 5])
        server.call("reduce", *call, offsets=OFFSETS[i // 2 % 3])
        scales = {"prescale": prescale, "postscale": postscale, "divisor": divisor}
        expected = ref.reduce(values, op, **scales, dtype=dtype, gpu=server.is_gpu)
        assert_same(loaded(output, dtype), expected)


def test_an_integer_average_is_exact_and_truncates_toward_zero(server):
    sources = [np.array([-7, 2**62 + 3], np.int64), np.zeros(2, np.int64)]
    server.call("reduce", sources, sources[0], 2, DTYPES.index("int64"), 0, 1.0, 1.0, 2)
    assert sources[0].tolist() == [-3, 2**61 + 1]


@pytest.mark.parametrize("offsets", [(0,), (4, 8), (2, 0), (1, 0), (3, 16, 6, 12, 0)])
def test_copy_moves_ranges_of_any_size_and_alignment(server, rng, offsets):
    sizes = [0, 1, 2, 3, 15, 16, 17, 0, 255, 4097, 16383, 16384, 16385, 40001]
    sources = [rng.integers(0, 256, n, np.uint8) for n in sizes]
    copies = [(~source, source.copy(), len(source)) for source in sources]
    server.call("copy", copies, offsets=offsets)
    np.testing.assert_equal([copy[:2] for copy in copies], [(x, x) for x in sources])
