#!/bin/bash
# Runs a command on every task of a Slurm allocation. With horosign's environment active:
#
#     sbatch --nodes 4 --ntasks-per-node 8 launch/slurm.sbatch python train.py
#
# horosignrun's flags may come before the command. Add --gpus-per-node to sbatch's for GPUs.
#
#SBATCH --job-name=horosign
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=01:00:00
set -euo pipefail

: "${SLURM_JOB_NODELIST:?submit this script with sbatch}"
: "${SLURM_NTASKS_PER_NODE:?give sbatch --ntasks-per-node}"

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$SLURM_NTASKS_PER_NODE/" | paste -sd,)
ranks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))}
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
fi

# Inside an allocation mpirun starts its daemons with srun, so no ssh is needed. `exec` lets
# Slurm's signals reach the launcher.
exec horosignrun -np "$ranks" -H "$hosts" "$@"
