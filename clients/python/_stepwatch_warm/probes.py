"""Shows the tracer what an import reads and registers, where Python has no audit event for that."""

from __future__ import annotations

import atexit
import builtins
import functools
import importlib.util
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .audit import is_user_path
from .conditions import ARGUMENTS, CPU_COUNT, DIRECTORY
from .effects import repeat_warning
from .hazards import is_time_since
from .variables import PER_PROCESS, PER_PROCESS_EXAMPLES, prefixes_sought_by

if TYPE_CHECKING:
    from .tracer import Tracer


def hide_gpus() -> None:
    """Keep native code from creating a CUDA context. os.environ still shows the job's value."""
    os.putenv("CUDA_VISIBLE_DEVICES", "")
    os.putenv("HIP_VISIBLE_DEVICES", "")


class NonBindingFunction:
    """A function that, like a built-in function, does not become a method if a class keeps it."""

    def __init__(self, function: Callable[..., object]) -> None:
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


class Probes:
    """Wraps the functions through which an import meets the outside world, until remove is called."""

    def __init__(self, tracer: Tracer, terminals: list[bool]) -> None:
        self.tracer = tracer
        self.is_removed = False
        self.originals: list[tuple[object, str, object]] = []
        # unseeded_generators has the instances of random.Random that have got their seed from the system.
        self.unseeded_generators: dict[int, random.Random] = {}
        self.always_visible = {*sys.modules, "stepwatch._link"}

        self.wrap(builtins, "__import__", self.on_import)
        self.wrap(atexit, "register", self.on_registration)
        self.wrap(atexit, "unregister", self.on_registration)
        self.wrap(os, "register_at_fork", self.on_registration)
        self.wrap(os, "stat", self.on_stat)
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
        os.environb.__class__ = type(os.environ)  # type: ignore[assignment]
        sys.argv = self.make_argv_class()(sys.argv)

    def wrap(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        """Send the calls of a function to a handler, which also gets the original function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            if self.is_removed or not self.tracer.is_tracing():  # A module may have kept a reference to the wrapper.
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        replacement = wrapper if isinstance(owner, type) else NonBindingFunction(wrapper)
        for capable_functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in capable_functions:
                capable_functions.add(replacement)
        self.originals.append((owner, name, original))
        setattr(owner, name, replacement)

    def remove(self) -> None:
        self.is_removed = True
        for owner, name, original in self.originals:
            setattr(owner, name, original)
        for stream in self.streams:
            del vars(stream)["isatty"]
        os.environ.__class__ = self.environ_class
        os.environb.__class__ = self.environ_class  # type: ignore[assignment]
        sys.argv = sys.argv.copy()
        del self.tracer  # A wrapper that a module has kept must not keep all modules alive.

    def guard_torch(self, native_module: object) -> None:
        """Stub PyTorch's calls of CUDA. torch.cuda.is_available() alone would make CUDA unusable in every fork."""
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

    def on_registration(self, original: Callable[..., Any], *args: object, **kwargs: object) -> object:
        """Put off a handler for exits or forks until the replay, so that it runs only when it would in a cold start."""
        if sys._getframe(3).f_globals["__name__"] in self.always_visible:
            return original(*args, **kwargs)
        self.tracer.add_effect(functools.partial(original, *args, **kwargs))
        return args[0] if args else None

    def on_stat(self, original: Callable[..., Any], name: object, **kwargs: object) -> object:
        """Take note of a path whose existence an import checks."""
        if isinstance(name, (str, os.PathLike)) and not kwargs.get("dir_fd") and not self.tracer.current_is_trusted():
            with self.tracer.paused():
                path = os.path.abspath(os.fsdecode(name))
                if is_user_path(path) and not self.tracer.auditor.is_scratch(path):
                    self.tracer.current().checked_paths.setdefault(path, os.path.exists(path))
        return original(name, **kwargs)

    def on_setting(self, setting: str, original: Callable[..., Any], *args: object) -> object:
        if not self.tracer.current_is_trusted():
            self.tracer.current().settings.add(setting)
        return original(*args)

    def on_entropy(self, original: Callable[..., Any], size: int) -> object:
        if not self.tracer.current_is_trusted():
            self.tracer.exclude("draws random bytes, which the ranks would share")
        return original(size)

    def on_seed(
        self, original: Callable[..., Any], generator: random.Random, a: object = None, version: int = 2
    ) -> None:
        if not self.tracer.current_is_trusted() and (a == os.getpid() or is_time_since(self.tracer.began, a)):
            self.tracer.exclude("seeds a generator from the pid or the time")
        if a is None:
            self.unseeded_generators[id(generator)] = generator
        else:
            self.unseeded_generators.pop(id(generator), None)
        original(generator, a, version)

    def on_warning(self, _original: object, warning: warnings.WarningMessage) -> None:
        self.tracer.add_effect(repeat_warning(warning, self.tracer.current().name))

    def make_argv_class(self) -> Any:
        def reading(method: Any) -> Any:
            def read(*args: object) -> object:
                if not self.is_removed and self.tracer.is_tracing():
                    return self.on_setting(ARGUMENTS, method, *args)
                return method(*args)

            return read

        names = ("__getitem__", "__iter__", "__len__", "__contains__")
        return type("TracedArgv", (list,), {name: reading(getattr(list, name)) for name in names})

    def make_environ_class(self) -> Any:
        tracer = self.tracer
        on_listing = self.on_listing_of_variables
        base: Any = self.environ_class

        class TracedEnviron(base):  # type: ignore[misc]
            def __getitem__(self, key: str | bytes) -> object:
                name = os.fsdecode(key)
                if tracer.is_tracing() and name != "STEPWATCH_SOCKET":  # The hook reads that variable again later.
                    tracer.current().variables.add(name)
                    if PER_PROCESS.fullmatch(name):
                        tracer.exclude(f"reads {name}, which differs between ranks or attempts")
                return base.__getitem__(self, key)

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
            if not self.tracer.current_is_trusted():
                self.tracer.exclude("reads the whole environment, which differs between ranks")
