"""Checks that the counters which a script's function saves belong to the weights of the last update."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import ignore_errors

COUNTER_NAME = re.compile(r"step|iter|update|(?:^|_)(?:i|it|batch|idx)(?:_|$)", re.IGNORECASE)


def counters_in(names_and_values: Any) -> dict[str, int]:
    return {
        name: value
        for name, value in names_and_values
        if type(value) is int and type(name) is str and COUNTER_NAME.search(name)
    }


def variables_of(function: Callable[..., object]) -> Iterator[tuple[str, object]]:
    """Yield the variables that a function reads from outside, with its object's attributes if it is a method."""
    plain: Any = getattr(function, "__func__", function)
    if not hasattr(plain, "__code__"):
        return
    attributes = getattr(getattr(function, "__self__", None), "__dict__", {})
    for name in plain.__code__.co_names:
        yield name, attributes.get(name, plain.__globals__.get(name))
    for name, cell in zip(plain.__code__.co_freevars, plain.__closure__ or ()):
        value = None
        with ignore_errors:  # The variable may have no value yet.
            value = cell.cell_contents
        yield name, value


class VariableCheck:
    """Notices a counter of micro-batches. Saving it would skip data, since a rescue saves no accumulated gradients."""

    def __init__(self) -> None:
        self.at_last_update: dict[str, int] = {}

    def after_update(self, function: Callable[..., object]) -> None:
        self.at_last_update = counters_in(variables_of(function))

    def find_problem(self, function: Callable[..., object]) -> str:
        for name, value in counters_in(variables_of(function)).items():
            rise = value - self.at_last_update.get(name, value)
            if rise > 1:
                return (
                    f"its function reads {name!r}, which has risen by {rise} since the last update; "
                    "take the step as the function's argument, and work out the position from that step"
                )
        return ""


class CheckpointCheck:
    """Notices a loop variable, which has already moved on to the next step, by comparing checkpoints."""

    def __init__(self) -> None:
        # For each counter in the script's own checkpoints, this has its value minus the number of steps. The entry is
        # None if that difference has varied.
        self.offsets: dict[str, int | None] = {}

    def learn(self, checkpoint: dict[object, object], steps: int) -> None:
        for name, value in counters_in(checkpoint.items()).items():
            offset = value - steps
            self.offsets[name] = offset if self.offsets.get(name, offset) == offset else None

    def find_problem(self, checkpoint: dict[object, object], steps: int) -> str:
        for name, value in counters_in(checkpoint.items()).items():
            offset = self.offsets.get(name)
            if offset is not None and abs(value - steps - offset) == 1:
                return (
                    f"its function has saved {name!r} as {value}, but the script's earlier checkpoints imply "
                    f"{steps + offset}; pass the step to stepwatch.beat, and take it as the function's argument"
                )
        return ""
