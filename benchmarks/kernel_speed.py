"""Times each kernel beside a plain copy in the same run, and checks the results that it times."""

import ctypes
import functools
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import sized
from benchmarks.report import Row, print_table
from horosign import _kernels
from horosign._kernels import Rule

VOTERS = 8
LR = 2.0**-10
BETA = 0.75  # Few bits, so that torch's results below are the kernels' whichever way it rounds.
CODES = {"compact": (0, 5), "fine": (2, 17)}  # Each code's number, and the int16s of its block.
STATES = {Rule.SIGN: 0, Rule.MOMENTUM: 1, Rule.ADAMW: 3, Rule.CARRY: 1}
DTYPES = tuple(str(dtype).removeprefix("torch.") for dtype in _kernels.VOTING_DTYPES)
COLUMNS = ["ms", "time/copy", "GB/s", "rate/copy"]
Work = Callable[[], object]


class Bench:
    """The kernels on `numel` elements of one dtype, cut into tensors of `piece` elements."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, numel: int, piece: int, repeats: int
    ) -> None:
        self.device, self.dtype, self.numel, self.repeats = device, dtype, numel, repeats
        self.rows: list[Row] = []
        self.kernels, self.stream = _kernels.kernels(device), _kernels.stream(device)
        self.gradient = torch.randn(numel, device=device).to(dtype)
        self.gradient[self.gradient.abs() < 1e-3] = 1
        self.weight = torch.zeros_like(self.gradient)
        real = torch.promote_types(dtype, torch.float32)
        self.master = torch.zeros(numel if real != dtype else 0, device=device)
        self.state = torch.zeros(3, numel, dtype=real, device=device)
        self.ballot = torch.zeros(1, numel // 64, dtype=torch.int64, device=device)
        self.flags = torch.zeros(numel // piece, dtype=torch.int32, device=device)

        starts = np.arange(0, numel, piece)
        self.slots = np.zeros(len(starts), _kernels.SLOT)
        arrays = {"gradient": self.gradient, "weight": self.weight, "master": self.master}
        for field, array in (arrays | {f"state{k}": self.state[k] for k in range(3)}).items():
            if array.numel():
                self.slots[field] = array.data_ptr() + starts * array.element_size()
        self.slots["numel"], self.slots["first_word"] = piece, starts // 64
        scalars = ["beta1", "beta2", "eps", "bias1", "bias2", "lr", "decay"]
        self.slots[scalars] = BETA, BETA, 1e-8, 1 - BETA, 1 - BETA, LR, 1

    def seconds(self, *works: Work) -> list[float]:
        """The best time of each. They take turns, so that other load falls on all alike."""
        times = [[self._time(work) for work in works] for _ in range(self.repeats + 1)]
        return [min(column) for column in zip(*times[1:], strict=True)]

    def _time(self, work: Work) -> float:
        # On a GPU, several in a row: in training too, the host queues ahead of the device.
        runs = 10 if self.device.type == "cuda" else 1
        self._wait()
        start = time.perf_counter()
        for _ in range(runs):
            work()
        self._wait()
        return (time.perf_counter() - start) / runs

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def report(self, name: str, work: Work, moved_bytes: int) -> None:
        spare = torch.empty_like(self.gradient)
        size = self.gradient.nbytes
        copy: Work = functools.partial(spare.copy_, self.gradient)
        if self.device.type == "cpu":
            copy = functools.partial(
                ctypes.memmove, spare.data_ptr(), self.gradient.data_ptr(), size
            )
        taken, copying = self.seconds(work, copy)
        rate = moved_bytes / taken
        ratios = f"{taken / copying:.2f}", f"{rate / 1e9:.1f}", f"{rate / (2 * size / copying):.0%}"
        self.rows.append([name, f"{taken * 1e3:.3f}", *ratios])

    def cast(self, rule: Rule) -> None:
        table, planes = _kernels.table(self.slots, self.dtype, rule), _kernels.planes(self.ballot)
        self.kernels.cast(table, planes, self.flags.data_ptr(), self.stream)

    def commit(self, rule: Rule) -> None:
        table = _kernels.table(self.slots, self.dtype, rule)
        self.kernels.commit(table, _kernels.planes(self.ballot), self.stream)

    def unpack(self, bits: torch.Tensor) -> None:
        table = _kernels.table(self.slots, self.dtype)
        self.kernels.unpack(table, _kernels.planes(bits), self.stream)

    def tally(self, ballots: list[torch.Tensor], verdict: torch.Tensor) -> None:
        planes = [_kernels.planes(ballot) for ballot in ballots]
        self.kernels.tally(planes, self.numel // 64, _kernels.planes(verdict), None, self.stream)

    def run_rule(self, rule: Rule) -> None:
        for array in (self.weight, self.master, self.state, self.ballot):
            array.zero_()
        self.cast(rule)
        self.commit(rule)
        check(torch.equal(self.weight, -LR * self.gradient.sign()), f"{rule.name}'s step")
        if rule is Rule.CARRY:
            value = self.gradient.to(self.state.dtype).clamp(-1, 1)
            check(torch.equal(self.state[0], value - value.sign()), "the carry")
        elif STATES[rule]:
            momentum = (1 - BETA) * self.gradient.to(self.state.dtype)
            check(torch.equal(self.state[0], momentum), f"{rule.name}'s momentum")

        name, bits = rule.name.lower(), self.ballot.nbytes
        gradient, state = self.gradient.nbytes, STATES[rule] * self.state[0].nbytes
        self.report(f"cast {name}", lambda: self.cast(rule), gradient + state + bits)
        changed = state + self.weight.nbytes + self.master.nbytes
        moved = (gradient if state else 0) + 2 * changed + bits
        self.report(f"commit {name}", lambda: self.commit(rule), moved)
        check(not self.flags.any(), "the flags")

    def run_vote(self) -> float:
        """One rank's share of a vote among eight, whose other ballots have already arrived.

        Returns how many times as fast it is as torch operations.
        """
        others = [random_ballot(self.ballot) for _ in range(VOTERS - 1)]
        ballots, verdict = [self.ballot, *others], self.ballot.new_zeros(2, self.numel // 64)

        def vote() -> None:
            self.cast(Rule.SIGN)
            self.tally(ballots, verdict)
            self.unpack(verdict)

        vote()
        check(torch.equal(self.weight, vote_in_torch(self.gradient, others)), "the vote")
        moved = (VOTERS + 2) * self.ballot.nbytes
        self.report(f"tally of {VOTERS}", lambda: self.tally(ballots, verdict), moved)
        self.report("unpack", lambda: self.unpack(verdict), self.weight.nbytes + verdict.nbytes)
        ours, theirs = self.seconds(vote, lambda: vote_in_torch(self.gradient, others))
        return theirs / ours

    def run_code(self, name: str) -> None:
        """Measures a distance from weights of zero, and takes an outer step on that ballot."""
        (code, width), words = CODES[name], self.numel // 64
        ballot = torch.zeros(words, width, dtype=torch.int16, device=self.device)
        shared, momentum, _ = self.state
        for array in (self.weight, self.master, momentum):
            array.zero_()
        shared.copy_(self.gradient)
        arrays = self.weight, self.master, shared, momentum
        row = np.array([(*(x.data_ptr() for x in arrays), self.numel, 0)], _kernels.STRETCH)
        table, address = _kernels.table(row, self.dtype), ballot.data_ptr()

        def measure() -> None:
            self.kernels.measure(table, code, address, self.flags.data_ptr(), self.stream)

        def step() -> None:
            self.kernels.outer_step(
                table, code, address, 1, words, address, 1, 0, False, self.stream
            )

        measure()
        step()
        # Of a normal distribution, signs leave 60% of the norm and levels about 11%.
        left = (shared.square().sum() / self.gradient.to(shared.dtype).square().sum()).sqrt()
        check(left.item() < (0.75 if name == "compact" else 0.2), f"the {name} code")
        shared.copy_(self.gradient)
        weights = self.weight.nbytes + self.master.nbytes + shared.nbytes
        self.report(f"measure {name}", measure, weights + ballot.nbytes)
        self.report(f"outer {name}", step, 2 * (weights + momentum.nbytes) + ballot.nbytes)


def random_ballot(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).view(torch.uint8).random_().view(torch.int64)


def vote_in_torch(gradient: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    """The same vote, with every intermediate value in one byte."""
    shifts = torch.arange(8, dtype=torch.uint8, device=gradient.device)
    own = ((gradient < 0).view(torch.uint8).view(-1, 8) << shifts).sum(1, dtype=torch.uint8)
    against = own[:, None] >> shifts & 1
    for ballot in others:
        against += ballot.view(torch.uint8).view(-1, 1) >> shifts & 1
    return (VOTERS // 2 - against.view(torch.int8)).sign_().view(-1).to(gradient.dtype)


def check(right: bool, what: str) -> None:
    if not right:
        raise SystemExit(f"{what} came out wrong")


def kernels(
    device: str = "cpu", numel: int = 0, dtype: tuple[str, ...] = DTYPES, repeats: int = 5
) -> None:
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    numel = (numel or sized(256_000_000 if on_gpu else 25_000_000, quick=64_000)) // 64 * 64
    if numel <= 0 or repeats <= 0:
        raise SystemExit("give at least 64 elements and 1 repeat")
    where = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print(torch.cuda.get_device_name(where) if on_gpu else f"one core, {_kernels.cpu_path()}")
    for name in dtype:
        bench = Bench(where, getattr(torch, name), numel, numel, repeats)
        for rule in Rule:
            bench.run_rule(rule)
        gain = bench.run_vote()
        for code in CODES:
            bench.run_code(code)
        print_table([f"{name}, {numel:,} elements", *COLUMNS], bench.rows)
        print(f"\npack, tally and unpack: {gain:.1f} times as fast as torch operations")
        del bench

    bench = Bench(where, torch.float32, 640_000, 64, repeats)
    bench.run_rule(Rule.ADAMW)
    print_table(["float32, 10,000 tensors of 64 elements", *COLUMNS], bench.rows)


PARTS = [kernels]
CHOICES = {"device": ["cpu", "cuda"], "dtype": DTYPES}
