#!/bin/bash
# This script keeps one node of the allocation as a spare. To train on four nodes, submit it with:
#
#   sbatch --nodes 5 spare-node.sh train.py
#
# If a node goes bad, stepwatch runs srun again at once without that node, and the job does not wait in the queue. Any
# node may be left out, so the tasks cannot meet at a fixed node. They meet at the first node of their own srun.
#SBATCH --requeue --open-mode=append

nodes=$((SLURM_JOB_NUM_NODES - 1))
# shellcheck disable=SC2016 # The tasks expand these variables, not this shell.
exec stepwatch srun --nodes "$nodes" --ntasks "$nodes" bash -c '
  first_node=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
  exec torchrun --nnodes "$SLURM_STEP_NUM_NODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$first_node" --master-port $((20000 + SLURM_JOB_ID % 10000)) "$@"
' bash "$@"
