"""Resumes from a checkpoint. Rank 0 fails in the first attempt, and rank 1 in the second."""

import os

import torch
from stage import FOLDER, RANK, note, strike

import horosign as hs

hs.init()
attempt = int(os.environ["HOROSIGN_RESTART_COUNT"])
checkpoint = FOLDER / "checkpoint.pt"
total = torch.load(checkpoint) if checkpoint.exists() else torch.zeros(1)
total += hs.allreduce(torch.ones(1), op=hs.Sum)
if RANK == 0:
    torch.save(total, checkpoint)
hs.barrier()
if attempt == RANK:
    strike(["killed", "raises"][attempt])
hs.barrier()
note("total", total.item())
