"""Wraps a library's functions so that they also run the hook's callbacks.

A function that the library lacks is skipped, and an error in a callback never reaches the library.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ._errors import ignore_errors, raised_by_signal_handler

Function = Callable[..., Any]
# An OnFinish is called after the wrapped function. Its argument is False if that function has raised an exception.
OnFinish = Callable[[bool], None]

# These wrappers have not yet been hidden from torch.compile. Each comes with its owner and its attribute's name.
wrappers_to_hide: list[tuple[object, str, Function]] = []
# torch.compile never traces these packages. Hiding their wrappers would only add Dynamo's frames to JAX's traces.
PACKAGES_NOT_HIDDEN = ("jax", "optax", "equinox", "keras")


def call_after(owner: object, name: str, callback: Function) -> None:
    """Wrap the function `owner.name`, so that `callback` gets the same arguments after each successful call."""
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

    install_wrapper(owner, name, wrapper)


def call_with_result(owner: object, name: str, callback: Function) -> None:
    """Wrap the function `owner.name`, so that `callback` gets each result, followed by the call's arguments."""
    original: Any = getattr(owner, name, None)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        with ignore_errors:
            callback(result, *args, **kwargs)
        return result

    install_wrapper(owner, name, wrapper)


def call_around(owner: object, name: str, before: Callable[..., OnFinish | None]) -> None:
    """Wrap the function `owner.name`, so that `before` gets the same arguments first, and may return an OnFinish."""
    original: Any = getattr(owner, name, None)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        on_finish = None
        with ignore_errors:
            on_finish = before(*args, **kwargs)
        succeeded = False
        try:
            result = original(*args, **kwargs)
            succeeded = True
            return result
        finally:
            if on_finish is not None:
                with ignore_errors:
                    on_finish(succeeded)

    install_wrapper(owner, name, wrapper)


def install_wrapper(owner: object, name: str, wrapper: Function) -> None:
    if hasattr(owner, name):
        with ignore_errors:  # inspect.getfullargspec looks at this attribute, but not at __wrapped__.
            wrapper.__dict__["__signature__"] = inspect.signature(getattr(owner, name))
        setattr(owner, name, wrapper)
        if str(wrapper.__module__).partition(".")[0] not in PACKAGES_NOT_HIDDEN:
            wrappers_to_hide.append((owner, name, wrapper))
