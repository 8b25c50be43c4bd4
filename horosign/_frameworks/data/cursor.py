"""One process's pass over an iterable data set, and the digests by which passes are compared."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import io
import itertools
import math
import os
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from horosign._job import reports

_DIGEST_BYTES = 8
MOST_KEPT_SAMPLES, _MOST_KEPT_BYTES = 1 << 14, 1 << 26


class _Pickler(pickle.Pickler):
    """Its output is only hashed. torch's own pickle of a tensor holds an address."""

    def persistent_id(self, thing: Any) -> Any:
        """The order of a set of strings differs between processes."""
        return sorted(map(_compared, thing)) if type(thing) in (set, frozenset) else None

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, torch.Tensor):
            return NotImplemented
        flat = thing.detach().to_dense().cpu().flatten()
        values = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return tuple, ((str(thing.dtype), tuple(thing.shape), values.tobytes()),)


def serialised(sample: object) -> bytes | None:
    pickler = _Pickler(file := io.BytesIO())
    pickler.fast = True  # Or equal samples would differ by which of their parts are one object.
    try:
        pickler.dump(sample)
    except Exception:
        return None
    return file.getvalue()


def _compared(sample: object) -> bytes:
    """One that cannot be looked into equals no other, so that no rank leaves it to another."""
    return serialised(sample) or os.urandom(_DIGEST_BYTES)


def hashed(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def digest_of(sample: object) -> bytes:
    return hashed(_compared(sample))


def seed_of(*parts: object) -> int:
    return int(reports.digest(parts), 16)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class Randomness:
    """A stream's own state of the global generators, which dropout and collating leave alone."""

    def __init__(self, seed: int | None = None) -> None:
        """Without a seed, it starts from their present state."""
        self._state = self._present()
        if seed is not None:
            with self.in_use():
                seed_globals(seed)

    @staticmethod
    def _present() -> tuple[Any, Any, torch.Tensor]:
        return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()

    def _swap(self) -> None:
        (python, numpy, own), self._state = self._state, self._present()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()


class Look(NamedTuple):
    samples: int | None  # At most.
    keeps: bool  # Whether it ends where no more can be kept. If not, the pass may start anew.


class Preview(NamedTuple):
    digests: list[bytes]  # Of the first samples, in order.
    is_whole: bool


class Cursor:
    """What a preview has read is kept for the pass, as a stream may not give it twice."""

    def __init__(self, source: Iterable[Any], randomness: Randomness, collate: object) -> None:
        self._source, self._randomness = source, randomness
        # Trainer's collator drops all others, which may differ between hosts, as a path does.
        self._columns = getattr(collate, "signature_columns", None)
        self._samples: Iterator[Any] | None = None
        self._kept: deque[Any] = deque()
        self._digests: list[bytes] = []
        self._previewed_bytes = 0
        self._has_ended = False

    def _read(self, count: int) -> Iterator[Any]:
        if self._samples is None:
            self._samples = iter(self._source)
        return map(self._copy_of, itertools.islice(self._samples, count))

    def _copy_of(self, sample: Any) -> Any:
        """A stream may fill one container again and again."""
        if isinstance(sample, dict) and self._columns is not None:
            return {name: value for name, value in sample.items() if name in self._columns}
        return copy.copy(sample) if isinstance(sample, dict | list) else sample

    def _is_full(self) -> bool:
        return self._previewed_bytes >= _MOST_KEPT_BYTES or len(self._digests) >= MOST_KEPT_SAMPLES

    def preview(self, look: Look) -> Preview:
        keeps_all, most = True, look.samples or math.inf
        with self._randomness.in_use():
            while not (self._has_ended or len(self._digests) >= most):
                if look.keeps and self._is_full():
                    break
                keeps_all = not self._is_full()
                found = list(self._read(1))
                self._has_ended = not found
                for sample in found:
                    self._digests.append(hashed(data := _compared(sample)))
                    self._previewed_bytes += len(data)
                    if keeps_all:
                        self._kept.append(sample)
            if not keeps_all:
                self._start_again()
        return Preview(self._digests, self._has_ended)

    def _start_again(self) -> None:
        self._samples = None
        self._kept = deque(self._read(1))
        if not self._kept:
            raise ValueError(
                f"an evaluation's iterable data set gave {len(self._digests)} samples, and then "
                "none when it was read again. horosign reads a long one twice to compare it with "
                "the other ranks'; open its files or generators inside its __iter__"
            )

    def take(self, count: int) -> list[Any]:
        """Fewer than `count` are the last."""
        taken = [self._kept.popleft() for _ in range(min(count, len(self._kept)))]
        if len(taken) < count:
            with self._randomness.in_use():
                taken += self._read(count - len(taken))
        return taken
