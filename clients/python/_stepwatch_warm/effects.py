"""Captures what an import does to the rest of the process, so that a fork can repeat that at the right moment.

A program that sets a variable, a warning filter or a signal handler before an import must end up with the same
values as in a cold start, whether or not the import overrides them.
"""

from __future__ import annotations

import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .process import ALL_SIGNALS

Effect = Callable[[], object]

LISTS = ((sys, "path"), (sys, "meta_path"), (sys, "path_hooks"), (warnings, "filters"))
ATTRIBUTES = (
    (sys, "stdout"),
    (sys, "stderr"),
    (sys, "excepthook"),
    (sys, "displayhook"),
    (sys, "unraisablehook"),
    (warnings, "showwarning"),
    (warnings, "formatwarning"),
)
# The module signal wraps this function in conversions that are too slow to run for every import.
get_handler = sys.modules["_signal"].getsignal
set_handler = sys.modules["_signal"].signal


class State:
    """The parts of the process that are compared before and after each piece of a module's code."""

    def __init__(self) -> None:
        self.environment: dict[bytes, bytes] = os.environb._data.copy()  # type: ignore[attr-defined]
        self.lists = [list(getattr(owner, name)) for owner, name in LISTS]
        self.attributes = [getattr(owner, name) for owner, name in ATTRIBUTES]
        self.handlers = list(map(get_handler, ALL_SIGNALS))
        self.random_state = random.getstate()
        self.recursion_limit = sys.getrecursionlimit()
        self.dlopen_flags = sys.getdlopenflags()

    def changed_variables(self, later: State) -> dict[str, str | None]:
        if self.environment == later.environment:
            return {}
        names = {name for name, _ in self.environment.items() ^ later.environment.items()}
        values = {name: later.environment.get(name) for name in names}
        return {os.fsdecode(name): None if value is None else os.fsdecode(value) for name, value in values.items()}

    def replaced_attributes(self, later: State) -> set[tuple[str, str]]:
        changes = zip(ATTRIBUTES, self.attributes, later.attributes)
        return {(owner.__name__, name) for (owner, name), before, after in changes if before is not after}

    def effects_until(self, later: State) -> Iterator[Effect]:
        for name, value in self.changed_variables(later).items():
            yield partial(os.environ.pop, name, None) if value is None else partial(os.environ.update, {name: value})
        for (owner, name), before, after in zip(LISTS, self.lists, later.lists):
            if before != after:
                yield partial(change_list, owner, name, before, after)
        for (owner, name), before, after in zip(ATTRIBUTES, self.attributes, later.attributes):
            if before is not after:
                yield partial(setattr, owner, name, after)
        if self.handlers != later.handlers:
            for number, before, after in zip(ALL_SIGNALS, self.handlers, later.handlers):
                if before != after:
                    yield partial(set_handler, number, signal.SIG_DFL.value if after is None else after)
        if self.recursion_limit != later.recursion_limit:
            yield partial(sys.setrecursionlimit, later.recursion_limit)
        if self.dlopen_flags != later.dlopen_flags:
            yield partial(sys.setdlopenflags, later.dlopen_flags)


def change_list(owner: object, name: str, before: list[Any], after: list[Any]) -> None:
    """Remove and add the same items as an import has, and keep the items that the program has added."""
    current = getattr(owner, name)
    for item in before:
        if item not in after and item in current:
            current.remove(item)
    for index, item in enumerate(after):
        if item not in before:
            was_appended = not any(later_item in before for later_item in after[index:])
            current.insert(len(current) if was_appended else index, item)
    if owner is warnings:
        warnings._filters_mutated()  # type: ignore[attr-defined]


class Output:
    """Captures what is written to the standard output or the standard error, by Python or by native code."""

    def __init__(self, descriptor: int, stream_name: str) -> None:
        self.descriptor = descriptor
        self.stream_name = stream_name
        self.stream = getattr(sys, stream_name)
        self.size = 0
        with tempfile.TemporaryFile() as file:
            os.dup2(file.fileno(), descriptor)
        tempfile.tempdir = None  # An import that needs this folder must be seen to read TMPDIR.

    def take_effects(self) -> Iterator[Effect]:
        self.stream.flush()
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - self.size, self.size)
        self.size += len(text)
        if text:
            yield partial(write_text, self.stream_name, text.decode(errors="replace"))


def write_text(stream_name: str, text: str) -> None:
    getattr(sys, stream_name).write(text)


def repeat_warning(warning: warnings.WarningMessage, module: str) -> Effect:
    """Return an effect that issues a warning again, so that the program's own filters decide about it."""
    return partial(warnings.warn_explicit, warning.message, warning.category, warning.filename, warning.lineno, module)


class Loggers:
    """Captures how imports configure their loggers.

    The configuration stays in force while a module is hidden, since no message of that module comes then. It is applied
    again at the replay, in case the program has configured the same logger meanwhile.
    """

    def __init__(self) -> None:
        self.known: dict[logging.Logger, tuple[int, bool, list[logging.Handler]]] = {}

    def take_effects(self) -> Iterator[Effect]:
        for logger in list(logging.root.manager.loggerDict.values()):
            if not isinstance(logger, logging.Logger):
                continue
            if logger not in self.known:  # logging.config disables the loggers that exist when it is called.
                yield partial(setattr, logger, "disabled", logger.disabled)
            level, propagate, handlers = self.known.get(logger, (logging.NOTSET, True, []))
            self.known[logger] = (logger.level, logger.propagate, list(logger.handlers))
            if logger.level != level:
                yield partial(logger.setLevel, logger.level)
            if logger.propagate != propagate:
                yield partial(setattr, logger, "propagate", logger.propagate)
            for handler in logger.handlers:
                if handler not in handlers:
                    yield partial(add_handler, logger, handler)


def add_handler(logger: logging.Logger, handler: logging.Handler) -> None:
    """Add a handler, and give it the stream that the program has put in place of a standard stream."""
    logger.addHandler(handler)
    for original, current in ((sys.__stdout__, sys.stdout), (sys.__stderr__, sys.stderr)):
        if vars(handler).get("stream") is original:
            vars(handler)["stream"] = current
