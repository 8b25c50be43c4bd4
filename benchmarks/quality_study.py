"""Training a contender on a task, and searching for its best tuning, with all ranks of the job."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import common
import horosign as hs
import quality_runs
from quality_runs import SEARCH_RANKS, SEEDS, Contender, Entrant, Run, Task, Tuning

MOST_MOVES = 8
Measure = Callable[[torch.nn.Module, torch.Tensor], Any]


class Study:
    def __init__(
        self,
        task: Task,
        model: Callable[[], torch.nn.Module],
        data: tuple[torch.Tensor, torch.Tensor],
        loss_of: Measure,
        accuracy_of: Measure | None = None,
    ) -> None:
        if task.batch_size % hs.size():
            common.fail(f"{hs.size()} ranks cannot share a batch of {task.batch_size} evenly")
        self.task, self.model, self.loss_of, self.accuracy_of = task, model, loss_of, accuracy_of
        self.train, self.held_out = data
        self.runs: list[Run] = hs.broadcast_object(quality_runs.read() if hs.rank() == 0 else [])

    def rows(self, seed: int) -> list[torch.Tensor]:
        """This rank's samples, by step."""
        task, choices, generator = self.task, len(self.train), torch.Generator().manual_seed(seed)
        if task.repeats:
            share = task.batch_size // hs.size()
            return [common.draw(choices, share, generator) for _ in range(task.steps)]
        drawn = torch.randperm(choices, generator=generator)[: task.steps * task.batch_size]
        return list(drawn.view(task.steps, hs.size(), -1)[:, hs.rank()])

    def measure(
        self, contender: Contender, tuning: Tuning, seed: int, voters: Any = "ranks"
    ) -> Run:
        task, outer = self.task, (contender.outer_lr, contender.outer_momentum)
        torch.manual_seed(seed)
        model = self.model()
        optimizer = hs.DistributedOptimizer(
            common.build(contender.optimizer, model, tuning.lr),
            model.named_parameters(),
            exchange=contender.exchange,
            voters=voters,
            schedule=hs.Local(contender.local, *outer, bits=contender.bits)
            if contender.local
            else None,
        )
        hs.broadcast_parameters(model.state_dict(), root_rank=0)
        schedule, rows = common.schedule(optimizer, task.steps, tuning.warm_up), self.rows(seed)
        run = Run(task, contender, tuning, hs.size(), seed, [], [], [])

        stretch, sent, fp32 = task.steps // task.evaluations, 0, 0
        for end in range(stretch, task.steps + 1, stretch):
            before = hs.comm_stats()
            try:
                for step in range(end - stretch, end):
                    optimizer.zero_grad()
                    self.loss_of(model, self.train[rows[step]]).backward()
                    if tuning.clip:
                        torch.nn.utils.clip_grad_norm_(model.parameters(), tuning.clip)
                    optimizer.step()
                    schedule.step()
            except hs.NonFiniteError:
                return replace(run, steps=[end], losses=[math.inf], bytes_sent=[math.nan])
            optimizer.flush()
            after = hs.comm_stats()
            sent += after.bytes_sent - before.bytes_sent
            fp32 += after.fp32_allreduce_bytes - before.fp32_allreduce_bytes
            run.steps.append(end)
            run.losses.append(common.mean_over(self.held_out, lambda x: self.loss_of(model, x)))
            run.bytes_sent.append(sum(hs.allgather_object(sent)) / hs.size())
        accuracy = self.accuracy_of(model, self.held_out) if self.accuracy_of else None
        return replace(run, fp32_bytes=fp32, accuracy=accuracy)

    def ensure(self, contender: Contender, tuning: Tuning, seed: int = SEEDS[0]) -> Run:
        key = {"task": self.task, "contender": contender, "tuning": tuning, "seed": seed}
        if found := quality_runs.select(self.runs, ranks=hs.size(), **key):
            return found[0]
        run = self.measure(contender, tuning, seed)
        self.runs.append(run)
        if hs.rank() == 0:
            quality_runs.append(run)
        common.say(f"{self.task.name}, {contender}, {tuning}, seed {seed}: {run.loss:.4f}")
        return run

    def best(self, contender: Contender) -> Tuning | None:
        found = quality_runs.searched(self.runs, self.task, contender)
        return found[0].tuning if found else None

    def search(self, entrant: Entrant) -> None:
        """Move to the first neighbour that is better, until none is."""
        contender = entrant.contender
        best = self.ensure(contender, self.best(contender) or entrant.start)
        for _ in range(MOST_MOVES):
            tried = (self.ensure(contender, tuning) for tuning in entrant.neighbours(best.tuning))
            if (better := next((run for run in tried if run.loss < best.loss), None)) is None:
                return
            best = better
        common.fail(f"{contender} still improves after {MOST_MOVES} moves; start it elsewhere")

    def run(self, entrant: Entrant) -> None:
        """A search and every seed on SEARCH_RANKS; on its other numbers, one seed of the best."""
        contender, seeds = entrant.contender, entrant.seeds
        if hs.size() == SEARCH_RANKS:
            self.search(entrant)
        else:
            seeds = seeds[:1] if hs.size() in entrant.other_ranks else ()
        best = self.best(contender) or common.fail(f"run this on {SEARCH_RANKS} ranks first")
        for seed in seeds:
            self.ensure(contender, best, seed)
