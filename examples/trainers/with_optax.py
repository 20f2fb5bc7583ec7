"""A training with JAX and optax, which saves its checkpoints with pickle.

    stepwatch --timeout 10 python examples/trainers/with_optax.py

The job hangs at step 25, unless it has resumed from a checkpoint. If it has resumed from step 20, it crashes at
step 35.
"""

from __future__ import annotations

import pickle
import threading
from pathlib import Path

import jax
import numpy as np
import optax

CHECKPOINT = Path("optax-example.pickle")

optimizer = optax.adam(0.01)


def loss(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    return ((inputs @ weights - inputs[:, 0]) ** 2).mean()


def train_step(weights: jax.Array, state: optax.OptState, inputs: jax.Array) -> tuple[jax.Array, optax.OptState]:
    updates, state = optimizer.update(jax.grad(loss)(weights, inputs), state)
    return optax.apply_updates(weights, updates), state


def load_batch(step: int, start: int) -> jax.Array:
    if step == 25 and start == 0:
        threading.Event().wait()
    if step == 35 and start == 20:
        raise RuntimeError("the batch is damaged")
    return np.random.default_rng(step).normal(size=(4, 8))


compiled_step = jax.jit(train_step)
start = 0
weights = np.ones(8)
state = optimizer.init(weights)
if CHECKPOINT.exists():
    start, weights, state = pickle.loads(CHECKPOINT.read_bytes())
for step in range(start + 1, 41):
    weights, state = compiled_step(weights, state, load_batch(step, start))
    if step % 10 == 0:
        CHECKPOINT.write_bytes(pickle.dumps((step, weights, state)))
print(f"finished at step {step}")
