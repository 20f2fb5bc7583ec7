"""JAX, with an explicit beat.

    stepwatch --timeout 10 python examples/trainers/with_jax.py

Unless it has resumed, it hangs at step 25.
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


start, weights, compiled = 0, np.ones(8), jax.jit(update)
if CHECKPOINT.exists():
    with np.load(CHECKPOINT) as saved:
        start, weights = int(saved["step"]), saved["weights"]
for step in range(start + 1, 41):
    if step == 25 and start == 0:
        threading.Event().wait()
    weights = compiled(weights, step)
    stepwatch.beat(step)
    if step % 10 == 0:
        np.savez(CHECKPOINT, step=step, weights=weights)
print("finished at step 40")
