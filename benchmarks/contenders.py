"""A training step in each of the ways that `step.py` compares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import horosign as hs
from workloads import Replay, Shapes, random_tensors, train_step

LR = 1e-4
MOMENTUM = 0.9


class TorchVote:
    """Signum with majority vote, in torch operations over gloo."""

    def __init__(self, weights: Sequence[torch.Tensor], momentum: torch.Tensor) -> None:
        self._weights, self._momentum = list(weights), momentum
        self._sizes = [weight.numel() for weight in weights]
        bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
        self._spread = bits.to(torch.int8).view(torch.int64).flatten()  # A byte as eight counts.

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for part, weight in zip(self._momentum.split(self._sizes), self._weights, strict=True):
            assert weight.grad is not None
            part.lerp_(weight.grad.flatten(), 1 - MOMENTUM)
        # One multiplication gathers the low bits of eight bytes into the top one.
        eights = self._momentum.signbit().view(torch.int64)
        ballot = eights.mul_(0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)
        ballots = [torch.empty_like(ballot) for _ in range(dist.get_world_size())]
        dist.all_gather(ballots, ballot)
        against = functools.reduce(
            torch.Tensor.add_, (self._spread.index_select(0, each.int()) for each in ballots)
        )
        verdict = against.view(torch.int8).mul_(-2).add_(len(ballots)).sign_()
        for part, weight in zip(verdict.split(self._sizes), self._weights, strict=True):
            weight.sub_(part.view_as(weight), alpha=LR)


class Contenders:
    """They share weights and state wherever that keeps the replicas equal, to fit in memory."""

    def __init__(self, shapes: Shapes) -> None:
        self.weights = random_tensors(shapes, seed=0)
        self._gradients = random_tensors(shapes, seed=1 + hs.rank())
        sizes = [weight.numel() for weight in self.weights]
        self._own_flat = torch.zeros(sum(sizes))
        parts = zip(self._own_flat.split(sizes), shapes, strict=True)
        own = [part.view(shape) for part, shape in parts]  # Momentum that differs by rank.
        self._common = self._zeros()
        adam = {"exp_avg": own, "exp_avg_sq": self._zeros(), "carry": self._zeros()}

        alone = Replay(self._zeros(), self._gradients)
        voter = self._model()
        self.steps: dict[str, Callable[[], None]] = {
            "no communication": self._step(alone, self._sgd(alone, own)),
            "no communication, AdamW": self._step(alone, self._adamw(alone, adam)),
            "DDP fp32": self._ddp(),
            "DDP fp16": self._ddp(default_hooks.fp16_compress_hook),
            "DDP PowerSGD": self._power_sgd(),
            "vote in torch ops": self._step(voter, TorchVote(list(voter.weights), self._own_flat)),
            "horosign averaging": self._averaging(),
            "horosign Signum": self._voting(hs.optim.Signum, {"momentum_buffer": own}),
            "horosign SignAdamW": self._voting(hs.optim.SignAdamW, adam),
            "horosign SignAdamW, clipped": self._voting(hs.optim.SignAdamW, adam, clip=True),
        }

    def _zeros(self) -> list[torch.Tensor]:
        return [torch.zeros_like(weight) for weight in self.weights]

    def _model(self) -> Replay:
        return Replay(self.weights, self._gradients)

    @staticmethod
    def _step(model: torch.nn.Module, optimizer: Any, clip: bool = False) -> Callable[[], None]:
        def step() -> None:
            train_step(model, optimizer, clip)
            optimizer.zero_grad()  # Or every contender would hold a set of gradients.

        return step

    @staticmethod
    def _with_state(
        optimizer: torch.optim.Optimizer, state: dict[str, list[torch.Tensor]]
    ) -> torch.optim.Optimizer:
        for place, weight in enumerate(optimizer.param_groups[0]["params"]):
            optimizer.state[weight] = {name: tensors[place] for name, tensors in state.items()}
        return optimizer

    def _sgd(self, model: torch.nn.Module, momentum: list[torch.Tensor]) -> torch.optim.Optimizer:
        sgd = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)
        return self._with_state(sgd, {"momentum_buffer": momentum})

    def _adamw(
        self, model: torch.nn.Module, adam: dict[str, list[torch.Tensor]]
    ) -> torch.optim.Optimizer:
        state = {name: adam[name] for name in ("exp_avg", "exp_avg_sq")}
        state["step"] = [torch.zeros(()) for _ in self.weights]
        return self._with_state(torch.optim.AdamW(model.parameters(), LR, fused=True), state)

    def _ddp(self, hook: Any = None, state: object = None, **options: Any) -> Callable[[], None]:
        model = torch.nn.parallel.DistributedDataParallel(
            self._model(), gradient_as_bucket_view=True, init_sync=False, **options
        )
        if hook is not None:
            model.register_comm_hook(state, hook)
        return self._step(model, self._sgd(model, self._common))

    def _power_sgd(self) -> Callable[[], None]:
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        # On gloo the hook needs the whole model in one bucket.
        return self._ddp(powerSGD_hook.powerSGD_hook, state, bucket_cap_mb=4096)

    def _averaging(self) -> Callable[[], None]:
        model = self._model()
        return self._step(model, hs.DistributedOptimizer(self._sgd(model, self._common)))

    def _voting(
        self, rule: Any, state: dict[str, list[torch.Tensor]], clip: bool = False
    ) -> Callable[[], None]:
        model = self._model()
        optimizer = self._with_state(rule(model.parameters(), LR), state)
        return self._step(model, hs.DistributedOptimizer(optimizer), clip)
