"""Works out from the recordings what the standby imports, and which of the job's programs it can serve."""

from __future__ import annotations

import base64
import io
import marshal
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from .children import runs_program
from .conditions import Conditions
from .description import HOOK_PACKAGES, package_of
from .packages import LAUNCHERS
from .process import CannotStartWarm
from .trace import Library, Trace, first_changed_file
from .variables import READ_AT_START, differing_variables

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

    def needs_standby(self, library: Library) -> bool:
        """Return whether a warm start is worth while, which it is not for a helper that needs no library."""
        if self.program.depth == 0 or self.has_stepped or any(child.needs_standby(library) for child in self.children):
            return True
        return any(name in library.traces and not library.traces[name].is_standard_library for name in self.imports)


def read_offer(offer: dict[str, Any]) -> list[Recording]:
    """Return the recordings of one stepwatch's command and of its descendants, parents first."""
    by_pid = {}
    for process in offer["processes"]:
        try:
            by_pid[process["pid"]] = Recording(base64.b64decode(process["recording"]), process["stepped"])
        except (EOFError, ValueError):  # The process has just begun to write, or is another version of Python.
            continue
    if offer["command_pid"] not in by_pid:
        return []
    tree = [by_pid.pop(offer["command_pid"])]
    for parent in tree:
        parent.children = [
            child for child in by_pid.values() if child.description["parent"] == parent.description["pid"]
        ]
        for child in parent.children:
            child.program = Program(parent.program.depth + 1, child.program.name)
        tree.extend(parent.children)
    if any(other.has_stepped for other in by_pid.values()) and not any(recording.has_stepped for recording in tree):
        raise CannotStartWarm("the ranks are started through a wrapper that is not Python")
    return tree


class Role:
    """A program that the standby serves."""

    def __init__(self, recordings: list[Recording], library: Library) -> None:
        self.recordings = recordings
        names = {name for recording in recordings for name in recording.imports}
        self.traces: list[Trace] = [trace for name, trace in library.traces.items() if name in names]
        # child_names has the programs that this program starts, and that the standby serves.
        self.child_names: tuple[str, ...] = ()
        # warm_children says for each start of such a program whether it is worth a spare. Some end almost at once.
        self.warm_children: list[bool] = []

    def plan_children(self, roles: dict[Program, Role], library: Library) -> None:
        for recording in self.recordings:
            served = [child for child in recording.children if child.program in roles and child.needs_standby(library)]
            names = tuple(child.program.name for child in served)
            pids = [child.description["pid"] for child in served]
            if len(served) > sum(self.warm_children):
                self.child_names = names
                self.warm_children = [pid in pids for pid, words in recording.started if runs_program(words, names)]

    def find_changed_input(self, placeholder: Description) -> str | None:
        """Name a variable or a file that differs from the recordings, and that one of the imports has read."""
        differences = [
            differing_variables(recording.description["environment"], placeholder["environment"])
            for recording in self.recordings
        ]
        variables = min(differences, key=len)
        for trace in self.traces:
            changed_file = first_changed_file(trace.user_files)
            if changed_file is not None:
                return changed_file
            for name in filter(trace.reads_variable, variables):
                return f"the variable {name}"
        return None


class Plan:
    def __init__(self, offers: list[dict[str, Any]]) -> None:
        self.recordings = [recording for offer in offers for recording in read_offer(offer)]
        candidates = [recording for recording in self.recordings if not recording.program.is_launcher()]
        if not candidates:
            raise CannotStartWarm("no rank has recorded its imports")
        # If the steps come from the job's output, the process with the most imports is taken for the trainer.
        self.trainers = [recording for recording in candidates if recording.has_stepped]
        self.trainers = self.trainers or [max(candidates, key=lambda recording: len(recording.imports))]
        # The standby is started like this trainer, and follows this trainer's order of imports.
        self.model = self.trainers[0].description
        for path in self.model["user_startup_files"]:
            raise CannotStartWarm(f"Python runs {path} as it starts, and that file is not installed")

    def imports(self) -> list[tuple[str, Conditions]]:
        """List the modules that all trainers have imported, and then those of the launchers."""
        first, *others = self.trainers
        imports = [item for item in first.imports.items() if all(item[0] in other.imports for other in others)]
        for recording in self.recordings:
            if recording.program.is_launcher():
                imports.extend(item for item in recording.imports.items() if item[0] not in first.imports)
        return imports

    def find_exclusions(self, library: Library) -> dict[str, str]:
        """Return the modules that the job has imported under other conditions than the standby, with the reasons.

        The trainers do not give up a framework for the sake of another process, such as a data loader's worker.
        """
        exclusions = {}
        for recording in self.recordings:
            if recording.program.is_launcher() or self.find_startup_difference(recording.description):
                continue
            differences = find_differences(recording, library)
            if recording in self.trainers or not any(map(library.is_tried, differences)):
                exclusions.update(differences)
        return exclusions

    def find_startup_difference(self, description: Description) -> str | None:
        """Name something that an interpreter has read as it started, and that differs from the standby's."""
        for name, value in self.model["identity"].items():
            if description["identity"][name] != value:
                return f"its {name}"
        for name in differing_variables(self.model["environment"], description["environment"]):
            if READ_AT_START.fullmatch(name):
                return f"the variable {name}"
        if description["user_startup_files"]:
            return f"running {description['user_startup_files'][0]}"
        return None

    def find_roles(self, library: Library) -> tuple[dict[Program, Role], list[str]]:
        """Return the programs that can start warm, and say why each other program that has imported much cannot."""
        by_program: dict[Program, list[Recording]] = {}
        for recording in self.recordings:
            by_program.setdefault(recording.program, []).append(recording)
        roles = {}
        notes = []
        for program, recordings in by_program.items():
            if not any(recording.needs_standby(library) for recording in recordings):
                continue
            obstacle = next(filter(None, (self.find_obstacle(recording, library) for recording in recordings)), None)
            if obstacle is None:
                roles[program] = Role(recordings, library)
            elif program.depth == 0:
                raise CannotStartWarm(f"{program.name} {obstacle}")
            else:
                notes.append(f"{program.name} will start cold, because it {obstacle}")
        for role in roles.values():
            role.plan_children(roles, library)
        return roles, notes

    def find_obstacle(self, recording: Recording, library: Library) -> str | None:
        difference = self.find_startup_difference(recording.description)
        if difference is not None:
            return f"differs from the first rank in {difference}"
        if not recording.program.is_launcher():
            for name, reason in find_differences(recording, library).items():
                return f"imports {name}, which {reason}"
        return None


def find_differences(recording: Recording, library: Library) -> dict[str, str]:
    differences = {}
    for name, conditions in recording.imports.items():
        trace = library.traces.get(name)
        difference = None if trace is None else library.find_difference(trace, conditions)
        if trace is not None and difference is not None:
            differences[trace.name] = (
                f"depends on {difference}, which the job sets or which differs between its processes"
            )
    return differences
