"""Follows a program of the job through its imports. The recorder and the replay share this, so that they agree."""

from __future__ import annotations

import sys

from .conditions import ConditionReader, Conditions
from .description import TYPE_CHECKING, is_installed, is_installed_path, package_of
from .importhook import ImportObserver
from .patches import PatchFinder

if TYPE_CHECKING:
    from typing import Any

    from .patches import Patch


def has_stepped() -> bool:
    """Return whether this process has counted a step."""
    link = getattr(sys.modules.get("stepwatch._link"), "link", None)
    return link is not None and "thread" in link.status


def find_user_module(package: str, path: list[str]) -> str | None:
    """Return the file of the user's own that a search of path finds for a top-level name, if there is one."""
    path_finder: Any = sys.modules["_frozen_importlib_external"].PathFinder
    if path_finder.find_spec(package, [entry for entry in path if not is_installed_path(entry)]) is None:
        return None
    origin: str | None = path_finder.find_spec(package, path).origin  # An installed package may still come first.
    return origin if origin is not None and not is_installed_path(origin) else None


class ProgramObserver(ImportObserver):
    """Tells the patches that the program makes from those that the import of an installed library makes."""

    def __init__(self) -> None:
        self.reader = ConditionReader()
        self.patches: frozenset[Patch] = frozenset()
        self.finder: PatchFinder | None = PatchFinder()
        self.finder.take_patches()
        # This says of each import that has not ended whether an installed library is being imported, there or above.
        self.is_within_library = [False]

    def conditions(self) -> Conditions:
        return self.reader.read(self.patches)

    def enter_import(self, name: str) -> None:
        if self.is_within_library[-1]:
            self.is_within_library.append(True)
            return
        if self.finder is not None:
            self.patches |= self.finder.take_patches()
        package = package_of(name)
        if package in sys.modules:
            self.is_within_library.append(is_installed(sys.modules[package]))
        else:
            self.is_within_library.append(find_user_module(package, self.conditions().path) is None)

    def leave_import(self) -> None:
        was_library = self.is_within_library.pop()
        if was_library and not self.is_within_library[-1] and self.finder is not None:
            self.finder.take_patches()

    def stop_watching_patches(self) -> None:
        """Let go of the copies of the modules' values, which could keep large objects alive."""
        self.finder = None
