#!/bin/bash
# sbatch --nodes 2 --time 4:00:00 chain.sh train.py
#
# Ten minutes before the time limit the job is asked to save, by USR1 or by a rescue, and is then requeued. Every start
# but the first gets --resume.
#SBATCH --requeue --open-mode=append

exec stepwatch --requeue-before 10m --rescue --restart-args --resume srun python "$@"
