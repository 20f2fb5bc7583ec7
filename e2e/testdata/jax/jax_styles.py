"""Trains with JAX and optax in many ways, and then prints the keys in the compilation cache."""

import functools
import os
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
from styles import style

batch = np.arange(8, dtype="float32").reshape(2, 4)
ones = np.ones(4, "float32")


def loss(weights, batch):
    return ((batch @ weights) ** 2).mean()


def step(state, batch):
    updates, optimizer_state = optimizer.update(jax.grad(loss)(state[0], batch), state[1])
    return optax.apply_updates(state[0], updates), optimizer_state


jitted_step = jax.jit(step)
optimizer = optax.adam(0.1)


def start():
    return jnp.ones(4), optimizer.init(ones)


def train(function, calls=3):
    state = start()
    for _ in range(calls):
        state = function(state, batch)
    return jax.tree.leaves(state)


def scan(state, batches):
    return jax.lax.scan(lambda state, batch: (jitted_step(state, batch), None), state, batches)[0]


@style
def operations():
    return [jnp.add(ones, 1) for _ in range(3)]


@style
def without_optimizer():
    return [jax.jit(loss)(ones, batch) for _ in range(3)]


@style
def only_traced():
    return [str(jax.eval_shape(step, start(), batch)), jitted_step.trace(start(), batch).lower().as_text()]


@style
def first_call():
    return train(jitted_step, calls=1)


@style
def second_call():
    return train(jitted_step, calls=1)


@style
def jit():
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        return [*train(jitted_step), repr(type(jitted_step)), jitted_step._cache_size()]


@style
def jitted_anew():
    return train(lambda state, batch: jax.jit(step)(state, batch))


@style
def nested_with_donation():
    return train(jax.jit(lambda state, batch: jitted_step(state, batch), donate_argnums=0))


@style
def method_with_static_flag():
    class Trainer:
        @functools.partial(jax.jit, static_argnames=("self", "training"))
        def run(self, state, batch, training):
            return step(state, batch) if training else state

    run = Trainer().run
    return train(lambda state, batch: run(run(state, batch, training=True), batch, training=False))


@style
def two_optimizers():
    other_step = jax.jit(lambda state, batch: jitted_step(state, -batch))
    return train(lambda state, batch: other_step(jitted_step(state, batch), batch))


@style
def ahead_of_time():
    return train(jitted_step.lower(start(), batch).compile())


@style
def pmap():
    state = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), start())
    parallel_step = jax.pmap(step)
    for _ in range(3):
        state = parallel_step(state, np.stack([batch, batch]))
    return jax.tree.leaves(state)


@style
def scans_of_two_lengths():
    jitted_scan = jax.jit(scan)
    return train(lambda state, batch: jitted_scan(jitted_scan(state, np.stack([batch] * 10)), np.stack([batch] * 2)))


@style
def scan_outside_of_jit():
    return train(lambda state, batch: scan(state, np.stack([batch] * 5)), calls=2)


@style
def eager():
    return train(step)


@style
def only_update_jitted():
    return train(lambda state, batch: jax.jit(optimizer.update)(*state))


@style
def side_effect():
    return train(jax.jit(lambda state, batch: (jax.debug.callback(lambda: None), step(state, batch))[1]))


@style
def pickled():
    return train(pickle.loads(cloudpickle.dumps(jitted_step)))


@style
def cache_cleared():
    jitted_step.clear_cache()
    return train(jitted_step)


@style
def nan_check():
    jax.config.update("jax_debug_nans", True)
    train(jitted_step)
    try:
        jitted_step(start(), batch * np.nan)
    except FloatingPointError:
        print("the NaN was found")
    jax.config.update("jax_debug_nans", False)
    with jax.debug_nans(False):
        train(jitted_step)
    return train(jitted_step)


print(sorted(os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])))
