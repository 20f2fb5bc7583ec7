"""Shows the tracer what an import reads, and keeps the import from touching the running job, its files or its GPUs."""

from __future__ import annotations

import atexit
import builtins
import functools
import importlib.util
import operator
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .conditions import CPU_COUNT, DIRECTORY
from .description import is_hook_path, is_installed_path
from .effects import repeat_warning
from .trace import fingerprint
from .variables import PER_PROCESS, PER_PROCESS_EXAMPLES, prefixes_sought_by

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


def hide_gpus() -> None:
    """Keep native code from creating a CUDA context. os.environ still shows the job's value."""
    os.putenv("CUDA_VISIBLE_DEVICES", "")
    os.putenv("HIP_VISIBLE_DEVICES", "")


class Probes:
    """Wraps the functions through which an import meets the outside world, until remove is called."""

    def __init__(self, tracer: Tracer, terminals: list[bool]) -> None:
        self.tracer = tracer
        self.is_removed = False
        self.originals: list[tuple[object, str, object]] = []
        # unseeded_generators has the instances of random.Random that have got their seed from the system.
        self.unseeded_generators: dict[int, random.Random] = {}
        self.always_visible = {*sys.modules, "stepwatch._link"}
        # own_files has the temporary files that imports have created.
        self.own_files: set[str] = set()

        self.wrap(builtins, "__import__", self.on_import)
        self.wrap(atexit, "register", self.on_exit_handler)
        self.wrap(atexit, "unregister", self.on_exit_handler)
        self.wrap(os, "getcwd", functools.partial(self.on_setting, DIRECTORY))
        self.wrap(os, "sched_getaffinity", functools.partial(self.on_setting, CPU_COUNT))
        self.wrap(os, "urandom", self.on_entropy)
        self.wrap(random, "_urandom", self.on_entropy)
        self.wrap(random.Random, "seed", self.on_seed)
        self.wrap(warnings, "_showwarnmsg_impl", self.on_warning)
        self.wrap(os, "isatty", lambda original, number: terminals[number] if 0 <= number < 3 else original(number))
        self.streams = (sys.stdin, sys.stdout, sys.stderr)
        for stream, is_terminal in zip(self.streams, terminals):
            vars(stream)["isatty"] = functools.partial(bool, is_terminal)
        self.environ_class = type(os.environ)
        os.environ.__class__ = self.make_environ_class()
        self.audit_hook = functools.partial(self.on_audit_event)
        sys.addaudithook(self.audit_hook)

    def wrap(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        """Send the calls of a function to a handler, which also gets the original function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            if self.is_removed or not self.tracer.is_tracing():  # A module may have kept a reference to the wrapper.
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        self.originals.append((owner, name, original))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        self.is_removed = True
        for owner, name, original in self.originals:
            setattr(owner, name, original)
        for stream in self.streams:
            del vars(stream)["isatty"]
        os.environ.__class__ = self.environ_class
        del self.tracer  # A wrapper that a module has kept must not keep all modules alive.
        # An audit hook cannot be removed, so it is turned into a native function that does nothing.
        self.audit_hook.__setstate__((operator.is_, (), None, None))  # type: ignore[attr-defined]

    def guard_torch(self, native_module: object) -> None:
        """Answer for the CUDA driver. torch.cuda.is_available() alone would make CUDA unusable in every fork."""
        for name in ("_cuda_getDeviceCount", "_cuda_init"):
            if hasattr(native_module, name):
                self.wrap(native_module, name, self.on_torch_cuda)

    def on_torch_cuda(self, _original: object) -> int:
        self.tracer.exclude("calls CUDA")
        return 0

    def on_import(self, original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> object:
        """Note an import statement. The import hook misses the statements that find their modules loaded."""
        module = original(name, *args, **kwargs)
        given = dict(zip(("globals", "locals", "fromlist", "level"), args), **kwargs)
        if given.get("level"):
            name = importlib.util.resolve_name("." * given["level"] + name, given["globals"]["__package__"])
        self.tracer.import_repeated(name)
        for item in given.get("fromlist") or ():
            if f"{name}.{item}" in sys.modules:
                self.tracer.import_repeated(f"{name}.{item}")
        return module

    def on_exit_handler(self, original: Callable[..., Any], handler: object, *args: object, **kwargs: object) -> object:
        """Put off a module's call of atexit until the replay, so that the handlers run in the order of a cold start."""
        if sys._getframe(2).f_globals["__name__"] in self.always_visible:
            return original(handler, *args, **kwargs)
        self.tracer.add_effect(functools.partial(original, handler, *args, **kwargs))
        return handler

    def on_setting(self, setting: str, original: Callable[..., Any], *args: object) -> object:
        if not self.tracer.current_is_tried():
            self.tracer.current().settings.add(setting)
        return original(*args)

    def on_entropy(self, original: Callable[..., Any], size: int) -> object:
        if not self.tracer.current_is_tried():
            self.tracer.exclude("draws random bytes, which the ranks would share")
        return original(size)

    def on_seed(
        self, original: Callable[..., Any], generator: random.Random, a: object = None, version: int = 2
    ) -> None:
        if a is None:
            self.unseeded_generators[id(generator)] = generator
        else:
            self.unseeded_generators.pop(id(generator), None)
        original(generator, a, version)

    def on_warning(self, _original: object, warning: warnings.WarningMessage) -> None:
        self.tracer.add_effect(repeat_warning(warning, self.tracer.current().name))

    def make_environ_class(self) -> Any:
        tracer = self.tracer
        on_listing = self.on_listing_of_variables
        base: Any = self.environ_class

        class TracedEnviron(base):  # type: ignore[misc]
            def __getitem__(self, name: str) -> object:
                if tracer.is_tracing() and name != "STEPWATCH_SOCKET":  # The hook reads that variable again later.
                    tracer.current().variables.add(name)
                    if PER_PROCESS.fullmatch(name):
                        tracer.exclude(f"reads {name}, which differs between ranks or attempts")
                return base.__getitem__(self, name)

            def __setitem__(self, name: str, value: str) -> None:
                base.__setitem__(self, name, value)
                hide_gpus()

            def __delitem__(self, name: str) -> None:
                base.__delitem__(self, name)
                hide_gpus()

            def __iter__(self) -> Iterator[str]:
                on_listing()
                return base.__iter__(self)  # type: ignore[no-any-return]

            def copy(self) -> dict[str, str]:
                on_listing()
                with tracer.paused():
                    return base.copy(self)  # type: ignore[no-any-return]

            def items(self) -> object:
                return self.copy().items()

        return TracedEnviron

    def on_listing_of_variables(self) -> None:
        """Take note of a loop over all variables. Most such loops only look for the names that have some prefix."""
        if not self.tracer.is_tracing():
            return
        frame = sys._getframe()
        while frame.f_back is not None and frame.f_globals["__name__"] in (__name__, "os", "collections.abc"):
            frame = frame.f_back
        prefixes = prefixes_sought_by(frame)
        self.tracer.current().variable_prefixes += prefixes
        if any(name.startswith(prefixes) for name in PER_PROCESS_EXAMPLES) or not prefixes:
            if not self.tracer.current_is_tried():
                self.tracer.exclude("reads the whole environment, which differs between ranks")

    def on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "builtins.id" or not self.tracer.is_tracing():
            return
        if event == "open":
            self.on_open(args[0], args[2])
        elif event == "exec":
            self.refuse_user_code(getattr(args[0], "co_filename", ""))
        elif event == "import" and args[1] is not None:  # The event has a file name only for a native module.
            self.refuse_user_code(args[1])
            self.tracer.add_native_code(args[1])
        elif event == "ctypes.dlopen" and args[0] is not None:
            self.tracer.add_native_code(os.fsdecode(args[0]))
        elif event == "ctypes.dlsym" and str(args[1]).startswith(DRIVER_FUNCTIONS):
            self.refuse("calls CUDA")
        elif event == "subprocess.Popen":
            self.on_program(os.path.basename(os.fsdecode(args[0] or args[1][0])))
        elif event == "tempfile.mkdtemp":
            self.add_own_file(os.fsdecode(args[0]))
        elif event in ("os.remove", "os.rmdir"):
            self.on_removal(args[0], args[1])
        elif event == "os.rename":
            self.on_removal(args[0], args[2])
        elif event in FORBIDDEN_EVENTS:
            self.refuse(FORBIDDEN_EVENTS[event])

    def refuse(self, reason: str) -> None:
        self.tracer.exclude(reason)
        raise PermissionError(f"stepwatch's standby does not allow an import that {reason}")

    def refuse_user_code(self, path: str) -> None:
        if not is_installed_path(path) and not is_hook_path(path) and os.path.isfile(path):
            self.refuse(f"runs {path}, which is not installed")

    def on_program(self, name: str) -> None:
        if name not in HARMLESS_PROGRAMS and not self.tracer.current_is_tried():
            self.refuse(f"runs the program {name}")

    def add_own_file(self, path: str) -> None:
        self.own_files.update((path, os.path.realpath(path)))

    def is_own_file(self, path: str) -> bool:
        """Return whether a path is Python's cache of bytecode, or is in a temporary place that an import has made."""
        return "/__pycache__/" in path or any(f"{path}/".startswith(f"{own}/") for own in self.own_files)

    def on_removal(self, name: str | bytes | os.PathLike[str], folder_descriptor: int) -> None:
        folder = os.readlink("/proc/self/cwd" if folder_descriptor == -1 else f"/proc/self/fd/{folder_descriptor}")
        path = os.path.realpath(os.path.join(folder, os.path.dirname(os.fsdecode(name))))
        path = os.path.join(path, os.path.basename(os.fsdecode(name)))
        if not self.is_own_file(path):
            self.refuse(f"removes {path}")

    def on_open(self, target: object, flags: int) -> None:
        if not isinstance(target, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(target))
        if os.path.isdir(path):  # The module tempfile opens the folder in which it makes a file.
            return
        is_new_temporary = flags & os.O_EXCL and sys._getframe(2).f_globals["__name__"] == "tempfile"
        if is_new_temporary:
            self.add_own_file(path)
        if self.is_own_file(path) or path.startswith(SYSTEM_FOLDERS) or is_hook_path(path):
            return
        if flags & WRITE_FLAGS:
            self.refuse(f"writes to {path}")
        elif is_installed_path(path):
            self.tracer.library.files[path] = fingerprint(path)
        else:
            self.tracer.current().user_files[path] = fingerprint(path)
