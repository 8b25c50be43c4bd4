"""What the launcher and the library both know: idle tuning variables, and a rank's last word."""

from collections.abc import Mapping

# In a rank's fatal error, these words end the job even if --min-np would let the others go on.
HOPELESS = "the job cannot go on"

_IGNORED = frozenset(
    f"HOROVOD_{suffix}"
    for suffix in (
        "CACHE_CAPACITY",
        "CONTROLLER",
        "CPU_OPERATIONS",
        "CYCLE_TIME",
        "ELASTIC_TIMEOUT",
        "GLOO_TIMEOUT_SECONDS",
        "HIERARCHICAL_ALLGATHER",
        "HIERARCHICAL_ALLREDUCE",
        "MPI_THREADS_DISABLE",
        "NUM_NCCL_STREAMS",
        "THREAD_AFFINITY",
        "TIMELINE_MARK_CYCLES",
        "TORUS_ALLREDUCE",
    )
)


def ignored_variables(environ: Mapping[str, str]) -> list[str]:
    """The names in `environ` that deserve a warning because they have no effect, sorted."""
    return sorted(n for n in environ if n in _IGNORED or n.startswith("HOROVOD_AUTOTUNE"))
