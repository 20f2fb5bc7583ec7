"""Trains with Keras in many ways, on the backend that KERAS_BACKEND names."""

import keras
import numpy as np
from styles import style

keras.utils.set_random_seed(0)
inputs = np.arange(40, dtype="float32").reshape(10, 4) / 40
targets = inputs[:, :1]


def make_model(kind=keras.Sequential, **options):
    model = kind([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(optimizer="sgd", loss="mse", **options)
    return model


model = make_model()


@style
def fit():
    model.fit(inputs, targets, batch_size=2, epochs=2, verbose=0)
    return model.get_weights()


@style
def train_on_batch():
    return [model.train_on_batch(inputs[:2], targets[:2]) for _ in range(3)]


@style
def evaluate():
    return [model.evaluate(inputs, targets, verbose=0)]


@style
def predict():
    return [model.predict(inputs, verbose=0)]


@style
def steps_per_execution():
    model = make_model(steps_per_execution=3)
    model.fit(inputs, targets, batch_size=2, epochs=2, verbose=0)
    return model.get_weights()


class WithForeignOptimizer(keras.Sequential):
    def train_step(self, *args):
        if keras.backend.backend() == "torch":
            foreign.step()
            return super().train_step(*args)
        logs, (weights, *rest) = super().train_step(*args)
        return logs, (optax.apply_updates(weights, weights), *rest)


if keras.backend.backend() == "torch":
    import torch

    foreign = torch.optim.SGD([torch.zeros(1)], lr=1)
else:
    import optax


@style
def foreign_optimizer():
    model = make_model(WithForeignOptimizer)
    model.fit(inputs, targets, batch_size=2, verbose=0)
    return model.get_weights()
