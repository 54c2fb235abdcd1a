#!/bin/bash
# Runs a model under Slurm, with a rank for each task:
#
#   sbatch examples/slurm.sbatch model.onnx --inputs batch.npz --output-dir out
#
# Options before the script's name, such as --nodes=8, override the ones below. Every node needs
# meshc at the same path; only the first needs the model, the inputs and the output folder.
#SBATCH --job-name=meshc
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=10
set -eu

# A rank takes a thread for each core that Slurm binds it to. "srun --mpi=list" shows whether pmix
# is there; MPICH wants pmi2 instead. Without either, use: meshc run -n "$SLURM_NTASKS" "$@"
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    meshc run "$@"
