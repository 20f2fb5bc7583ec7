"""Gives each fork the fresh random states that a new process would have."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

from .conditions import loaded_torch

WORD_BITS = 32
MAX_DRAWS = 100


def global_random_states() -> dict[str, object]:
    """Return the states of NumPy's and PyTorch's global generators, which no preloaded import may change."""
    states: dict[str, object] = {}
    numpy_generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    if numpy_generator is not None:
        _, key, position, *_ = numpy_generator.get_state()
        states["NumPy's random state"] = (key.tobytes(), position)
    torch = loaded_torch()
    if torch is not None:
        state = torch.default_generator.get_state()
        states["PyTorch's random state"] = sys.modules["ctypes"].string_at(state.data_ptr(), state.numel())
    return states


def count_draws(before: tuple[Any, ...], after: tuple[Any, ...]) -> int | None:
    """Return how many words the module random has drawn between two states, or None if it has been seeded."""
    generator = random.Random()
    generator.setstate(before)
    for count in range(MAX_DRAWS):
        if generator.getstate() == after:
            return count
        generator.getrandbits(WORD_BITS)
    return None


def reseed(modules: dict[str, Any], unseeded_generators: list[random.Random]) -> None:
    """Seed the generators of the preloaded modules. The module random seeds its global generator at every fork."""
    for generator in unseeded_generators:
        generator.seed()
    if "numpy.random.mtrand" in modules:
        modules["numpy.random.mtrand"]._rand.seed()
    if "torch" in modules:
        modules["torch"].default_generator.seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
