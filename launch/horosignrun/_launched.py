"""What the variables of whichever launcher started this process say of its job."""

import os

# Each launcher's variables: size, rank, and one that shows it to have started this very process.
# A process inherits those of every launcher around it. They nest in this order, innermost first.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", None),
)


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
    left = left_by_srun()
    numbers = {n: int(text) for n, text in os.environ.items() if text.isdecimal() and n not in left}
    claims = [(1, 0, "")]
    for size, rank, proof in _LAUNCHERS:
        # People export WORLD_SIZE=1 to run other scripts alone, so that says nothing.
        if numbers.get(size, 0) > (1 if size == "WORLD_SIZE" else 0):
            claims.append((numbers[size], numbers.get(rank, 0), size))
            if proof in numbers:
                return claims[-1]
    return max(claims)  # in doubt, a refusal is better than ranks that train alone
