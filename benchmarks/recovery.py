"""Kill one of four ranks at a random moment, many times over, and time the recovery.

Each trial is a job of its own. The time runs from the SIGKILL until the last survivor has finished
a step. A trial fails if that takes over 5 seconds, if the survivors' weights differ after any
epoch, if an epoch skips a sample, or if the job does not exit with 0.
"""

import hashlib
import os
import random
import signal
import statistics
import sys
import threading
import time
from typing import Any

import torch

import horosign as hs
from benchmarks import sized
from benchmarks.harness import Hosts, largest, run
from benchmarks.report import print_table

RANKS, SAMPLES, BATCH, LIMIT_SECONDS = 4, 1201, 8, 5
OPTIMIZERS = (hs.optim.SignAdamW, hs.optim.Signum, torch.optim.Adam)
COUNTS = ("differed", "skipped", "repeated")


def _train(kind: Any, victim: int, delay: float) -> dict[str, float]:
    """Until the end of the epoch in which the victim is lost. Returns the survivors' worst."""
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, 64)
    dataset = torch.utils.data.TensorDataset(torch.arange(SAMPLES), x, x.roll(1, 1).sin())
    torch.manual_seed(hs.rank())
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
    optimizer = hs.DistributedOptimizer(kind(model.parameters(), lr=1e-3), model.named_parameters())
    sampler = hs.elastic.ElasticSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler)
    pid, moments = hs.broadcast_object(os.getpid(), victim), {"killed": 0.0, "resumed": 0.0}

    def kill() -> None:
        moments["killed"] = time.monotonic()
        os.kill(pid, signal.SIGKILL)

    @hs.elastic.run
    def loop(state: hs.elastic.TorchState) -> None:
        while True:
            for index, (samples, inputs, targets) in enumerate(loader):
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                if hs.size() < RANKS and not moments["resumed"]:
                    moments["resumed"] = time.monotonic()
                # Being part of the state, this forgets the samples of a step that is undone.
                state.uses += torch.bincount(hs.allgather(samples), minlength=SAMPLES)
                sampler.record_batch(index, BATCH)
                if index % 3 == 2:
                    state.commit()
                has_just_begun = (index, sampler.epoch, hs.size()) == (0, 0, RANKS)
                if has_just_begun and hs.rank() == (victim + 1) % RANKS:
                    threading.Timer(delay, kill).start()
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
            digests = hs.allgather_object(hashlib.sha256(weights.tobytes()).hexdigest())
            state.differed += len(set(digests)) > 1
            state.skipped += int((state.uses == 0).sum())
            state.repeated += int((state.uses - 1).clamp(min=0).sum())
            state.uses.zero_()
            sampler.set_epoch(sampler.epoch + 1)
            state.commit()
            if all(hs.allgather_object(moments["resumed"])):
                return

    uses, counts = torch.zeros(SAMPLES, dtype=torch.int64), dict.fromkeys(COUNTS, 0)
    state = hs.elastic.TorchState(model, optimizer, sampler=sampler, uses=uses, **counts)
    loop(state)
    if hs.size() != RANKS - 1:
        raise RuntimeError(f"{hs.size()} ranks finished, with rank {victim} as the victim")
    seconds = largest(moments["resumed"]) - largest(moments["killed"])
    worst = {name: largest(getattr(state, name)) for name in COUNTS}
    return {"seconds": round(seconds, 2), "epochs": sampler.epoch, **worst}


def kills(trials: int = sized(20, quick=1), seed: int = random.randrange(10**6)) -> None:
    if trials < 1:
        sys.exit("--trials must be at least 1")
    host, dice = Hosts(slots=RANKS, flags=("--min-np", str(RANKS - 1))), random.Random(seed)
    rows, times, failures = [], [], 0
    print(f"seed {seed}", flush=True)
    for number in range(trials):
        victim, kind = number % RANKS, OPTIMIZERS[number % len(OPTIMIZERS)]
        found = run(host, _train, kind, victim, dice.uniform(0, 1))
        rows.append([victim, kind.__name__, *(f"{value:g}" for value in found.values())])
        times.append(found["seconds"])
        failures += times[-1] > LIMIT_SECONDS or found["differed"] > 0 or found["skipped"] > 0
    print_table(["victim", "optimizer", "seconds", "epochs", *COUNTS], rows)
    print(
        f"\nmedian {statistics.median(times):.2f} s, longest {max(times):.2f} s, "
        f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores"
    )
    if failures:
        sys.exit(f"{failures} of {trials} trials failed")


PARTS = [kills]
