"""Distances of several kinds, and the ballots of local steps as memory holds them."""

import numpy as np

from support import reference as ref
from support.kernel_cases import stored

CODES = ("compact", "whole", "fine")
KINDS = ("ordinary", "heavy-tailed", "spiky", "tied", "borderline")


def distances(rng, kind, rows):
    """Rows of 64 in float64."""
    d = rng.standard_normal((rows, 64))
    few = rng.random(d.shape) < rng.uniform(0, 0.1, (rows, 1))
    if kind == "heavy-tailed":
        return rng.standard_t(rng.uniform(1, 4, (rows, 1)), d.shape)
    if kind == "spiky":
        return np.where(few, d, d * rng.choice([0, 1e-4, 0.05], (rows, 1)))
    if kind == "tied":
        # Equal peaks, and under a largest of 7 also elements halfway between two levels.
        return np.sign(d) * np.where(few, rng.choice([2.5, 3.5, 7], d.shape), abs(d) // 2 / 2)
    if kind == "borderline":
        # Three equal peaks, at about the size from which they are the better code.
        row = np.where(np.arange(64) < 3, rng.uniform(5.4, 5.8, (rows, 1)), 1)
        return np.sign(d) * rng.permuted(row, axis=1)
    return d


def decoded(d, counts, code):
    return ref.compact(d, counts) if code == "compact" else ref.fine(d) if code == "fine" else d


def packed(d, counts, code):
    """A row of uint16 for each Block or FineBlock, or a copy of `d` in the whole code."""
    if code == "whole":
        return d.copy()
    if code == "fine":
        levels, scale = ref.levels_and_scale(d)
        levels = levels.view(np.uint8) & 15
        return np.hstack([levels[:, ::2] | levels[:, 1::2] << 4, _bytes(scale)]).view(np.uint16)
    scale, places, has_peaks = ref.signs_or_peaks(d, counts)
    places = np.sort(places)
    signs = [np.packbits(d < 0, axis=1, bitorder="little"), _bytes(scale[:, None])]
    peaks = [_bytes(np.take_along_axis(d, places, 1)), places, np.full((len(d), 1), 0x80)]
    blocks = np.where(has_peaks[:, None], np.hstack(peaks), np.hstack(signs))
    return blocks.astype(np.uint8).view(np.uint16)


def _bytes(x):
    return stored(ref.rounded(x, "bfloat16"), "bfloat16").view(np.uint8)
