"""Writes the files that later releases must go on opening. Run it once for each new format:

horosignrun -np 2 python -m saved.make saved/format_N    (in tests/)
"""

import sys
from pathlib import Path

import torch

import horosign as hs
from training import SIGN_OPTIMIZERS, build, push, weights

STEPS = 3


def small_model(device):
    return torch.nn.ParameterList(
        [*weights(device, [(5, 14)]), *weights(device, [(9,)], torch.bfloat16)]
    )


def main(folder):
    hs.init()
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
    main(Path(sys.argv[1]))
