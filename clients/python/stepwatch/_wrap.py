"""Wraps a library's functions so that they also run our callbacks.

A function that the library lacks is skipped, and an error in a callback never reaches the library.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ._errors import ignore_errors, raised_by_signal_handler

Function = Callable[..., Any]
# An Ending is called when the wrapped function is over, and is told whether that function has returned normally.
Ending = Callable[[bool], None]

# These wrappers have not yet been hidden from torch.compile.
visible_wrappers: list[tuple[object, str, Function]] = []


def call_after(owner: object, name: str, callback: Function) -> None:
    """Give a function's arguments to `callback` whenever the function has returned."""
    original: Any = getattr(owner, name, None)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        try:  # This runs for every batch, and a try costs less than ignore_errors.
            callback(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
        return result

    replace(owner, name, wrapper)


def call_around(owner: object, name: str, begin: Callable[..., Ending | None]) -> None:
    """Give a function's arguments to `begin` before the function runs, and call what `begin` returns afterwards."""
    original: Any = getattr(owner, name, None)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        end = None
        with ignore_errors:
            end = begin(*args, **kwargs)
        returned = False
        try:
            result = original(*args, **kwargs)
            returned = True
            return result
        finally:
            if end is not None:
                with ignore_errors:
                    end(returned)

    replace(owner, name, wrapper)


def replace(owner: object, name: str, wrapper: Function) -> None:
    if hasattr(owner, name):
        with ignore_errors:  # inspect.getfullargspec looks at this attribute, but not at __wrapped__.
            wrapper.__dict__["__signature__"] = inspect.signature(getattr(owner, name))
        setattr(owner, name, wrapper)
        visible_wrappers.append((owner, name, wrapper))
