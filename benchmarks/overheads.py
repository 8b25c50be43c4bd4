"""What horosign itself costs: latency, small parameters, growth, memory, idling, and many ranks."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import horosign as hs
from benchmarks import sized
from benchmarks.harness import (
    TRANSPORTS,
    Hosts,
    in_turns,
    largest,
    peak_mb,
    require_equal_replicas,
    resident_mb,
    run,
    start_gloo,
)
from benchmarks.report import Row, print_table
from benchmarks.workloads import LR, MOMENTUM, Shapes, replay, shapes_of, train_step

PAIR = Hosts(slots=2)


class Training:
    """Signum on `shapes`."""

    def __init__(self, shapes: Shapes, process_set: hs.ProcessSet = hs.global_process_set) -> None:
        self.model = replay(shapes)
        signum = hs.optim.Signum(self.model.parameters(), LR)
        self.optimizer = hs.DistributedOptimizer(signum, process_set=process_set)

    def step(self, times: int = 1) -> None:
        for _ in range(times):
            train_step(self.model, self.optimizer)


def _median_ms(works: Sequence[Callable[[], object]], turns: int) -> list[float]:
    steps = {str(place): work for place, work in enumerate(works)}
    in_turns(steps, 4)
    return [1e3 * statistics.median(seconds) for seconds in in_turns(steps, turns).values()]


def _latency() -> Row:
    start_gloo()
    number, calls = torch.zeros(1), 200

    def repeated(call: Callable[[torch.Tensor], object]) -> Callable[[], object]:
        return lambda: [call(number) for _ in range(calls)]

    works = [repeated(hs.allreduce_), repeated(torch.distributed.all_reduce)]
    ours, gloo = (ms / calls * 1e3 for ms in _median_ms(works, 15))
    figure = f"{ours:.0f} µs ÷ {gloo:.0f} µs = {ours / gloo:.2f}"
    return "a blocking 4-byte allreduce ÷ gloo's", figure


def _small_parameters() -> Row:
    def torch_alone(shapes: Shapes) -> Callable[[], None]:
        model = replay(shapes)
        sgd = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)
        return functools.partial(train_step, model, sgd)

    many, one = Training([(64,)] * 1000), Training([(64_000,)])
    works = [many.step, one.step, torch_alone([(64,)] * 1000), torch_alone([(64_000,)])]
    ours_many, ours_one, torch_many, torch_one = _median_ms(works, 101)
    require_equal_replicas(many.model.parameters())
    ours, torchs = ours_many - ours_one, torch_many - torch_one  # In ms a thousand, so µs each.
    figure = f"{ours:.1f} µs - {torchs:.1f} µs = {ours - torchs:.1f} µs"
    return "a step's time for each parameter, beyond that with fused SGD alone", figure


def _growth() -> list[Row]:
    trainings, added = [], []
    for copies in (1, 10):
        before = resident_mb()
        trainings.append(Training(shapes_of("ResNet-50") * copies))
        trainings[-1].step(2)
        added.append(resident_mb() - before)
    times = _median_ms([training.step for training in trainings], 7)
    return [
        (f"ten ResNet-50s ÷ one, in {what}", f"{ten:.0f} ÷ {one:.1f} {unit} = {ten / one:.1f}")
        for what, unit, (one, ten) in (("memory", "MB", added), ("time", "ms", times))
    ]


def _buffers() -> Row:
    """All that torch's allocator still holds after some steps, beyond what any optimizer needs."""
    with torch.profiler.profile(profile_memory=True) as profile:
        training = Training(shapes_of("ResNet-50"))
        training.step(5)
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    gradients = sum(weight.nbytes for weight in training.model.parameters())
    needed = 4 * gradients  # The weights, their gradients, Replay's source of those, and momentum.
    share = (held - needed + hs.comm_stats().buffer_bytes) / gradients
    return f"Signum's buffers ÷ ResNet-50's gradients, {hs.size()} ranks", f"{share:.1%}"


def _leaks() -> Row:
    training, steps = Training([(2000,)] * 8), sized(10_000, quick=10)
    training.step(101)
    before, allocations = resident_mb(), hs.comm_stats().buffer_allocations
    training.step(steps)
    new = hs.comm_stats().buffer_allocations - allocations
    figure = f"{before:.1f} to {resident_mb():.1f} MB; {new} new buffers"
    return f"resident memory over {steps:,} steps", figure


def _two_ranks() -> list[Row]:
    return [_leaks(), _small_parameters(), *_growth(), _latency()]


def two_ranks() -> None:
    print_table(["On one host", "Measured"], [run(PAIR, _buffers), *run(PAIR, _two_ranks)])


def _threads(rule: Any) -> Row:
    model = replay(shapes_of("ResNet-50"))
    model(torch.zeros(())).backward()
    optimizer = rule(model.parameters(), LR)

    def step(threads: int) -> None:
        torch.set_num_threads(threads)
        optimizer.step()

    one, two = _median_ms([lambda: step(1), lambda: step(2)], 21)
    return rule.__name__, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"


def threads() -> None:
    rows = (run(Hosts(), _threads, rule) for rule in (hs.optim.Signum, hs.optim.SignAdamW))
    print_table(["step() on ResNet-50's shapes", "ms on one thread", "on two", "Gain"], rows)


def _sequencer(sizes: Sequence[int]) -> list[Row]:
    """Rank 0 takes no part in the steps, so all its work is for the others."""
    steps, rows = 10, list[Row]()
    for size in sizes:
        ranks = hs.add_process_set(range(1, size + 1))
        training = Training([(1 << 18,)] * 16, ranks) if ranks.included() else None
        for count in (2, steps):  # The first are a warm-up.
            hs.barrier()
            before, began = hs.comm_stats(), time.process_time()
            if training:
                training.step(count)
            ended = hs.allreduce_async(torch.zeros(1))
            while not hs.poll(ended):
                time.sleep(0.1)
            hs.synchronize(ended)
        seconds, sent = time.process_time() - began, hs.comm_stats() - before
        figures = seconds * 1e3, sent.control_messages_sent, sent.control_bytes_sent / 1e3
        rows.append([size, *(f"{figure / steps:.1f}" for figure in figures)])
    return rows


def sequencer() -> None:
    sizes = sized([4, 16, 64], quick=[2])
    header = ["Ranks", "Rank 0's ms of processor time a step", "Messages sent", "kB sent"]
    print_table(header, run(Hosts(slots=sizes[-1] + 1), _sequencer, sizes))


def _local(*arguments: Any) -> Row:
    """Beside fused AdamW: the peak of memory over a round and a flush, and then a step's time."""
    models = [replay(shapes_of("GPT-2 small")) for _ in range(2)]
    plain, inner = (torch.optim.AdamW(model.parameters(), LR, fused=True) for model in models)
    wrapped = hs.DistributedOptimizer(inner, schedule=hs.Local(*arguments))
    for model in models:
        model(torch.zeros(())).backward()

    def copies_added(works: list[Callable[[], object]]) -> float:
        before, _ = resident_mb(), peak_mb()
        for work in works:
            work()
        return (peak_mb() - before) * 1e6 / sum(w.nbytes for w in models[0].parameters())

    own = copies_added([plain.step] * 2)
    copies = copies_added([wrapped.step] * 17 + [wrapped.flush, wrapped.step]) - own
    seconds = in_turns({"plain": plain.step, "local": wrapped.step}, 48)
    wrapped.flush()
    require_equal_replicas(models[1].parameters())
    ratio = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    figure = f"{ratio:.3f} of {1e3 * statistics.median(seconds['plain']):.0f} ms"
    return f"Local({', '.join(map(str, arguments))})", figure, f"{copies:.3f}"


def local() -> None:
    header = ["GPT-2 small", "step() ÷ fused AdamW's", "More memory, in copies of the weights"]
    print_table(header, [run(PAIR, _local, 16), run(PAIR, _local, 16, 0.8, 0.6)])


def _idle(seconds: float) -> str:
    hs.barrier()
    began = time.process_time()
    time.sleep(seconds)
    return f"{largest((time.process_time() - began) / seconds):.2%}"


def idle() -> None:
    seconds = sized(4, quick=0.2)
    rows = ([name, run(Hosts(slots=2, transport=name), _idle, seconds)] for name in TRANSPORTS)
    print_table(["Over", "An idle rank's share of a core"], rows)


def _many_ranks(sizes: Sequence[int]) -> list[Row]:
    numel, steps, rows = 1 << 22, 3, list[Row]()
    for size in sizes:
        ranks = hs.global_process_set if size == hs.size() else hs.add_process_set(range(size))
        if not ranks.included():
            continue
        row = [size, f"{3 * (size - 1) / size:.3f}"]
        for tensors in (16, 1024):
            training = Training([(numel // tensors,)] * tensors, ranks)
            training.step()
            before = hs.comm_stats()
            training.step(steps)
            stats = hs.comm_stats() - before
            own = torch.tensor([8 * stats.bytes_sent / numel, stats.control_messages_sent]) / steps
            bits, messages = hs.allreduce(own, process_set=ranks).tolist()
            row += [f"{bits:.3f}", f"{messages:.0f}"]
        rows.append(row)
    return rows


def many_ranks() -> None:
    sizes = sized([4, 8, 16, 32], quick=[4])
    header = ["Ranks", "3(N-1)/N", "16 tensors: bits", "control messages"]
    header += ["1,024 tensors: bits", "control messages"]
    print_table(header, run(Hosts(slots=sizes[-1]), _many_ranks, sizes))


PARTS = [two_ranks, threads, sequencer, local, idle, many_ranks]
