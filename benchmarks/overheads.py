"""What horosign itself costs: latency, small parameters, growth, memory, idling, and many ranks.

python benchmarks/overheads.py [two-ranks] [threads] [local] [idle] [many-ranks] [sequencer]
"""

from __future__ import annotations

import ctypes
import functools
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import horosign as hs
from harness import (
    TRANSPORTS,
    emit,
    in_turns,
    print_table,
    require_equal_replicas,
    run_ranks,
    start_gloo,
)
from workloads import Replay, Shapes, gpt2_small, random_tensors, resnet50, train_step


class Training:
    """Signum on `shapes`. Also the same backward with torch's fused SGD and no communication."""

    def __init__(self, shapes: Shapes, process_set: hs.ProcessSet = hs.global_process_set) -> None:
        self._shapes, self._gradients = shapes, random_tensors(shapes, 1 + hs.rank())
        self.model = Replay(random_tensors(shapes, 0), self._gradients)
        signum = hs.optim.Signum(self.model.parameters(), 1e-4)
        self.optimizer = hs.DistributedOptimizer(signum, process_set=process_set)

    def step(self) -> None:
        train_step(self.model, self.optimizer)

    def torch_alone(self) -> Callable[[], None]:
        model = Replay(random_tensors(self._shapes, 0), self._gradients)
        sgd = torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True)
        return functools.partial(train_step, model, sgd)


def medians(contenders: dict[str, Callable[[], object]], turns: int) -> list[float]:
    in_turns(contenders, 4)
    return list(map(statistics.median, in_turns(contenders, turns).values()))


def latency() -> None:
    number, calls = torch.zeros(1), 200

    def repeated(call: Callable[[torch.Tensor], object]) -> Callable[[], object]:
        return lambda: [call(number) for _ in range(calls)]

    calls_of = {"ours": repeated(hs.allreduce_), "gloo": repeated(torch.distributed.all_reduce)}
    ours, gloo = (seconds / calls * 1e6 for seconds in medians(calls_of, 15))
    figure = f"{ours:.0f} µs ÷ {gloo:.0f} µs = {ours / gloo:.2f}"
    emit(["a blocking 4-byte allreduce ÷ gloo's", figure])


def small_parameters() -> None:
    many, one = Training([(64,)] * 1000), Training([(64_000,)])
    steps = {"a": many.step, "b": one.step, "c": many.torch_alone(), "d": one.torch_alone()}
    ours_many, ours_one, torch_many, torch_one = (1e3 * s for s in medians(dict(steps), 101))
    require_equal_replicas(many.model.parameters())
    ours, torchs = ours_many - ours_one, torch_many - torch_one
    figure = f"{ours:.1f} µs - {torchs:.1f} µs = {ours - torchs:.1f} µs"
    emit(["a step's time for each parameter, beyond that with fused SGD alone", figure])


def growth() -> None:
    trainings, marks = [], [resident_mb()]
    for shapes in (resnet50(), resnet50() * 10):
        trainings.append(Training(shapes))
        for _ in range(2):
            trainings[-1].step()
        marks.append(resident_mb())
    one, ten = marks[1] - marks[0], marks[2] - marks[1]
    emit(["ten ResNet-50s ÷ one, in memory", f"{ten:.0f} MB ÷ {one:.0f} MB = {ten / one:.1f}"])
    small, large = trainings
    one, ten = (1e3 * s for s in medians({"one": small.step, "ten": large.step}, 7))
    emit(["ten ResNet-50s ÷ one, in time", f"{ten:.0f} ms ÷ {one:.1f} ms = {ten / one:.1f}"])


def buffers() -> None:
    training = Training(resnet50())
    for _ in range(5):
        training.step()
    buckets = training.optimizer._driver.reducer.buckets
    bits = sum(own.bucket.ballot.nbytes + own.verdict.nbytes for own in buckets)
    gradients = sum(weight.nbytes for weight in training.model.parameters())
    share = (bits + hs.comm_stats().buffer_bytes) / gradients
    emit([f"Signum's buffers ÷ ResNet-50's gradients, {hs.size()} ranks", f"{share:.1%}"])


def resident_mb() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory() -> None:
    training, marks = Training([(2000,)] * 8), []
    for step in range(10_101):
        training.step()
        if step in (100, 10_100):
            marks.append((resident_mb(), hs.comm_stats().buffer_allocations))
    (before, allocations), (after, later_allocations) = marks
    figure = f"{before:.1f} to {after:.1f} MB; {later_allocations - allocations} new buffers"
    emit(["resident memory over 10,000 steps", figure])


SCHEDULES = {"Local(16)": hs.Local(16), "Local(16, 0.8, 0.6)": hs.Local(16, 0.8, 0.6)}


def adamw(schedule: hs.Local | None) -> tuple[Replay, Any]:
    """Fused AdamW on GPT-2 small's shapes, with gradients. Without a schedule it is not wrapped."""
    shapes = gpt2_small()
    model = Replay(random_tensors(shapes, 0), random_tensors(shapes, 1 + hs.rank()))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    wrapped = schedule and hs.DistributedOptimizer(optimizer, schedule=schedule)
    model(torch.zeros(())).backward()
    return model, wrapped or optimizer


def local(name: str) -> None:
    """The peak of memory over a round and a flush, and then the time of a step."""
    _, plain = adamw(None)
    model, wrapped = adamw(SCHEDULES[name])

    def copies_added(work: list[Callable[[], object]]) -> float:
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        before = resident_mb()
        for each in work:
            each()
        peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return (int(peak_kb) * 1024 - before * 1e6) / sum(w.nbytes for w in model.parameters())

    own = copies_added([plain.step] * 2)
    copies = copies_added([wrapped.step] * 17 + [wrapped.flush, wrapped.step]) - own
    seconds = in_turns({"plain": plain.step, "local": wrapped.step}, 48)
    wrapped.flush()
    require_equal_replicas(model.parameters())
    ratio = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    alone = 1e3 * statistics.median(seconds["plain"])
    emit([name, f"{ratio:.3f} of {alone:.0f} ms", f"{copies:.3f}"])


def idle() -> None:
    hs.barrier()
    began, seconds = time.process_time(), 4
    time.sleep(seconds)
    share = hs.allreduce(torch.tensor((time.process_time() - began) / seconds), op=hs.Max)
    emit(f"{share:.2%}")


def two_ranks() -> None:
    buffers()
    memory()
    small_parameters()
    growth()
    start_gloo()
    latency()


def threads() -> None:
    shapes = resnet50()
    for rule in (hs.optim.Signum, hs.optim.SignAdamW):
        model = Replay(random_tensors(shapes, 0), random_tensors(shapes, 1))
        model(torch.zeros(())).backward()
        optimizer = rule(model.parameters(), 1e-4)

        def step(count: int, optimizer: Any = optimizer) -> None:
            torch.set_num_threads(count)
            optimizer.step()

        one, two = medians({str(n): functools.partial(step, n) for n in (1, 2)}, 21)
        emit([rule.__name__, f"{one * 1e3:.1f}", f"{two * 1e3:.1f}", f"{one / two:.2f}"])


def sequencer() -> None:
    """Rank 0 takes no part in the steps, so all its work is for the others."""
    steps = 10
    for size in (4, 16, 64):
        ranks = hs.add_process_set(range(1, size + 1))
        training = Training([(1 << 18,)] * 16, ranks) if ranks.included() else None
        for count in (2, steps):
            hs.barrier()
            before, began = hs.comm_stats(), time.process_time()
            for _ in range(count) if training else ():
                assert training is not None
                training.step()
            ended = hs.allreduce_async(torch.zeros(1))
            while not hs.poll(ended):
                time.sleep(0.1)
            hs.synchronize(ended)
        seconds, sent = time.process_time() - began, hs.comm_stats() - before
        figures = seconds * 1e3, sent.control_messages_sent, sent.control_bytes_sent / 1e3
        emit([size, *(f"{figure / steps:.1f}" for figure in figures)])


def many_ranks() -> None:
    numel, steps = 1 << 22, 3
    for size in (4, 8, 16, 32):
        ranks = hs.global_process_set if size == hs.size() else hs.add_process_set(range(size))
        row = [size, f"{3 * (size - 1) / size:.3f}"]
        for tensors in (16, 1024) if ranks.included() else ():
            training = Training([(numel // tensors,)] * tensors, ranks)
            training.step()
            before = hs.comm_stats()
            for _ in range(steps):
                training.step()
            stats = hs.comm_stats() - before
            own = torch.tensor([8 * stats.bytes_sent / numel, stats.control_messages_sent]) / steps
            bits, messages = hs.allreduce(own, process_set=ranks).tolist()
            row += [f"{bits:.3f}", f"{messages:.0f}"]
        emit(row)


def main(parts: list[str]) -> None:
    if "two-ranks" in parts:
        print_table(["On one host", "Measured"], run_ranks(__file__, 2, "two-ranks"))
    if "threads" in parts:
        header = ["step() on ResNet-50's shapes", "ms on one thread", "on two", "Gain"]
        print_table(header, run_ranks(__file__, 1, "threads"))
    if "sequencer" in parts:
        header = ["Ranks", "Rank 0's ms of processor time a step", "Messages sent", "kB sent"]
        print_table(header, run_ranks(__file__, 65, "sequencer"))
    if "local" in parts:
        header = ["GPT-2 small", "step() ÷ fused AdamW's", "More memory, in copies of the weights"]
        print_table(header, (run_ranks(__file__, 2, "local", name)[0] for name in SCHEDULES))
    if "idle" in parts:
        rows = ([name, *run(__file__, 2, "idle")] for name, run in TRANSPORTS.items())
        print_table(["Over", "An idle rank's share of a core"], rows)
    if "many-ranks" in parts:
        header = ["Ranks", "3(N-1)/N", "16 tensors: bits", "control messages"]
        header += ["1,024 tensors: bits", "control messages"]
        print_table(header, run_ranks(__file__, 32, "many-ranks"))


if __name__ == "__main__":
    PARTS: dict[str, Callable[..., None]] = {"two-ranks": two_ranks, "local": local}
    PARTS |= {"idle": idle, "many-ranks": many_ranks, "threads": threads, "sequencer": sequencer}
    if sys.argv[1:2] == ["--rank"]:
        hs.init()
        PARTS[sys.argv[2]](*sys.argv[3:])
    elif set(sys.argv[1:]) <= set(PARTS):
        main(sys.argv[1:] or list(PARTS))
    else:
        sys.exit(__doc__)
