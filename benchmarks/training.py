"""One rank's training of a task by a recipe. A new way of keeping together is an entry of WAYS."""

import contextlib
import socket
import time
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import common
import horosign as hs
from benchmarks import recipes
from benchmarks.harness import require_equal_replicas, start_gloo
from benchmarks.recipes import FRAGMENTS, Recipe
from benchmarks.tasks import Task
from benchmarks.workloads import ddp


class Training(contextlib.ExitStack):
    """With no communication. A seed gives every way the same first weights and the same batches."""

    def __init__(self, task: Task, recipe: Recipe, steps: int, seed: int) -> None:
        super().__init__()
        self.task, self.recipe, self.steps, self.done = task, recipe, steps, 0
        task.load()  # Now, so that no step is charged with it.
        torch.manual_seed(seed)
        self.model = self._forward = task.model()
        self.optimizer: Any = common.build(recipe.optimizer, self.model, recipe.lr)
        self._connect()
        self._rates = common.schedule(self.optimizer, steps, recipe.warm_up)
        self._batches = task.batches(seed)

    def _connect(self) -> None:
        pass

    def step(self, pause: float = 0) -> None:
        """A `pause` of that many seconds stands for a slower device."""
        self.optimizer.zero_grad()
        self.task.loss_of(self._forward, next(self._batches)).backward()
        if self.recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
        if pause:
            time.sleep(pause)
        self.optimizer.step()
        self._after_step()

    def _after_step(self) -> None:
        self.done += 1
        self._rates.step()

    def judged_weights(self) -> contextlib.AbstractContextManager[object]:
        """Within it, the model has the weights by which a run under way is judged."""
        return contextlib.nullcontext()

    def flush(self) -> None:
        """What ends a run. DiLoCo's ranks are judged as they stand, which spares it an exchange."""

    def check(self) -> None:
        """Of the result, after a flush."""


class DDP(Training):
    def _connect(self) -> None:
        way, power_sgd = self.recipe.way, None
        if way == recipes.POWER_SGD:
            power_sgd = PowerSGDState(None, self.recipe.size, 2, batch_tensors_with_same_shape=True)
        # Small buckets overlap backward.
        options = {"forward_sync_buffers": False, "bucket_cap_mb": 0.5}
        self._forward = ddp(self.model, way == recipes.FP16, power_sgd, **options)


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
        if hs.rank() == 0:
            lighthouse = LighthouseServer("0.0.0.0:0", hs.size(), heartbeat_timeout_ms=600_000)
            self.callback(lighthouse.shutdown)
            address = lighthouse.address()
        tcp_store = torch.distributed.TCPStore  # type: ignore[attr-defined]
        self._store = tcp_store(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(timeout=patience),
            None,
            None,
            min_replica_size=hs.size(),
            use_async_quorum=False,
            timeout=patience,
            rank=0,
            world_size=1,
            store_addr=self._store.host,
            store_port=self._store.port,
            lighthouse_addr=hs.broadcast_object(address),
            replica_id=f"host{hs.rank()}",
            heartbeat_interval=timedelta(seconds=5),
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
        self.enter_context(diloco)


class Horosign(Training):
    def _schedule(self) -> hs.Local | hs.Delayed | hs.Async | None:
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


WAYS: dict[str, type[Training]] = {
    recipes.ALONE: Training,
    recipes.FP32: DDP,
    recipes.FP16: DDP,
    recipes.POWER_SGD: DDP,
    recipes.AVERAGER: Averager,
    recipes.DILOCO: DiLoCo,
    recipes.DENSE: Horosign,
    recipes.VOTE: Horosign,
    recipes.LOCAL: Local,
    recipes.DELAYED: Delayed,
    recipes.ASYNC: Async,
}


def start(task: Task, recipe: Recipe, steps: int, seed: int = 0) -> Training:
    return WAYS[recipe.way](task, recipe, steps, seed)
