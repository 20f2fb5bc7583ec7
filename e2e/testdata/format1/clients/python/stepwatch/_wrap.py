"""Puts calls of ours around a library's functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

wrappers: list[tuple[object, str, Function]] = []


def wrap(owner: object, name: str, after: Function, around: Function | None = None) -> None:
    """`after` gets a function's arguments, unless that has raised. `around` is called at its start and its end."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def plain(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        after(*args)
        return result

    @functools.wraps(original)
    def enclosed(*args: object, **kwargs: object) -> object:
        assert around is not None
        around()
        try:
            return plain(*args, **kwargs)
        finally:
            around()

    wrapper = plain if around is None else enclosed
    setattr(owner, name, wrapper)
    wrappers.append((owner, name, wrapper))
