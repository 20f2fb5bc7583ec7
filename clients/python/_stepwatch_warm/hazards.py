"""Finds what an import has left behind that a fork would break, or that the ranks must not share."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import pathlib
import re
import resource
import sys
import time
from types import FunctionType
from typing import TYPE_CHECKING, Any

from .conditions import loaded_torch
from .description import read_file
from .process import RESOURCE_COUNT, open_descriptors, read_umask
from .randomness import global_random_states
from .trace import OUTPUT_FUNCTIONS

if TYPE_CHECKING:
    from .patches import Patch

# jemalloc, which Arrow uses, works without this thread after a fork.
HARMLESS_THREADS = (b"jemalloc_bg_thd\n",)
# A thread that has been joined can stay in /proc for a moment.
THREAD_EXIT_TIMEOUT = 0.5
# A longer text is no name or path, and may contain the pid by chance.
MAX_NAME_LENGTH = 200
EPOCH_YEAR = 1970
DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%Y_%m_%d")


def thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def state_that_must_not_change() -> dict[str, Any]:
    """Return the state that no preloaded import may change, under the names that messages use."""
    return {
        "the working directory": os.readlink("/proc/self/cwd"),
        "the CPU affinity": os.sched_getaffinity(0),
        "a resource limit": [resource.getrlimit(number) for number in range(RESOURCE_COUNT)],
        "the umask": read_umask(),
        "the garbage collector's settings": (gc.isenabled(), gc.get_threshold()),
        "the root logger": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        **torch_settings(),
        **global_random_states(),
    }


def torch_settings() -> dict[str, Any]:
    torch = loaded_torch()
    if torch is None:
        return {}
    return {
        "PyTorch's default dtype": torch.get_default_dtype(),
        "PyTorch's grad mode": torch.is_grad_enabled(),
        "PyTorch's deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "cuDNN's settings": (torch._C._get_cudnn_benchmark(), torch._C._get_cudnn_deterministic()),
        "PyTorch's precision": matmul_precision(torch),
    }


def matmul_precision(torch: Any) -> object:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError as error:  # The older and the newer way to set the precision have been mixed.
        return str(error)


class StateBeforeImport:
    """The descriptors, threads and settings that the standby had before an import."""

    def __init__(self) -> None:
        self.descriptors = set(open_descriptors())
        self.threads = thread_ids()
        self.state = state_that_must_not_change()

    def find_hazard(self) -> str | None:
        """Say what the import has done since, if a preloaded import must not do that."""
        threads = surviving_threads(self.threads)
        if threads:
            return "calls CUDA" if threads[0].startswith("cuda") else f"leaves the thread {threads[0]} running"
        descriptors = set(open_descriptors()) - self.descriptors
        if descriptors:
            return f"keeps {os.readlink(f'/proc/self/fd/{min(descriptors)}')} open"
        for name, value in state_that_must_not_change().items():
            if self.state.get(name, value) != value:
                return f"changes {name}"
        return None


def surviving_threads(earlier: set[str]) -> list[str]:
    """Return the names of the new threads that are still there after a fork.

    A library that is ready for forks, such as OpenBLAS, ends its threads before each fork and starts them on demand.
    """
    if not new_thread_names(earlier):
        return []
    child = ctypes.PyDLL(None).fork()  # Unlike os.fork, this runs no handlers of Python's, and does not warn.
    if child == 0:
        os._exit(0)
    if child > 0:
        os.waitpid(child, 0)
    deadline = time.monotonic() + THREAD_EXIT_TIMEOUT
    while new_thread_names(earlier) and time.monotonic() < deadline:
        time.sleep(0.005)
    return new_thread_names(earlier)


def new_thread_names(earlier: set[str]) -> list[str]:
    python_names = {str(thread.native_id): thread.name for thread in sys.modules["threading"].enumerate()}
    names = []
    for thread_id in sorted(thread_ids() - earlier):
        try:
            name = read_file(f"/proc/self/task/{thread_id}/comm")
        except OSError:  # The thread has ended.
            continue
        if name not in HARMLESS_THREADS:
            names.append(python_names.get(thread_id, os.fsdecode(name).strip()))
    return names


def count_shared_mappings() -> int:
    return read_file("/proc/self/maps").count(b" rw-s ")


def find_kept_output_functions(namespace: dict[str, Any]) -> set[Patch]:
    """Return those of OUTPUT_FUNCTIONS that a module keeps in a variable, or as the default of an argument."""
    values = list(namespace.values())
    for value in namespace.values():
        if type(value) is FunctionType:
            values.extend([*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()])
    kept = set(map(id, values))
    return {(module, name) for module, name in OUTPUT_FUNCTIONS if id(getattr(sys.modules[module], name)) in kept}


def find_remembered_value(namespace: dict[str, Any], began: float) -> str | None:
    """Say which of a module's variables holds the standby's pid, or a time since `began`, which is a monotonic time."""
    for name, value in namespace.items():
        if name.startswith("__"):  # A version may contain today's date, and a path the pid.
            continue
        if holds_pid(name, value):
            return f"keeps the pid in {name}"
        if is_time_since(began, value):
            return f"keeps the time in {name}"
        if is_native_generator(value):
            return f"keeps a random generator in {name}, which the ranks would share"
    return None


def is_native_generator(value: object) -> bool:
    """Recognise PyTorch's generators, which native code seeds. probes.py already sees the seeding of NumPy's."""
    torch = loaded_torch()
    return torch is not None and type(value) is torch.Generator


def holds_pid(name: str, value: Any) -> bool:
    if type(value) is int:  # A constant may equal the pid by chance, so its name must say that it is a pid.
        return value == os.getpid() and ("PID" in name or not name.isupper())
    is_short_text = issubclass(type(value), (str, pathlib.PurePath)) and len(str(value)) <= MAX_NAME_LENGTH
    return is_short_text and str(os.getpid()) in re.findall(r"\d+", str(value))


def is_time_since(began: float, value: Any) -> bool:
    age = time.monotonic() - began
    if type(value) is str and len(value) <= MAX_NAME_LENGTH:
        return any(time.strftime(form) in value for form in DATE_FORMATS)
    if type(value).__name__ == "datetime" and EPOCH_YEAR < getattr(value, "year", 0) <= time.gmtime().tm_year + 1:
        value = value.timestamp()
    if type(value) is float and not value.is_integer() and 0 <= time.monotonic() - value <= age:
        return True
    if type(value) not in (int, float) or not 0 < value < sys.maxsize:
        return False
    return any(0 <= time.time() - value / unit <= age + 1 for unit in (1, 1e3, 1e9))
