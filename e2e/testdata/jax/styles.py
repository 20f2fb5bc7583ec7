"""Runs one way of training, and records its result and what the hook has counted."""

import hashlib
import sys

import numpy as np


def style(function):
    """Call a function and print a digest of its results. Under stepwatch, also add a line to the file "counts"."""
    hook = sys.modules.get("stepwatch._steps")
    if hook:
        hook.step_counter.stepped_ids.clear()  # Otherwise two styles are two optimizers that step in turn.
        steps, batches = hook.link.counters[hook.OPTIMIZER], hook.link.counters[hook.BATCHES]
    digest = hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in function()))
    print(function.__name__, digest.hexdigest())
    if hook:
        line = f"{function.__name__}: {hook.link.counters[hook.OPTIMIZER] - steps} steps"
        line += ", progress" * (hook.link.counters[hook.BATCHES] > batches)
        line += ", not hooked" * ("hooked" not in hook.link.status)
        with open("counts", "a") as file:
            print(line, file=file)
