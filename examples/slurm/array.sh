#!/bin/bash
# sbatch --array 0-15 array.sh train.py
#
# Each task has its own restart budget and is requeued alone. All tasks share the limit of --max-cordons.
#SBATCH --requeue --open-mode=append

exec stepwatch python "$@" --seed "$SLURM_ARRAY_TASK_ID"
