"""Describes how an interpreter was started. Every Python of the job loads this module, so it imports little."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing typing would slow down every start of Python.
if TYPE_CHECKING:
    from typing import Any

    # A description holds only what marshal can write. describe_interpreter and describe_process name its keys.
    Description = dict[str, Any]

INSTALLATION_FOLDERS = ("/site-packages/", "/dist-packages/")
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
# This is the position of utf8_mode in sys.flags.
UTF8_MODE_INDEX = 14
HOOK_PACKAGES = ("stepwatch", "_stepwatch_imports", "_stepwatch_warm")


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_installed_path(path: str) -> bool:
    """Return whether a file or folder belongs to Python or to an installed library. An editable install does not."""
    path += "/"
    return path.startswith(STANDARD_LIBRARY) or any(folder in path for folder in INSTALLATION_FOLDERS)


def is_hook_path(path: str) -> bool:
    return "/.stepwatch-" in path


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's variables. This runs no code of a lazy module."""
    try:
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace if type(namespace) is dict else {}


def paths_of(module: object) -> list[str]:
    """Return a module's file, or the folders of a namespace package."""
    namespace = namespace_of(module)
    if isinstance(namespace.get("__file__"), str):
        return [namespace["__file__"]]
    return list(getattr(namespace.get("__path__"), "_path", []))


def is_installed(module: object) -> bool:
    return all(map(is_installed_path, paths_of(module)))


def read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def describe_interpreter() -> Description:
    """Describe this interpreter, which has yet to run its program."""
    command_line = read_file("/proc/self/cmdline")
    words = [os.fsdecode(word) for word in command_line.split(b"\0")[:-1]]
    program_index = len(words) - len(sys.argv)
    options = words[1:program_index]
    program = words[program_index]
    mode = sys.argv[0] if sys.argv[0] in ("-c", "-m") else "script"
    if mode != "script":
        # The option may be joined to other options, and to its value, as in -umpackage.
        joined_option = program if program.startswith("-") else options.pop() + program
        other_options, _, program = joined_option.partition(mode[1])
        if other_options != "-":
            options.append(other_options)
    startup_paths = [path for module in list(sys.modules.values()) for path in paths_of(module)]
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "executable": sys.executable,
        "options": options,
        "mode": mode,
        "program": program,
        "argv": sys.argv,
        "path": sys.path,
        "environment": dict(os.environ),
        "command_line": command_line,
        "start_environment": read_file("/proc/self/environ"),
        "identity": interpreter_identity(),
        "utf8_mode": sys.flags.utf8_mode,
        "terminals": [os.isatty(descriptor) for descriptor in range(3)],
        "user_startup_files": [
            path for path in startup_paths if not is_installed_path(path) and not is_hook_path(path)
        ],
    }


def interpreter_identity() -> dict[str, str]:
    """Return what a fork cannot change about its interpreter, under the names that messages use."""
    # In the C locale, Python switches its UTF-8 mode on, and gives its children a UTF-8 locale instead.
    flags = sys.flags[:UTF8_MODE_INDEX] + sys.flags[UTF8_MODE_INDEX + 1 :]
    return {
        "Python": f"{os.readlink('/proc/self/exe')} {sys.prefix} {sys.version}",
        "command-line options for Python": f"{flags} {sys.warnoptions} {sys._xoptions}",
    }
