"""Sees the files and libraries that an import opens, and stops an import that would touch the running job."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import shutil
import sys
from typing import TYPE_CHECKING, Any

from .description import is_hook_path, is_installed_path
from .trace import fingerprint

if TYPE_CHECKING:
    from .tracer import Tracer

# Reading below these folders is no dependence on a file of the user's.
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# The standard library runs these programs to learn about the system.
HARMLESS_PROGRAMS = ("ldconfig", "uname", "ld", "gcc", "objdump", "file")
# These functions of the GPU libraries start the driver.
DRIVER_FUNCTIONS = ("cuInit", "cudaGetDevice", "cudaSetDevice", "cudaMalloc", "cudaFree", "nvmlInit", "hipInit")
# For each audit event that an import must not cause, this says what the import would have done.
FORBIDDEN_EVENTS = {
    "socket.connect": "opens a connection",
    "socket.sendto": "sends on the network",
    "os.kill": "signals a process",
    "os.fork": "starts a process",
    "os.system": "starts a process",
}


def is_user_path(path: str) -> bool:
    return not path.startswith(SYSTEM_FOLDERS) and not is_hook_path(path) and not is_installed_path(path)


def resolve(name: str | bytes | os.PathLike[str], folder_descriptor: int) -> str:
    """Return the absolute path of a name that a system call takes relative to a folder."""
    folder = os.readlink("/proc/self/cwd" if folder_descriptor == -1 else f"/proc/self/fd/{folder_descriptor}")
    parent, last_part = os.path.split(os.path.join(folder, os.fsdecode(name)).rstrip("/"))
    if not is_installed_path(parent):  # A package manager may have made an installed folder a link to its cache.
        parent = os.path.realpath(parent)
    return os.path.join(parent, last_part)


def make_folder(path: str) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(path)


class Auditor:
    """Handles Python's audit events, until remove is called."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        # temporary_paths has the files and folders that imports have made through the module tempfile.
        self.temporary_paths: set[str] = set()
        self.hook = functools.partial(self.on_event)
        sys.addaudithook(self.hook)

    def remove(self) -> None:
        """Stop auditing, and delete what the imports have left in the temporary folder."""
        # An audit hook cannot be removed, so it is turned into a native function that does nothing.
        self.hook.__setstate__((operator.is_, (), None, None))  # type: ignore[attr-defined]
        for path in self.temporary_paths:
            if os.path.isfile(path):
                os.remove(path)
            else:
                shutil.rmtree(path, ignore_errors=True)

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "builtins.id" or not self.tracer.is_tracing():
            return
        with self.tracer.paused():
            caller = sys._getframe(1).f_globals.get("__name__")
            if event == "open" and not isinstance(args[0], int):
                self.on_open(resolve(args[0], -1), args[2], is_from_tempfile=caller == "tempfile")
            elif event.startswith(("os.", "tempfile.")):
                self.on_file_event(event, args)
            else:
                self.on_code_event(event, args)
            if event in FORBIDDEN_EVENTS:
                self.refuse(FORBIDDEN_EVENTS[event])

    def on_code_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exec":
            self.refuse_user_code(getattr(args[0], "co_filename", ""))
        elif event == "import" and args[1] is not None:  # The event has a file name only for a native module.
            self.refuse_user_code(args[1])
            self.tracer.add_native_code(args[1])
        elif event == "ctypes.dlopen" and args[0] is not None:
            self.tracer.add_native_code(os.fsdecode(args[0]))
        elif event == "ctypes.dlsym" and str(args[1]).startswith(DRIVER_FUNCTIONS):
            self.refuse("calls CUDA")
        elif event == "subprocess.Popen":
            program = os.path.basename(os.fsdecode(args[0] or args[1][0]))
            if program not in HARMLESS_PROGRAMS and not self.tracer.current_is_trusted():
                self.refuse(f"runs the program {program}")

    def on_file_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp":
            self.add_temporary_path(resolve(args[0], -1))
        elif event == "os.mkdir":
            self.on_new_folder(resolve(args[0], args[2]))
        elif event in ("os.remove", "os.rmdir"):
            self.refuse_change("removes", resolve(args[0], args[1]))
        elif event == "os.rename":
            self.refuse_change("renames", resolve(args[0], args[2]))
            self.refuse_change("replaces", resolve(args[1], args[3]))
        elif event in ("os.link", "os.symlink"):
            self.refuse_change("creates", resolve(args[1], args[-1]))
        elif event == "os.truncate" and not isinstance(args[0], int):
            self.refuse_change("truncates", resolve(args[0], -1))
        elif event in ("os.listdir", "os.scandir") and not isinstance(args[0], int):
            self.on_listing(os.path.realpath(os.fsdecode(args[0] or ".")))

    def refuse(self, reason: str) -> None:
        self.tracer.exclude(reason)
        raise PermissionError(f"stepwatch's standby does not allow an import that {reason}")

    def refuse_user_code(self, path: str) -> None:
        if is_user_path(path) and os.path.isfile(path) and not self.is_scratch(os.path.realpath(path)):
            self.refuse(f"runs {path}, which is not installed")

    def refuse_change(self, verb: str, path: str) -> None:
        if not self.is_scratch(path):
            self.refuse(f"{verb} {path}")

    def add_temporary_path(self, path: str) -> None:
        self.temporary_paths.add(path)
        self.tracer.current().temporary_paths.append(path)

    def is_scratch(self, path: str) -> bool:
        """Return whether a path is Python's cache of bytecode, or is in a temporary place that an import has made."""
        return "/__pycache__" in path or any(f"{path}/".startswith(f"{own}/") for own in self.temporary_paths)

    def on_new_folder(self, path: str) -> None:
        if not self.is_scratch(path):
            self.tracer.add_effect(functools.partial(make_folder, path))

    def on_listing(self, path: str) -> None:
        is_search_for_modules = path in map(os.path.realpath, sys.path)
        if is_user_path(path) and not is_search_for_modules and not self.is_scratch(path):
            if not self.tracer.current_is_trusted():
                self.tracer.current().user_files[path] = fingerprint(path)

    def on_open(self, path: str, flags: int, is_from_tempfile: bool) -> None:
        if os.path.isdir(path):  # The module tempfile opens the folder in which it makes a file.
            return
        if is_from_tempfile and flags & os.O_EXCL:
            self.add_temporary_path(path)
        if self.is_scratch(path) or path.startswith(SYSTEM_FOLDERS) or is_hook_path(path):
            return
        if flags & WRITE_FLAGS:
            self.refuse(f"writes to {path}")
        elif is_installed_path(path):
            self.tracer.preloaded.files[path] = fingerprint(path)
        else:
            self.tracer.current().user_files[path] = fingerprint(path)
