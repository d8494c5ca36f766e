#!/bin/bash
# Trains to the end, across time limits, preemptions and crashes. `pretrain submit` writes the same script.
#
#   sbatch launch/slurm.sh [CONFIG] [key=value ...]
#
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

directory=$PWD
python=${PYTHON:-.venv/bin/python}
(($#)) || set -- demo
arguments=("$@")

set_up() {
  : # Put set-up commands here, such as `module load cuda`, or `export NCCL_SOCKET_IFNAME=ib0`.
}

ranks_per_node=8
retries=10

cd "$directory"
# These may be inherited from the shell that submitted the job, which may itself be a step of another job.
unset MASTER_ADDR MASTER_PORT RANK WORLD_SIZE "${!SLURM_PTY_@}" "${!SLURM_STEP@}" "${!SLURM_CPU_BIND@}"
[[ -z $SLURM_MEM_PER_NODE ]] || unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
set_up
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${MASTER_ADDR:-${hosts%%$'\n'*}} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# srun starts `pretrain run` once on each node, and a task's number is its node's rank.
launcher="srun --ntasks=$SLURM_JOB_NUM_NODES --ntasks-per-node=1 --cpus-per-task=${SLURM_CPUS_PER_TASK:-1}"
launcher+=" --export=ALL --kill-on-bad-exit=1"

# When Slurm sends its warning, this makes the ranks save. It then runs `scontrol requeue` if the run should resume.
exec "$python" -m framework keep-alive "${arguments[@]}" \
  --launcher "$launcher" --nproc "$ranks_per_node" --retries "$retries"
