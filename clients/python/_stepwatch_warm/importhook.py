"""Tells an observer when each import begins and ends.

A finder on sys.meta_path would not see the end of an import, and could not tell an import from a search. Every import
of a module that is not yet loaded goes through importlib's _find_and_load, so that function is wrapped.
"""

from __future__ import annotations

import sys

from .description import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]
original_find_and_load = bootstrap._find_and_load


class ImportObserver:
    def import_repeated(self, name: str) -> None:
        """Take note that importlib.import_module has asked for a module that is loaded."""

    def import_begins(self, name: str) -> None:
        """Prepare for an import. If this method puts the module into sys.modules, the module's code does not run."""

    def import_ends(self, name: str, error: BaseException | None) -> None:
        """Take note that an import has ended, perhaps with an error."""


def observe_imports(observer: ImportObserver) -> None:
    """Replace the current observer."""

    def _find_and_load(name: str, import_function: object) -> object:
        if name in sys.modules:
            observer.import_repeated(name)
            return original_find_and_load(name, import_function)
        observer.import_begins(name)
        try:
            module = original_find_and_load(name, import_function)
        except BaseException as error:
            observer.import_ends(name, error)
            raise
        observer.import_ends(name, None)
        return module

    # Tracebacks, and the stack levels of warnings, skip the frames that have importlib's file name.
    _find_and_load.__code__ = _find_and_load.__code__.replace(co_filename=original_find_and_load.__code__.co_filename)
    bootstrap._find_and_load = _find_and_load


def stop_observing_imports() -> None:
    bootstrap._find_and_load = original_find_and_load
