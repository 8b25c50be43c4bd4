"""The one reference: what every kernel, exchange and optimizer must compute, bit for bit.

Everything is NumPy, one rounded operation at a time. NumPy has no bfloat16, so dtypes go by name
and a "bfloat16" array is a float32 array whose values bfloat16 can hold.
"""

import functools

import numpy as np

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")

quiet = np.errstate(all="ignore")


def name_of(dtype):
    """The name of a torch or NumPy dtype, or of one that is a name already."""
    return str(dtype).removeprefix("torch.")


def array(tensor):
    """A copy of a torch tensor, in this module's form."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if name_of(tensor.dtype) == "bfloat16" else tensor).numpy().copy()


def arithmetic_type(dtype):
    return np.float64 if name_of(dtype) == "float64" else np.float32


@quiet
def rounded(x, dtype):
    """`x` rounded to `dtype`, to nearest and ties to even."""
    if name_of(dtype) != "bfloat16":
        return np.asarray(x).astype(name_of(dtype))
    x = np.asarray(x, np.float32)
    bits = x.view(np.uint32)
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return np.where(np.isnan(x), x, bits.astype(np.uint32).view(np.float32))


def same_bits(a, b):
    """Whether two arrays are equal, telling -0.0 from 0.0 and no NaN from another."""
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return bool(np.all((a == b) & (np.signbit(a) == np.signbit(b)) | (a != a) & (b != b)))


def zero_vote(rank, size, step):
    """How a zero votes in a one-bit ballot."""
    return -1 if ((rank + step // 2) % size + step) % 2 else 1


def ballot(x, zero=1):
    """-1 or +1 for each element, and `zero` for zeros of either sign."""
    return np.where(x == 0, zero, np.where(np.signbit(x), -1, 1))


def pack(signs):
    """The bytes of a one-bit ballot."""
    return np.packbits(np.ravel(signs) < 0, bitorder="little")


def tally(ballots):
    return np.sign(np.sum(ballots, axis=0))


def tally_with_carry(ballots, k):
    """The verdict, which is never 0, and the new carry."""
    s = k + np.sum(ballots, axis=0)
    verdict = np.where(s < 0, -1, 1)
    return verdict, s - len(ballots) * verdict


def vote(values, abstain=True, step=0):
    """The verdict on one array from each rank, in their dtype."""
    size = len(values)
    ballots = [ballot(x, 0 if abstain else zero_vote(r, size, step)) for r, x in enumerate(values)]
    return tally(ballots).astype(values[0].dtype)


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x.dtype.type(0), x)


def blend(beta, old, new):
    real = old.dtype.type
    return real(beta) * old + real(1 - beta) * new


@quiet
def momentum_rule(g, state, beta1, beta2):
    """What Signum and Lion vote on, and their new state."""
    (m,) = state
    return blend(beta1, m, g), [flushed(blend(beta2, m, g))]


@quiet
def adamw_rule(g, state, beta1, beta2, eps, bias1, bias2):
    """What SignAdamW votes on, and its new state."""
    real = g.dtype.type
    m, v, c = state
    m, v = blend(beta1, m, g), blend(beta2, v, g * g)
    u = (m / real(bias1)) / (np.sqrt(v / real(bias2)) + real(eps))
    value, carry = carry_rule(u, [c])
    return value, [flushed(m), flushed(v), *carry]


@quiet
def carry_rule(u, state):
    """What SignMuon votes on, given a matrix's direction, and its new carry."""
    real = u.dtype.type
    value = state[0] + np.clip(u, real(-1), real(1))
    return value, [flushed(value - ballot(value).astype(real))]


def exact(weight, master, dtype):
    """The master where the weight is its rounding, else the weight. `master` may be None."""
    w = weight.astype(arithmetic_type(dtype))
    if master is None:
        return w
    held = rounded(master, dtype)
    return np.where((held == weight) & (np.signbit(held) == np.signbit(weight)), master, w)


@quiet
def apply_verdict(weight, master, verdict, lr, decay, dtype):
    """The new weight and its master. `master` is None where there is none yet."""
    real = arithmetic_type(dtype)
    w = exact(weight, master, dtype) * real(decay) - real(lr) * verdict.astype(real)
    return rounded(w, dtype), w


@quiet
def advance(weight, shared, placed, verdict, local, dtype):
    """The new weight, the new shared weight, and where the old weight had been edited.

    Each of the three moves is (signs, lr, decay), or None.
    """
    real = arithmetic_type(dtype)

    def moved(w, move):
        return w if move is None else w * real(move[2]) - real(move[1]) * move[0].astype(real)

    held = rounded(moved(shared, placed), dtype)
    edited = (held != weight) | (np.signbit(held) != np.signbit(weight))
    shared = moved(np.where(edited, weight.astype(real), shared), verdict)
    return rounded(moved(shared, local), dtype), shared, edited


class Training:
    """One parameter under "SignSGD", "Signum", "Lion" or "SignAdamW", on all ranks at once.

    `weight` and the settings are attributes, which may be changed between steps.
    """

    def __init__(
        self,
        optimizer,
        weight,
        ranks,
        lr,
        *,
        dtype=None,
        momentum=0.9,
        betas=(0.9, 0.99),
        eps=1e-8,
        weight_decay=None,
        abstain=False,
    ):
        self.optimizer, self.ranks, self.abstain = optimizer, ranks, abstain
        self.lr, self.momentum, self.betas, self.eps = lr, momentum, betas, eps
        usual_decay = 0.01 if optimizer == "SignAdamW" else 0
        self.weight_decay = usual_decay if weight_decay is None else weight_decay
        self.dtype = name_of(dtype or weight.dtype)
        self.weight, self.master = weight.copy(), None
        self.zeros = np.zeros(weight.shape, arithmetic_type(self.dtype))
        tensors = {"SignSGD": 0, "Signum": 1, "Lion": 1, "SignAdamW": 3}[optimizer]
        self.states = [[self.zeros] * tensors for _ in range(ranks)]
        self.carry = np.zeros(weight.shape, np.int64)
        self.commits = 0

    def step(self, gradients):
        """Commit one gradient, or None, from each rank. Returns the new weight."""
        assert len(gradients) == self.ranks
        if all(g is None for g in gradients):
            return self.weight
        verdict = self._tally(self._cast(gradients))
        decay = 1 - self.lr * self.weight_decay
        self.weight, self.master = apply_verdict(
            self.weight, self.master, verdict, self.lr, decay, self.dtype
        )
        return self.weight

    def _cast(self, gradients):
        """Commit every rank's state, and return the ballots."""
        gradients = [self.zeros if g is None else g.astype(self.zeros.dtype) for g in gradients]
        values, self.states = zip(*map(self._rule, gradients, self.states), strict=True)
        zeros = [
            0 if self.abstain else zero_vote(r, self.ranks, self.commits) for r in range(self.ranks)
        ]
        self.commits += 1
        return list(
            map(ballot, values, [1] * self.ranks if self.optimizer == "SignAdamW" else zeros)
        )

    def _tally(self, ballots):
        if self.optimizer != "SignAdamW":
            return tally(ballots)
        verdict, self.carry = tally_with_carry(ballots, self.carry)
        return verdict

    def _rule(self, g, state):
        if self.optimizer == "SignSGD":
            return g, state
        if self.optimizer == "Signum":
            return momentum_rule(g, state, self.momentum, self.momentum)
        if self.optimizer == "Lion":
            return momentum_rule(g, state, *self.betas)
        biases = [1 - beta ** (self.commits + 1) for beta in self.betas]
        return adamw_rule(g, state, *self.betas, self.eps, *biases)


class DelayedTraining(Training):
    """As Training, under hs.Delayed after its warm-up. `weights` holds each rank's."""

    def __init__(self, *arguments, warmup_steps=0, local_update=True, **options):
        super().__init__(*arguments, **options)
        self.warmup_steps, self.local_update = warmup_steps, local_update
        self.weights, self.outstanding = [self.weight] * self.ranks, None

    def step(self, gradients):
        """Returns each rank's new weight."""
        if self.warmup_steps:
            self.warmup_steps -= 1
            self.weights = [super().step(gradients)] * self.ranks
            return self.weights
        self.flush()
        if all(g is None for g in gradients):
            return self.weights
        ballots = self._cast(gradients)
        rates = self.lr, 1 - self.lr * self.weight_decay
        self.outstanding = self._tally(ballots), *rates
        for rank, gradient in enumerate(gradients):
            if self.local_update and gradient is not None:
                own = ballots[rank], *rates
                self.weights[rank] = apply_verdict(self.weight, self.master, *own, self.dtype)[0]
        return self.weights

    def flush(self):
        if move := self.outstanding:
            self.weight, self.master = apply_verdict(self.weight, self.master, *move, self.dtype)
        self.weights, self.outstanding = [self.weight] * self.ranks, None
        return self.weight


def in_blocks(x):
    """Rows of 64, of which the last is filled up with zeros."""
    return np.pad(np.ravel(x), (0, -np.size(x) % 64)).reshape(-1, 64)


def _bfloat16(x):
    return rounded(x, "bfloat16").astype(x.dtype)


def _gain(q, total, count):
    """What the size `q` takes off the squared error of `count` sizes that add up to `total`."""
    q = q.astype(np.float64)
    return q * (2 * total.astype(np.float64) - count * q)


@quiet
def signs_or_peaks(d, counts):
    """For rows of 64: the scale of the signs, the places of the peaks, and whether peaks win."""
    p = functools.reduce(np.add, np.split(np.abs(d), 8, axis=1)).T
    total = ((p[0] + p[4]) + (p[2] + p[6])) + ((p[1] + p[5]) + (p[3] + p[7]))
    scale = _bfloat16(total / np.asarray(counts, d.dtype))
    places = np.argsort(-np.abs(d), axis=1, kind="stable")[:, :3]
    sizes = np.take_along_axis(np.abs(d), places, 1).T
    first, second, third = _gain(_bfloat16(sizes), sizes, 1)
    has_peaks = np.isfinite(scale) & (first + second + third > _gain(scale, total, counts))
    return scale, places, has_peaks


def compact(d, counts):
    """What a round's ballot says of rows of 64, of which `counts` exist and the rest are zeros."""
    scale, places, has_peaks = signs_or_peaks(d, counts)
    signs = np.where(d < 0, -scale[:, None], scale[:, None])
    peaks = np.zeros_like(d)
    np.put_along_axis(peaks, places, _bfloat16(np.take_along_axis(d, places, 1)), 1)
    return np.where(has_peaks[:, None], peaks, signs)


@quiet
def levels_and_scale(d):
    """For rows of 64: whole numbers from -7 to 7, and a column of what one level stands for."""
    scale = _bfloat16(np.abs(d).max(axis=1, keepdims=True) / d.dtype.type(7))
    levels = np.where((scale > 0) & np.isfinite(scale), np.rint(np.clip(d / scale, -7, 7)), 0)
    return levels.astype(np.int8), scale


@quiet
def fine(d):
    """What a flush's ballot says of rows of 64."""
    levels, scale = levels_and_scale(d)
    return levels * scale


def mean_of(ballots, like):
    total = functools.reduce(np.add, ballots, np.zeros_like(like))
    return total / like.dtype.type(len(ballots) or 1)


@quiet
def outer_step(a, m, lr, momentum):
    """The move, and the new momentum. `m` is None for a step without any."""
    real = a.dtype.type
    if m is None:
        return real(lr) * a, None
    m = flushed(real(momentum) * m + a)
    return real(lr) * (a + real(momentum) * m), m


class LocalTraining:
    """Parameters of one dtype under hs.Local with one bit, on all ranks at once."""

    def __init__(self, weights, dtype, ranks, choice, sharded):
        self.dtype, self.choice, self.sharded = name_of(dtype), choice, sharded
        self.exists = self.laid_out([np.ones(w.shape) for w in weights]) > 0
        ends = np.cumsum([0, *(len(in_blocks(w)) for w in weights)])
        self.tensors = list(map(slice, ends, ends[1:]))
        self.s = self.laid_out(weights)
        self.m = np.zeros_like(self.s)
        self.turn, self.sent = 0, []
        self._start(ranks)

    def _start(self, ranks):
        self.s = rounded(self.s, self.dtype).astype(self.s.dtype)
        self.w = [self.s.copy() for _ in range(ranks)]
        self.remainder = np.zeros(self.s.shape, np.float32)

    def laid_out(self, tensors):
        return np.concatenate([in_blocks(x) for x in tensors]).astype(arithmetic_type(self.dtype))

    def _rounded(self, x):
        return rounded(x, self.dtype).astype(x.dtype)

    def _exchange(self, part, code, silent=()):
        """Each rank's ballot, and their mean."""
        exists, r = self.exists[part], self.remainder[part]
        distances = (np.where(exists, self.s[part] - w[part], 0) for w in self.w)
        distances = (d * 0 + 0 if rank in silent else d for rank, d in enumerate(distances))
        own = ballots = [code(d, exists.sum(1)) for d in distances]
        if self.sharded:
            r[:] = rounded(r + mean_of([q.astype(np.float32) for q in own], r), "bfloat16")
            ballots = [code(r, np.full(len(r), 64))]
            r[:] = rounded(r - ballots[0], "bfloat16")
        return own, mean_of(ballots, self.s[part])

    def _take_in(self, leave):
        lr, momentum = self.choice.outer_lr, self.choice.outer_momentum
        while len(self.sent) > leave:
            part, own, a = self.sent.pop(0)
            move, m = outer_step(a, self.m[part] if momentum else None, lr, momentum)
            self.m[part] = self.m[part] if m is None else m
            self.s[part] -= move
            for w, q in zip(self.w, own, strict=True):
                w[part] = self._rounded(w[part] + (q - move))

    def step(self, changes):
        """`changes` has, for each rank, what its optimizer adds to each of its weights.

        A rank with None only serves the turn. It says nothing if its last ballot is on its way.
        """
        choice = self.choice
        for w, change in zip(self.w, changes, strict=True):
            w[:] = w if change is None else self._rounded(w + self.laid_out(change))
        is_repeat = len(self.sent) == choice.steps
        silent = [rank for rank, change in enumerate(changes) if change is None and is_repeat]
        self._take_in(max(choice.delay - 1, 0))
        part = slice(*(n * len(self.s) // choice.steps for n in (self.turn, self.turn + 1)))
        self.sent.append((part, *self._exchange(part, compact, silent)))
        self._take_in(choice.delay)
        self.turn = (self.turn + 1) % choice.steps

    def flush(self):
        self.remainder[:] = 0
        self.s = self.s - self._exchange(slice(None), lambda d, _: fine(d))[1]
        for tensor in self.tensors:
            first, *others = (w[tensor][self.exists[tensor]] for w in self.w)
            if all(same_bits(first, other) for other in others):
                self.s[tensor] = self.w[0][tensor]
        self.sent = []
        self._start(len(self.w))


_COMBINE = {
    "sum": np.add,
    "product": np.multiply,
    "min": lambda a, b: np.where((b < a) | (b != b), b, a),
    "max": lambda a, b: np.where((b > a) | (b != b), b, a),
}


@quiet
def reduce(sources, op="sum", *, prescale=1.0, postscale=1.0, divisor=1, dtype=None, gpu=False):
    """A dense "sum", "product", "min" or "max", in rank order. To average, divide by the size."""
    dtype = name_of(dtype or sources[0].dtype)
    if dtype in INTEGERS:
        total = functools.reduce(_COMBINE[op], [_scale_integers(x, prescale, 1) for x in sources])
        return _scale_integers(total, postscale, divisor)
    real = arithmetic_type(dtype)

    def scaled(x, factor, divisor=1):
        factor = np.float16(real(factor)) if gpu and dtype == "float16" else factor
        return rounded(x.astype(real) * real(factor) / real(divisor), dtype)

    total = functools.reduce(_COMBINE[op], [scaled(x, prescale).astype(real) for x in sources])
    return scaled(rounded(total, dtype), postscale, divisor)


def _scale_integers(x, factor, divisor):
    if factor == 1:
        wide = x.astype(np.int64)
        return ((wide - np.fmod(wide, divisor)) // divisor).astype(x.dtype)
    limits = np.iinfo(x.dtype)
    scaled = x.astype(np.float64) * factor / divisor
    inside = np.maximum(scaled, limits.min).astype(x.dtype)
    return np.where(scaled >= limits.max, x.dtype.type(limits.max), inside)
