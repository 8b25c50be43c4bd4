"""Kill one of four ranks at a random moment, many times over, and time the recovery.

    make recovery

Each trial is a job of its own. The time runs from the SIGKILL until the last survivor has finished
a step. A trial fails if that takes over 5 seconds, if the survivors' weights differ after any
epoch, if an epoch skips a sample, or if the job does not exit with 0.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RANKS = 4
SAMPLES = 1201
BATCH = 8
LIMIT_SECONDS = 5
OPTIMIZERS = ("SignAdamW", "Signum", "Adam")


def train(folder: Path, optimizer_name: str) -> None:
    """One rank. It trains until the end of the epoch in which a rank is lost."""
    import torch

    import horosign as hs

    hs.init()
    first_rank = hs.rank()
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, 64)
    dataset = torch.utils.data.TensorDataset(torch.arange(SAMPLES), x, x.roll(1, 1).sin())
    torch.manual_seed(first_rank)
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
    kind = getattr(hs.optim, optimizer_name, None) or getattr(torch.optim, optimizer_name)
    optimizer = hs.DistributedOptimizer(kind(model.parameters(), lr=1e-3), model.named_parameters())
    sampler = hs.elastic.ElasticSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler)
    resumed: list[float] = []

    @hs.elastic.run
    def loop(state: hs.elastic.TorchState) -> None:
        while True:
            for index, (samples, inputs, targets) in enumerate(loader):
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                if hs.size() < RANKS and not resumed:
                    resumed.append(time.monotonic())
                # Being part of the state, this forgets the samples of a step that is undone.
                state.uses += torch.bincount(hs.allgather(samples), minlength=SAMPLES)
                sampler.record_batch(index, BATCH)
                if index % 3 == 2:
                    state.commit()
                if index == 0 and hs.size() == RANKS and sampler.epoch == 0:
                    (folder / f"{first_rank}.pid").symlink_to(str(os.getpid()))
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
            digests = hs.allgather_object(hashlib.sha256(weights.tobytes()).hexdigest())
            state.differed += len(set(digests)) > 1
            state.skipped += int((state.uses == 0).sum())
            state.repeated += int((state.uses - 1).clamp(min=0).sum())
            state.uses.zero_()
            sampler.set_epoch(sampler.epoch + 1)
            state.commit()
            if all(hs.allgather_object(bool(resumed))):
                return

    uses = torch.zeros(SAMPLES, dtype=torch.int64)
    counts = {"differed": 0, "skipped": 0, "repeated": 0}
    state = hs.elastic.TorchState(model, optimizer, sampler=sampler, uses=uses, **counts)
    loop(state)
    report = {name: getattr(state, name) for name in counts}
    report |= {"resumed": resumed[0], "epochs": sampler.epoch}
    (folder / f"{first_rank}.json").write_text(json.dumps(report))


def trial(victim: int, delay: float, optimizer_name: str) -> tuple[float, dict[str, Any]]:
    """Returns the seconds until training went on, and the worst of the survivors' reports."""
    launcher = [sys.executable, "-m", "horosignrun", "-np", str(RANKS), "--min-np", str(RANKS - 1)]
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w+") as log:
        folder = Path(name)
        command = [*launcher, sys.executable, __file__, "--rank-of", name, optimizer_name]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as job:
            try:
                deadline = time.monotonic() + 300
                while len(list(folder.glob("*.pid"))) < RANKS:
                    if job.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError("training did not start")
                    time.sleep(0.02)
                time.sleep(delay)
                killed = time.monotonic()
                os.kill(int(os.readlink(folder / f"{victim}.pid")), signal.SIGKILL)
                status = job.wait(120)
                reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
                if status or len(reports) != RANKS - 1:
                    raise RuntimeError(f"{len(reports)} ranks finished, and the status is {status}")
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                job.terminate()
                job.wait()
                log.seek(0)
                sys.exit(f"{log.read()}\nwith rank {victim} as the victim: {error}")
    worst = {key: max(report[key] for report in reports) for key in reports[0]}
    return worst["resumed"] - killed, worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        return train(Path(options.rank_of[0]), options.rank_of[1])
    if options.trials < 1:
        parser.error("--trials must be at least 1")
    moments = random.Random(options.seed)
    print(f"seed {options.seed}\nvictim  optimizer  seconds  epochs  differed  skipped  repeated")
    times, failures = [], 0
    for number in range(options.trials):
        victim, name = number % RANKS, OPTIMIZERS[number % len(OPTIMIZERS)]
        seconds, report = trial(victim, moments.uniform(0, 1), name)
        times.append(seconds)
        failures += seconds > LIMIT_SECONDS or report["differed"] > 0 or report["skipped"] > 0
        counts = "{epochs:8}{differed:10}{skipped:9}{repeated:10}".format(**report)
        print(f"{victim:6}  {name:9}  {seconds:7.2f}{counts}", flush=True)
    print(
        f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s, "
        f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores"
    )
    sys.exit(f"{failures} of {options.trials} trials failed" if failures else 0)


if __name__ == "__main__":
    main()
