"""Making a framework, which knows only torch.distributed, see the job that horosign sees."""

import os

import torch

from horosign._errors import HorosignError
from horosign._job import lifecycle, queries, torch_group


def join() -> None:
    """`init()`, and torch's variables where the launcher has set none, as mpirun and srun."""
    lifecycle.init()
    if queries.size() == 1:
        return
    torch_group.export_variables()
    if not torch.cuda.is_available():  # Or Accelerate would take each rank for a job of its own.
        os.environ["ACCELERATE_USE_CPU"] = "true"


def require_same_job(framework: str, rank: int, size: int) -> None:
    if (rank, size) != (queries.rank(), queries.size()):
        raise HorosignError(
            f"{framework} takes this process for rank {rank} of {size}, but horosign for rank "
            f"{queries.rank()} of {queries.size()}, so the data would not be shared out. Leave "
            f"hs.init() to horosign's class for {framework}, make that before anything else that "
            "looks for the job, and start the script with torchrun or horosignrun"
        )
