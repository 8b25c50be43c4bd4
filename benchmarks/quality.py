"""Train the examples' models with every optimizer, at this job's number of ranks.

`make quality` starts it on 4 ranks, which search for learning rates, and then on 2 and 8, which
reuse the best. Runs that build/quality.jsonl already holds are not repeated.
"""

import math
from types import ModuleType

import torch

import common
import fashion_mnist
import horosign as hs
import language_model
import quality_runs
from quality_runs import FASHION_MNIST, LANGUAGE_MODEL, SEARCH_RANKS, SEEDS, Run, Task

EVALUATIONS = 8
MOST_RATES = 8


class Study:
    def __init__(self, task: Task, example: ModuleType, model: type[torch.nn.Module]) -> None:
        self.task, self.example, self.model = task, example, model
        self.train, self.held_out = example.load()
        self.runs: list[Run] = hs.broadcast_object(quality_runs.read() if hs.rank() == 0 else [])

    def measure(self, name: str, lr: float, seed: int) -> Run:
        task, loss_of = self.task, self.example.loss_of
        torch.manual_seed(seed)
        model = self.model()
        optimizer = common.OPTIMIZERS[name](model.parameters(), lr=lr)
        optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters())
        hs.broadcast_parameters(model.state_dict(), root_rank=0)
        schedule = common.schedule(optimizer, task.steps)
        generator = torch.Generator().manual_seed(seed)

        stretch, sent = task.steps // EVALUATIONS, 0
        steps, losses, bytes_sent = [], [], []
        for end in range(stretch, task.steps + 1, stretch):
            sent -= hs.comm_stats().bytes_sent
            try:
                for _ in range(stretch):
                    rows = common.draw(len(self.train), task.batch_size // hs.size(), generator)
                    optimizer.zero_grad()
                    loss_of(model, self.train[rows]).backward()
                    optimizer.step()
                    schedule.step()
            except hs.NonFiniteError:
                return Run(task, name, hs.size(), lr, seed, [end], [math.inf], [math.nan], None)
            sent += hs.comm_stats().bytes_sent
            steps.append(end)
            losses.append(common.mean_over(self.held_out, lambda batch: loss_of(model, batch)))
            bytes_sent.append(sum(hs.allgather_object(sent)) / hs.size())
        accuracy = fashion_mnist.accuracy(model, self.held_out) if task == FASHION_MNIST else None
        return Run(task, name, hs.size(), lr, seed, steps, losses, bytes_sent, accuracy)

    def ensure(self, name: str, lr: float, seed: int = SEEDS[0]) -> None:
        key = {"task": self.task, "optimizer": name, "ranks": hs.size(), "lr": lr, "seed": seed}
        if not quality_runs.select(self.runs, **key):
            run = self.measure(name, lr, seed)
            self.runs.append(run)
            if hs.rank() == 0:
                quality_runs.append(run)
            common.say(f"{self.task.name}, {name}, lr {lr:g}, seed {seed}: {run.loss:.4f}")

    def search(self, name: str) -> None:
        """Three rates a factor of 2 apart, and more until the best has a worse one on each side."""
        best = self.best_rate(name) or self.example.RATES[name]
        for _ in range(MOST_RATES - 2):
            for lr in (best, best / 2, best * 2):
                self.ensure(name, lr)
            before, best = best, self.best_rate(name)
            if best == before:
                return
        common.fail(f"{name} has no best rate among {MOST_RATES}; change the example's RATES")

    def best_rate(self, name: str) -> float | None:
        found = quality_runs.searched(self.runs, self.task, name)
        return found[0].lr if found else None

    def run(self) -> None:
        for name in common.OPTIMIZERS:
            if hs.size() == SEARCH_RANKS:
                self.search(name)
            lr = self.best_rate(name) or common.fail(f"run this on {SEARCH_RANKS} ranks first")
            for seed in SEEDS if hs.size() == SEARCH_RANKS else SEEDS[:1]:
                self.ensure(name, lr, seed)


def main() -> None:
    hs.init()
    if LANGUAGE_MODEL.batch_size % hs.size():
        common.fail(f"{hs.size()} ranks cannot share a batch of {LANGUAGE_MODEL.batch_size} evenly")
    studies = [
        Study(LANGUAGE_MODEL, language_model, language_model.Transformer),
        Study(FASHION_MNIST, fashion_mnist, fashion_mnist.Classifier),
    ]
    for study in studies:
        study.run()


if __name__ == "__main__":
    main()
