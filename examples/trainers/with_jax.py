"""A JAX training without optax. The hook cannot count its steps, so it reports them with stepwatch.beat.

    stepwatch --timeout 10 python examples/trainers/with_jax.py

The job hangs at step 25, unless it has resumed from a checkpoint.
"""

from __future__ import annotations

import threading
from pathlib import Path

import jax
import numpy as np

import stepwatch

CHECKPOINT = Path("jax-example.npz")


def update(weights: jax.Array, step: int) -> jax.Array:
    inputs = jax.random.normal(jax.random.key(step), (4, 8))
    return weights - 0.01 * inputs.T @ (inputs @ weights)


compiled_update = jax.jit(update)
start = 0
weights = np.ones(8)
if CHECKPOINT.exists():
    with np.load(CHECKPOINT) as saved:
        start = int(saved["step"])
        weights = saved["weights"]
for step in range(start + 1, 41):
    if step == 25 and start == 0:
        threading.Event().wait()
    weights = compiled_update(weights, step)
    stepwatch.beat(step)
    if step % 10 == 0:
        np.savez(CHECKPOINT, step=step, weights=weights)
print("finished at step 40")
