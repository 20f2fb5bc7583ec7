#!/bin/bash
# sbatch --nodes 2 --time 4:00:00 preemption.sh train.py
#
# Two minutes before the time limit every rank gets USR1, on which the script should save and exit. That exit
# is not restarted. Slurm signals only the batch shell, so stepwatch must replace that shell with exec.
#SBATCH --signal=B:USR1@120 --requeue --open-mode=append

exec stepwatch srun python "$@"
