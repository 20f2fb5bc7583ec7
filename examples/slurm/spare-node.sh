#!/bin/bash
# sbatch --nodes 5 spare-node.sh train.py
#
# One node of the allocation stands by. If another goes bad, the next step starts at once without it. So the
# tasks must not count on any one node: here they meet at the first of their own step.
#SBATCH --requeue --open-mode=append

nodes=$((SLURM_JOB_NUM_NODES - 1))
# shellcheck disable=SC2016 # the tasks expand it
exec stepwatch srun --nodes "$nodes" --ntasks "$nodes" bash -c '
  exec torchrun --nnodes "$SLURM_STEP_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)" --master-port $((20000 + SLURM_JOB_ID % 10000)) "$@"
' bash "$@"
