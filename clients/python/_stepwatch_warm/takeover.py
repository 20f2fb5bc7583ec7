"""Turns a fork of the standby into the process that a placeholder has described."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import marshal
import os
import random
import socket
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING

from . import FOLDER_VARIABLE
from .description import HOOK_PACKAGES, is_hook_path, paths_of
from .importhook import observe_imports
from .interpreter import Config, take_over_interpreter
from .notes import mark_outdated
from .placeholder import LENGTH_SIZE, MAX_DESCRIPTORS
from .plan import Plan, Role
from .process import (
    PR_SET_PTRACER,
    CannotStartWarm,
    describe_fixed_properties,
    prctl,
    take_over_descriptors,
    take_over_process,
    take_over_signals,
)
from .program import find_user_module
from .randomness import reseed
from .recording import Program, program_name
from .replay import Replay, end_replay
from .spares import GO, READY, Spares, await_placeholder
from .trace import PreloadedModules

if TYPE_CHECKING:
    from .description import Description


class Takeover:
    """Holds all that the standby has prepared for its forks."""

    def __init__(
        self, plan: Plan, preloaded: PreloadedModules, config: Config, unseeded_generators: list[random.Random]
    ) -> None:
        self.plan = plan
        self.preloaded = preloaded
        self.config = config
        self.unseeded_generators = unseeded_generators
        self.roles, self.notes = plan.find_roles(preloaded)
        # This is the stepwatch that watches the attempt.
        self.supervisor_pid = 0

    def run(self, parent: socket.socket, placeholder_connection: socket.socket) -> None:
        """Take the place of the job's command. This method also returns in each spare that the command uses."""
        depth = 0
        while True:
            placeholder, role = self.take_place(parent, placeholder_connection, depth)
            folder = placeholder["environment"][FOLDER_VARIABLE]
            own_pid = os.getpid()
            spares = fork_spares(sum(role.child_gets_spare))
            if spares is not None:
                break
            parent, placeholder_connection = await_placeholder(folder, own_pid)
            depth += 1

        take_over_interpreter(self.config, placeholder)
        self.refresh_modules(placeholder)
        allow_reading_stacks(self.supervisor_pid)
        os.register_at_fork(after_in_child=functools.partial(allow_reading_stacks, self.supervisor_pid))
        if spares:
            Spares(folder, spares, role)
        is_launcher = Program(depth, program_name(placeholder)).is_launcher()
        observe_imports(Replay(self.preloaded, folder, checks_conditions=not is_launcher))
        atexit.register(end_replay, self.preloaded)
        take_over_signals(placeholder)

    def take_place(self, parent: socket.socket, connection: socket.socket, depth: int) -> tuple[Description, Role]:
        """Give this process the placeholder's properties and descriptors. Exit unless the parent agrees."""
        try:
            placeholder, directory, descriptors = receive_description(connection)
            os.fchdir(directory)
            role = self.find_role(placeholder, depth)
            take_over_process(placeholder, may_lead_own_group=depth == 0)
        except CannotStartWarm as error:
            parent.sendall(os.fsencode(str(error)))
            os._exit(0)
        except (OSError, ValueError) as error:
            parent.sendall(os.fsencode(f"a fork cannot get its limits, priority or descriptors: {error}"))
            os._exit(0)
        parent.sendall(READY + b"%d" % os.getpid())
        if parent.recv(len(GO)) != GO:
            os._exit(0)
        parent.close()
        connection.close()
        take_over_descriptors(placeholder["descriptors"], descriptors)
        return placeholder, role

    def find_role(self, placeholder: Description, depth: int) -> Role:
        """Return the placeholder's role. Raise CannotStartWarm if a fork would differ from the placeholder."""
        program = Program(depth, program_name(placeholder))
        role = self.roles.get(program)
        if role is None:
            raise CannotStartWarm(f"the standby was not prepared for {program.name}")
        if None in placeholder["streams"]:
            raise CannotStartWarm(f"a standard stream of {program.name} is closed")
        for name, value in describe_fixed_properties().items():
            if placeholder["fixed_properties"][name] != value:
                raise CannotStartWarm(f"{program.name} differs from the standby in its {name}")
        difference = self.plan.find_startup_difference(placeholder)
        if difference is not None:
            raise CannotStartWarm(f"{program.name} differs from the standby in {difference}")
        changed_input = None if program.is_launcher() else role.find_changed_input(placeholder)
        if changed_input is not None:
            mark_outdated(placeholder["environment"][FOLDER_VARIABLE])
            raise CannotStartWarm(f"a preloaded library has read {changed_input}, which has changed since")
        user_file = find_shadowing_file(placeholder)
        if user_file is not None:
            raise CannotStartWarm(
                f"{user_file} has the name of a module that the standby itself needs; rename the file"
            )
        return role

    def refresh_modules(self, placeholder: Description) -> None:
        """Reset what the hook and the standard library remember about the process that has imported them."""
        modules = {name: trace.modules[name] for name, trace in self.preloaded.traces.items()}
        reseed(modules, self.unseeded_generators)
        tempfile.tempdir = None
        vars(threading.main_thread())["_native_id"] = threading.get_native_id()
        start_time = vars(logging)["_startTime"]
        vars(logging)["_startTime"] = time.time() if isinstance(start_time, float) else time.time_ns()
        if "multiprocessing.process" in modules:
            modules["multiprocessing.process"].ORIGINAL_DIR = os.getcwd()
        if "stepwatch" in sys.modules:
            folders = filter(is_hook_path, placeholder["path"])
            sys.modules["stepwatch"].__path__ = [os.path.join(folder, "stepwatch") for folder in folders]


def allow_reading_stacks(supervisor_pid: int) -> None:
    """Let the attempt's stepwatch read this process under Yama, even if another stepwatch has started the standby."""
    with contextlib.suppress(OSError):
        prctl(PR_SET_PTRACER, supervisor_pid)


def receive_description(connection: socket.socket) -> tuple[Description, int, list[int]]:
    """Return a placeholder's description, a descriptor of its working directory, and its other descriptors."""
    header, descriptors, _, _ = socket.recv_fds(connection, LENGTH_SIZE, MAX_DESCRIPTORS)
    if not descriptors:
        raise CannotStartWarm("the new process has not sent its descriptors")
    with connection.makefile("rb") as stream:
        description = marshal.loads(stream.read(int.from_bytes(header, "big")))
    return description, descriptors[0], descriptors[1:]


def fork_spares(count: int) -> list[int] | None:
    """Return the pids of the new spares, or None in a spare."""
    pids = []
    for _ in range(count):
        try:
            pid = os.fork()
        except OSError:  # The children that get no spare start cold.
            break
        if pid == 0:
            return None
        pids.append(pid)
    return pids


def find_shadowing_file(placeholder: Description) -> str | None:
    """Return a file of the user's that has the name of a module which is not hidden, such as random.py."""
    first_folder = os.path.dirname(os.path.realpath(placeholder["program"])) if placeholder["mode"] == "script" else ""
    path = [first_folder or os.getcwd(), *placeholder["path"]]
    for name, module in list(sys.modules.items()):
        is_from_file = getattr(getattr(module, "__spec__", None), "has_location", False) and paths_of(module)
        if is_from_file and "." not in name and name not in (*HOOK_PACKAGES, "sitecustomize"):
            user_file = find_user_module(name, path)
            if user_file is not None:
                return user_file
    return None
