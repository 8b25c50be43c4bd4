"""Making a framework, which knows only torch.distributed, see the job that horosign sees."""

import os
import socket

import torch

from horosign._collectives.objects import broadcast_object
from horosign._errors import HorosignError
from horosign._job import lifecycle, queries


def _address_for_torch() -> dict[str, str]:
    is_one_host = queries.local_size() == queries.size()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        host = "127.0.0.1" if is_one_host else socket.gethostname()
        return {"MASTER_ADDR": host, "MASTER_PORT": str(spare.getsockname()[1])}


def join() -> None:
    """`init()`, and torch's variables where the launcher has set none, as mpirun and srun."""
    lifecycle.init()
    if queries.size() == 1:
        return
    variables = {
        "RANK": str(queries.rank()),
        "WORLD_SIZE": str(queries.size()),
        "LOCAL_RANK": str(queries.local_rank()),
        "LOCAL_WORLD_SIZE": str(queries.local_size()),
        **broadcast_object(_address_for_torch() if queries.rank() == 0 else None),
    }
    for name, value in variables.items():
        os.environ.setdefault(name, value)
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
