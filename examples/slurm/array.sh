#!/bin/bash
# This script runs one training for each task of a job array, with the task's number as its seed. Submit it with:
#
#   sbatch --array 0-15 array.sh train.py
#
# Each task is restarted and requeued on its own, and has its own count for --max-restarts. The limit of --max-cordons
# applies to all tasks together.
#SBATCH --requeue --open-mode=append

exec stepwatch python "$@" --seed "$SLURM_ARRAY_TASK_ID"
