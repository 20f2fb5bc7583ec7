"""Sees each program that a process starts through subprocess or multiprocessing."""

from __future__ import annotations

import _posixsubprocess
import os
import sys

from .description import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # A handler gets the child's command line, and a function that starts the child. It returns the child's pid.
    Handler = Callable[[list[str], Callable[[], int]], int]


class ChildInterceptor:
    """Sends each start of a Python child to a handler, until remove is called."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler | None = handler
        self.pid = os.getpid()
        self.replaced: list[tuple[object, str, object, object]] = []
        # Each of these functions returns the pid. The number is the position of the command line in its arguments.
        self.wrap(_posixsubprocess, "fork_exec", 0)
        self.wrap(sys.modules.get("subprocess"), "_fork_exec", 0)
        self.wrap(os, "posix_spawn", 1)

    def wrap(self, owner: object, name: str, position: int) -> None:
        original: Any = getattr(owner, name, None)

        def start_child(*args: Any, **kwargs: Any) -> int:
            def start() -> int:
                return original(*args, **kwargs)  # type: ignore[no-any-return]

            handler = self.handler
            if handler is None or os.getpid() != self.pid or len(args) <= position:
                return start()
            words = [os.fsdecode(word) for word in args[position]]
            runs_python = any(word == sys.executable or os.path.basename(word).startswith("python") for word in words)
            return handler(words, start) if runs_python else start()

        if original is not None:
            self.replaced.append((owner, name, original, start_child))
            setattr(owner, name, start_child)

    def remove(self) -> None:
        self.handler = None
        for owner, name, original, wrapper in self.replaced:
            if getattr(owner, name) is wrapper:  # Otherwise the program has since put its own function there.
                setattr(owner, name, original)


def runs_program(words: list[str], program_names: tuple[str, ...]) -> bool:
    """Return whether a command line names one of these scripts or modules, or begins its -c with one of them."""
    return any(word.partition(";")[0] in program_names for word in words)
