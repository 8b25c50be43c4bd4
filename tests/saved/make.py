"""Writes the files that later releases must go on opening. Run it once for each new format:

horosignrun -np 2 python -m saved.make saved/format_N    (in tests/)
"""

import sys
from pathlib import Path

import torch

import horosign as hs
from support import hosted
from support.training import SIGN_OPTIMIZERS, build, normal, push, weights

STEPS = 3


def small_model(device):
    return torch.nn.ParameterList(
        [*weights(device, [(5, 14)]), *weights(device, [(9,)], torch.bfloat16)]
    )


def adapted_model(device, steps):
    """Frozen weights, one of them tied and longer than a block of the checksum, and an adapter."""
    model = torch.nn.Module()
    model.base = model.tied = torch.nn.Parameter(normal((600, 500), 1), requires_grad=False)
    model.half_base = torch.nn.Parameter(normal((9,), 2).bfloat16(), requires_grad=False)
    model.adapter = torch.nn.Parameter(normal((5,), 3) * steps)
    model.register_buffer("count", torch.tensor(steps))
    return model.to(device)


def format_2(folder):
    hs.save_checkpoint(folder / "checkpoint.pt", adapted_model("cpu", 1), trainable_only=True)


def format_3(folder):
    """On two hosts of two ranks."""
    for name in ("whole", "sharded"):
        model = hosted.Weights(hosted.SHAPES[:3])
        optimizer = hosted.wrap(hosted.sharded(model) if name == "sharded" else model, "SignAdamW")
        hosted.train(model, optimizer, range(2))
        hs.save_checkpoint(folder / name, model, optimizer)


def format_1(folder):
    things = {}
    for name in SIGN_OPTIMIZERS:
        model = small_model("cpu")
        optimizer = hs.DistributedOptimizer(build(name, model.parameters()))
        for step in range(STEPS):
            optimizer.zero_grad()
            push(step)(model)
            optimizer.step()
        things |= {name: optimizer, f"{name}_model": model}
        if hs.rank() == 0:
            torch.save(optimizer.state_dict(), folder / f"{name}.pt")
    torch.manual_seed(hs.rank())
    hs.save_checkpoint(folder / "checkpoint.pt", **things, step=STEPS, rank=hs.rank())


if __name__ == "__main__":
    hs.init()
    folder = Path(sys.argv[1])
    {"format_1": format_1, "format_2": format_2, "format_3": format_3}[folder.name](folder)
