"""Waits for the libraries that the hook watches to be imported. Until then it imports nothing and starts nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Maps each watched module to the stepwatch module and function that are called with it after its import.
WATCHED = {
    "torch": ("_torch", "watch_torch"),
    "torch._dynamo": ("_torch", "watch_dynamo"),
    "torch.distributed.checkpoint.state_dict": ("_torch", "watch_state_initialisation"),
    "torch.distributed.checkpoint.state_dict_saver": ("_checkpoints", "watch_distributed_saves"),
    "torch.distributed.checkpoint.state_dict_loader": ("_checkpoints", "watch_distributed_loads"),
    "torch.distributed.checkpoint._async_process_executor": ("_checkpoints", "watch_saves_in_subprocess"),
    "safetensors": ("_checkpoints", "watch_safetensors"),
    "returnn.log": ("_returnn", "watch_returnn"),
}


class Watcher:
    """A finder that leaves the finding to the others, and only notes when a module has run."""

    def __init__(self) -> None:
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in WATCHED or name in self.searching:
            return None
        self.searching.add(name)  # Another import hook may delegate the search back to us.
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    follow(spec)
                    return spec
        finally:
            self.searching.discard(name)
        return None


def follow(spec: ModuleSpec) -> None:
    loader: Any = spec.loader
    original: Any = getattr(loader, "exec_module", None)
    if original is None:
        return

    def exec_module(module: ModuleType) -> None:
        original(module)
        if module.__name__ == spec.name:  # A loader may serve many modules.
            if loader.exec_module is exec_module:
                loader.exec_module = original
            imported(module)

    try:
        loader.exec_module = exec_module
    except (AttributeError, TypeError):
        pass


def imported(module: ModuleType) -> None:
    if module.__name__ not in WATCHED:
        return
    part, function = WATCHED.pop(module.__name__)  # A module that is reloaded must not be wrapped twice.
    try:
        from stepwatch._errors import ignore_errors
    except (ImportError, SyntaxError):
        return
    with ignore_errors:
        __import__(f"stepwatch.{part}")
        getattr(sys.modules[f"stepwatch.{part}"], function)(module)


def install() -> None:
    sys.meta_path.insert(0, Watcher())
