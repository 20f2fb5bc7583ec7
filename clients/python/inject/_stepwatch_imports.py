"""Installs each part of the hook when the job imports the library that the part watches.

Every Python process of the job loads this module, so it imports nothing and starts nothing until then.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would slow down every start of Python.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each watched module, this names a module of stepwatch and a function in it. That function is called with the
# watched module as soon as the import has ended.
INSTALLERS = {
    "torch": ("_torch", "watch_torch"),
    "torch._dynamo": ("_torch", "watch_dynamo"),
    "torch.distributed.distributed_c10d": ("_timeouts", "extend_timeouts"),
    "torch.distributed.checkpoint.state_dict": ("_torch", "watch_state_initialisation"),
    "torch.distributed.checkpoint.state_dict_saver": ("_checkpoints", "watch_distributed_saves"),
    "torch.distributed.checkpoint.state_dict_loader": ("_checkpoints", "watch_distributed_loads"),
    "torch.distributed.checkpoint._async_process_executor": ("_checkpoints", "watch_saves_in_subprocess"),
    "torch.distributed.elastic.multiprocessing.api": ("_hold", "watch_torchrun"),
    "transformers.trainer": ("_trainers", "watch_transformers"),
    "lightning.pytorch.trainer.trainer": ("_trainers", "watch_lightning"),
    "pytorch_lightning.trainer.trainer": ("_trainers", "watch_lightning"),
    "jax": ("_jax", "watch_jax"),
    "optax._src.update": ("_jax", "watch_eager_updates"),
    "equinox._update": ("_jax", "watch_eager_updates"),
    "keras": ("_keras", "watch_keras"),
    "keras.src.saving.saving_api": ("_keras", "watch_saving"),
    "safetensors": ("_checkpoints", "watch_safetensors"),
    "returnn.log": ("_returnn", "watch_returnn"),
    "submitit.core.utils": ("_submitit", "watch_results"),
    "submitit.slurm.slurm": ("_submitit", "watch_submissions"),
}

# These modules are watched only in a process that has become a client for another reason, and in its forked children.
CLIENT_INSTALLERS = {
    "http.client": ("_requests", "watch_http_client"),
    "urllib3.connection": ("_requests", "watch_urllib3"),
    "httpcore": ("_requests", "watch_httpcore"),
    "httpcore2": ("_requests", "watch_httpcore"),
    "aiohttp.client": ("_requests", "watch_aiohttp"),
    "threading": ("_failures", "watch_threads"),
    "concurrent.futures._base": ("_failures", "watch_futures"),
    "asyncio.base_events": ("_tasks", "watch_tasks"),
    "multiprocessing.popen_fork": ("_children", "watch_children"),
}

# A process connects to its supervisor before it imports one of these frameworks. So a process that has loaded a
# framework's native libraries, and has not connected, is sure to lack the hook.
FRAMEWORKS = ("torch", "jax")


class ImportWatcher:
    """A meta path finder that lets the other finders find a watched module, and then wraps the module's loader."""

    def __init__(self) -> None:
        self.names_being_found: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in INSTALLERS or name in self.names_being_found:
            return None
        self.names_being_found.add(name)  # This finder, and any finder that delegates to it, must not search again.
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    wrap_loader(spec)
                    return spec
        finally:
            self.names_being_found.discard(name)
        return None


def wrap_loader(spec: ModuleSpec) -> None:
    """Make a module's loader call run_installer once the module's code has run."""
    loader: Any = spec.loader
    original: Any = getattr(loader, "exec_module", None)
    if original is None:
        return

    def exec_module(module: ModuleType) -> None:
        if module.__name__ in FRAMEWORKS:
            connect()
        original(module)
        if module.__name__ == spec.name:  # A loader may serve many modules.
            if loader.exec_module is exec_module:
                loader.exec_module = original
            run_installer(module)

    try:
        loader.exec_module = exec_module
    except (AttributeError, TypeError):
        pass


def connect() -> None:
    """Make this process a client of the supervisor."""
    try:
        from stepwatch._errors import ignore_errors
    except (ImportError, SyntaxError):
        return
    with ignore_errors:
        from stepwatch._link import link

        link.open(at_once=True)


def run_installer(module: ModuleType) -> None:
    """Install the part of the hook that watches a module."""
    if module.__name__ not in INSTALLERS:
        return
    part, function = INSTALLERS.pop(module.__name__)  # A module that is reloaded must not be wrapped twice.
    try:
        from stepwatch._errors import ignore_errors
    except (ImportError, SyntaxError):
        return
    with ignore_errors:
        __import__(f"stepwatch.{part}")
        getattr(sys.modules[f"stepwatch.{part}"], function)(module)


def watch_client_libraries() -> None:
    """Begin to watch the modules in CLIENT_INSTALLERS, whether the job has imported them already or does so later."""
    while CLIENT_INSTALLERS:
        name, installer = CLIENT_INSTALLERS.popitem()
        INSTALLERS[name] = installer
        module = sys.modules.get(name)
        if module is not None:
            run_installer(module)


def install() -> None:
    """Start the hook, unless that has been done. Both sitecustomize and stepwatch.pth call this function."""
    if not any(isinstance(finder, ImportWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, ImportWatcher())
