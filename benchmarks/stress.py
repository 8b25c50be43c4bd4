"""Work the library far harder than a training script does, and check every result.

    horosignrun -np 3 python benchmarks/stress.py [--short] [PART ...]

The full form needs about 12 GB. The short form does less of each part, and does not judge memory.
"""

import argparse
import functools
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import horosign as hs

THREADS = 4
AT_ONCE = 25  # Operations that a thread has in flight.
LONGEST = 1 << 18
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64)
# The allocator and the engine's pools settle within this.
MEMORY_SLACK_MB = 64

Start = Callable[[str], int]  # Starts an operation under a name, and returns its handle.


def require(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(promise)


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@functools.cache
def table(dtype: torch.dtype) -> torch.Tensor:
    """A row of inputs for each rank: small integers, whose sums are exact in every dtype."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-3, 4, (hs.size(), 2 * LONGEST), generator=generator).to(dtype)


def draw(dice: random.Random) -> tuple[Start, list[torch.Tensor]]:
    """A random operation, the same on every rank, and what it must return on this one."""
    rank, size = hs.rank(), hs.size()
    kind = dice.choice(("sum", "max", "group", "vote", "gather", "broadcast", "all", "scatter"))
    dtype = dice.choice(DTYPES[:4] if kind == "vote" else DTYPES)
    numel = int((LONGEST if dice.random() < 0.02 else 2048) ** dice.random()) - 1
    offset = dice.randrange(LONGEST)
    inputs = table(dtype)[:, offset : offset + numel]
    own = inputs[rank]
    if kind == "max":
        return lambda name: hs.allreduce_async(own, name=name, op=hs.Max), [inputs.amax(0)]
    if kind == "gather":
        parts = [row[: dice.randint(0, numel)] for row in inputs]
        return lambda name: hs.allgather_async(parts[rank], name), [torch.cat(parts)]
    if kind == "broadcast":
        root = dice.randrange(size)
        return lambda name: hs.broadcast_async(own, root, name), [inputs[root]]
    if kind == "all":
        even = inputs[:, : numel - numel % size]
        splits = torch.full([size], numel // size, dtype=torch.int32)
        received = [even.tensor_split(size, 1)[rank].flatten(), splits]
        return lambda name: hs.alltoall_async(even[rank], splits, name), received
    total = inputs.sum(0, dtype=dtype)
    if kind == "sum":
        return lambda name: hs.allreduce_async_(own.clone(), name=name, op=hs.Sum), [total]
    if kind == "scatter":
        share = total.tensor_split(size)[rank]
        return lambda name: hs.reducescatter_async(own, name, hs.Sum), [share]
    if kind == "group":
        group, sums = own.tensor_split(3), list(total.tensor_split(3))
        return lambda name: hs.grouped_allreduce_async(group, name=name, op=hs.Sum), sums
    vote = functools.partial(
        hs.majority_vote_async, own, exchange="sharded" if dice.random() < 0.5 else "allgather"
    )
    return vote, [inputs.sign().sum(0).sign()]


def run_batches(first: int, count: int) -> None:
    for batch in range(first, first + count):
        dice = random.Random(batch)
        operations = [(f"{batch}.{number}", *draw(dice)) for number in range(AT_ONCE)]
        own_dice = random.Random(f"{batch} on {hs.rank()}")
        own_dice.shuffle(operations)
        started = [(name, start(name), expected) for name, start, expected in operations]
        own_dice.shuffle(started)
        for name, handle, expected in started:
            result = hs.synchronize(handle)
            for got, want in zip(result if len(expected) > 1 else [result], expected, strict=True):
                require(got.dtype == want.dtype and got.equal(want), f"operation {name} is exact")


def operations(short: bool) -> str:
    count, laps = (2_000, 2) if short else (100_000, 10)
    batches = count // (laps * THREADS * AT_ONCE)
    memory = []
    with ThreadPoolExecutor(THREADS) as threads:
        for lap in range(laps):
            firsts = [(lap * THREADS + thread) * batches for thread in range(THREADS)]
            list(threads.map(run_batches, firsts, [batches] * THREADS))
            memory.append(resident_mb())
    course = f"{' '.join(f'{mb:.0f}' for mb in memory)} MB after each lap"
    require(short or memory[-1] - memory[1] < MEMORY_SLACK_MB, f"memory is flat: {course}")
    return f"{count:,} exact, from {THREADS} threads; {course}"


def restarts(short: bool) -> str:
    rounds = 10 if short else 50
    uses = []
    for number in range(rounds):
        hs.shutdown()
        hs.init()
        run_batches(number % 2, 1)
        held = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
        uses.append((resident_mb(), *held))
    (early_mb, *early), (late_mb, *late) = uses[3], uses[-1]
    require(late[0] <= early[0] and late[1] <= early[1], f"threads and files: {early}, then {late}")
    require(short or late_mb - early_mb < MEMORY_SLACK_MB, "memory is flat")
    return f"{rounds} rounds of init and shutdown; {early_mb:.0f} MB, then {late_mb:.0f} MB"


def fork(short: bool) -> str:
    """The child ends in the ordinary way, so all that runs at exit runs in it too."""
    rank = hs.rank()
    handle = hs.allreduce_async(torch.ones(LONGEST), op=hs.Sum)
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        require("forked child" in refusal(hs.barrier), "a child is told why it cannot communicate")
        sys.exit(40 if hs.rank() == rank else 1)
    require(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 40, "the child exits by itself")
    require((hs.synchronize(handle) == hs.size()).all(), "the parent's operation is exact")
    run_batches(0, 1)
    return "the child was refused and exited, and its parent went on"


def huge_vote(short: bool) -> str:
    numel = (1 << 22 if short else 1 << 31) + 65
    period = 1021  # A prime, so an index that wraps at a power of two finds another value.
    # Two voters keep it to 4 GB each.
    pair = hs.add_process_set([0, 1]) if hs.size() > 2 else hs.global_process_set
    patterns = table(torch.float16)[:2, :period].repeat(1, 4096)
    for exchange in ("allgather", "sharded") if pair.included() else ():
        tensor = torch.empty(numel, dtype=torch.float16)
        for part in tensor.split(patterns.shape[1]):
            part.copy_(patterns[hs.rank(), : len(part)])
        hs.majority_vote_(tensor, exchange=exchange, process_set=pair)
        verdict = patterns.sign().sum(0).sign()
        for part in tensor.split(len(verdict)):
            require(part.equal(verdict[: len(part)]), f"the {exchange} verdict is exact")
        del tensor, part
    hs.remove_process_set(pair)
    return f"{numel:,} fp16 elements, exact in both exchanges"


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except ValueError as error:
        return str(error)
    raise AssertionError("it is refused")


def flood(short: bool) -> str:
    """Rank 0 tries to queue a million operations, which no other rank has started."""
    ones = torch.ones(1)
    handles: list[int] = []

    def queue(count: int) -> None:
        for _ in range(count):
            handles.append(hs.allreduce_async(ones, op=hs.Sum))

    from mpi4py import MPI  # With its queue full, rank 0 can say nothing through horosign.

    began = time.monotonic()
    with mock.patch("horosign._job.session.MAX_IN_FLIGHT", 3000) if short else nullcontext():
        error = refusal(lambda: queue(1_000_000)) if hs.rank() == 0 else ""
    seconds = time.monotonic() - began
    taken = torch.tensor(len(handles))
    news = MPI.COMM_WORLD.Ibcast(taken.numpy(), root=0)
    while not news.Test():
        time.sleep(0.01)
    require(hs.rank() or f"{int(taken)} operations in flight, which is the limit" in error, error)
    queue(int(taken) - len(handles))
    require(all(hs.synchronize(h).item() == hs.size() for h in handles), "those taken are exact")
    return f"refused after {int(taken):,} in {seconds:.1f} s, and those then finished"


def settings(short: bool) -> str:
    absurd = {
        "FUSION_THRESHOLD": ("1e30", "-1", "lots"),
        "TIMEOUT_SECONDS": ("0", "inf", "nan"),
        "STALL_CHECK_TIME_SECONDS": ("-5", "1e300"),
        "STALL_SHUTDOWN_TIME_SECONDS": ("9" * 5000,),
        "MIN_NP": ("1e18",),
        "RESET_LIMIT": ("-3",),
    }
    hs.shutdown()
    for suffix, values in absurd.items():
        for value in values:
            with mock.patch.dict(os.environ, {f"HOROSIGN_{suffix}": value}):
                error = refusal(hs.init)
            require(suffix in error and " from " in error, f"the limit is stated: {error}")
    hs.init()
    require("4096" in refusal(lambda: hs.allreduce(torch.ones(1), name="n" * 10**8)), "long name")
    run_batches(0, 1)
    return f"{sum(map(len, absurd.values())) + 1} absurd values refused, each with its limit"


PARTS = {part.__name__: part for part in (operations, restarts, fork, huge_vote, flood, settings)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    hs.init()
    if hs.size() < 2:
        parser.error("start it on two ranks or more")
    for name in options.parts or PARTS:
        began = time.monotonic()
        result = PARTS[name](options.short)
        hs.barrier()
        if hs.rank() == 0:
            print(f"{name} ({time.monotonic() - began:.0f} s): {result}")


if __name__ == "__main__":
    main()
