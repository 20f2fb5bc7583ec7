"""Records a process's imports, and the conditions of each, until its first step.

The recording is a file of values in marshal's format. The first is the description of the interpreter. Each further
value is one of these:

- A list of imports in the order of their beginning. Each has the module's name, the values of its Conditions or None
  if those have not changed, and whether the module was loaded from an installed library.
- A tuple of the pid and the command line of a Python child that the process has started.
"""

from __future__ import annotations

import _thread
import marshal
import os
import sys

from .children import ChildInterceptor
from .conditions import Conditions
from .description import TYPE_CHECKING, describe_interpreter, is_installed
from .importhook import observe_imports, stop_observing_imports
from .program import READING_ERRORS, ProgramObserver, has_stepped

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# This bounds the recording of a process that never makes a step.
MAX_IMPORTS = 50_000


class Recorder(ProgramObserver):
    """Records the imports of the main thread. A failure only ends the recording."""

    def __init__(self, folder: str) -> None:
        self.interceptor = ChildInterceptor(self.start_child)  # This comes first, or it would count as a patch.
        super().__init__()
        self.pid = os.getpid()
        self.thread = _thread.get_ident()
        self.file = f"{folder}/{self.pid}"
        self.is_stopped = False
        self.imports_left = MAX_IMPORTS
        self.last_conditions: Conditions | None = None
        # unwritten has the imports since the last write, and unfinished those that have not ended.
        self.unwritten: list[list[Any]] = []
        self.unfinished: list[list[Any]] = []

    def start(self) -> None:
        description = describe_interpreter()
        # stepwatch starts the standby from this second file, which is in a format that it can read.
        with open(self.file + ".command", "wb") as file:
            file.write(os.fsencode(sys.executable) + b"\0" + description["start_environment"])
        with open(self.file, "wb") as file:
            marshal.dump(description, file)
        observe_imports(self)

    def stop(self) -> None:
        self.is_stopped = True
        self.interceptor.remove()
        self.stop_watching_patches()
        stop_observing_imports()

    def is_recording(self) -> bool:
        return not self.is_stopped and _thread.get_ident() == self.thread

    def import_begins(self, name: str) -> None:
        self.imports_left -= 1
        if os.getpid() != self.pid or has_stepped() or self.imports_left < 0:
            self.stop()
        if not self.is_recording():
            return
        try:
            self.enter_import(name)
            conditions = self.conditions()
        except READING_ERRORS:
            self.stop()
            return
        entry = [name, None if conditions is self.last_conditions else conditions.values(), False]
        self.last_conditions = conditions
        self.unwritten.append(entry)
        self.unfinished.append(entry)

    def import_ends(self, name: str, error: BaseException | None) -> None:
        if not self.is_recording():
            return
        self.unfinished.pop()[2] = error is None and is_installed(sys.modules.get(name))
        self.leave_import()
        if not self.is_within_library[-1]:  # The import of a module of the user's may last for the whole training.
            self.write(self.unwritten)
            self.unwritten = []

    def start_child(self, words: list[str], start: Callable[[], int]) -> int:
        pid = start()
        self.write((pid, words))
        return pid

    def write(self, value: Any) -> None:
        """Append to the file. No descriptor is kept, because the program may close or reuse any descriptor."""
        try:
            with open(self.file, "ab", buffering=0) as file:
                file.write(marshal.dumps(value))
        except (OSError, ValueError):  # stepwatch removes the folder once it has read the recordings.
            self.stop()
