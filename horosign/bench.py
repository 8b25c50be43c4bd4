"""Measures the links of the job that it is started in.

horosignrun -np 4 -H a:2,b:2 python -m horosign.bench --parameters 124e6 --step-seconds 0.5
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import textwrap
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import horosign as hs
from horosign import _kernels
from horosign._collectives import forecast, options, requests
from horosign._job import session as _session
from horosign._job.session import Label
from horosign.optim._base import Alone, SignOptimizerBase
from horosign.optim._nonfinite import Skips
from horosign.optim._parameters import Parameters

__all__: list[str] = []

_SIZES = [1 << shift for shift in range(6, 31, 3)]  # In parameters.
_LARGEST_SEND_BYTES = 1 << 27
_LONG_SECONDS = 0.3  # A size that takes this long has shown the link's bandwidth.
_LOCAL_PARAMETERS = 1 << 24  # More than a cache holds.

_Exchange = Callable[[int, torch.device], Callable[[], object]]
_OPTIMIZERS: dict[str, Callable[[list[torch.Tensor]], torch.optim.Optimizer]] = {
    "Signum": lambda weights: hs.optim.Signum(weights, 1e-4),
    "SignAdamW": lambda weights: hs.optim.SignAdamW(weights, 1e-4),
    "torch AdamW": lambda weights: torch.optim.AdamW(weights, 1e-4, fused=True),
}


class _Sample(NamedTuple):
    parameters: int
    bytes_sent: float
    seconds: float


def _once(work: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time of the slowest rank, over about a third of a second."""
    once = functools.partial(_once, work, device)

    def slowest(seconds: float) -> float:
        return float(hs.allreduce(torch.tensor(seconds, dtype=torch.float64), op=hs.Max))

    repeats = min(max(int(_LONG_SECONDS / slowest(once())), 3), 200)
    once()  # Ranks leave a collective at different times.
    return slowest(statistics.median(once() for _ in range(repeats)))


def _vote(parameters: int, device: torch.device, *, sharded: bool) -> Callable[[], object]:
    """The exchange and tally of a one-bit ballot that is already packed."""
    words = _kernels.words_for(parameters)
    ballot = torch.zeros(1, words, dtype=torch.int64, device=device)
    verdict = ballot.new_zeros(options.verdict_planes(hs.size(), abstain=False), words)

    name, everyone = Label("the vote of horosign.bench"), hs.global_process_set
    return lambda: requests.exchange(
        ballot, verdict, name, everyone, sharded=sharded, wake=False
    ).wait()


def _average(
    parameters: int, device: torch.device, ranks: hs.ProcessSet = hs.global_process_set
) -> Callable[[], object]:
    if not ranks.included():
        return lambda: None
    zeros = torch.zeros(parameters, device=device)
    return functools.partial(hs.allreduce_, zeros, process_set=ranks)


def _sweep(make: _Exchange, device: torch.device) -> list[_Sample]:
    samples: list[_Sample] = []
    for parameters in _SIZES:
        work = make(parameters, device)
        seconds = _seconds(work, device)
        before = hs.comm_stats()
        work()
        stats = hs.comm_stats() - before
        payload = torch.tensor(stats.bytes_sent - stats.control_bytes_sent, dtype=torch.float64)
        samples.append(_Sample(parameters, float(hs.allreduce(payload, op=hs.Max)), seconds))
        is_long = seconds > _LONG_SECONDS / 3 + 4 * samples[0].seconds  # Beside the latency too.
        if is_long or 8 * samples[-1].bytes_sent > _LARGEST_SEND_BYTES:
            break
    return samples


def _estimate(samples: list[_Sample], parameters: float) -> float:
    """Along the line from the smallest size to the first that is as large, or to the largest."""
    first = samples[0]
    near = next((s for s in samples[1:] if s.parameters >= parameters), samples[-1])
    return first.seconds + max(near.seconds - first.seconds, 0) * parameters / near.parameters


def _seconds_per_parameter(
    make: Callable[[list[torch.Tensor]], torch.optim.Optimizer], device: torch.device
) -> float:
    """The optimizer's own passes over memory, with every rank of a host at work."""
    weight = torch.zeros(_LOCAL_PARAMETERS, device=device, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    optimizer = make([weight])
    if isinstance(optimizer, SignOptimizerBase):
        optimizer._alone = Alone(Parameters(), Skips())  # Stepping alone is meant here.
    return _seconds(optimizer.step, device) / _LOCAL_PARAMETERS


def _speed_ratio(device: torch.device) -> float:
    """Of the fastest rank to the slowest. Each counts its best time, which other load spares."""
    matrix = torch.ones((4096 if device.type == "cuda" else 512,) * 2, device=device)
    best = min(_once(lambda: matrix @ matrix, device) for _ in range(20))
    seconds = hs.allgather(torch.tensor([best], dtype=torch.float64))
    return float(seconds.max() / seconds.min())


def _say(text: str) -> None:
    if hs.rank() == 0:
        print(text, flush=True)


def _describe(size: float, device: torch.device) -> None:
    _say(f"\n{'exchange':<16}{'parameters':>14}{'MB sent':>12}{'ms':>10}{'MB/s':>10}")
    sweeps = {}
    exchanges: dict[str, _Exchange] = {
        "vote allgather": functools.partial(_vote, sharded=False),
        "vote sharded": functools.partial(_vote, sharded=True),
        "fp32 allreduce": _average,
    }
    for name, make in exchanges.items():
        sweeps[name] = _sweep(make, device)
        for parameters, sent, seconds in sweeps[name]:
            figures = f"{sent / 1e6:>12.6f}{seconds * 1e3:>10.3f}{sent / seconds / 1e6:>10.1f}"
            _say(f"{name:<16}{parameters:>14,}{figures}")

    vote = min(("vote allgather", "vote sharded"), key=lambda name: _estimate(sweeps[name], size))
    _say(f"\nThese are the ms that a step of {size:,.0f} parameters adds to forward and backward.")
    _say("The exchange overlaps backward, so a step pays only for what that does not hide.")
    _say(f"\n{'optimizer':<16}{'by':<16}{'exchange':>10}{'update':>10}")
    for name, make_optimizer in _OPTIMIZERS.items():
        by = "fp32 allreduce" if name.startswith("torch") else vote
        update = size * _seconds_per_parameter(make_optimizer, device)
        _say(f"{name:<16}{by:<16}{_estimate(sweeps[by], size) * 1e3:>10.1f}{update * 1e3:>10.1f}")
    _say("\nFor a recommendation, pass --step-seconds with the time of your step on one rank.")


def _advise(parameters: float, step_seconds: float, device: torch.device) -> None:
    """One rank of each host measures its link, unless all are on one."""
    hosts, voters = _session.current().hosts, hs.global_process_set
    if 1 < len(set(hosts)) < len(hosts):
        voters = hs.add_process_set(sorted({hosts.index(host) for host in hosts}))
    large = _sweep(functools.partial(_average, ranks=voters), device)[-1]
    # A large message makes more round trips than a small one, but as many as one twice its size.
    twice = _seconds(_average(2 * large.parameters, device, voters), device)
    rate = large.bytes_sent / min(max(twice - large.seconds, large.seconds / 2), large.seconds)
    round_trip = _seconds(hs.barrier, device)
    vote = _seconds_per_parameter(_OPTIMIZERS["SignAdamW"], device)
    adamw = _seconds_per_parameter(_OPTIMIZERS["torch AdamW"], device)
    passes = parameters * max(vote - adamw, 0)
    count = len(voters.ranks or ())
    ratio = _speed_ratio(device) if len(set(hosts)) > 1 else 1
    job = forecast.Job(parameters, step_seconds, rate, round_trip, count, hs.size(), passes)
    job = dataclasses.replace(job, speed_ratio=ratio, default_delay=hs.Local(4).delay)
    link = f"{rate * 8e-6:,.1f} Mbit/s, with a round trip of {round_trip * 1e3:.1f} ms"
    _say(f"The link carries {link}.")
    _say("These are the step times to expect. They leave out waiting for a slower rank.")
    _say(f"\n{'recipe':<16}{'ms a step':>12}{'times alone':>14}")
    for recipe in forecast.recipes(job):
        _say(
            f"{recipe.name:<16}{recipe.seconds * 1e3:>12.1f}{recipe.seconds / step_seconds:>14.2f}"
        )
    for line in ["", *forecast.advice(job)]:
        is_code = line.startswith(" ")
        _say(line if is_code else textwrap.fill(line, 96, break_on_hyphens=False))


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m horosign.bench", description=__doc__)
    parser.add_argument("--parameters", type=float, default=25.6e6, help="the size of your model")
    parser.add_argument(
        "--step-seconds", type=float, help="the time of your step on one rank, to get a recipe"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if not 1 <= arguments.parameters <= 1e15:
        parser.error("--parameters must be from 1 to 1e15")
    if arguments.step_seconds is not None and not 1e-6 <= arguments.step_seconds <= 1e6:
        parser.error("--step-seconds must be from 1e-6 to 1e6")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here; leave out --device cuda")
    hs.init()
    if hs.size() == 1:
        parser.error(
            "one rank has no link to measure; start it with horosignrun -np N, or torchrun"
        )
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", hs.local_rank() % torch.cuda.device_count())
    hosts = len(set(_session.current().hosts))
    _say(f"This job has {hs.size()} ranks on {hosts} host(s), and uses {device.type} tensors.")
    if arguments.step_seconds is None:
        _describe(arguments.parameters, device)
    else:
        _advise(arguments.parameters, arguments.step_seconds, device)


if __name__ == "__main__":
    _main()
