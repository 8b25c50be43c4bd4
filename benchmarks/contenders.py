"""A training step in each of the ways that `step.py` compares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

import horosign as hs
from benchmarks.recipes import ALONE, FP16, FP32, POWER_SGD
from benchmarks.workloads import LR, MOMENTUM, Replay, ddp, random_tensors, shapes_of, stepper

AVERAGING, SIGNUM, SIGN_ADAMW = "horosign averaging", "horosign Signum", "horosign SignAdamW"
Step = Callable[[], None]
State = dict[str, list[torch.Tensor]]  # By name, a tensor for each weight.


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


def _with_state(optimizer: torch.optim.Optimizer, state: State) -> torch.optim.Optimizer:
    for place, weight in enumerate(optimizer.param_groups[0]["params"]):
        optimizer.state[weight] = {name: tensors[place] for name, tensors in state.items()}
    return optimizer


def _sgd(model: torch.nn.Module, momentum: list[torch.Tensor]) -> torch.optim.Optimizer:
    sgd = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)
    return _with_state(sgd, {"momentum_buffer": momentum})


class Contenders:
    """They share weights and state wherever that keeps the replicas equal, to fit in memory."""

    def __init__(self, name: str) -> None:
        shapes = shapes_of(name)
        self.weights = random_tensors(shapes, seed=0)
        gradients = random_tensors(shapes, seed=1 + hs.rank())

        def zeros() -> list[torch.Tensor]:
            return [torch.zeros_like(weight) for weight in self.weights]

        sizes = [weight.numel() for weight in self.weights]
        own_flat = torch.zeros(sum(sizes))  # Momentum that differs by rank.
        own = [part.view(shape) for part, shape in zip(own_flat.split(sizes), shapes, strict=True)]
        common, carry, adam = zeros(), zeros(), {"exp_avg": own, "exp_avg_sq": zeros()}

        def under_ddp(**options: Any) -> Step:
            model = ddp(Replay(self.weights, gradients), **options)
            return stepper(model, _sgd(model, common))

        def voting(rule: Any, state: State, clip: bool = False) -> Step:
            model = Replay(self.weights, gradients)
            optimizer = _with_state(rule(model.parameters(), LR), state)
            return stepper(model, hs.DistributedOptimizer(optimizer), clip)

        alone = Replay(zeros(), gradients)
        adamw = torch.optim.AdamW(alone.parameters(), LR, fused=True)
        _with_state(adamw, adam | {"step": [torch.zeros(()) for _ in shapes]})
        voter, averager = Replay(self.weights, gradients), Replay(self.weights, gradients)
        self.steps = {
            ALONE: stepper(alone, _sgd(alone, own)),
            f"{ALONE}, AdamW": stepper(alone, adamw),
            FP32: under_ddp(),
            FP16: under_ddp(fp16=True),
            POWER_SGD: under_ddp(power_sgd=PowerSGDState(None, 4, start_powerSGD_iter=2)),
            "vote in torch ops": stepper(voter, TorchVote(list(voter.weights), own_flat)),
            AVERAGING: stepper(averager, hs.DistributedOptimizer(_sgd(averager, common))),
            SIGNUM: voting(hs.optim.Signum, {"momentum_buffer": own}),
            SIGN_ADAMW: voting(hs.optim.SignAdamW, adam | {"carry": carry}),
            f"{SIGN_ADAMW}, clipped": voting(hs.optim.SignAdamW, adam | {"carry": carry}, True),
        }
