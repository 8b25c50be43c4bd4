"""Awkward inputs for the kernels, laid out as memory holds them."""

import numpy as np
import pytest

from support import reference as ref

DTYPES = ref.FLOATS + ref.INTEGERS
RULES = ("sign", "momentum", "adamw", "carry")
OPS = ("sum", "min", "max", "product")
# Every place in a vector and in a word, then the edges of a GPU's warp, round and tile.
LENGTHS = [*range(67), *(n + d for n in (128, 256, 2048, 8192) for d in (-1, 0, 1)), 16384 + 77]
OFFSETS = [(0,), (1,), (0, 3, 2, 0, 1, 4, 5)]
PAINT = 0xA5A5A5A5A5A5A5A5

each_float = pytest.mark.parametrize("dtype", ref.FLOATS)
each_rule = pytest.mark.parametrize("rule", RULES)


def stored(x, dtype):
    """A copy of a reference array, as memory holds it."""
    return (x.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else x.copy()


def loaded(x, dtype):
    return (x.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else x


def awkward(rng, n, dtype):
    """Finite values of many sizes, among them both zeros, denormals and the smallest normals."""
    tiny = np.finfo("float32" if dtype == "bfloat16" else dtype).tiny.item()
    least = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149}.get(dtype, 5e-324)
    special = rng.choice([0.0, 0.0, least, tiny / 2, tiny, 1.05 * tiny, 1.0], n)
    usual = rng.standard_normal(n) * 10.0 ** rng.integers(-6, 3, n)
    return ref.rounded(
        np.where(rng.random(n) < 0.4, special, usual) * rng.choice([-1, 1], n), dtype
    )


def plane(bits):
    return np.packbits(np.pad(bits, (0, -len(bits) % 64)), bitorder="little").view(np.uint64)


def planes(signs, two_bit):
    return plane(signs < 0), plane(signs != 0) if two_bit else None


def assert_same(actual, expected):
    if not ref.same_bits(actual, expected):
        np.testing.assert_array_equal(actual, expected, strict=True)
        pytest.fail("a zero has the wrong sign")


class Tensor:
    """A slot with random contents, and what the reference makes of it."""

    def __init__(self, rng, numel, dtype, rule):
        real = np.dtype(ref.arithmetic_type(dtype)).name
        self.numel, self.dtype, self.rule, self.real = numel, dtype, rule, real
        self.gradient = awkward(rng, numel, dtype)
        self.state = [awkward(rng, numel, real) for _ in range((0, 1, 3, 1)[RULES.index(rule)])]
        if rule == "adamw":
            self.state[1] = np.abs(self.state[1])
        self.master = awkward(rng, numel, real)
        moved = rng.random(numel) < 0.3
        self.weight = np.where(moved, awkward(rng, numel, dtype), ref.rounded(self.master, dtype))
        if dtype == real or rng.random() < 0.2:
            self.master = None
        self.zero = rng.choice([-1, 1])
        betas = [(0.9, 0.99), (0.9, 0.9), (0.0, 0.5), (rng.random(), rng.random())][rng.integers(4)]
        self.scalars = (*betas, 1e-8, *(1 - beta**3 for beta in betas))
        self.lr, self.decay = 10 ** rng.uniform(-5, -1), rng.choice([1.0, 0.999])

    def update(self):
        g = np.zeros(self.numel) if self.gradient is None else self.gradient
        g = g.astype(self.real)
        if self.rule == "momentum":
            return ref.momentum_rule(g, self.state, *self.scalars[:2])
        if self.rule == "carry":
            return ref.carry_rule(g, self.state)
        return (g, []) if self.rule == "sign" else ref.adamw_rule(g, self.state, *self.scalars)

    def ballot(self, two_bit):
        zero = 1 if self.rule in ("adamw", "carry") else 0 if two_bit else self.zero
        return ref.ballot(self.update()[0], zero)

    def memory(self):
        """Copies of gradient, weight, master and state, for a kernel to work on."""
        own = [None if x is None else stored(x, self.dtype) for x in (self.gradient, self.weight)]
        return own + [None if x is None else x.copy() for x in [self.master, *self.state]]

    def slot(self, memory, first_word):
        pointers = [*memory, None, None, None][:6]
        place = (self.numel, first_word, int(self.zero < 0))
        return (*pointers, *place, *self.scalars, self.lr, self.decay)


class Bucket:
    """Tensors laid out in planes, with a painted word before each and after the last."""

    def __init__(self, rng, dtype, rule, lengths=LENGTHS):
        self.tensors = [Tensor(rng, n, dtype, rule) for n in rng.permutation(lengths)]
        self.codes = (DTYPES.index(dtype), RULES.index(rule))

    def planes(self, signs, two_bit):
        gap = np.array([PAINT], np.uint64)
        rows = zip(*(planes(s, True) for s in signs), strict=True)
        both = [np.concatenate([gap, *(x for part in row for x in (part, gap))]) for row in rows]
        return both[0], both[1] if two_bit else None

    def run(self, server, kernel, *arguments, offsets=(0,)):
        """Returns each tensor's memory afterwards."""
        memories, slots, word = [t.memory() for t in self.tensors], [], 1
        for tensor, memory in zip(self.tensors, memories, strict=True):
            slots.append(tensor.slot(memory, word))
            word += -(-tensor.numel // 64) + 1
        server.call(kernel, slots, *self.codes, *arguments, offsets=offsets)
        return memories

    def cast(self, server, two_bit=False, offsets=(0,)):
        ballot = self.planes([np.zeros(t.numel) for t in self.tensors], two_bit)
        for words in ballot[: 1 + two_bit]:
            words[...] = PAINT
        flags = np.full(len(self.tensors), 7, np.int32)
        return ballot, flags, self.run(server, "cast", ballot, flags, offsets=offsets)

    def verdicts(self, rng, two_bit):
        return [rng.choice([-1, 0, 1] if two_bit else [-1, 1], t.numel) for t in self.tensors]
