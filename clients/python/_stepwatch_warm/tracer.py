"""Imports modules in the standby, and makes a Trace of each import.

A module that cannot be preloaded is excluded, together with every module whose import needs it. An import cannot be
undone, so the standby then makes another pass without those modules. The tracer first finishes this pass, to find the
other exclusions.
"""

from __future__ import annotations

import _thread
import importlib
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .audit import Auditor, make_folder
from .conditions import ARGUMENTS, DIRECTORY, SIGNAL_HANDLERS, ConditionReader, Conditions
from .description import HOOK_PACKAGES, is_installed_path, namespace_of, package_of, paths_of
from .effects import Effect, Loggers, Output, State
from .hazards import StateBeforeImport, count_shared_mappings, find_kept_output_functions, find_remembered_value
from .hiding import hide_modules
from .importhook import ImportObserver, observe_imports, stop_observing_imports
from .interpreter import set_environment
from .packages import NEVER_PRELOADED, TRUSTED_PACKAGES, is_standard_library, is_trusted
from .patches import PatchFinder
from .priority import Throttle
from .probes import Probes, hide_gpus
from .randomness import WORD_BITS, count_draws
from .trace import PreloadedModules, Trace, fingerprint
from .variables import PER_PROCESS, variable_names_in, without_per_process

READS_TORCH_SEED = ("initial_seed", "get_rng_state")
SHARED_MEMORY_PACKAGES = ("multiprocessing", "multiprocess", "mmap")


class Tracer(ImportObserver):
    def __init__(self, preloaded: PreloadedModules, excluded: dict[str, str], terminals: list[bool]) -> None:
        self.preloaded = preloaded
        # excluded has the reason for each excluded module. The reason is empty if it only needs an excluded module.
        self.excluded = excluded
        # Another pass is needed once an excluded module has run.
        self.needs_another_pass = False
        # stack has the imports that have not ended, the innermost last.
        self.stack: list[tuple[Trace, StateBeforeImport]] = []
        self.thread = _thread.get_ident()
        self.is_paused = False
        self.began = time.monotonic()

        self.throttle = Throttle()
        self.reader = ConditionReader()
        self.outputs = [Output(1, "stdout"), Output(2, "stderr")]
        self.loggers = Loggers()
        self.patch_finder = PatchFinder()
        self.patch_finder.take_patches()
        self.first_state = State()
        self.state = self.first_state
        self.shared_mappings = count_shared_mappings()
        # assigned_modules names the entries of sys.modules that belong to a trace, or that were there before.
        self.assigned_modules = set(sys.modules)
        self.probes = Probes(self, terminals)
        self.auditor = Auditor(self)
        observe_imports(self)

    def is_tracing(self) -> bool:
        """Return whether the caller is the code of a module that is being imported."""
        return bool(self.stack) and not self.is_paused and _thread.get_ident() == self.thread

    def current(self) -> Trace:
        return self.stack[-1][0]

    def current_is_trusted(self) -> bool:
        return is_trusted(self.current().name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the tracer's own reading out of the traces."""
        was_paused = self.is_paused
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def exclude(self, reason: str) -> None:
        """Exclude the module that is running, and the modules that are importing it."""
        self.needs_another_pass = True
        self.excluded.setdefault(self.current().name, reason)
        for trace, _ in self.stack:
            self.excluded.setdefault(trace.name, "")

    def is_excluded(self, name: str) -> bool:
        return any(package in self.excluded or package in NEVER_PRELOADED for package in with_parents(name))

    def preload(self, name: str, conditions: Conditions) -> None:
        """Import a module with the variables, the path and the directory that the job had for that import."""
        if name in sys.modules or self.is_excluded(name):
            return
        environment = without_per_process(conditions.environment)
        if environment != self.reader.read(frozenset()).environment:
            set_environment(environment)
        hide_gpus()
        sys.path[:] = conditions.path
        sys.argv[:] = conditions.settings[ARGUMENTS]
        if os.path.isdir(conditions.settings[DIRECTORY]):
            os.chdir(conditions.settings[DIRECTORY])
        self.state = State()
        try:
            importlib.import_module(name)
        except BaseException as error:
            is_merely_missing = isinstance(error, ModuleNotFoundError) and error.name == name
            self.needs_another_pass = self.needs_another_pass or not is_merely_missing
            self.excluded.setdefault(name, f"fails in the standby with {type(error).__name__}: {error}")
        if name in self.preloaded.traces:
            self.preloaded.traces[name].events.extend(self.loggers.take_effects())
        self.exclude_patching_modules()

    def exclude_patching_modules(self) -> None:
        """Exclude the modules that have replaced another package's function, since that would take effect too early."""
        for module, attribute in self.patch_finder.take_patches():
            function = vars(sys.modules.get(module, sys)).get(attribute)
            author = getattr(function, "__globals__", {}).get("__name__", "") if callable(function) else ""
            trace = self.preloaded.traces.get(author)
            is_foreign = package_of(module) not in (package_of(author), "sys")  # The changes to sys are replayed.
            if trace is not None and not trace.is_trusted and is_foreign:
                self.needs_another_pass = True
                self.excluded.setdefault(trace.name, f"replaces {module}.{attribute}")

    def import_repeated(self, name: str) -> None:
        if not self.is_tracing() or name in self.current().imported or package_of(name) in HOOK_PACKAGES:
            return
        if self.is_excluded(name):
            self.exclude("")
        with self.paused():
            self.collect_effects()
        self.current().imported.add(name)
        self.current().packages.add(package_of(name))
        self.current().events.append(name)

    def import_begins(self, name: str) -> None:
        if not self.follows_import(name):
            return
        if name in NEVER_PRELOADED:
            self.auditor.refuse(f"imports {name}, which would join the running job")
        self.import_repeated(name)
        with self.paused():
            self.throttle.sleep_if_cpus_are_busy()
            self.collect_effects()
            self.stack.append((Trace(name, self.reader.read(frozenset())), StateBeforeImport()))

    def follows_import(self, name: str) -> bool:
        """Return whether an import gets a trace of its own. The hook's modules get none, as they are never hidden."""
        return not self.is_paused and _thread.get_ident() == self.thread and package_of(name) not in HOOK_PACKAGES

    def import_ends(self, name: str, error: BaseException | None) -> None:
        if not self.follows_import(name):
            return
        with self.paused():
            self.collect_effects()
            trace, before = self.stack[-1]
            trace.is_trusted = self.current_is_trusted()
            trace.is_standard_library = is_standard_library(package_of(name))
            if error is None:
                self.assign_modules(trace)
            hazard = before.find_hazard() if name not in self.excluded else None
            if hazard is None and error is None and not trace.is_trusted:
                hazard = self.inspect_untrusted(trace, namespace_of(sys.modules.get(name)))
            if hazard is not None:
                self.exclude(hazard)
            self.check_temporary_paths(trace)
            self.stack.pop()
            if error is not None and self.stack:
                self.merge_failed_import(trace, error)
            if name == "torch._C" and error is None:
                self.probes.guard_torch(sys.modules[name])

    def inspect_untrusted(self, trace: Trace, namespace: dict[str, Any]) -> str | None:
        """Apply the heuristics to a module that has been imported, and return any reason to exclude it."""
        trace.kept_output_functions = find_kept_output_functions(namespace)
        if trace.uses_package("torch") and any(map(trace.mentions, READS_TORCH_SEED)):
            return "reads PyTorch's random state"
        if len(self.stack) == 1 or not trace.packages.isdisjoint(SHARED_MEMORY_PACKAGES):  # This check is slow.
            earlier_count = self.shared_mappings
            self.shared_mappings = count_shared_mappings()
            if self.shared_mappings > earlier_count:
                return "makes a lock or a buffer in shared memory, which the ranks would share"
        return find_remembered_value(namespace, self.began)

    def check_temporary_paths(self, trace: Trace) -> None:
        for path in filter(os.path.exists, trace.temporary_paths):
            if trace.is_trusted and os.path.isdir(path):  # Some versions of PyTorch keep a folder for generated code.
                trace.events.append(partial(make_folder, path))
            else:
                self.exclude("keeps a temporary file, which the ranks would share")

    def assign_modules(self, trace: Trace) -> None:
        """Give a trace the entries of sys.modules that its import has added."""
        unfinished = {other.name for other, _ in self.stack[:-1]}
        names = sys.modules.keys() - self.assigned_modules - unfinished
        # An import of a.b first imports a, which may import a.b itself. That inner import has then run the module.
        inner = self.preloaded.traces.get(trace.name)
        if trace.name in sys.modules and (inner is None or inner.modules[trace.name] is not sys.modules[trace.name]):
            names.add(trace.name)
        for name in names:
            self.assigned_modules.add(name)
            if package_of(name) in HOOK_PACKAGES:
                continue
            trace.modules[name] = sys.modules[name]
            self.preloaded.traces[name] = trace
            trace.attribute_counts[name] = len(namespace_of(sys.modules[name]))
            for path in filter(is_installed_path, paths_of(sys.modules[name])):
                self.preloaded.files[path] = fingerprint(path)
        trace.spec = namespace_of(sys.modules.get(trace.name)).get("__spec__")

    def merge_failed_import(self, failed: Trace, error: BaseException) -> None:
        """Count what a failed import has read and done as the work of the module that has tried that import."""
        importer = self.current()
        importer.events.extend(failed.events)
        importer.variables |= failed.variables
        importer.missing_packages |= failed.missing_packages
        importer.user_files.update(failed.user_files)
        importer.checked_paths.update(failed.checked_paths)
        if isinstance(error, ModuleNotFoundError) and error.name == package_of(failed.name) == failed.name:
            importer.missing_packages.add(failed.name)

    def collect_effects(self) -> None:
        """Add what has changed since the last call to the trace of the module that is running."""
        state = State()
        effects = list(self.state.effects_until(state))
        for output in self.outputs:
            effects.extend(output.take_effects())
        for name, value in self.state.changed_variables(state).items():
            if value is not None:
                self.preloaded.variables_set_by_imports[name] = value
        if self.stack and state.random_state != self.state.random_state:
            draws = count_draws(self.state.random_state, state.random_state)
            if draws is None or not self.current_is_trusted():
                self.exclude("seeds the module random, or draws from it")
            else:  # The program's own numbers must be the same as in a cold start.
                effects.append(partial(random.getrandbits, draws * WORD_BITS))
        if self.stack:
            trace = self.current()
            trace.events.extend(effects)
            # A new handler or stream may call the one that it has replaced, so it depends on which one that was.
            trace.replaced_attributes |= self.state.replaced_attributes(state)
            if state.handlers != self.state.handlers:
                trace.settings.add(SIGNAL_HANDLERS)
        self.state = state

    def add_effect(self, effect: Effect) -> None:
        with self.paused():
            self.collect_effects()
        self.current().events.append(effect)

    def add_native_code(self, path: str) -> None:
        """Take note of a library that is about to be loaded, and of the variables that it may read."""
        trace = self.current()
        if not is_installed_path(path) and not os.path.isabs(path):  # The dynamic linker will search for this name.
            trace.has_native_code = True
            return
        if is_standard_library(package_of(trace.name)) and "/lib-dynload/" in path:
            return
        trace.has_native_code = True
        if package_of(trace.name) in TRUSTED_PACKAGES:
            return
        with self.paused():
            names = variable_names_in(path)
        if names is None:
            trace.reads_all_variables = True
            return
        trace.variables |= names
        for name in sorted(filter(PER_PROCESS.fullmatch, names)):
            self.exclude(f"has native code that may read {name}, which differs between ranks or attempts")

    def finish(self) -> None:
        """Undo the effects of all imports, and hide their modules."""
        stop_observing_imports()
        self.probes.remove()
        self.auditor.remove()
        for undo in State().effects_until(self.first_state):
            undo()
        preloaded = self.preloaded
        preloaded.trusted_packages = {name for name in sys.modules if "." not in name and is_standard_library(name)}
        preloaded.trusted_packages |= TRUSTED_PACKAGES
        hide_modules(preloaded)


def with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
