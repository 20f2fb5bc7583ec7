"""Finds the optimizer steps in a program that JAX has traced.

JAX stores a Python traceback with each equation of a jaxpr, so the hook can tell afterwards which equations an
optimizer has made. That leaves the tracing untouched, and also works for the parts that JAX has taken from its caches.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

# For each function that updates parameters, this names the package in which it must be defined.
UPDATE_FUNCTIONS = {
    "update": ("optax",),
    "update_fn": ("optax",),
    "apply_updates": ("optax", "equinox"),
    "stateless_apply": ("keras",),
}
OPTIMIZER_PACKAGES = ("optax", "equinox", "keras")
# The names of JAX's functions that begin the trace of a jaxpr start with this text.
TRACING_FUNCTION_PREFIX = "trace_to_"


def count_steps(jaxpr: Any) -> int:
    """Return the number of training steps in one run of a jaxpr.

    All updates outside of loops together are one step. A scan multiplies its body's steps by its length. The length of
    a while loop is known only on the device, so its body counts once.
    """
    if not any(package in sys.modules for package in OPTIMIZER_PACKAGES):
        return 0
    return count_nested_steps(jaxpr, {})


def count_nested_steps(jaxpr: Any, steps_by_id: dict[int, int]) -> int:
    """Count a jaxpr's steps. A jaxpr can be used in many places, so `steps_by_id` holds those that were counted."""
    if id(jaxpr) in steps_by_id:
        return steps_by_id[id(jaxpr)]
    steps = 0
    for equation in reversed(jaxpr.eqns):  # The update is near the end, and few tracebacks are read once it is found.
        bodies = list(inner_jaxprs(equation))
        if steps > 0 and not bodies:
            continue
        if is_made_by_optimizer(equation):  # A loop inside an optimizer, such as a line search, is part of one step.
            steps = max(steps, 1)
            continue
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        for body in bodies:
            steps = max(steps, int(repeats) * count_nested_steps(body, steps_by_id))
    steps_by_id[id(jaxpr)] = steps
    return steps


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    for parameter in equation.params.values():
        for value in parameter if type(parameter) is tuple else (parameter,):
            if hasattr(type(value), "eqns"):
                yield value


def is_made_by_optimizer(equation: Any) -> bool:
    traceback = equation.source_info.traceback
    if traceback is None:
        return False
    codes, _offsets = traceback.raw_frames()
    for code in codes:  # The innermost frame comes first.
        name = code.co_name
        if name in UPDATE_FUNCTIONS and any(f"/{package}/" in code.co_filename for package in UPDATE_FUNCTIONS[name]):
            return True
        if name.startswith(TRACING_FUNCTION_PREFIX) and "/jax/" in code.co_filename:
            return False  # The outer frames belong to whichever caller has traced this jaxpr first.
    return False
