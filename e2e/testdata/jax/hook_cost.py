"""Measures what the hook adds to a jitted call, by switching JAX's post hook on and off within one process.

stepwatch python e2e/testdata/jax/hook_cost.py
"""

import statistics
import time

import jax
import jax.numpy as jnp
import optax
from jax._src.api import _post_hook_state

hook = _post_hook_state.get_global()
assert hook, "run this under stepwatch"
optimizer = optax.adam(0.1)


def step(state, training=True):
    if not training:
        return state
    updates, optimizer_state = optimizer.update(*state)
    return optax.apply_updates(state[0], updates), optimizer_state


def microseconds_per_call(function, value, hooked):
    _post_hook_state.set_global(hook if hooked else None)
    start = time.perf_counter()
    for _ in range(100):
        value = function(value)
    jax.block_until_ready(value)
    return (time.perf_counter() - start) / 100 * 1e6


def measure(name, function, value):
    """Print the medians of 500 pairs of timings. The order within a pair alternates, which cancels any drift."""
    orders = [(False, True) if n % 2 else (True, False) for n in range(500)]
    pairs = [{hooked: microseconds_per_call(function, value, hooked) for hooked in order} for order in orders]
    without_hook = statistics.median(pair[False] for pair in pairs)
    added = statistics.median(pair[True] - pair[False] for pair in pairs)
    print(f"{name}: {without_hook:.1f} us without the hook, which adds {added:.1f} us")


weights = jnp.ones(4)
state = weights, optimizer.init(weights)
measure("operation", jnp.sin, weights)
measure("other function", jax.jit(lambda value: value + 1), weights)
measure("step", jax.jit(lambda state: step(state)), state)
with_flag = jax.jit(step, static_argnums=1)
with_flag(state, False)
measure("step with a static flag", lambda state: with_flag(state, True), state)
