"""What the codes of local steps promise, checked on the reference that every kernel equals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import reference as ref
from support.kernel_codes import KINDS, distances


@st.composite
def blocks(draw):
    """Rows of 64 at any size that a ballot can hold, and how many elements of each exist."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.just(64) | st.integers(1, 64))
    d = distances(rng, draw(st.sampled_from(KINDS)), 32)
    d = np.clip(np.ldexp(d, draw(st.integers(-150, 118))), -(2.0**120), 2.0**120)
    dtype = draw(st.sampled_from(["float32", "float64"]))
    return ref.rounded(np.where(np.arange(64) < count, d, 0), dtype), count


@given(blocks())
@settings(deadline=None, max_examples=300)
def test_the_fine_code_errs_by_a_fourteenth_of_the_largest(case):
    d, _ = case
    q, d = ref.fine(d), d.astype(np.float64)
    assert (abs(q - d) <= (1 + 2**-7) / 14 * abs(d).max(1, keepdims=True) + 2**-131).all()
    assert not q[d == 0].any()


@given(blocks())
@settings(deadline=None, max_examples=300)
def test_the_compact_code_is_the_better_of_signs_and_peaks(case):
    d, count = case
    q, d = ref.compact(d, count)[:, :count], d[:, :count].astype(np.float64)
    signs = np.where(d < 0, -1, 1) * ref.rounded(abs(d).mean(1, keepdims=True), "bfloat16")
    ranks = np.argsort(np.argsort(-abs(d)))
    peaks = np.where(ranks < 3, ref.rounded(d, "bfloat16"), 0)
    error, of_signs, of_peaks, of_nothing = (((x - d) ** 2).sum(1) for x in (q, signs, peaks, 0))
    # The choice rests on a total that was added up in fp32.
    assert (error <= np.minimum(of_signs, of_peaks) + 2**-18 * of_nothing).all()


@pytest.mark.parametrize("size", [2.0**-133, 1.0, 2.0**127])
def test_a_weight_that_moves_alone_is_sent_whole(size):
    d = np.eye(64, dtype=np.float32) * np.float32(-size)
    assert (ref.compact(d, 64) == d).all()


def test_ordinary_blocks_are_sent_as_signs(rng):
    d = distances(rng, "ordinary", 10_000).astype(np.float32)
    assert ref.compact(d, 64).all(1).mean() > 0.999
