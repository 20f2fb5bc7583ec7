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
from contextlib import contextmanager, nullcontext
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import NoReturn

import _stepwatch_imports

from .conditions import Conditions
from .description import is_installed_path, package_of
from .importhook import bootstrap, stop_observing_imports
from .notes import job_has_stepped, leave_note, mark_outdated
from .program import READING_ERRORS, ProgramObserver, find_user_module, has_stepped
from .trace import PreloadedModules, Trace

EXIT_CODE = 1


def end_replay(preloaded: PreloadedModules) -> None:
    """Show the modules that are still hidden, after the program's own exit handlers have run.

    Their finalizers are about to run, and the interpreter tears down only the modules in sys.modules in the usual way.
    """
    stop_observing_imports()
    for name, trace in preloaded.traces.items():
        sys.modules.setdefault(name, trace.modules[name])
        trace.restore_bindings()
    preloaded.traces.clear()


@contextmanager
def importing(trace: Trace) -> Iterator[None]:
    """Mark a module as incomplete, and make other threads wait for it, as importlib does during an import."""
    spec = trace.spec or SimpleNamespace()
    has_other_threads = _thread._count() > 0
    with bootstrap._ModuleLockManager(trace.name) if has_other_threads else nullcontext():
        spec._initializing = True
        try:
            yield
        finally:
            spec._initializing = False


def installed_folders(conditions: Conditions) -> list[str]:
    return list(filter(is_installed_path, conditions.path))


def find_other_origin(trace: Trace, conditions: Conditions) -> str | None:
    """Say so if a search of sys.path now finds another file for the module, or finds a package that it has missed."""
    is_on_path = trace.name == package_of(trace.name) and getattr(trace.spec, "has_location", False)
    packages = trace.missing_packages | {trace.name} if is_on_path else trace.missing_packages
    for package in sorted(packages):
        user_file = find_user_module(package, conditions.path)
        if user_file is not None:
            return f"{package} is now found at {user_file}"
    if is_on_path and installed_folders(conditions) != installed_folders(trace.conditions):
        spec = PathFinder.find_spec(trace.name)
        if spec is not None and spec.origin != trace.spec.origin:
            return f"{trace.name} is now found at {spec.origin}"
    return None


class Replay(ProgramObserver):
    def __init__(self, preloaded: PreloadedModules, folder: str, checks_conditions: bool) -> None:
        super().__init__(watches_patches=checks_conditions)
        self.preloaded = preloaded
        self.folder = folder
        self.checks_conditions = checks_conditions
        self.thread = _thread.get_ident()
        # names does not shrink, so a thread waits for the lock even while another thread is replaying the same module.
        self.names = frozenset(preloaded.traces)
        self.lock = _thread.RLock()
        self.pid = os.getpid()
        self.pid_of_lock = self.pid
        # current holds the conditions during a replay. It is None after an effect that may have changed them.
        self.current: Conditions | None = None

    def import_begins(self, name: str) -> None:
        if has_stepped():
            self.stop_watching_patches()
        if _thread.get_ident() == self.thread:
            self.enter_import(name)
        if name not in self.names:
            return
        if self.pid_of_lock != os.getpid():  # The thread that held the lock does not exist in a forked child.
            self.lock = _thread.RLock()
            self.pid_of_lock = os.getpid()
        with self.lock:
            self.current = None
            self.replay(name)

    def import_ends(self, name: str, error: BaseException | None) -> None:
        if _thread.get_ident() == self.thread:
            self.leave_import()

    def replay(self, name: str) -> None:
        """Show a module, after its packages, and repeat what its import has done."""
        traces = self.preloaded.traces
        parent = name.rpartition(".")[0]
        if parent:
            self.replay(parent)
        trace = traces.get(name)
        if trace is None or name in sys.modules:
            return
        for alias in trace.modules:
            traces.pop(alias, None)
        difference = self.find_difference(trace) if self.checks_conditions else None
        if difference is not None and not self.may_give_up():
            # The module's code runs again, as it does in a reload.
            leave_note(self.folder, f"{trace.name} was imported again, because {difference}")
            mark_outdated(self.folder)
            __import__(trace.name)
            return
        if difference is not None:
            self.give_up(difference)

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
        """Say why the preloaded module may differ from the module that an import would give now."""
        try:
            self.current = self.current or self.conditions()
        except READING_ERRORS as error:
            return f"the conditions for {trace.name} cannot be read: {error}"
        changed = self.preloaded.find_difference(trace, self.current) or trace.changed_user_file()
        if changed is not None:
            return f"{changed} has changed since {trace.name} was preloaded"
        for name in (trace.name.rpartition(".")[0], *trace.imported):
            if name in sys.modules and name in self.preloaded.traces:
                return f"the program has put its own {name} into sys.modules"
        return find_other_origin(trace, self.current)

    def may_give_up(self) -> bool:
        """Return whether exiting now would lose no step, and would leave no parent waiting for a forked worker."""
        return os.getpid() == self.pid and not has_stepped() and not job_has_stepped(self.folder)

    def give_up(self, reason: str) -> NoReturn:
        leave_note(self.folder, f"the warm start was given up, because {reason}")
        mark_outdated(self.folder)
        os._exit(EXIT_CODE)
