"""Keeps the part of a step's state that the next forward pass changes: the buffers, and the random number generators.

Batch norm updates its statistics in the forward pass, and dropout draws random numbers there. So a rank that waits in
the backward pass has the weights of one step, but the buffers and the random states of the next.
"""

from __future__ import annotations

import binascii
import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

# A larger buffer is usually a constant, such as a mask or a quantised weight, and is not copied at each step.
MAX_BUFFER_SIZE = 1 << 20


class Snapshot:
    def __init__(self, models: list[Any], gpus: list[Any]) -> None:
        self.gpus = gpus
        # slots has each buffer's module and name, and copies has the buffer's value when take() was last called.
        self.slots = [
            (module, name) for model in models for module in model.modules() for name in small_buffers(module)
        ]
        self.copies: list[Any] = []
        self.restore_rng_calls: list[partial[None]] = []

    def buffers(self) -> list[Any]:
        return [module._buffers[name] for module, name in self.slots]

    def take(self) -> None:
        """Copy the buffers and the random states. This does not wait for the GPU."""
        self.restore_rng_calls = capture_random_states(self.gpus)
        buffers = self.buffers()
        if list(map(describe, buffers)) != list(map(describe, self.copies)):
            self.copies = [buffer.detach().clone() for buffer in buffers]
            return
        torch = sys.modules["torch"]
        for dtype in {buffer.dtype for buffer in buffers}:  # One kernel copies all tensors that have the same type.
            targets = [copy for copy in self.copies if copy.dtype == dtype]
            with torch.no_grad():
                torch._foreach_copy_(targets, [buffer for buffer in buffers if buffer.dtype == dtype])

    def checksum(self) -> int:
        """Return a checksum of the present buffers and random states."""
        values = [buffer.cpu() for buffer in self.buffers()]
        values += [value for restore in capture_random_states(self.gpus) for value in restore.args]
        return binascii.crc32(pickle.dumps([value.tolist() if hasattr(value, "tolist") else value for value in values]))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the models the copied buffers, and the generators their copied states, for the length of a block."""
        current_buffers = self.buffers()
        current_rng_calls = capture_random_states(self.gpus)
        try:
            self.install(self.copies, self.restore_rng_calls)
            yield
        finally:
            self.install(current_buffers, current_rng_calls)

    def install(self, buffers: list[Any], restore_rng_calls: list[partial[None]]) -> None:
        for (module, name), buffer in zip(self.slots, buffers):
            module._buffers[name] = buffer
        for restore in restore_rng_calls:
            restore()


def small_buffers(module: Any) -> list[str]:
    """Name the module's own buffers that go into its state_dict, and that are small enough to copy."""
    tensor_class = sys.modules["torch"].Tensor
    return [
        name
        for name, buffer in module._buffers.items()
        if type(buffer) is tensor_class
        and name not in module._non_persistent_buffers_set
        and buffer.numel() * buffer.element_size() <= MAX_BUFFER_SIZE
    ]


def describe(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def capture_random_states(gpus: list[Any]) -> list[partial[None]]:
    """Return functions that set the generators of Python, NumPy and PyTorch to their present states."""
    torch = sys.modules["torch"]
    setters: list[partial[None]] = [
        partial(random.setstate, random.getstate()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    setters += [partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(gpu), gpu) for gpu in gpus]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        setters.append(partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))
    return setters
