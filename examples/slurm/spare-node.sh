#!/bin/bash
# sbatch --nodes 5 spare-node.sh train.py
#
# One node of the allocation is a spare. If another node goes bad, the next srun step starts at once without the bad
# node. So the tasks must not depend on a particular node: here they meet at the first node of their own srun step.
#SBATCH --requeue --open-mode=append

nodes=$((SLURM_JOB_NUM_NODES - 1))
# shellcheck disable=SC2016 # The tasks expand these variables, not this shell.
exec stepwatch srun --nodes "$nodes" --ntasks "$nodes" bash -c '
  first_node=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
  exec torchrun --nnodes "$SLURM_STEP_NUM_NODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$first_node" --master-port $((20000 + SLURM_JOB_ID % 10000)) "$@"
' bash "$@"
