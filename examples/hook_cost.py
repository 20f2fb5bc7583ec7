"""Measures what the hook adds to a step, by switching it on and off within one process.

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
ours = dict(hooks)
assert ours, "run this under stepwatch"


def timed(steps: int, products: int, hooked: bool) -> float:
    hooks.clear()
    hooks.update(ours if hooked else {})
    start = time.perf_counter()
    for _ in range(steps):
        for _ in range(products):
            result = matrix @ matrix
        optimizer.step()
        if products:
            result[0, 0].item()
    return (time.perf_counter() - start) / steps


def pairs(count: int, steps: int, products: int) -> list[tuple[float, float]]:
    """Return times without and with the hook, taken in turn and in both orders."""
    orders = [(False, True) if n % 2 else (True, False) for n in range(count)]
    times = [{hooked: timed(steps, products, hooked) for hooked in order} for order in orders]
    return [(pair[False], pair[True]) for pair in times]


print("us-per-step", 1e6 * statistics.median(on - off for off, on in pairs(200, 100, 0)))
timed(3, 100, False)
products = round(100 * 0.01 / timed(5, 100, False))
print("percent-slower", 100 * statistics.median(on / off - 1 for off, on in pairs(300, 1, products)))
