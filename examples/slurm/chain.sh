#!/bin/bash
# This script runs a training that is longer than the time limit. Submit it with:
#
#   sbatch --nodes 2 --time 4:00:00 chain.sh train.py
#
# Ten minutes before the limit, stepwatch has the training save a checkpoint, and then requeues the job. If the training
# handles USR1, stepwatch asks for the checkpoint with that signal. With --rescue, Lightning and Hugging Face's Trainer
# save without such a handler. At every start but the first, stepwatch adds --resume to the training's arguments.
# docs/time-limit.md has the details.
#SBATCH --requeue --open-mode=append

exec stepwatch --requeue-before 10m --rescue --restart-args --resume srun python "$@"
