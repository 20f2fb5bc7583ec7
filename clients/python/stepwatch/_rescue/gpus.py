"""Keeps Python from running ahead of its GPUs, and gives a rescue CUDA streams that no stuck collective blocks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from .._errors import ignore_errors
from .tensors import parameters_of

HIGH_PRIORITY = -1


class GPUs:
    """The GPUs that hold a rank's parameters. On the CPU there are none, and the methods do nothing."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.cuda = sys.modules["torch"].cuda
        devices = {parameter.device for parameter in parameters_of(optimizers) if parameter.is_cuda}
        self.devices = sorted(devices, key=str)
        self.training_streams = [self.cuda.current_stream(device) for device in self.devices]
        # Creating a stream can wait for a stuck kernel, so these are made early. PyTorch hands out the streams of each
        # priority in turn, and NCCL usually takes those of normal priority.
        self.rescue_streams = [self.cuda.Stream(device, HIGH_PRIORITY) for device in self.devices]
        self.events = [self.cuda.Event() for _ in self.devices]

    def wait(self) -> None:
        """Wait until the GPUs have done all that this thread has given them."""
        for device in self.devices:
            self.cuda.current_stream(device).synchronize()

    def record_step_end(self) -> None:
        """Mark the end of the work that this thread has given the GPUs so far."""
        self.training_streams = [self.cuda.current_stream(device) for device in self.devices]
        for event, stream in zip(self.events, self.training_streams):
            event.record(stream)

    def have_finished_step(self) -> bool:
        return all(event.query() for event in self.events)

    def are_idle(self) -> bool:
        return all(stream.query() for stream in self.training_streams)

    @contextlib.contextmanager
    def use_rescue_streams(self) -> Iterator[None]:
        """Make this thread's copies bypass the training's streams, which may be waiting for a collective."""
        with contextlib.ExitStack() as stack:
            if self.devices:
                self.cuda.set_device(self.devices[0])  # Otherwise this thread would create a context on GPU 0.
            for stream in reversed(self.rescue_streams):
                stack.enter_context(self.cuda.stream(stream))
            yield


def is_capturing_graph() -> bool:
    """Return whether this thread is capturing a CUDA graph, which any wait for the GPU would spoil."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def nccl_backends() -> list[Any]:
    torch = sys.modules["torch"]
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return []
    backends = []
    for group, config in c10d._world.pg_backend_config.items():
        if "nccl" in config:
            with ignore_errors:
                backends.append(group._get_backend(torch.device("cuda")))
    return backends


def can_see_aborts() -> bool:
    """Return whether has_aborted_collective works in this version of PyTorch."""
    return all(hasattr(backend, "get_error") for backend in nccl_backends())


def has_aborted_collective() -> bool:
    """Return whether NCCL has failed. An aborted collective ends like any other, but its result is garbage."""
    return any(int(backend.get_error()) != 0 for backend in nccl_backends() if hasattr(backend, "get_error"))
