"""The contenders in the race to a loss, each training the transformer of `make quality`."""

from __future__ import annotations

import contextlib
import functools
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import common
import horosign as hs
import language_model
from quality import python_source, transformer
from quality_runs import TRANSFORMER

ALONE, FP32, FP16, POWER_SGD = "no communication", "DDP fp32", "DDP fp16", "DDP PowerSGD"
AVERAGER, DILOCO = "PeriodicModelAverager", "torchft's streaming DiLoCo"
VOTE, LOCAL = "horosign's vote", "horosign's Local"
FRAGMENTS = 8  # Of the model, which DiLoCo sends in turn.
LOCAL_DELAY = 2  # Steps, which hide a round trip of 50 ms too.

data = functools.cache(python_source)


@dataclass(frozen=True)
class Setting:
    way: str
    optimizer: str
    lr: float
    warm_up: float = 0.1
    clip: float | None = None
    size: int = 0  # The steps of a round, or PowerSGD's rank.
    outer: tuple[float, float] = (1.0, 0.0)  # A rate, and Nesterov's momentum.
    mix: float = 0.0  # The share of its own weights that a DiLoCo rank keeps at a sync.
    delay: int = LOCAL_DELAY

    @property
    def has_muon(self) -> bool:
        return "muon" in self.optimizer

    @property
    def contender(self) -> str:
        return f"{self.way}, {'Muon' if self.has_muon else 'AdamW'}"

    def whole(self, steps: float) -> int:
        """Rounded to whole turns of DiLoCo's fragments, so that it ends with a sync."""
        unit = self.size // FRAGMENTS if self.way == DILOCO else 1
        return round(steps / unit) * unit


def held_out_loss(model: torch.nn.Module) -> float:
    return common.mean_over(data()[1], lambda part: language_model.loss_of(model, part))


def _even_parts(model: torch.nn.Module) -> list[torch.nn.ParameterList]:
    parts = [torch.nn.ParameterList() for _ in range(FRAGMENTS)]
    for parameter in sorted(model.parameters(), key=torch.numel, reverse=True):
        min(parts, key=lambda part: sum(map(torch.numel, part))).append(parameter)
    return parts


class Training(contextlib.ExitStack):
    """All get the same first weights, and the same windows in each step."""

    def __init__(self, setting: Setting, steps: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.setting, self.model = setting, transformer()
        self._forward: Any = self.model
        self._optimizer: Any = common.build(setting.optimizer, self.model, setting.lr)
        self._averager = None
        if setting.way in (FP32, FP16, POWER_SGD):
            self._forward = self._ddp()
        elif setting.way == AVERAGER:
            # Its last average follows the last step, and its first at least half a round.
            first = (steps - 1 - setting.size // 2) % setting.size + setting.size // 2
            self._averager = PeriodicModelAverager(setting.size, warmup_steps=first)
        elif setting.way == DILOCO:
            self._start_diloco()
        elif setting.way == LOCAL:
            schedule = hs.Local(setting.size, *setting.outer, delay=setting.delay)
            self._optimizer = hs.DistributedOptimizer(self._optimizer, schedule=schedule)
        elif setting.way == VOTE:
            self._optimizer = hs.DistributedOptimizer(self._optimizer)
        self._rates = common.schedule(self._optimizer, steps, setting.warm_up)
        generator, train = torch.Generator().manual_seed(0), data()[0]
        rows = torch.cat([torch.randperm(len(train), generator=generator) for _ in range(2)])
        batches = rows[: steps * TRANSFORMER.batch_size].view(steps, hs.size(), -1)
        self._rows = iter(batches[:, hs.rank()])

    def _ddp(self) -> torch.nn.Module:
        way = self.setting.way
        model = torch.nn.parallel.DistributedDataParallel(
            self.model,
            gradient_as_bucket_view=True,
            init_sync=False,
            forward_sync_buffers=False,
            # Small buckets overlap backward, but on gloo PowerSGD needs a single one.
            bucket_cap_mb=4096 if way == POWER_SGD else 0.5,
        )
        if way == FP16:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif way == POWER_SGD:
            state = powerSGD_hook.PowerSGDState(
                None, self.setting.size, 2, batch_tensors_with_same_shape=True
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model

    def _start_diloco(self) -> None:
        import torchft
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        address, setting, patience = None, self.setting, timedelta(minutes=10)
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
        parts, (lr, momentum) = _even_parts(self.model), setting.outer
        diloco = DiLoCo(
            manager,
            parts,
            self._optimizer,
            [torch.optim.SGD(part, lr, momentum, nesterov=momentum > 0) for part in parts],
            sync_every=setting.size,
            use_bucketization=True,
            fragment_sync_delay=setting.size // FRAGMENTS - 1,  # The most that it allows.
            fragment_update_alpha=setting.mix,
        )
        self.enter_context(diloco)

    def step(self) -> None:
        self._optimizer.zero_grad()
        language_model.loss_of(self._forward, data()[0][next(self._rows)]).backward()
        if self.setting.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.setting.clip, foreach=True)
        self._optimizer.step()
        self._rates.step()
        if self._averager is not None:
            self._averager.average_parameters(self.model.parameters())

    def exchange_all(self) -> None:
        """What the averager does once in a round, and `Local` once in a run."""
        if self.setting.way == AVERAGER:
            PeriodicModelAverager(2).average_parameters(self.model.parameters())
        self.finish()

    def finish(self) -> None:
        """DiLoCo's ranks are judged as they stand, which spares it a last exchange."""
        if self.setting.way == LOCAL:
            self._optimizer.flush()
