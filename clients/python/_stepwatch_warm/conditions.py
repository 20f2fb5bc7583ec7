"""The conditions under which a module is imported: all that the program may have changed before the import."""

from __future__ import annotations

import os
import sys

from .description import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

    from .patches import Patch

# These are the names of the settings, as messages give them.
CPU_COUNT = "the number of CPUs"
BOUND_CPUS = "the CPUs to which OpenMP binds its threads"
DLOPEN_FLAGS = "the flags of dlopen"
DIRECTORY = "the working directory"
ARGUMENTS = "sys.argv"
SIGNAL_HANDLERS = "the signal handlers"
TORCH_DEFAULTS = "PyTorch's default dtype, device, grad mode or process group"

OPENMP_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Conditions:
    """The conditions at one moment. An instance is never changed, so many imports can share it."""

    def __init__(
        self, environment: dict[str, str], path: list[str], settings: dict[str, Any], patches: frozenset[Patch]
    ) -> None:
        self.environment = environment
        self.path = path
        self.settings = settings
        self.patches = patches

    def values(self) -> tuple[Any, ...]:
        """Return the arguments from which an equal instance can be made."""
        return self.environment, self.path, self.settings, self.patches


class ConditionReader:
    """Reads this process's conditions. It is called for every import, so it reuses what has not changed."""

    def __init__(self) -> None:
        self.encoded_environment: dict[bytes, bytes] | None = None
        self.last = Conditions({}, [], {}, frozenset())

    def read(self, patches: frozenset[Patch]) -> Conditions:
        environment = self.last.environment
        encoded = os.environb._data  # type: ignore[attr-defined]
        if encoded != self.encoded_environment:
            self.encoded_environment = encoded.copy()
            environment = {os.fsdecode(name): os.fsdecode(value) for name, value in self.encoded_environment.items()}
        path = [entry for entry in sys.path if type(entry) is str]
        current = Conditions(environment, path, read_settings(environment), patches)
        if current.values() != self.last.values():
            self.last = current
        return self.last


def read_settings(environment: dict[str, str]) -> dict[str, Any]:
    cpus = os.sched_getaffinity(0)
    binds_threads = any(name in environment for name in OPENMP_BINDING_VARIABLES)
    return {
        CPU_COUNT: len(cpus),
        BOUND_CPUS: cpus if binds_threads else None,
        DLOPEN_FLAGS: sys.getdlopenflags(),
        DIRECTORY: os.readlink("/proc/self/cwd"),
        ARGUMENTS: [str(argument) for argument in sys.argv],
        SIGNAL_HANDLERS: signals_with_handlers(),
        TORCH_DEFAULTS: read_torch_defaults(),
    }


def signals_with_handlers() -> list[int]:
    signal = sys.modules["_signal"]
    numbers = [number for number in range(1, signal.SIGRTMIN) if callable(signal.getsignal(number))]
    return [number for number in numbers if signal.getsignal(number) is not signal.default_int_handler]


def loaded_torch() -> Any:
    """Return the module torch if its import has ended, and otherwise None."""
    torch = sys.modules.get("torch")
    is_complete = hasattr(torch, "_C") and not getattr(getattr(torch, "__spec__", None), "_initializing", False)
    return torch if is_complete else None


def read_torch_defaults() -> str:
    """Return the defaults that differ from those of a fresh PyTorch."""
    torch = loaded_torch()
    if torch is None:
        return ""
    dtype = str(torch.get_default_dtype())
    changed = {
        dtype: dtype != "torch.float32",
        "no_grad": not torch.is_grad_enabled(),
        "device": torch._C._len_torch_function_stack() > 0,  # torch.set_default_device pushes such a mode.
        "group": torch.distributed.is_available() and torch.distributed.is_initialized(),
    }
    return " ".join(name for name, is_changed in changed.items() if is_changed)
