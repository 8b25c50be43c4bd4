"""Making a framework, which knows only torch.distributed, see the job that horosign sees."""

import os

import torch

from horosign._errors import HorosignError
from horosign._job import lifecycle, queries, torch_group
from horosignrun._launched import announced


def _note_cpu() -> None:
    if not torch.cuda.is_available():  # Or Accelerate would take each rank for a job of its own.
        os.environ["ACCELERATE_USE_CPU"] = "true"


def join() -> None:
    """`init()`, and torch's variables where the launcher has set none, as mpirun and srun."""
    lifecycle.init()
    if queries.size() > 1:
        torch_group.export_variables()
        _note_cpu()


def show_job() -> None:
    """Let a framework find the job, without taking the first `init()` away from the script.

    It waits for the other ranks only while torch's variables are missing, and so at most once.
    """
    was_up = lifecycle.is_initialized()
    if (queries.size() if was_up else announced()[0]) == 1:
        return
    if "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ:
        _note_cpu()
        return
    join()
    if not was_up:
        lifecycle.shutdown()


def require_same_job(framework: str, rank: int, size: int) -> None:
    if (rank, size) != (queries.rank(), queries.size()):
        raise HorosignError(
            f"{framework} takes this process for rank {rank} of {size}, but horosign for rank "
            f"{queries.rank()} of {queries.size()}, so the data would not be shared out. Leave "
            f"hs.init() to horosign's class for {framework}, make that before anything else that "
            "looks for the job, and start the script with torchrun or horosignrun"
        )
