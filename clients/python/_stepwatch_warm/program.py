"""Follows a program of the job through its imports. The recorder and the replay both use this module."""

from __future__ import annotations

import sys

from .conditions import ConditionReader, Conditions
from .description import TYPE_CHECKING, is_installed, is_installed_path, package_of
from .importhook import ImportObserver
from .patches import PatchFinder

if TYPE_CHECKING:
    from typing import Any

    from .patches import Patch

# Reading a program's state can raise these errors, if the program has put something unexpected into a module.
READING_ERRORS = (AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError)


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


def is_installed_package(package: str) -> bool:
    try:
        if package in sys.modules:
            return is_installed(sys.modules[package])
        return find_user_module(package, [entry for entry in sys.path if type(entry) is str]) is None
    except READING_ERRORS:
        return False


class ProgramObserver(ImportObserver):
    """Separates the program's monkey patches from those that installed libraries make as they are imported."""

    def __init__(self, watches_patches: bool = True) -> None:
        self.reader = ConditionReader()
        self.patches: frozenset[Patch] = frozenset()
        self.finder = PatchFinder() if watches_patches else None
        self.take_patches()  # This makes the first copies.
        # This has one entry for each running import: whether it, or an enclosing import, is of an installed library.
        self.is_within_library = [False]

    def conditions(self) -> Conditions:
        return self.reader.read(self.patches)

    def enter_import(self, name: str) -> None:
        if self.is_within_library[-1]:
            self.is_within_library.append(True)
            return
        self.patches |= self.take_patches()
        self.is_within_library.append(is_installed_package(package_of(name)))

    def leave_import(self) -> None:
        was_library = self.is_within_library.pop()
        if was_library and not self.is_within_library[-1]:
            self.take_patches()  # This discards the library's own patches.

    def take_patches(self) -> set[Patch]:
        try:
            return set() if self.finder is None else self.finder.take_patches()
        except READING_ERRORS:
            return set()

    def stop_watching_patches(self) -> None:
        """Let go of the copies of the modules' values, which could keep large objects alive."""
        self.finder = None
