"""Gradient descent with NumPy and mpi4py. The hook sees no optimizer here, so the steps come from the log lines.

    stepwatch --timeout 10 --progress-regex 'step (\\d+),' mpirun -np 2 python examples/trainers/with_mpi4py.py

Rank 1 hangs at step 25, unless the job has resumed from a checkpoint.
"""

from __future__ import annotations

import threading
from pathlib import Path

import numpy as np
from mpi4py import MPI

CHECKPOINT = Path("mpi4py-example.npz")

world = MPI.COMM_WORLD
start = 0
weights = np.ones(8)
if CHECKPOINT.exists():
    with np.load(CHECKPOINT) as saved:
        start = int(saved["step"])
        weights = saved["weights"]
for step in range(start + 1, 41):
    if step == 25 and world.rank == 1 and start == 0:
        threading.Event().wait()
    inputs = np.random.default_rng([step, world.rank]).normal(size=(4, 8))
    gradient = inputs.T @ (inputs @ weights)
    world.Allreduce(MPI.IN_PLACE, gradient)
    weights = weights - 0.01 * gradient
    if world.rank == 0:
        print(f"step {step}, loss {weights @ weights:.4f}", flush=True)
        if step % 10 == 0:
            np.savez(CHECKPOINT, step=step, weights=weights)
print("finished at step 40")
