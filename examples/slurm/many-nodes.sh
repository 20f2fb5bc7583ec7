#!/bin/bash
# sbatch --nodes 4 many-nodes.sh train.py
#SBATCH --ntasks-per-node=1 --requeue --open-mode=append

exec stepwatch srun stepwatch torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-endpoint "$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" "$@"
