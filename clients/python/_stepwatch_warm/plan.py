"""Works out from the recordings what the standby imports, and which of the job's programs it can serve."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from _stepwatch_imports import FRAMEWORKS

from .children import runs_program
from .conditions import Conditions
from .process import CannotStartWarm
from .recording import Program, Recording, read_submission
from .trace import PreloadedModules
from .variables import READ_AT_START, differing_variables

if TYPE_CHECKING:
    from .description import Description


class Role:
    """A program that the standby serves."""

    def __init__(self, recordings: list[Recording], preloaded: PreloadedModules) -> None:
        self.recordings = recordings
        names = {name for recording in recordings for name in recording.imports}
        # traces has those of the program's imports that have read a variable or a file.
        self.traces = [trace for name, trace in preloaded.traces.items() if name in names and trace.has_inputs()]
        # child_names has the programs that this program starts, and that the standby serves.
        self.child_names: tuple[str, ...] = ()
        # child_gets_spare has one entry for each start of such a program, which says whether to fork a spare for it.
        self.child_gets_spare: list[bool] = []

    def plan_children(self, roles: dict[Program, Role], preloaded: PreloadedModules) -> None:
        """Follow the recording that has the most children which the standby serves."""
        for recording in self.recordings:
            served = [
                child for child in recording.children if child.program in roles and child.needs_standby(preloaded)
            ]
            names = tuple(child.program.name for child in served)
            pids = [child.description["pid"] for child in served]
            if len(served) > sum(self.child_gets_spare):
                self.child_names = names
                self.child_gets_spare = [pid in pids for pid, words in recording.started if runs_program(words, names)]

    def find_changed_input(self, placeholder: Description) -> str | None:
        """Name a variable or a file that differs from the recordings, and that one of the imports has read."""
        differences = [
            differing_variables(recording.description["environment"], placeholder["environment"])
            for recording in self.recordings
        ]
        variables = min(differences, key=len)
        for trace in self.traces:
            changed_file = trace.changed_user_file()
            if changed_file is not None:
                return changed_file
            changed_variable = next(filter(trace.reads_variable, variables), None)
            if changed_variable is not None:
                return f"the variable {changed_variable}"
        return None


class Plan:
    def __init__(self, submissions: list[dict[str, Any]]) -> None:
        self.recordings = [recording for submission in submissions for recording in read_submission(submission)]
        candidates = [recording for recording in self.recordings if not recording.program.is_launcher()]
        if not candidates:
            raise CannotStartWarm("no rank has recorded its imports")
        # If the steps come from the job's output, the process with the most imports is taken for the trainer.
        self.trainers = [recording for recording in candidates if recording.has_stepped]
        self.trainers = self.trainers or [max(candidates, key=lambda recording: len(recording.imports))]
        # The standby is started like this trainer, and follows this trainer's order of imports.
        self.reference_rank = self.trainers[0].description
        if self.reference_rank["user_startup_files"]:
            path = self.reference_rank["user_startup_files"][0]
            raise CannotStartWarm(
                f"Python runs {path} as it starts, and that file is not installed; "
                "move the file into site-packages, or take its folder out of PYTHONPATH"
            )

    def imports(self) -> list[tuple[str, Conditions]]:
        """List the modules that all trainers have imported, and then those of the launchers."""
        first, *others = self.trainers
        imports = [item for item in first.imports.items() if all(item[0] in other.imports for other in others)]
        for recording in self.recordings:
            if recording.program.is_launcher():
                imports.extend(item for item in recording.imports.items() if item[0] not in first.imports)
        return imports

    def find_exclusions(self, preloaded: PreloadedModules) -> dict[str, str]:
        """Return the modules that the job has imported under other conditions than the standby, with the reasons.

        If only a helper process conflicts with a trusted package, the package is kept, and the helper starts cold.
        """
        exclusions = {}
        for recording in self.recordings:
            if recording.program.is_launcher() or self.find_startup_difference(recording.description):
                continue
            differences = find_differences(recording, preloaded)
            if recording in self.trainers or not any(map(preloaded.is_trusted, differences)):
                exclusions.update(differences)
        return exclusions

    def missing_frameworks(self, preloaded: PreloadedModules) -> list[str]:
        return [name for name in FRAMEWORKS if name in self.trainers[0].imports and name not in preloaded.traces]

    def find_startup_difference(self, description: Description) -> str | None:
        """Name something that an interpreter has read as it started, and that differs from the standby's."""
        for name, value in self.reference_rank["identity"].items():
            if description["identity"][name] != value:
                return f"its {name}"
        for name in differing_variables(self.reference_rank["environment"], description["environment"]):
            if READ_AT_START.fullmatch(name):
                return f"the variable {name}"
        if description["user_startup_files"]:
            return f"running {description['user_startup_files'][0]}"
        return None

    def find_roles(self, preloaded: PreloadedModules) -> tuple[dict[Program, Role], list[str]]:
        """Return the programs that can start warm, and say why each other program that has imported much cannot."""
        by_program: dict[Program, list[Recording]] = {}
        for recording in self.recordings:
            by_program.setdefault(recording.program, []).append(recording)
        roles = {}
        notes = []
        for program, recordings in by_program.items():
            if not any(recording.needs_standby(preloaded) for recording in recordings):
                continue
            obstacle = next(filter(None, (self.find_obstacle(recording, preloaded) for recording in recordings)), None)
            if obstacle is None:
                roles[program] = Role(recordings, preloaded)
            elif program.depth == 0:
                raise CannotStartWarm(f"{program.name} {obstacle}")
            else:
                notes.append(f"{program.name} will start cold, because it {obstacle}")
        for role in roles.values():
            role.plan_children(roles, preloaded)
        return roles, notes

    def find_obstacle(self, recording: Recording, preloaded: PreloadedModules) -> str | None:
        difference = self.find_startup_difference(recording.description)
        if difference is not None:
            return f"differs from the first rank in {difference}"
        differences = {} if recording.program.is_launcher() else find_differences(recording, preloaded)
        return next((f"imports {name}, which {reason}" for name, reason in differences.items()), None)


def find_differences(recording: Recording, preloaded: PreloadedModules) -> dict[str, str]:
    """Return the preloaded modules that differ from those of a recorded process, with the reasons."""
    differences = {}
    for name, conditions in recording.conditions_of_code.items():
        trace = preloaded.traces.get(name)
        if trace is None:
            continue
        difference = preloaded.find_difference(trace, conditions)
        if difference is not None:
            differences[trace.name] = f"depends on {difference}, which the script changes or the ranks do not share"
        for package in trace.packages - recording.imports.keys():
            if package in preloaded.traces and preloaded.traces[package].name == package:
                differences[package] = "was bypassed by the job, as with a lazy loader or a stub in sys.modules"
    return differences
