"""Gives a warm process each preloaded module at the moment when its program imports that module.

Until then the module is hidden, so the program can set variables and change whatever else it likes first. If the
import has read something that is now different, the preloaded module would be wrong, and the process gives up.
stepwatch then starts the job cold.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import NoReturn

import _stepwatch_imports

from .conditions import Conditions
from .description import is_installed_path, package_of
from .importhook import bootstrap, stop_observing_imports
from .program import ProgramObserver, find_user_module, has_stepped
from .trace import Library, Trace, first_changed_file

EXIT_CODE = 1


def record_note(folder: str, text: str) -> None:
    """Leave a line for the run's record."""
    try:
        with open(folder + ".notes", "ab", buffering=0) as file:
            file.write(os.fsencode(" ".join(text.split()) + "\n"))
    except OSError:
        pass


def installed_folders(conditions: Conditions) -> list[str]:
    return list(filter(is_installed_path, conditions.path))


def end_replay(library: Library) -> None:
    """Show the modules that are still hidden, after the program's own exit handlers have run.

    Their finalizers are about to run, and the interpreter tears down only the modules in sys.modules in the usual way.
    """
    stop_observing_imports()
    for name, trace in library.traces.items():
        sys.modules.setdefault(name, trace.modules[name])
        trace.restore_bindings()
    library.traces.clear()


@contextmanager
def importing(trace: Trace) -> Iterator[None]:
    """Make other threads wait for a module until its replay has ended, as they wait during an import."""
    spec = trace.spec or SimpleNamespace()
    with bootstrap._ModuleLockManager(trace.name):
        spec._initializing = True
        try:
            yield
        finally:
            spec._initializing = False


class Replay(ProgramObserver):
    def __init__(self, library: Library, folder: str, checks_conditions: bool) -> None:
        super().__init__()
        self.library = library
        self.folder = folder
        self.checks_conditions = checks_conditions
        self.thread = _thread.get_ident()
        self.lock = _thread.RLock()
        # current holds the conditions during a replay. It is None after an effect that may have changed them.
        self.current: Conditions | None = None

    def import_begins(self, name: str) -> None:
        if has_stepped():
            self.stop_watching_patches()
        if _thread.get_ident() == self.thread:
            self.enter_import(name)
        if name in self.library.traces:
            with self.lock:
                self.current = None
                self.replay(name)

    def import_ends(self, name: str, error: BaseException | None) -> None:
        if _thread.get_ident() == self.thread:
            self.leave_import()

    def replay(self, name: str) -> None:
        """Show a module, after its packages, and repeat what its import has done."""
        traces = self.library.traces
        parent = name.rpartition(".")[0]
        if parent:
            self.replay(parent)
        trace = traces.get(name)
        if trace is None or name in sys.modules:
            return
        for alias in trace.modules:
            traces.pop(alias, None)
        difference = self.find_difference(trace) if self.checks_conditions else None
        if difference is not None and has_stepped():
            # Giving up would now lose work, so the module's code runs again, as it does after a reload.
            record_note(self.folder, f"{trace.name} was imported again, because {difference} has changed")
            __import__(trace.name)
            return
        if difference is not None:
            self.give_up(f"{difference} has changed since {trace.name} was preloaded")

        if name in _stepwatch_imports.FRAMEWORKS:
            _stepwatch_imports.connect()
        with importing(trace):
            sys.modules.update(trace.modules)
            self.repeat_events(trace)
        if trace.name in sys.modules:
            # As importlib does, this moves the module to the end. The exit tears the modules down in that order.
            sys.modules[trace.name] = sys.modules.pop(trace.name)
            if trace.name in _stepwatch_imports.INSTALLERS:
                _stepwatch_imports.run_installer(sys.modules[trace.name])

    def repeat_events(self, trace: Trace) -> None:
        for event in trace.events:
            if not isinstance(event, str):
                event()
                self.current = None
            elif event not in sys.modules:
                self.replay(event)
        trace.restore_bindings()

    def find_difference(self, trace: Trace) -> str | None:
        """Name what makes the preloaded module differ from the module that an import would give now."""
        self.current = self.current or self.conditions()
        difference = self.library.find_difference(trace, self.current) or first_changed_file(trace.user_files)
        if difference is not None:
            return difference
        is_on_path = trace.name == package_of(trace.name) and getattr(trace.spec, "has_location", False)
        for package in [trace.name] * is_on_path + sorted(trace.missing_packages):
            user_file = find_user_module(package, self.current.path)
            if user_file is not None:
                return f"the place of {package}, which is now {user_file},"
        if is_on_path and installed_folders(self.current) != installed_folders(trace.conditions):
            spec = PathFinder.find_spec(trace.name)
            if spec is not None and spec.origin != trace.spec.origin:
                return f"the place of {trace.name}, which is now {spec.origin},"
        return None

    def give_up(self, reason: str) -> NoReturn:
        record_note(self.folder, f"the warm start was given up, because {reason}")
        os.write(2, os.fsencode(f"stepwatch: giving up the warm start, because {reason}\n"))
        os._exit(EXIT_CODE)
