"""Makes a fork's interpreter run the placeholder's program, with the placeholder's arguments, variables and streams.

The standby never gets past the import of sitecustomize. A fork returns from that import, and the interpreter then runs
whatever its PyConfig names. So __main__, sys.path[0], tracebacks and the exit status are all the interpreter's own
work, and no frame of the standby is left on the stack.
"""

from __future__ import annotations

import ctypes
import io
import os
import sys
from typing import TYPE_CHECKING, Any

from .description import UTF8_MODE_INDEX
from .process import CannotStartWarm, libc

if TYPE_CHECKING:
    from .description import Description

# The standby is started with "-c" and this command. The command runs only if the hook has not been loaded.
STANDBY_COMMAND = "raise SystemExit('sw-standby: the hook was not loaded')"
# PyConfig is shorter than this many words in every version of Python.
CONFIG_WORDS = 80
# The three fields that name the program stand side by side, in this order.
PROGRAM_FIELDS = ("-c", "-m", "script")


class Config:
    """The fields of the interpreter's PyConfig that say what to run.

    Their offsets differ between versions, so they are found by the values that they have in the standby.
    """

    def __init__(self) -> None:
        ctypes.pythonapi._Py_GetConfig.restype = ctypes.POINTER(ctypes.c_size_t)
        self.words = ctypes.pythonapi._Py_GetConfig()
        commands = [i for i in range(CONFIG_WORDS) if self.points_to(self.words[i], STANDBY_COMMAND + "\n")]
        argument_lists = [i for i in range(CONFIG_WORDS) if self.is_standby_argv(i)]
        if not commands or not argument_lists:
            raise CannotStartWarm("this version of Python is not supported")
        self.program_index = commands[0]
        self.argv_index = argument_lists[0]

    def read(self, address: int, size: int) -> bytes:
        """Read this process's memory, and return nothing if the address is invalid."""
        try:
            with open("/proc/self/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""

    def points_to(self, address: int, text: str) -> bool:
        wide_text = bytes(ctypes.create_unicode_buffer(text))
        return self.read(address, len(wide_text)) == wide_text

    def is_standby_argv(self, index: int) -> bool:
        """Return whether the standby's argv is at an index. A list is two words: its length and its address."""
        first_item = int.from_bytes(self.read(self.words[index + 1], 8), sys.byteorder)
        return bool(self.words[index] == 1) and self.points_to(first_item, "-c")

    def set_program(self, mode: str, program: str, argv: list[str]) -> None:
        if mode == "script":
            program = os.path.join(os.getcwd(), program) if program != "." else os.getcwd()
        elif mode == "-c":
            program += "\n"
        for offset, field in enumerate(PROGRAM_FIELDS):
            self.words[self.program_index + offset] = copy_text(program) if field == mode else 0
        self.words[self.argv_index] = len(argv)
        self.words[self.argv_index + 1] = copy_bytes(bytes((ctypes.c_size_t * len(argv))(*map(copy_text, argv))))


def copy_bytes(data: bytes) -> int:
    """Return the address of a copy that the interpreter can free at its exit."""
    ctypes.pythonapi.PyMem_RawMalloc.restype = ctypes.c_void_p
    address: int = ctypes.pythonapi.PyMem_RawMalloc(ctypes.c_size_t(len(data)))
    ctypes.memmove(address, data, len(data))
    return address


def copy_text(text: str) -> int:
    return copy_bytes(bytes(ctypes.create_unicode_buffer(text)))


def set_environment(variables: dict[str, str]) -> None:
    """Replace all variables, including those that native code has set."""
    os.environ.clear()
    libc.clearenv()
    os.environ.update(variables)


def take_over_interpreter(config: Config, placeholder: Description) -> None:
    config.set_program(placeholder["mode"], placeholder["program"], placeholder["argv"])
    sys.argv[:] = placeholder["argv"]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = map(os.fsdecode, placeholder["command_line"].split(b"\0")[:-1])
    sys.executable = placeholder["executable"]
    set_utf8_flag(placeholder["utf8_mode"])
    sys.path[:] = placeholder["path"]
    sys.path_importer_cache.clear()
    set_environment(placeholder["environment"])
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        reopen_stream(stream, descriptor, placeholder["streams"][descriptor])


def set_utf8_flag(value: int) -> None:
    flag = ctypes.py_object(value)
    ctypes.pythonapi.Py_IncRef(flag)
    ctypes.pythonapi.PyStructSequence_SetItem(ctypes.py_object(sys.flags), ctypes.c_ssize_t(UTF8_MODE_INDEX), flag)


def reopen_stream(stream: Any, descriptor: int, settings: dict[str, Any]) -> None:
    """Initialise a standard stream anew. The object must stay the same, because logging handlers already hold it."""
    is_unbuffered = descriptor > 0 and settings["write_through"]
    buffer: Any = open(descriptor, "wb" if descriptor > 0 else "rb", 0 if is_unbuffered else -1, closefd=False)
    getattr(buffer, "raw", buffer).name = stream.name
    io.TextIOWrapper.__init__(stream, buffer, newline="\n", **settings)
