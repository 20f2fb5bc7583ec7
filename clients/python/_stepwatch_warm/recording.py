"""Reads the recordings that recorder.py has written."""

from __future__ import annotations

import base64
import io
import marshal
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from .conditions import Conditions
from .description import HOOK_PACKAGES, package_of
from .packages import LAUNCHERS
from .process import CannotStartWarm
from .trace import PreloadedModules

if TYPE_CHECKING:
    from .description import Description


class Program(NamedTuple):
    """Identifies a program of the job from one attempt to the next."""

    # depth is 0 for the command, 1 for the processes that the command starts, and so on.
    depth: int
    # name is the script, the module, or the first statement of a -c.
    name: str

    def is_launcher(self) -> bool:
        return os.path.basename(self.name) in LAUNCHERS


def program_name(description: Description) -> str:
    program: str = description["program"]
    return program.partition(";")[0] if description["mode"] == "-c" else program


class Recording:
    """What one process has recorded."""

    def __init__(self, data: bytes, has_stepped: bool) -> None:
        file = io.BytesIO(data)
        self.description: Description = marshal.load(file)
        self.has_stepped = has_stepped
        self.program = Program(0, program_name(self.description))
        self.children: list[Recording] = []
        # imports has the conditions of each installed module that the process has imported, in the order of import.
        self.imports: dict[str, Conditions] = {}
        # The import of a.b may begin again within the import of a. The module's code runs in the last of those imports.
        self.conditions_of_code: dict[str, Conditions] = {}
        # started has the pid and the command line of each Python child, in the order of their starts.
        self.started: list[tuple[int, list[str]]] = []
        while True:
            try:
                entries = marshal.load(file)
            except EOFError:  # The last value may be incomplete, since the process was still running.
                break
            if isinstance(entries, tuple):
                self.started.append(entries)
                continue
            for name, values, is_installed in entries:
                if values is not None:
                    conditions = Conditions(*values)
                if is_installed and package_of(name) not in HOOK_PACKAGES:
                    self.imports.setdefault(name, conditions)
                    self.conditions_of_code[name] = conditions

    def needs_standby(self, preloaded: PreloadedModules) -> bool:
        """Return whether this process should start warm. A helper that imports no library gains nothing."""
        if self.program.depth == 0 or self.has_stepped:
            return True
        if any(child.needs_standby(preloaded) for child in self.children):
            return True
        return any(name in preloaded.traces and not preloaded.traces[name].is_standard_library for name in self.imports)


def read_submission(submission: dict[str, Any]) -> list[Recording]:
    """Return the recordings of one stepwatch's command and of its descendants, parents first."""
    by_pid = {}
    for process in submission["processes"]:
        try:
            by_pid[process["pid"]] = Recording(base64.b64decode(process["recording"]), process["stepped"])
        except (EOFError, ValueError):  # The process has just begun to write, or is another version of Python.
            continue
    if submission["command_pid"] not in by_pid:
        return []
    tree = [by_pid.pop(submission["command_pid"])]
    for parent in tree:
        parent.children = [
            child for child in by_pid.values() if child.description["parent"] == parent.description["pid"]
        ]
        for child in parent.children:
            child.program = Program(parent.program.depth + 1, child.program.name)
        tree.extend(parent.children)
    if any(other.has_stepped for other in by_pid.values()) and not any(recording.has_stepped for recording in tree):
        raise CannotStartWarm(
            "the ranks are started through a wrapper that is not Python; have the wrapper start Python with exec"
        )
    return tree
