"""What the variables of whichever launcher started this process say of its job."""

import os
from typing import Literal

# Each launcher's variables: size, rank, and one that shows it to have started this very process.
# A process inherits those of every launcher around it. They nest in this order, innermost first.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", None),
)
# Any of these shows a launcher through which MPI finds its ranks.
_OF_MPI = (
    "OMPI_COMM_WORLD_SIZE",
    "PMIX_RANK",
    "PMI_RANK",
    "PMI_FD",
    "PMI_PORT",
    "MV2_COMM_WORLD_SIZE",
    "PALS_RANKID",
    "ALPS_APP_PE",
)
# Holds RANK and WORLD_SIZE as horosignrun has exported them, so another launcher's show as such.
EXPORTED = "HOROSIGNRUN_EXPORTED"


def torch_place() -> str:
    return f"{os.getenv('RANK')}/{os.getenv('WORLD_SIZE')}"


def asks_for_ulfm() -> bool:
    """Whether Open MPI was told to let ranks outlive a dead one."""
    return os.getenv("OMPI_MCA_mpi_ft_enable", "").lower() in ("1", "true")  # noqa: SIM112


def _is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _numbers() -> dict[str, int]:
    left = left_by_srun()
    if os.getenv(EXPORTED) == torch_place() and not _is_torchrun():
        left.append("WORLD_SIZE")
    return {n: int(text) for n, text in os.environ.items() if text.isdecimal() and n not in left}


def left_by_srun() -> list[str]:
    """In the shell of `srun --pty`, the variables that tell of tasks which never ran this."""
    env = os.environ
    # A shell gives a typed command a process group of its own. What srun itself starts stays in
    # its first task's, even if it has inherited the port.
    is_typed = env.get("SLURM_PROCID") == "0" and env.get("SLURM_TASK_PID") != str(os.getpgrp())
    if "SLURM_PTY_PORT" not in env or not is_typed:
        return []
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    names = ["SLURM_STEP_NUM_TASKS"]
    if env.get("PMI_JOBID") == step and "MPI_LOCALNRANKS" not in env:
        names += [n for n in env if n.startswith("PMI_")]
    if env.get("PMIX_NAMESPACE") == f"slurm.pmix.{step}":
        names += [n for n in env if n.startswith("PMIX_") and not n.startswith("PMIX_MCA_")]
    return names


def announced() -> tuple[int, int, str]:
    """The size and rank that the innermost launcher gave, and the variable that held the size."""
    numbers = _numbers()
    claims = [(1, 0, "")]
    for size, rank, proof in _LAUNCHERS:
        # People export WORLD_SIZE=1 to run other scripts alone, so that says nothing.
        if numbers.get(size, 0) > (1 if size == "WORLD_SIZE" else 0):
            claims.append((numbers[size], numbers.get(rank, 0), size))
            if proof in numbers:
                return claims[-1]
    return max(claims)  # in doubt, a refusal is better than ranks that train alone


def innermost(has_process_group: bool) -> Literal["mpi", "torch"] | None:
    """The kind of launcher that has started this process among others, as far as it shows.

    `has_process_group` is whether torch.distributed is up, with several ranks.
    """
    numbers, left = _numbers(), left_by_srun()
    is_torchs = has_process_group or numbers.get("WORLD_SIZE", 0) > 1
    if not any(name in os.environ and name not in left for name in _OF_MPI):
        return "torch" if is_torchs else None
    # Scripts copy MPI's rank into torch's variables, so those alone prove no second launcher.
    mpi_size = next((numbers[size] for size, _, _ in _LAUNCHERS[1:] if size in numbers), None)
    has_spawned = mpi_size == 1 and (has_process_group or "LOCAL_RANK" in numbers)
    return "torch" if is_torchs and (_is_torchrun() or has_spawned) else "mpi"
