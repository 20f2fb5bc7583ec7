"""What the import of one module has read and done in the standby."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

from .conditions import ARGUMENTS, BOUND_CPUS, CPU_COUNT, DLOPEN_FLAGS, TORCH_DEFAULTS, Conditions
from .description import package_of
from .variables import READ_BY_NATIVE_CODE, differing_variables

if TYPE_CHECKING:
    from .patches import Patch

# The flag of a code object that belongs to a function, and so does not run at the import.
CO_OPTIMIZED = 1

# Programs often replace these, to copy their output to a file or to silence all ranks but one.
OUTPUT_FUNCTIONS = (("sys", "stdout"), ("sys", "stderr"), ("builtins", "print"))

Fingerprint = tuple[int, ...]


def fingerprint(path: str) -> Fingerprint:
    """Return values that change when a file is written, replaced or removed."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Trace:
    """Holds all that is needed to give a process a preloaded module as if the process had imported that module."""

    def __init__(self, name: str, conditions: Conditions) -> None:
        self.name = name
        self.conditions = conditions
        self.is_trusted = False
        self.is_standard_library = False
        self.spec: Any = None

        # What the import has done. Each event is the name of a module that it has imported, or a function that repeats
        # an effect such as a warning.
        self.events: list[str | Callable[[], object]] = []
        # modules has the import's entries in sys.modules. Native modules and aliases can add more than one.
        self.modules: dict[str, Any] = {}
        # attribute_counts says how many attributes each of those modules had when the import ended.
        self.attribute_counts: dict[str, int] = {}
        # bindings has the attributes of other modules that refer to this one, such as nn in torch. Each comes with its
        # namespace and its value, and is removed while this module is hidden.
        self.bindings: list[tuple[dict[str, Any], str, object]] = []
        self.temporary_paths: list[str] = []

        # What the import has read.
        self.imported: set[str] = set()
        self.packages = {package_of(name)}
        self.missing_packages: set[str] = set()
        self.variables: set[str] = set()
        self.variable_prefixes: tuple[str, ...] = ()
        self.reads_all_variables = False
        self.has_native_code = False
        self.settings: set[str] = set()
        # user_files has the files outside the installed libraries, such as a configuration in the home directory.
        self.user_files: dict[str, Fingerprint] = {}
        # checked_paths has the paths outside the installed libraries that the import has looked for. Each path comes
        # with whether it existed.
        self.checked_paths: dict[str, bool] = {}
        self.kept_output_functions: set[Patch] = set()
        self.replaced_attributes: set[Patch] = set()
        self.names_in_code: frozenset[str] | None = None

    def restore_bindings(self) -> None:
        for namespace, attribute, value in self.bindings:
            namespace.setdefault(attribute, value)

    def has_inputs(self) -> bool:
        reads_variables = self.variables or self.variable_prefixes or self.has_native_code
        return bool(reads_variables or self.user_files or self.checked_paths)

    def changed_user_file(self) -> str | None:
        if not self.user_files and not self.checked_paths:  # This is called for thousands of modules.
            return None
        appeared_or_gone = (path for path, existed in self.checked_paths.items() if os.path.exists(path) != existed)
        return first_changed_file(self.user_files) or next(appeared_or_gone, None)

    def reads_variable(self, name: str) -> bool:
        if self.reads_all_variables or name in self.variables or name.startswith(self.variable_prefixes):
            return True
        return self.has_native_code and READ_BY_NATIVE_CODE.fullmatch(name) is not None

    def reads_setting(self, name: str) -> bool:
        if name in (CPU_COUNT, BOUND_CPUS, DLOPEN_FLAGS):
            return self.has_native_code or name in self.settings
        if name == ARGUMENTS:
            return name in self.settings or (not self.is_trusted and self.mentions("argv"))
        if name == TORCH_DEFAULTS:
            return not self.is_trusted and self.uses_package("torch")
        return name in self.settings

    def reads_patch(self, patch: Patch, is_trusted: Callable[[str], bool]) -> bool:
        module, attribute = patch
        if patch in self.replaced_attributes:
            return True
        if patch in OUTPUT_FUNCTIONS:  # What the import has printed is replayed on the current streams.
            return patch in self.kept_output_functions
        if module != "builtins" and not self.uses_package(package_of(module)):
            return False
        return (not self.is_trusted and not is_trusted(module)) or self.mentions(attribute)

    def uses_package(self, package: str) -> bool:
        return package in self.packages

    def mentions(self, name: str) -> bool:
        """Return whether the code that runs at the module's import uses a name."""
        if self.names_in_code is None:
            try:
                code = self.spec.loader.get_code(self.spec.name)
            except (AttributeError, ImportError, OSError):
                code = None
            self.names_in_code = frozenset(names_used_at_import(code) if code else ())
        return name in self.names_in_code


def names_used_at_import(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and not constant.co_flags & CO_OPTIMIZED:  # This is the body of a class.
            yield from names_used_at_import(constant)


class PreloadedModules:
    """The traces of all preloaded modules."""

    def __init__(self) -> None:
        # traces has the trace of each entry of sys.modules that an import has added.
        self.traces: dict[str, Trace] = {}
        self.variables_set_by_imports: dict[str, str] = {}
        # files has the files and folders of the installed libraries.
        self.files: dict[str, Fingerprint] = {}
        self.trusted_packages: set[str] = set()
        self.last_comparison: tuple[Conditions, Conditions, list[str], list[str]] | None = None

    def is_trusted(self, module: str) -> bool:
        return package_of(module) in self.trusted_packages

    def changed_file(self) -> str | None:
        return first_changed_file(self.files)

    def find_difference(self, trace: Trace, conditions: Conditions) -> str | None:
        """Name something that the module's import has read, and that has a different value in `conditions`."""
        variables, settings = self.compare(trace.conditions, conditions)
        for name in variables:
            if trace.reads_variable(name):
                return f"the variable {name}"
        for name in settings:
            if trace.reads_setting(name):
                return name
        for patch in conditions.patches:
            if trace.reads_patch(patch, self.is_trusted):
                return ".".join(patch)
        return None

    def compare(self, standby: Conditions, process: Conditions) -> tuple[list[str], list[str]]:
        """Return the variables and the settings that differ. Most calls have the same arguments as the last."""
        last = self.last_comparison
        if last is None or last[0] is not standby or last[1] is not process:
            variables = differing_variables(standby.environment, process.environment)
            # A child may have inherited a variable with the value that an import would set anyway.
            variables = [
                name
                for name in variables
                if name in standby.environment or process.environment[name] != self.variables_set_by_imports.get(name)
            ]
            settings = [name for name, value in standby.settings.items() if process.settings[name] != value]
            last = self.last_comparison = (standby, process, variables, settings)
        return last[2], last[3]


def first_changed_file(files: dict[str, Fingerprint]) -> str | None:
    return next((path for path, before in files.items() if fingerprint(path) != before), None)
