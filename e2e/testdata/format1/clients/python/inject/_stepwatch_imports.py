"""Waits for PyTorch or RETURNN to be imported. Until then the hook imports nothing and starts nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each module, the part of the hook that is told of it.
WATCHED = {"torch": "stepwatch._torch", "torch._dynamo": "stepwatch._torch", "returnn.log": "stepwatch._returnn"}


class Watcher:
    """A finder that leaves the finding to the others, and only notes when a module has run."""

    def __init__(self) -> None:
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in WATCHED or name in self.searching:
            return None
        self.searching.add(name)  # other watchers pass the search on as we do, and so back to us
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
    try:
        run = spec.loader.exec_module  # type: ignore[union-attr]

        def exec_module(module: ModuleType) -> None:
            run(module)
            if module.__name__ == spec.name:  # a loader may serve many modules
                imported(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign, union-attr]
    except Exception:
        pass


def imported(module: ModuleType) -> None:
    try:
        part = WATCHED[module.__name__]
        __import__(part)
        sys.modules[part].imported(module)
    except Exception:
        pass


def install() -> None:
    sys.meta_path.insert(0, Watcher())
