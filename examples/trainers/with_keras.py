"""Keras 3, on any backend, with epochs of 10 steps and a checkpoint after each.

    KERAS_BACKEND=jax stepwatch --timeout 10 python examples/trainers/with_keras.py

The job hangs at step 25, unless it has resumed from a checkpoint. If it has resumed from step 20, it crashes at
step 35.
"""

from __future__ import annotations

import threading
from pathlib import Path

import keras
import numpy as np

CHECKPOINT = Path("keras-example.keras")
STEPS_PER_EPOCH = 10


class Faults(keras.callbacks.Callback):
    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start
        self.step = start

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self.step += 1
        if self.step == 25 and self.start == 0:
            threading.Event().wait()
        if self.step == 35 and self.start == 20:
            raise RuntimeError("the batch is damaged")


if CHECKPOINT.exists():
    model = keras.models.load_model(CHECKPOINT)
else:
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile(optimizer="adam", loss="mse")
start = int(model.optimizer.iterations.numpy())
inputs = np.random.default_rng(0).normal(size=(4 * STEPS_PER_EPOCH, 8))
callbacks = [Faults(start), keras.callbacks.ModelCheckpoint(CHECKPOINT)]
first_epoch = start // STEPS_PER_EPOCH
model.fit(inputs, inputs[:, 0], batch_size=4, epochs=4, initial_epoch=first_epoch, callbacks=callbacks, verbose=0)
print(f"finished at step {model.optimizer.iterations.numpy()}")
