"""Models with real parameter shapes, whose backward only copies out ready-made gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import horosign as hs
from benchmarks import sized
from benchmarks.harness import start_gloo

Shapes = list[tuple[int, ...]]
LR, MOMENTUM = 1e-4, 0.9


def resnet50() -> Shapes:
    def convolution(outputs: int, inputs: int, side: int) -> Shapes:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]  # With its batch norm.

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def gpt2_small() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 12, *norm]


MODELS = {"ResNet-50": resnet50, "GPT-2 small": gpt2_small}


def shapes_of(model: str) -> Shapes:
    shapes = MODELS[model]()
    return sized(shapes, quick=shapes[3:12])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, carried: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradient = gradient
        return carried.clone()

    @staticmethod
    def backward(ctx: Any, carried: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        return carried, ctx.gradient.clone(), None


class Replay(torch.nn.Module):
    """A chain, so that gradients appear one by one from the last parameter to the first."""

    def __init__(self, weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(weights)
        self._gradients = gradients

    def forward(self, carried: torch.Tensor) -> torch.Tensor:
        for weight, gradient in zip(self.weights.parameters(), self._gradients, strict=True):
            carried = _Layer.apply(carried, weight, gradient)  # type: ignore[no-untyped-call]
        return carried


def random_tensors(shapes: Shapes, seed: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(shape, generator=generator).sub_(0.5) for shape in shapes]


def replay(shapes: Shapes) -> Replay:
    """With the same weights on every rank, and gradients of its own."""
    return Replay(random_tensors(shapes, seed=0), random_tensors(shapes, seed=1 + hs.rank()))


def train_step(model: torch.nn.Module, optimizer: Any, clip: bool = False) -> None:
    optimizer.zero_grad()
    model(torch.zeros(())).backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()


def stepper(model: torch.nn.Module, optimizer: Any, clip: bool = False) -> Callable[[], None]:
    def step() -> None:
        train_step(model, optimizer, clip)
        optimizer.zero_grad()  # Or every contender would hold a set of gradients.

    return step


def ddp(
    model: torch.nn.Module, fp16: bool = False, power_sgd: Any = None, **options: Any
) -> torch.nn.Module:
    """The peer, on gloo. `power_sgd` is a PowerSGDState."""
    start_gloo()
    if power_sgd:
        options["bucket_cap_mb"] = 4096  # On gloo its hook needs the whole model in one bucket.
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, init_sync=False, **options
    )
    if fp16:
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif power_sgd:
        wrapped.register_comm_hook(power_sgd, powerSGD_hook.powerSGD_hook)
    return wrapped
