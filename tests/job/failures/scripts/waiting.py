"""The victim meets its fault while the others wait for it."""

import torch
from stage import FAULT, FOLDER, RANK, VICTIM, strike

import horosign as hs


def work(state=None):
    hs.start_timeline(FOLDER / "timeline.json")
    hs.allreduce(torch.ones(3), name="before")
    handle = None if RANK == VICTIM else hs.allreduce_async(torch.ones(3), name="gradient")
    hs.barrier()
    if RANK == VICTIM:
        strike(FAULT.removeprefix("elastic-"))
        hs.allreduce(torch.ones(3), name="gradient")  # Behind a cut link, it lives on.
    hs.synchronize(handle)


hs.init()
if FAULT.startswith("elastic-"):
    hs.elastic.run(work)(hs.elastic.TorchState())
else:
    work()
