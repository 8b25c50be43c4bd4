"""What a site of `hs.Swarm` costs: in each step, as the run grows, and in requests to the store."""

import contextlib
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import horosign as hs
import language_model as lm
from benchmarks import ROOT, LeftOut, sized
from benchmarks.harness import Hosts, peak_mb, resident_mb, run
from benchmarks.report import print_table
from support import minio

WIDTH, LAYERS, BATCH = 256, 4, 8


def _transformer() -> torch.nn.Module:
    torch.manual_seed(0)
    return lm.Transformer(WIDTH, LAYERS)


def _join(model: torch.nn.Module, optimizer: Any, url: str) -> tuple[hs.Swarm, Any]:
    swarm = hs.Swarm(url)
    return swarm, hs.DistributedOptimizer(optimizer, model.named_parameters(), schedule=swarm)


def _with_noise(model: torch.nn.Module) -> torch.optim.Optimizer:
    """Its steps cost next to nothing, and are about as long as AdamW's."""
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.SGD(model.parameters(), 3e-4)


def companion(url: str, seconds: float) -> None:
    """Another site, which sleeps for its steps and so leaves the cores to the one that is timed."""
    model = _transformer()
    _, optimizer = _join(model, _with_noise(model), url)
    print("joined", flush=True)
    while True:
        time.sleep(seconds)
        optimizer.step()


@contextlib.contextmanager
def _companions(count: int, url: str, seconds: float) -> Iterator[list[subprocess.Popen[bytes]]]:
    source = f"from benchmarks.swarm import companion; companion({url!r}, {seconds})"
    # Without the variables of this job's launcher, since each is a job of its own.
    variables = {k: v for k, v in os.environ.items() if k.startswith(("AWS", "OMP_", "PATH"))}
    command = [sys.executable, "-c", source]
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(count):
            started.append(
                subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE)
            )
            stack.enter_context(started[-1])
            stack.callback(started[-1].kill)
        if not all(own.stdout and own.stdout.readline() for own in started):
            raise RuntimeError("another site could not join")
        yield started


@contextlib.contextmanager
def _server() -> Iterator[minio.Server]:
    with tempfile.TemporaryDirectory() as folder, minio.Server(Path(folder)) as server:
        os.environ.update(server.variables)
        yield server


def _time_steps(steps: int) -> dict[str, list[float]]:
    """Blocks of steps alone and as a site alternate. To the site, the former are pauses."""
    windows, _ = lm.load()
    models = _transformer(), _transformer()
    alone, inner = (torch.optim.AdamW(model.parameters(), 1e-3) for model in models)

    def block(model: torch.nn.Module, optimizer: Any, batches: Iterator[torch.Tensor]) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            lm.loss_of(model, next(batches)).backward()
            optimizer.step()
        return (time.perf_counter() - began) / steps

    dataset: Any = windows
    plain = iter(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True))
    found: dict[str, list[float]] = {}
    seconds = block(models[0], alone, plain)
    with _server() as server:
        url = f"{server.url}/step"
        swarm, optimizer = _join(models[1], inner, url)
        shared = iter(swarm.loader(windows, batch_size=BATCH))
        with _companions(2, url, seconds) as (frozen, _):
            block(models[1], optimizer, shared)
            pids = {
                "Three sites": None,
                "Another site frozen": frozen.pid,
                "The store away": server.pid,
            }
            for case, pid in [*pids.items()] * sized(3, quick=1):
                before = block(models[0], alone, plain)
                block(models[1], optimizer, shared)  # It catches up with the others.
                if pid:
                    os.kill(pid, signal.SIGSTOP)
                found.setdefault(case, []).append(block(models[1], optimizer, shared) / before)
                if pid:
                    os.kill(pid, signal.SIGCONT)
            optimizer.flush()
            if swarm.sites != 3:
                raise RuntimeError(
                    "a site was left out, so the steps that were timed are too cheap"
                )
        hs.shutdown()
    hs.init()
    return found | {"seconds": [seconds]}


def step() -> None:
    if minio.PROGRAM is None:
        raise LeftOut(minio.MISSING)
    ratios = run(Hosts(), _time_steps, sized(40, quick=4))
    print(f"A step alone takes {ratios.pop('seconds')[0] * 1e3:.0f} ms.")
    rows = [
        (case, f"{statistics.median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
        for case, own in ratios.items()
    ]
    print_table(["A site's step over a step alone", "Median", "Range"], rows)


def _grow(parameters: int, turns: int, sites: int) -> list[str]:
    """The sites share this process, and take their steps one after another."""
    models = [torch.nn.Linear(1000, parameters // 1000, bias=False) for _ in range(sites + 1)]
    inner = [_with_noise(model) for model in models]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOROSIGN_SECRET"] = secrets.token_hex()
        _join(small := torch.nn.Linear(1, 1), _with_noise(small), f"{folder}/imports")
        url, before = f"{folder}/run", resident_mb()
        peak_mb()
        optimizers = [_join(*pair, url)[1] for pair in zip(models[:sites], inner, strict=False)]
        verdicts, began = Path(url, "verdicts"), time.process_time()
        steps, pause = 0, parameters / 2e8
        while not Path(verdicts, f"{turns:010}").exists():
            for optimizer in optimizers:
                optimizer.step()
            time.sleep(pause)
            steps += 1
        seconds = time.process_time() - began
        for optimizer in optimizers:
            optimizer.flush()
        copies = (peak_mb() - before) * 1e6 / (4 * parameters * sites)
        stored = {
            own.name: sum(f.stat().st_size for f in own.rglob("*") if f.is_file())
            for own in Path(url).iterdir()
        }
        began = time.perf_counter()
        _join(models[-1], inner[-1], url)
        joining = time.perf_counter() - began
        optimizers[0].flush()
        if not torch.equal(models[0].weight, models[-1].weight):
            raise RuntimeError("the site that has joined has other weights")
        hs.shutdown()
    del os.environ["HOROSIGN_SECRET"]
    hs.init()
    log = stored.pop("verdicts")
    figures = (
        f"{seconds / turns / sites * 1e3:.1f}",
        f"{copies:.2f}",
        f"{sum(stored.values()) / (4 * parameters):.1f}",
    )
    return [f"{parameters:,}", f"{turns:,}", *figures, f"{log / 1e6:.1f}", f"{joining:.2f}"]


def growth() -> None:
    cases = sized([(20_000_000, 300), (2_000_000, 300), (2_000_000, 3000)], quick=[(100_000, 20)])
    header = ["Parameters", "Turns", "CPU ms a turn", "Peak memory, copies", "Store, copies"]
    rows = [run(Hosts(), _grow, *case, 2) for case in cases]
    print_table([*header, "Verdicts, MB", "Seconds to join"], rows)


def _count_requests(seconds: float, steps: int) -> list[list[str]]:
    models = [_transformer() for _ in range(4)]
    with _server() as server:
        joined = [_join(model, _with_noise(model), f"{server.url}/bill") for model in models]
        # Requests are no part of the public interface.
        counts = [own.store.counts for swarm, _ in joined if (own := swarm._participant.site)]
        for number in range(steps + 8):
            if number == 8:
                before, began = [own.copy() for own in counts], time.monotonic()
            next_step = time.monotonic() + seconds
            for _, optimizer in joined:
                optimizer.step()
            time.sleep(max(next_step - time.monotonic(), 0))
        hours = (time.monotonic() - began) / 3600
        used = sorted(
            (own - old for own, old in zip(counts, before, strict=True)), key=lambda own: own["get"]
        )
        hs.shutdown()
    hs.init()
    return [
        [
            name,
            *(f"{own[kind] / hours:,.0f}" for kind in ("put", "get", "list")),
            *(f"{own[kind] / hours / 1e9:.2f}" for kind in ("bytes_sent", "bytes_received")),
        ]
        for name, own in (("The site that writes verdicts", used[-1]), ("Another site", used[1]))
    ]


def requests() -> None:
    if minio.PROGRAM is None:
        raise LeftOut(minio.MISSING)
    rows = run(Hosts(), _count_requests, 0.5, sized(100, quick=4))
    print_table(["An hour of four sites", "PUT", "GET", "LIST", "GB up", "GB down"], rows)


PARTS = step, growth, requests
