#!/bin/bash
# sbatch one-node.sh train.py
#SBATCH --nodes=1 --requeue --open-mode=append

exec stepwatch torchrun --standalone --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"
