#!/bin/bash
# This script runs torchrun on one node, with one rank for each GPU. Submit it with:
#
#   sbatch one-node.sh train.py
#
# --requeue lets stepwatch move the job off a bad node, and --open-mode=append keeps the output from before that move.
# With exec, the signals that Slurm sends to the batch script reach stepwatch.
#SBATCH --nodes=1 --requeue --open-mode=append

exec stepwatch torchrun --standalone --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"
