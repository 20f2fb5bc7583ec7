"""Reads what the kernel knows about a process, and gives a fork the same properties."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # The module signal takes longer to import than all the rest.
import ctypes
import fcntl
import os
import resource
import sys

from .description import TYPE_CHECKING, read_file

if TYPE_CHECKING:
    from .description import Description

# These are constants of Linux.
PR_SET_PDEATHSIG = 1
PR_GET_PDEATHSIG = 2
PR_SET_NAME = 15
PR_SET_MM = 35
PR_SET_MM_MAP = 14
PR_SET_CHILD_SUBREAPER = 36
PR_SET_PTRACER = 0x59616D61
RESOURCE_COUNT = 16

ALL_SIGNALS = sorted(set(_signal.valid_signals()) - {_signal.SIGKILL, _signal.SIGSTOP})
# ps shows the standby and its unused forks under this name, by which stepwatch knows that they are not the job's.
STANDBY_NAME = b"sw-standby"

libc = ctypes.CDLL(None, use_errno=True)


class CannotStartWarm(Exception):
    """The message tells the user why a process has to start cold."""


def prctl(option: int, *arguments: int) -> None:
    padded = [*arguments, 0, 0, 0, 0][:4]
    if libc.prctl(option, *map(ctypes.c_ulong, padded)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def open_descriptors() -> list[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    # The listing includes the descriptor through which it was read.
    return sorted(descriptor for descriptor in listed if os.path.lexists(f"/proc/self/fd/{descriptor}"))


def read_status() -> dict[str, str]:
    lines = os.fsdecode(read_file("/proc/self/status")).splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def read_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def describe_process() -> Description:
    """Describe all that a program inherits from the process that starts it, except for the descriptors."""
    death_signal = ctypes.c_int()
    prctl(PR_GET_PDEATHSIG, ctypes.addressof(death_signal))
    return {
        "fixed_properties": describe_fixed_properties(),
        "name": read_file("/proc/self/comm").rstrip(b"\n"),
        "group": os.getpgrp(),
        "session": os.getsid(0),
        "death_signal": death_signal.value,
        "umask": read_umask(),
        "limits": [resource.getrlimit(number) for number in range(RESOURCE_COUNT)],
        "affinity": os.sched_getaffinity(0),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "scheduler": (os.sched_getscheduler(0), os.sched_getparam(0).sched_priority),
        "oom_score_adj": int(read_file("/proc/self/oom_score_adj")),
        "blocked_signals": set(_signal.pthread_sigmask(_signal.SIG_BLOCK, [])),
        "ignored_signals": {number for number in ALL_SIGNALS if _signal.getsignal(number) == _signal.SIG_IGN},
        "streams": [describe_stream(stream) for stream in (sys.stdin, sys.stdout, sys.stderr)],
    }


def describe_stream(stream: object) -> dict[str, object] | None:
    if stream is None:
        return None
    return {name: getattr(stream, name) for name in ("encoding", "errors", "line_buffering", "write_through")}


def describe_fixed_properties() -> dict[str, object]:
    """Return what a fork cannot change about its process, under the names that messages use."""
    status = read_status()
    namespaces = [name for name in sorted(os.listdir("/proc/self/ns")) if not name.endswith("_for_children")]
    root = os.stat("/")
    accelerators = [name for name in sorted(os.listdir("/dev")) if name[:6] == "nvidia" and name[6:].isdigit()]
    return {
        "container": [root.st_dev, root.st_ino, *(os.readlink(f"/proc/self/ns/{name}") for name in namespaces)],
        "privileges": [status.get(key) for key in ("Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Seccomp")],
        "access to the GPUs": [name for name in accelerators if os.access(f"/dev/{name}", os.R_OK | os.W_OK)],
        "NUMA policy": [status.get("Mems_allowed"), numa_policy()],
        "stack limit": resource.getrlimit(resource.RLIMIT_STACK)[0],  # The C library reads this limit as it starts.
    }


def numa_policy() -> bytes:
    try:
        with open("/proc/self/numa_maps", "rb", buffering=0) as file:
            return file.read(100).split()[1]
    except FileNotFoundError:  # The kernel has no support for NUMA.
        return b"default"


def set_oom_score_adj(value: int) -> None:
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(value))


def take_over_process(placeholder: Description, may_lead_own_group: bool) -> None:
    """Give this process the placeholder's properties. Its signals stay blocked until take_over_signals."""
    while _signal.sigtimedwait(ALL_SIGNALS, 0) is not None:
        pass  # These signals came before the placeholder existed.
    join_process_group(placeholder, may_lead_own_group)
    os.umask(placeholder["umask"])
    for number, limit in enumerate(placeholder["limits"]):
        resource.setrlimit(number, limit)
    os.sched_setaffinity(0, placeholder["affinity"])
    if os.sched_getaffinity(0) != placeholder["affinity"]:
        raise CannotStartWarm("the standby may not use the same CPUs")
    policy, priority = placeholder["scheduler"]
    os.sched_setscheduler(0, policy, os.sched_param(priority))
    os.setpriority(os.PRIO_PROCESS, 0, placeholder["nice"])
    set_oom_score_adj(placeholder["oom_score_adj"])
    prctl(PR_SET_PDEATHSIG, placeholder["death_signal"])
    set_title(placeholder["name"], placeholder["command_line"], placeholder["start_environment"])


def join_process_group(placeholder: Description, may_lead_own_group: bool) -> None:
    if placeholder["session"] == placeholder["pid"]:
        os.setsid()
    elif placeholder["session"] == os.getsid(0):
        os.setpgid(0, 0 if placeholder["group"] == placeholder["pid"] else placeholder["group"])
    elif may_lead_own_group:
        os.setpgid(0, 0)
    else:
        raise CannotStartWarm("the parent of the new process has moved to another session")


def take_over_signals(placeholder: Description) -> None:
    """Ignore and block the same signals as the placeholder, and deliver those that have come meanwhile."""
    for number in ALL_SIGNALS:
        is_ignored = _signal.getsignal(number) == _signal.SIG_IGN
        if number in placeholder["ignored_signals"] and not is_ignored:
            _signal.signal(number, _signal.SIG_IGN)
        elif number not in placeholder["ignored_signals"] and is_ignored:
            _signal.signal(number, _signal.default_int_handler if number == _signal.SIGINT else _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, placeholder["blocked_signals"])


def take_over_descriptors(numbers: list[int], received: list[int]) -> None:
    """Put each received descriptor under its number, and close all other descriptors."""
    # A received descriptor that has one of the wanted numbers is first moved to a number that nothing wants.
    sources = []
    for source in received:
        while source in numbers:
            source = fcntl.fcntl(source, fcntl.F_DUPFD, 0)
        sources.append(source)
    for number, source in zip(numbers, sources):
        os.dup2(source, number)
    close_descriptors(keep=numbers)


def close_descriptors(keep: list[int]) -> None:
    for descriptor in open_descriptors():
        if descriptor not in keep:
            os.close(descriptor)


def set_title(name: bytes, command_line: bytes, environment: bytes) -> None:
    """Set what /proc shows as this process's name, command line and environment."""
    name_buffer = ctypes.create_string_buffer(name)
    prctl(PR_SET_NAME, ctypes.addressof(name_buffer))

    libc.malloc.restype = ctypes.c_void_p
    libc.sbrk.restype = ctypes.c_void_p
    text = command_line + environment
    start = libc.malloc(ctypes.c_size_t(len(text)))  # The kernel reads this memory for as long as the process lives.
    ctypes.memmove(start, text, len(text))
    middle = start + len(command_line)

    # The call takes all of struct prctl_mm_map, so the other addresses are copied from the fields of the stat file.
    stat = dict(enumerate(read_file("/proc/self/stat").rpartition(b")")[2].split(), start=3))
    start_code, end_code, start_stack = int(stat[26]), int(stat[27]), int(stat[28])
    start_data, end_data, start_brk = int(stat[45]), int(stat[46]), int(stat[47])
    # The last two words are the field auxv, and the fields auxv_size and exe_fd. These values change none of them.
    unchanged = (0, 0xFFFFFFFF << 32)
    addresses = (start_code, end_code, start_data, end_data, start_brk, 0, start_stack)
    memory_map = (ctypes.c_uint64 * 13)(*addresses, start, middle, middle, start + len(text), *unchanged)
    memory_map[5] = libc.sbrk(ctypes.c_long(0))  # This comes last, because an allocation can move the break.
    prctl(PR_SET_MM, PR_SET_MM_MAP, ctypes.addressof(memory_map), ctypes.sizeof(memory_map))


def show_as_standby() -> None:
    set_title(STANDBY_NAME, STANDBY_NAME + b"\0", b"")
