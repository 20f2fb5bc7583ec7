#!/bin/bash
# This script is for a training that saves a checkpoint and exits when it gets USR1. Submit it with:
#
#   sbatch --nodes 2 --time 4:00:00 preemption.sh train.py
#
# Two minutes before the time limit, Slurm sends USR1, and stepwatch passes the signal on to every rank. stepwatch does
# not restart a training that exits after the signal. Slurm signals only the batch shell, so stepwatch must replace that
# shell with exec. To have the job requeued as well, use chain.sh instead.
#SBATCH --signal=B:USR1@120 --requeue --open-mode=append

exec stepwatch srun python "$@"
