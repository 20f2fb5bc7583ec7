"""Rescues a script through the function that it has given to stepwatch.on_rescue."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable

from .._link import link
from .._steps import step_counter, stored_step
from .._wrap import call_around
from . import RefusalError, position
from .hooks import follow, on_training_thread
from .rescuer import Saver, rescuer
from .tracker import Tracker

COUNTER_KEY = re.compile("step|iter|update", re.IGNORECASE)


class ScriptSaver(Saver):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(Tracker())
        self.function = function
        # step_offset is the script's number for a step minus the tracker's. It is None unless the script beats.
        self.step_offset: int | None = None
        # For each counter in the script's own checkpoints, this has its value minus the tracker's number of steps. The
        # entry is None if that difference has varied.
        self.counter_offsets: dict[str, int | None] = {}
        self.is_rescuing = False
        # wrong_counter describes a counter that the function has saved, and that does not match the weights.
        self.wrong_counter = ""

    def after_beat(self, number: int, *, is_numbered: bool) -> None:
        tracker = self.tracker
        if not tracker.optimizers():  # The beats are all that shows where a step ends.
            self.step_offset = number if is_numbered else None
            if "rescue offer" not in link.status and link.is_past_first_beat():
                rescuer.offer()
            tracker.stop_if_asked()
        elif is_numbered:
            # A beat at the top of the loop names the step that follows it, and any other beat the step before it.
            names_next_step = tracker.has_ended_bookkeeping(position.of_frame(sys._getframe()))
            self.step_offset = number - tracker.steps - names_next_step

    def after_update(self) -> None:
        if self.tracker.updates == 1:
            self.step_offset = None  # A beat before the first update may name either step.
            watch_saved_counters()

    def step_number(self) -> int | None:
        """Return the script's number for the last whole step, or else the number of optimizer steps, if it is known."""
        if self.step_offset is not None:
            return self.tracker.steps + self.step_offset
        optimizers = self.tracker.optimizers()
        stored = stored_step(optimizers[-1], may_wait_for_gpu=True) if optimizers else 0
        if stored > 0:
            return stored
        has_started_at_zero = "hooked" in link.status and "loaded" not in link.status
        return step_counter.steps if optimizers and has_started_at_zero else None

    def prepare(self) -> int | None:
        step = self.step_number()
        if step is None and takes_step(self.function):
            raise RefusalError("its function takes the step's number, which is unknown; pass it to stepwatch.beat")
        return step

    def save(self) -> None:
        arguments = [self.step_number()] if takes_step(self.function) else []
        self.wrong_counter = ""
        self.is_rescuing = True
        try:
            self.function(*arguments)
        finally:
            self.is_rescuing = False
        if self.wrong_counter:
            raise RefusalError(self.wrong_counter)

    def note_counters(self, checkpoint: dict[object, object]) -> None:
        """Learn how the script's counters relate to its steps, or check that a rescue's counters do the same.

        A loop variable has already moved on to the next step when a rescue saves it, so it is off by one.
        """
        for key, value in checkpoint.items():
            if type(value) is not int or not isinstance(key, str) or not COUNTER_KEY.search(key):
                continue
            offset = value - self.tracker.steps
            usual_offset = self.counter_offsets.get(key, offset)
            if not self.is_rescuing:
                self.counter_offsets[key] = offset if offset == usual_offset else None
            elif usual_offset is not None and abs(offset - usual_offset) == 1:
                self.wrong_counter = (
                    f"its function has saved {key!r} as {value}, but by the script's own checkpoints "
                    f"{self.tracker.steps + usual_offset} belongs to these weights"
                )


def takes_step(function: Callable[..., object]) -> bool:
    """Return whether a function needs an argument. Raise TypeError if it can be called with neither none nor one."""
    signature = inspect.signature(function)
    try:
        signature.bind()
    except TypeError:
        signature.bind(0)
        return True
    return False


@on_training_thread
def after_beat(number: int, *, is_numbered: bool) -> None:
    if isinstance(rescuer.saver, ScriptSaver):
        rescuer.saver.after_beat(number, is_numbered=is_numbered)


@functools.cache
def watch_saved_counters() -> None:
    def before_save(saved: object, *_args: object, **_kwargs: object) -> None:
        if isinstance(rescuer.saver, ScriptSaver) and isinstance(saved, dict):
            rescuer.saver.note_counters(saved)

    call_around(sys.modules["torch.serialization"], "_save", before_save)


def register(function: Callable[..., object]) -> None:
    try:
        takes_step(function)
    except TypeError as error:
        problem = f"stepwatch.on_rescue needs a function that takes no argument, or only the step's number: {error}"
        raise TypeError(problem) from None
    if isinstance(rescuer.saver, ScriptSaver):  # A script may register a new function at each step.
        rescuer.saver.function = function
        return
    follow(ScriptSaver(function))
    link.watch_beats(after_beat)
