"""One rank's training of a task by a recipe. A new way of keeping together is an entry of WAYS."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import common
import horosign as hs
from benchmarks import recipes
from benchmarks.harness import require_equal_replicas, start_gloo
from benchmarks.recipes import FRAGMENTS, Recipe
from benchmarks.tasks import Task
from benchmarks.workloads import ddp

STORE_URL = "BENCHMARK_STORE_URL"  # The variable that tells a site of its run.


class Machines(NamedTuple):
    pad: float = 0  # Forward, backward and Muon take at least so many seconds, as on some device.
    may_be_away: bool = False


STEADY = Machines()


class PaddedMuon(hs.optim.Muon):
    """It sleeps within its own step, so that the sleep hides none of a schedule's work."""

    seconds_left = 0.0

    def _take_step(self) -> None:
        end = time.perf_counter() + self.seconds_left
        super()._take_step()
        time.sleep(max(end - time.perf_counter(), 0))


class Training(contextlib.ExitStack):
    """With no communication. A seed gives every way the same first weights and the same batches."""

    def __init__(self, task: Task, recipe: Recipe, steps: int, seed: int, on: Machines) -> None:
        super().__init__()
        self.task, self.recipe, self.steps, self.done, self._machines = task, recipe, steps, 0, on
        task.load()  # Now, so that no step is charged with it.
        torch.manual_seed(seed)
        self.model = self._forward = task.model()
        self._padded = PaddedMuon(self.model, recipe.lr) if on.pad else None
        self.optimizer: Any = self._padded or common.build(recipe.optimizer, self.model, recipe.lr)
        self._connect()
        self._rates = common.schedule(self.optimizer, steps, recipe.warm_up)
        self._batches = self._draw(seed)

    def _connect(self) -> None:
        pass

    def _draw(self, seed: int) -> Iterator[torch.Tensor]:
        return self.task.batches(seed, self.recipe.windows)

    def step(self, pause: float = 0) -> bool:
        """False if the data has ended. A `pause`, in seconds, stands for a slower device."""
        if (batch := next(self._batches, None)) is None:
            self.done = self.steps
            return False
        end = time.perf_counter() + self._machines.pad
        self.optimizer.zero_grad()
        self.task.loss_of(self._forward, batch).backward()
        if self.recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
        if pause:
            time.sleep(pause)
        if self._padded:
            self._padded.seconds_left = end - time.perf_counter()
        self.optimizer.step()
        self._after_step()
        return True

    def _after_step(self) -> None:
        self.done += 1
        self._rates.step()

    def _set_progress(self, done: int) -> None:
        """In place of `_after_step`, where the rate follows the job and not this rank's steps."""
        self.done = done
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.lr * max(self._rates.lr_lambdas[0](done), 0)

    def judged_weights(self) -> contextlib.AbstractContextManager[object]:
        """Within it, the model has the weights by which a run under way is judged."""
        return contextlib.nullcontext()

    def flush(self) -> None:
        """What ends a run. DiLoCo's ranks are judged as they stand, which spares it an exchange."""

    def check(self) -> None:
        """Of the result, after a flush."""


class DDP(Training):
    def _connect(self) -> None:
        # Small buckets overlap backward.
        self._forward = ddp(self.model, False, None, forward_sync_buffers=False, bucket_cap_mb=0.5)


class Averager(Training):
    def _connect(self) -> None:
        start_gloo()
        # Its last average follows the last step, and its first at least half a round.
        size = self.recipe.size
        first = (self.steps - 1 - size // 2) % size + size // 2
        self._averager = PeriodicModelAverager(size, warmup_steps=first)

    def _after_step(self) -> None:
        super()._after_step()
        self._averager.average_parameters(self.model.parameters())


class DiLoCo(Training):
    def _connect(self) -> None:
        import torchft
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        address, recipe, patience = None, self.recipe, timedelta(minutes=10)
        # To go on without a machine, it must miss it soon. The others' wait for an exchange also
        # covers the time in which one that is back fetches their state.
        least, silence, exchange = hs.size(), patience, patience
        if self._machines.may_be_away:
            least, silence, exchange = 1, timedelta(seconds=1), timedelta(seconds=2.5)
        if hs.rank() == 0:
            silence_ms = silence // timedelta(milliseconds=1)
            # By default it would also go on without a living machine that is 0.1 s late.
            lighthouse = LighthouseServer(
                "0.0.0.0:0", least, join_timeout_ms=silence_ms, heartbeat_timeout_ms=silence_ms
            )
            self.callback(lighthouse.shutdown)
            address = lighthouse.address()
        tcp_store = torch.distributed.TCPStore  # type: ignore[attr-defined]
        self._store = tcp_store(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(timeout=exchange),
            None,
            None,
            min_replica_size=least,
            use_async_quorum=False,
            timeout=patience,
            rank=0,
            world_size=1,
            store_addr=self._store.host,
            store_port=self._store.port,
            lighthouse_addr=hs.broadcast_object(address),
            replica_id=f"host{hs.rank()}",
            heartbeat_interval=min(silence / 5, timedelta(seconds=5)),
            init_sync=False,
        )
        self.callback(manager.shutdown)
        self.callback(hs.barrier)
        parts = [torch.nn.ParameterList() for _ in range(FRAGMENTS)]
        for parameter in sorted(self.model.parameters(), key=torch.numel, reverse=True):
            min(parts, key=lambda part: sum(map(torch.numel, part))).append(parameter)
        lr, momentum = recipe.outer
        diloco = DiLoCo(
            manager,
            parts,
            self.optimizer,
            [torch.optim.SGD(part, lr, momentum, nesterov=momentum > 0) for part in parts],
            sync_every=recipe.size,
            use_bucketization=True,
            fragment_sync_delay=recipe.period - 1,  # The most that it allows.
            fragment_update_alpha=recipe.mix,
        )
        # One that is back takes the shared weights, which DiLoCo fetches anyway, for its own.
        manager.register_state_dict_fn("model", lambda _: diloco._restore_parameters(), dict)
        self.enter_context(diloco)
        self._manager, self._own_steps = manager, 0

    def _after_step(self) -> None:
        period, self._own_steps = self.recipe.period, self._own_steps + 1
        self._set_progress(self._manager.current_step() * period + self._own_steps % period)


class Horosign(Training):
    def _schedule(self) -> hs.Local | hs.Delayed | hs.Async | hs.Swarm | None:
        return None

    def _connect(self) -> None:
        self.optimizer = hs.DistributedOptimizer(
            self.optimizer,
            self.model.named_parameters(),
            exchange=self.recipe.exchange,
            voters=self.recipe.voters,
            schedule=self._schedule(),
        )

    def flush(self) -> None:
        self.optimizer.flush()

    def check(self) -> None:
        require_equal_replicas(self.model.parameters())


class Local(Horosign):
    def _schedule(self) -> hs.Local:
        recipe = self.recipe
        return hs.Local(recipe.size, *recipe.outer, delay=recipe.delay, bits=recipe.bits)


class Delayed(Horosign):
    def _schedule(self) -> hs.Delayed | hs.Async:
        return hs.Delayed(local_update=self.recipe.local_update)

    def judged_weights(self) -> Any:
        return self.optimizer.shared_weights()


class Async(Delayed):
    def _schedule(self) -> hs.Async:
        quorum = hs.size() if self.recipe.quorum_of_all else None
        return hs.Async(quorum=quorum, local_update=self.recipe.local_update)

    def _after_step(self) -> None:
        """Progress, and so every rank's learning rate, follows the job's count of verdicts."""
        self.done = len(self.optimizer.recent_rounds())
        if self.done < self.steps:
            factor = self._rates.lr_lambdas[0](self.done)
            self.optimizer.param_groups[0]["lr"] = self.recipe.lr * factor


class Swarm(Horosign):
    """One site. The run's steps are those of all sites together."""

    def _schedule(self) -> hs.Swarm:
        options: dict[str, Any] = {"outer_lr": self.recipe.outer[0], "min_steps": self.recipe.size}
        self._swarm = hs.Swarm(os.environ[STORE_URL], **options)
        return self._swarm

    def _draw(self, seed: int) -> Iterator[torch.Tensor]:
        train, size = self.task.load()[0], self.task.batch_size
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
        yield from self._swarm.loader(train[order[: self.steps * size]], batch_size=size)

    def _after_step(self) -> None:
        """Only the loader's end ends the run."""
        self._set_progress(min(int(self._swarm.progress * self.steps), self.steps - 1))


WAYS: dict[str, type[Training]] = {
    recipes.ALONE: Training,
    recipes.FP32: DDP,
    recipes.AVERAGER: Averager,
    recipes.DILOCO: DiLoCo,
    recipes.DENSE: Horosign,
    recipes.VOTE: Horosign,
    recipes.LOCAL: Local,
    recipes.DELAYED: Delayed,
    recipes.ASYNC: Async,
    recipes.SWARM: Swarm,
}


def start(task: Task, recipe: Recipe, steps: int, seed: int = 0, on: Machines = STEADY) -> Training:
    return WAYS[recipe.way](task, recipe, steps, seed, on)
