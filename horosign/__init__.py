"""Data-parallel PyTorch training at one bit per parameter.

>>> import horosign as hs
>>> hs.init()
>>> optimizer = hs.optim.SignAdamW(model.parameters(), lr=1e-3)
>>> optimizer = hs.DistributedOptimizer(optimizer, model.named_parameters())
>>> hs.broadcast_parameters(model.state_dict(), root_rank=0)
"""

from horosign import _built, _released, optim, signs  # noqa: F401
from horosign._backend.mesh import host_mesh
from horosign._collectives.batch_norm import SyncBatchNorm
from horosign._collectives.compression import Compression
from horosign._collectives.handles import barrier, join, poll, synchronize
from horosign._collectives.objects import allgather_object, broadcast_object
from horosign._collectives.options import Adasum, Average, MajorityVote, Max, Min, Product, Sum
from horosign._collectives.reductions import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from horosign._collectives.sparse import sparse_allreduce_async
from horosign._collectives.transfers import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
)
from horosign._collectives.votes import (
    majority_vote,
    majority_vote_,
    majority_vote_async,
    majority_vote_async_,
)
from horosign._errors import (
    HorosignError,
    HorovodInternalError,
    MismatchError,
    NonFiniteError,
    RankLostError,
)
from horosign._job.lifecycle import __version__, init, is_initialized, shutdown
from horosign._job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from horosign._job.queries import (
    ccl_built,
    cross_rank,
    cross_size,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    size,
)
from horosign._job.stats import CommStats, comm_stats
from horosign._job.timeline import start_timeline, stop_timeline
from horosign._kernels import cuda_built
from horosign._state.broadcasts import broadcast_optimizer_state, broadcast_parameters
from horosign._state.checkpoints.api import load_checkpoint, save_checkpoint
from horosign._swarm.swarm import Swarm
from horosign._training.schedules.choices import Async, Delayed, Local
from horosign._training.wrapper import DistributedOptimizer
from horosign.runner import run

__all__ = [
    "Adasum",
    "Async",
    "Average",
    "CommStats",
    "Compression",
    "Delayed",
    "DistributedOptimizer",
    "HorosignError",
    "HorovodInternalError",
    "Local",
    "MajorityVote",
    "Max",
    "Min",
    "MismatchError",
    "NonFiniteError",
    "ProcessSet",
    "Product",
    "RankLostError",
    "Sum",
    "Swarm",
    "SyncBatchNorm",
    "__version__",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "comm_stats",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "host_mesh",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "load_checkpoint",
    "local_rank",
    "local_size",
    "majority_vote",
    "majority_vote_",
    "majority_vote_async",
    "majority_vote_async_",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "optim",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "run",
    "save_checkpoint",
    "shutdown",
    "signs",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

# Last, because horosign.torch takes every name above from this module.
from horosign.torch import elastic

__all__ += ["elastic"]

_released.serve_old_modules()
_released.publish(__name__, optim.__name__, elastic.__name__, "horosign.torch.compression")
