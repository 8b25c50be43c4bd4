"""The variables by which frameworks and torch.distributed see the job that horosign sees."""

import os
import socket

from horosign._job import queries
from horosign._job.process_sets import global_process_set, resolve
from horosign._job.reports import share


def _address() -> dict[str, str]:
    is_one_host = queries.local_size() == queries.size()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        host = "127.0.0.1" if is_one_host else socket.gethostname()
        return {"MASTER_ADDR": host, "MASTER_PORT": str(spare.getsockname()[1])}


def export_variables() -> None:
    """Set torch's where the launcher has not, as mpirun and srun. Every rank calls it."""
    own = _address() if queries.rank() == 0 else None
    variables = {
        "RANK": str(queries.rank()),
        "WORLD_SIZE": str(queries.size()),
        "LOCAL_RANK": str(queries.local_rank()),
        "LOCAL_WORLD_SIZE": str(queries.local_size()),
        **share(*resolve(global_process_set), "the address for torch.distributed", own)[0].content,
    }
    for name, value in variables.items():
        os.environ.setdefault(name, value)
