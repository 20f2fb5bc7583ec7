"""Examines the weights and the optimizers' states: whether they are sharded, finite, or the same as another rank's."""

from __future__ import annotations

import binascii
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from . import RefusalError

# A parameter that has one of these attributes is a shard. Each attribute comes with the name of its library.
SHARD_ATTRIBUTES = {
    "device_mesh": "DTensor, as in FSDP2 and tensor parallelism",
    "_is_flat_param": "FSDP",
    "_fsdp_flattened": "FSDP",
    "ds_id": "DeepSpeed's ZeRO",
}


def parameters_of(optimizers: Iterable[Any]) -> Iterator[Any]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def tensors_of(optimizers: list[Any]) -> Iterator[Any]:
    """Yield the optimizers' parameters and states. Subclasses are left out, since reading one can run a collective."""
    torch = sys.modules["torch"]
    states = [value for optimizer in optimizers for state in optimizer.state.values() for value in values_of(state)]
    for value in [*parameters_of(optimizers), *states]:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.numel() > 0:
            yield value.detach()


def values_of(state: object) -> list[Any]:
    return list(state.values()) if isinstance(state, dict) else [state]


def describe_sharding(optimizers: list[Any]) -> str:
    """Name the library that has sharded the state, or return "". Other sharding shows in the ranks' digests."""
    if any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers):
        return "ZeroRedundancyOptimizer"
    for parameter in parameters_of(optimizers):
        for attribute, library in SHARD_ATTRIBUTES.items():
            if getattr(parameter, attribute, None) is not None:
                return library
    return ""


def digest(optimizers: list[Any]) -> int:
    """Return a checksum of each tensor's shape and of its first and last value. This waits for the GPU."""
    samples = [
        (tuple(tensor.shape), tensor[(0,) * tensor.dim()].item(), tensor[(-1,) * tensor.dim()].item())
        for tensor in tensors_of(optimizers)
    ]
    return binascii.crc32(repr(samples).encode())


def sum_of_versions(optimizers: list[Any]) -> int:
    """Return a number that rises whenever a parameter is changed in place."""
    return sum(parameter._version for parameter in parameters_of(optimizers))


def check_finite(optimizers: list[Any], buffers: Iterable[Any]) -> None:
    """Refuse values that are not finite.

    The values are checked on the CPU. The first launch of a kernel loads its code, and that waits for all kernels that
    are running, such as the collective in which the rank is stuck.
    """
    for tensor in tensors_of(optimizers):
        if not tensor.cpu().isfinite().all():
            raise RefusalError("its weights or its optimizer's state have values that are not finite")
    for buffer in buffers:
        if buffer.cpu().isnan().any():  # Masks hold infinities on purpose.
            raise RefusalError("its model's buffers have values that are not finite")


def find_models(optimizers: list[Any]) -> list[Any]:
    """Return for each optimizer the smallest module that has all its parameters, if there is such a module."""
    module_class = sys.modules["torch"].nn.Module
    modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), module_class)]
    modules = [module for module in modules if "_parameters" in vars(module)]
    models = []
    for optimizer in optimizers:
        wanted = set(map(id, parameters_of([optimizer])))
        holders = [module for module in modules if wanted <= set(map(id, module.parameters()))]
        if holders:
            models.append(min(holders, key=lambda module: len(list(module.modules()))))
    return models
