"""The standby's main program: it preloads the job's libraries, and then forks for each warm attempt.

The standard input is a file of JSON lines. stepwatch writes the first, with the recordings. The standby appends a line
with the excluded modules each time it executes itself again. The standby's one line of output says that it is ready, or
why it cannot be.
"""

from __future__ import annotations

import ctypes
import gc
import json
import mmap
import os
import signal
import sys
import traceback
from typing import NoReturn

from _stepwatch_imports import FRAMEWORKS

from . import FOLDER_VARIABLE, STANDBY
from .description import is_hook_path, is_installed_path, package_of, read_file
from .forkserver import ForkServer
from .interpreter import STANDBY_COMMAND, Config
from .plan import Plan
from .priority import lower_priority
from .process import (
    ALL_SIGNALS,
    CannotStartWarm,
    close_descriptors,
    libc,
    show_as_standby,
)
from .spares import listen
from .takeover import Takeover
from .trace import PreloadedModules, fingerprint
from .tracer import Tracer
from .variables import parse_environment, without_per_process

# A pass imports all modules that have not been excluded. Each pass runs in a fresh interpreter.
MAX_PASSES = 10
MAX_NOTES = 20
MAX_NOTE_LENGTH = 300


def run() -> None:
    """Return only in a fork that has taken a placeholder's place."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ALL_SIGNALS)  # A scheduler's signals are meant for the job.
    standby = Standby()
    try:
        takeover = standby.prepare()
        listener = listen("\0" + standby.request["address"])
    except CannotStartWarm as error:
        standby.fail(str(error))
    except BaseException:
        standby.fail("the standby has failed: " + " ".join(traceback.format_exc(limit=-1).split()))
    try:
        standby.report_ready(takeover)
        ForkServer(takeover).serve(listener)
    except KeyboardInterrupt:  # The fork has unblocked its signals, so this one is meant for its program.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException:  # Returning would make the interpreter run a program in a process that is not ready.
        traceback.print_exc()
        os._exit(1)


class Standby:
    def __init__(self) -> None:
        self.input = os.dup(0)
        self.output = os.dup(1)
        self.hook_path = [entry for entry in os.environ["PYTHONPATH"].split(":") if is_hook_path(entry)]
        first_line, *later_lines = read_file(f"/proc/self/fd/{self.input}").splitlines()
        self.request = json.loads(first_line)
        self.passes = len(later_lines)
        self.excluded: dict[str, str] = json.loads(later_lines[-1]) if later_lines else {}

    def report(self, **fields: object) -> None:
        with open(self.output, "w") as output:
            print(json.dumps(fields), file=output)

    def fail(self, reason: str) -> NoReturn:
        self.report(failure=reason)
        os._exit(0)

    def prepare(self) -> Takeover:
        try:
            show_as_standby()
        except OSError as error:
            raise CannotStartWarm(f"this kernel does not let a process set its command line: {error}") from None
        plan = Plan(self.request["submissions"])
        if self.passes == 0:  # stepwatch has started this interpreter without the ranks' options and variables.
            self.start_next_pass(plan)
        config = Config()
        mark_forks(self.input)
        lower_priority()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        preloaded = PreloadedModules()
        tracer = Tracer(preloaded, self.excluded, plan.reference_rank["terminals"])
        for name, conditions in plan.imports():
            tracer.preload(name, conditions)
        tracer.finish()
        exclusions = plan.find_exclusions(preloaded)
        if tracer.needs_another_pass or exclusions:
            self.excluded = {**exclusions, **self.excluded}
            self.exclude_importers(preloaded)
            self.start_next_pass(plan)

        add_library_files(preloaded, plan)
        reset_heartbeat_link()
        return Takeover(plan, preloaded, config, list(tracer.probes.unseeded_generators.values()))

    def exclude_importers(self, preloaded: PreloadedModules) -> None:
        """Exclude each module that needs an excluded module. Otherwise only further passes would find such modules."""
        needed_by: dict[str, list[str]] = {}
        for trace in preloaded.traces.values():
            for name in (*trace.imported, trace.name.rpartition(".")[0]):
                needed_by.setdefault(name, []).append(trace.name)
        pending = list(self.excluded)
        while pending:
            for name in needed_by.pop(pending.pop(), []):
                self.excluded.setdefault(name, "")
                pending.append(name)

    def start_next_pass(self, plan: Plan) -> NoReturn:
        """Replace this process with a fresh interpreter, which is started as the ranks were."""
        if self.passes == MAX_PASSES:
            raise CannotStartWarm("too many of the job's libraries cannot be preloaded: " + "; ".join(self.notes()))
        with open(f"/proc/self/fd/{self.input}", "a") as file:
            print(json.dumps(self.excluded), file=file)
        os.dup2(self.input, 0)
        os.dup2(self.output, 1)
        close_descriptors(keep=[0, 1, 2])
        rank = plan.reference_rank
        environment = without_per_process(parse_environment(rank["start_environment"]))
        installed_path = filter(is_installed_path, rank["environment"].get("PYTHONPATH", "").split(":"))
        environment["PYTHONPATH"] = ":".join([*self.hook_path, *installed_path])
        environment[FOLDER_VARIABLE] = STANDBY
        os.execve(rank["executable"], [rank["executable"], *rank["options"], "-c", STANDBY_COMMAND], environment)

    def notes(self) -> list[str]:
        """Say why modules are not preloaded. Each package, and each reason, is named once. Frameworks come first."""
        notes = []
        named: set[str] = set()
        for name, reason in sorted(self.excluded.items(), key=lambda item: package_of(item[0]) not in FRAMEWORKS):
            if reason and named.isdisjoint((package_of(name), reason)):
                named.update((package_of(name), reason))
                note = f"{name} is not preloaded, nor is any module that needs it, because its import {reason}"
                notes.append(note[:MAX_NOTE_LENGTH])
        return notes[:MAX_NOTES]

    def report_ready(self, takeover: Takeover) -> None:
        """Free what the preparation has needed, and tell stepwatch."""
        self.request = None
        os.ftruncate(self.input, 0)  # The mapping of mark_forks would keep the recordings in memory.
        gc.collect()
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
        self.report(
            modules=len(takeover.preloaded.traces),
            notes=self.notes() + takeover.notes,
            missing_frameworks=takeover.plan.missing_frameworks(takeover.preloaded),
        )


def add_library_files(preloaded: PreloadedModules, plan: Plan) -> None:
    """Add the native libraries that are loaded, and the folders that change when a package is installed or removed."""
    mappings = (line.split(maxsplit=5) for line in os.fsdecode(read_file("/proc/self/maps")).splitlines())
    paths = {fields[5] for fields in mappings if len(fields) == 6 and fields[5].startswith("/")}
    paths.update(entry for entry in plan.reference_rank["path"] if is_installed_path(entry))
    for path in paths:
        preloaded.files.setdefault(path, fingerprint(path))


def mark_forks(input_file: int) -> None:
    """Map a page of the input. stepwatch recognises a warm process by this mapping (probes/inspect/programs.go)."""
    libc.mmap(None, ctypes.c_size_t(1), mmap.PROT_READ, mmap.MAP_PRIVATE, input_file, ctypes.c_long(0))


def reset_heartbeat_link() -> None:
    """Undo the hook's attempt to connect, so that each fork says hello as a new process does."""
    link = getattr(sys.modules.get("stepwatch._link"), "link", None)
    if link is not None:
        link.is_open = False
