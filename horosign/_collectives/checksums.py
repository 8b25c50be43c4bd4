"""Checksums of tensors' bits, taken on their own devices.

The words of a tensor, in the order of its indices, are cut into rows. Each word is multiplied by a
key for its place in the row, the products are added modulo 2**64, and the host hashes the rows'
sums. Integers that wrap around give the same sum in any order, and so on any device.

Checkpoints of format 2 hold these checksums, so the constants cannot change within that format.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from horosign import _kernels, _torch

_ROW_WORDS = 1 << 12
_BLOCK_ELEMENTS = 1 << 18  # Enough to hide the cost of a call, with 2 MB of products for fp32.
_COLUMNS = 1021  # A prime, which divides no usual stride.
# Of at most 32 bits, so that even a change in a word's top bit moves 33 bits of the sum.
_WORDS = {1: torch.int8, 2: torch.int16}


@functools.cache
def keys(device: torch.device) -> torch.Tensor:
    """Odd, and no two equal or opposite modulo 2**33.

    So a row's sum always changes with one word, and with two that move alike or oppositely, as in
    a swap. Any other change is missed about once in 2**32 times at worst.
    """
    drawn = np.frombuffer(hashlib.shake_128(b"horosign").digest(8 * _ROW_WORDS), "<i8")
    return torch.from_numpy(drawn | 1).to(device)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return []
    tensor = tensor.detach()
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scales = torch.tensor([tensor.q_scale(), tensor.q_zero_point()], dtype=torch.float64)
            return [tensor.int_repr(), scales]
        return [
            tensor.int_repr(),
            tensor.q_per_channel_scales(),
            tensor.q_per_channel_zero_points(),
        ]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.is_sparse and not tensor.is_coalesced():
        try:
            tensor = tensor.coalesce()
        except RuntimeError:  # Values that torch cannot add, such as float8, have no other form.
            return _torch.inner_tensors(tensor)
    inner = _torch.inner_tensors(tensor)
    if inner and tensor.layout != torch.strided and not tensor.is_nested:
        return [*(indices.long() for indices in inner[:-1]), inner[-1]]
    return [part for own in inner for part in _dense_parts(own)] if inner else [tensor]


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views, cut by the shape alone, so that no layout is ever copied whole."""
    if tensor.numel() <= _BLOCK_ELEMENTS:
        yield tensor
    elif rows := _BLOCK_ELEMENTS // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _blocks(row)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(_WORDS.get(tensor.dtype.itemsize, torch.int32))


def _row_sums(block: torch.Tensor) -> Iterator[torch.Tensor]:
    words = _words(block).long()
    whole, rest = divmod(len(words), _ROW_WORDS)
    if whole:
        yield words[: len(words) - rest].view(whole, -1).mul_(keys(words.device)).sum(1)
    if rest:
        yield words[-rest:].mul_(keys(words.device)[:rest]).sum(0, keepdim=True)


def checksums(tensors: Iterable[torch.Tensor]) -> list[str]:
    """One for each tensor, whatever its device and strides, with one read from each device."""
    readouts = []
    for tensor in tensors:
        blocks = (block for part in _dense_parts(tensor) if part.numel() for block in _blocks(part))
        readouts.append(_kernels.Readout(*(sums for block in blocks for sums in _row_sums(block))))
    _kernels.read(readouts)
    return [hashlib.blake2b(repr(r.values).encode(), digest_size=8).hexdigest() for r in readouts]


def quick_checksum(tensors: Iterable[torch.Tensor | None]) -> str:
    """One for all, at the speed of memory. It misses only changes that cancel within a column."""
    totals: dict[torch.device, torch.Tensor] = {}
    for number, tensor in enumerate(tensors):
        if tensor is None:
            continue
        for words in map(_words, _dense_parts(tensor)):
            if (total := totals.get(words.device)) is None:
                # Wider than a word, or the sign bits of two negated tensors would cancel.
                total = totals[words.device] = words.new_zeros(_COLUMNS, dtype=torch.int64)
            rows, rest = divmod(len(words), _COLUMNS)
            total[:rest].add_(words[rows * _COLUMNS :], alpha=2 * number + 1)
            if rows:
                columns = words[: rows * _COLUMNS].view(rows, -1).sum(0, dtype=words.dtype)
                total.add_(columns, alpha=2 * number + 1)
    _kernels.read([readout := _kernels.Readout(*totals.values())])
    return hashlib.blake2b(np.array(readout.values, np.int64).tobytes(), digest_size=6).hexdigest()
