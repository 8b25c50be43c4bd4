"""Where this rank stands in the job, and what this installation can do."""

from __future__ import annotations

from collections import Counter

from horosign import _core, _kernels
from horosign._job import choice, session
from horosign._job.session import Session


def _job() -> Session:
    return session.inherited or session.current()


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return _job().rank


def size() -> int:
    """The number of ranks in the job."""
    return len(_job().hosts)


def local_rank() -> int:
    """This rank's number among those on its host; usually the GPU to use."""
    job = _job()
    return job.hosts[: job.rank].count(job.hosts[job.rank])


def local_size() -> int:
    """The number of ranks on this host."""
    job = _job()
    return job.hosts.count(job.hosts[job.rank])


def _hosts_with_this_local_rank(hosts: list[str]) -> int:
    local = local_rank()
    return sum(ranks > local for ranks in Counter(hosts).values())


def cross_rank() -> int:
    """This rank's number among those with the same `local_rank()`."""
    return _hosts_with_this_local_rank(_job().hosts[: rank()])


def cross_size() -> int:
    """The number of ranks with the same `local_rank()`."""
    return _hosts_with_this_local_rank(_job().hosts)


def is_homogeneous() -> bool:
    """Whether every host runs the same number of ranks."""
    return len(set(Counter(_job().hosts).values())) == 1


def mpi_threads_supported() -> bool:
    """Whether a script may use mpi4py while the engine runs. False over ZeroMQ."""
    session.current()
    return choice.chosen().allows_mpi4py


def nccl_built() -> int:
    """The version code of the NCCL that torch has loaded, or 0 if horosign can use none."""
    try:
        return _core.nccl_version() if _kernels.cuda_built() else 0
    except RuntimeError:
        return 0


def mpi_built() -> bool:
    """True: every installation can use an MPI that it finds."""
    return True


def mpi_enabled() -> bool:
    """True unless `init()` has chosen ZeroMQ."""
    return not choice.is_zeromq()


def _never() -> bool:
    """False: horosign has no such backend."""
    return False


gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _never
