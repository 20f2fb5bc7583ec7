#!/bin/bash
# This script runs torchrun on every node of the job, with one rank for each GPU. Submit it with:
#
#   sbatch --nodes 4 many-nodes.sh train.py
#
# The stepwatch before srun makes all decisions, and runs srun again for a restart. The stepwatch before torchrun
# watches the ranks of its own node. The port comes from the job's id, so that two jobs on one node rarely collide.
#SBATCH --ntasks-per-node=1 --requeue --open-mode=append

exec stepwatch srun stepwatch torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-endpoint "$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" "$@"
