"""Finds the attributes of loaded libraries that the program has changed between two imports."""

from __future__ import annotations

import sys
from _operator import is_

from .description import HOOK_PACKAGES, TYPE_CHECKING, is_installed, namespace_of, package_of
from .packages import is_trusted

if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

    # A patch is the name of a module, and the name of the attribute that has changed.
    Patch = tuple[str, str]

ModuleType = type(sys)
MISSING = object()
# Programs hand values to libraries through these modules, so a new attribute counts too.
SHARED_NAMESPACES = ("builtins", "sys")
# These attributes are compared by their values, as a part of the Conditions.
CHECKED_ELSEWHERE = (("sys", "path"), ("sys", "argv"))
# A container with more items is taken for a cache or a table, and is not watched.
MAX_CONTAINER_SIZE = 100


class WatchedModule:
    """A copy of a module's namespace, against which changes are found.

    Of a trusted package, only functions and classes are compared, because its other values change in normal use. Of any
    other package, all values are compared, and also what its small containers and its own objects hold.
    """

    def __init__(self, name: str, module: object) -> None:
        self.name = name
        self.namespace = namespace_of(module)
        self.is_trusted = is_trusted(name)
        self.copy()

    def copy(self) -> None:
        self.values = self.namespace.copy()
        self.contents: list[tuple[str, Collection[object], list[object]]] = []
        if self.is_trusted:
            return
        for attribute, value in self.values.items():
            contents = None if attribute.startswith("__") else self.contents_of(value)
            if contents is not None and len(contents) <= MAX_CONTAINER_SIZE:
                self.contents.append((attribute, contents, list(contents)))

    def contents_of(self, value: Any) -> Collection[object] | None:
        """Return a live view of what a value holds."""
        if type(value) in (list, set):
            return value  # type: ignore[no-any-return]
        if type(value) is dict:
            return value.values()
        owner = value if issubclass(type(value), type) else type(value)
        if owner.__dict__.get("__module__") != self.name:
            return None
        try:
            return object.__getattribute__(value, "__dict__").values()  # type: ignore[no-any-return]
        except AttributeError:
            return None

    def take_changes(self) -> list[str]:
        """Return the attributes that have changed since the last call."""
        changed = [attribute for attribute, now, before in self.contents if not are_same(now, before)]
        if not changed and are_same(self.namespace.values(), self.values.values()):
            return []
        now = self.namespace.copy()
        for attribute in now.keys() | self.values.keys():
            if attribute.startswith("__") or (self.name, attribute) in CHECKED_ELSEWHERE:
                continue
            if self.is_patch(self.values.get(attribute, MISSING), now.get(attribute, MISSING)):
                changed.append(attribute)
        self.copy()
        return changed

    def is_patch(self, before: object, now: object) -> bool:
        if before is now or (before is MISSING and issubclass(type(now), ModuleType)):
            return False
        return not self.is_trusted or self.name in SHARED_NAMESPACES or callable(before)


def are_same(now: Collection[object], before: Collection[object]) -> bool:
    try:
        return len(now) == len(before) and all(map(is_, now, before))
    except RuntimeError:  # Another thread is changing the collection.
        return False


class PatchFinder:
    """Watches the modules that a program is likely to name, which are those at most one level below a package."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.watched: list[WatchedModule] = []

    def take_patches(self) -> set[Patch]:
        """Return the patches since the last call, and begin to watch the modules that have been loaded meanwhile."""
        patches = {(module.name, attribute) for module in self.watched for attribute in module.take_changes()}
        loaded = sys.modules.copy()
        for name in loaded.keys() - self.seen:
            self.seen.add(name)
            if is_worth_watching(name, loaded[name]):
                self.watched.append(WatchedModule(name, loaded[name]))
        return patches


def is_worth_watching(name: str, module: object) -> bool:
    if name.count(".") > 1 and name != "torch.nn.functional":
        return False
    if package_of(name) in HOOK_PACKAGES or name.startswith("_") or ("._" in name and is_trusted(name)):
        return False
    return issubclass(type(module), ModuleType) and is_installed(module)
