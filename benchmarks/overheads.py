"""What horosign itself costs: latency, small parameters, growth, memory, idling, and many ranks.

python benchmarks/overheads.py [two-ranks] [local] [idle] [many-ranks]
"""

from __future__ import annotations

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


def small_parameters(each: int) -> None:
    many, one = Training([(each,)] * 1000), Training([(1000 * each,)])
    steps = {"a": many.step, "b": one.step, "c": many.torch_alone(), "d": one.torch_alone()}
    ours_many, ours_one, torch_many, torch_one = (1e3 * s for s in medians(dict(steps), 15))
    require_equal_replicas(many.model.parameters())
    # Many tensors can also be cheaper for torch, as they need no fresh pages. That earns no credit.
    torchs = max(torch_many - torch_one, 0)
    emit(
        [
            f"1,000 parameters of {each:,} elements, less torch's cost for them, ÷ one parameter",
            f"({ours_many:.1f} - {torchs:.1f}) ms ÷ {ours_one:.1f} ms = "
            f"{(ours_many - torchs) / ours_one:.2f}",
        ]
    )


def growth() -> None:
    small, large = Training(resnet50()), Training(resnet50() * 10)
    one, ten = (1e3 * s for s in medians({"one": small.step, "ten": large.step}, 7))
    emit(["ten ResNet-50s ÷ one", f"{ten:.0f} ms ÷ {one:.1f} ms = {ten / one:.1f}"])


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
    small_parameters(25_600)
    small_parameters(1000)
    growth()
    start_gloo()
    latency()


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
    PARTS |= {"idle": idle, "many-ranks": many_ranks}
    if sys.argv[1:2] == ["--rank"]:
        hs.init()
        PARTS[sys.argv[2]](*sys.argv[3:])
    elif set(sys.argv[1:]) <= set(PARTS):
        main(sys.argv[1:] or list(PARTS))
    else:
        sys.exit(__doc__)
