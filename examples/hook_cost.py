"""Measures what the hook adds to a step, by switching the hook on and off within one process.

stepwatch python examples/hook_cost.py [cuda]
"""

from __future__ import annotations

import statistics
import sys
import time

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True, device=device)], lr=1)
matrix = torch.randn((2048, 2048) if device == "cuda" else (128, 128), device=device)
stepwatch_hooks = dict(hooks)
assert stepwatch_hooks, "run this under stepwatch"


def seconds_per_step(steps: int, products: int, hooked: bool) -> float:
    """Time some optimizer steps, each of which comes after a number of matrix products."""
    hooks.clear()
    hooks.update(stepwatch_hooks if hooked else {})
    start = time.perf_counter()
    for _ in range(steps):
        for _ in range(products):
            result = matrix @ matrix
        optimizer.step()
        if products:
            result[0, 0].item()
    return (time.perf_counter() - start) / steps


def measure_pairs(count: int, steps: int, products: int) -> list[tuple[float, float]]:
    """Return pairs of times without and with the hook. The order within a pair alternates, which cancels any drift."""
    orders = [(False, True) if n % 2 else (True, False) for n in range(count)]
    times = [{hooked: seconds_per_step(steps, products, hooked) for hooked in order} for order in orders]
    return [(pair[False], pair[True]) for pair in times]


empty_steps = measure_pairs(count=200, steps=100, products=0)
print("us-per-step", 1e6 * statistics.median(on - off for off, on in empty_steps))

seconds_per_step(steps=3, products=100, hooked=False)  # This call only warms up.
seconds_per_product = seconds_per_step(steps=5, products=100, hooked=False) / 100
steps_of_10_ms = measure_pairs(count=300, steps=1, products=round(0.01 / seconds_per_product))
print("percent-slower", 100 * statistics.median(on / off - 1 for off, on in steps_of_10_ms))
