"""Rescues a script through the function that it has given to stepwatch.on_rescue."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import NamedTuple

from .._link import link
from .._steps import step_counter, stored_step
from .._wrap import call_around
from . import RefusalError, position
from .counters import CheckpointCheck, VariableCheck
from .hooks import refuse_on_error, set_saver
from .rescuer import Saver, rescuer
from .tracker import Tracker


class Beat(NamedTuple):
    number: int
    # steps is the tracker's count of steps at the time of the beat.
    steps: int
    # is_in_bookkeeping means that the beat has come below the update in the loop's body, and so names that update.
    is_in_bookkeeping: bool


class ScriptSaver(Saver):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(Tracker())
        self.function = function
        # last_beat is the latest numbered beat. Of several beats between two updates, only the first is kept.
        self.last_beat: Beat | None = None
        # beats_count_steps means that the numbers of those beats have risen by one with each step.
        self.beats_count_steps = True
        self.variable_check = VariableCheck()
        self.checkpoint_check = CheckpointCheck()
        self.is_rescuing = False
        # wrong_counter describes a counter that the function has saved, and that does not match the weights.
        self.wrong_counter = ""

    def after_beat(self, number: int, *, is_numbered: bool) -> None:
        tracker = self.tracker
        if not tracker.optimizers():  # The beats are all that shows where a step ends.
            self.last_beat = Beat(number, steps=0, is_in_bookkeeping=True) if is_numbered else None
            if "rescue offer" not in link.status and link.is_past_first_beat():
                rescuer.offer()
            tracker.pause_if_asked()
            return
        previous = self.last_beat
        if not is_numbered or (previous is not None and previous.steps == tracker.steps):
            return
        if previous is not None and number - previous.number != tracker.steps - previous.steps:
            self.beats_count_steps = False
        is_in_bookkeeping = not tracker.has_ended_bookkeeping(position.of_frame(sys._getframe()))
        self.last_beat = Beat(number, tracker.steps, is_in_bookkeeping)

    def after_update(self) -> None:
        self.variable_check.after_update(self.function)
        if self.tracker.updates == 1:
            self.last_beat = None  # A beat before the first update has followed no step.
            watch_saved_counters()

    def step_number(self) -> int | None:
        """Return the script's number for the last completed step, or else the count of updates, if that is certain."""
        beat = self.last_beat
        if beat is None:
            return self.count_optimizer_steps()
        steps_since_beat = self.tracker.steps - beat.steps
        if steps_since_beat > 0 and not self.beats_count_steps:
            return None
        number = beat.number + steps_since_beat
        if beat.is_in_bookkeeping:
            return number
        # A beat at the top of the loop may give the next step's number, or the count of the completed steps. The two
        # can be told apart only if the script counts from 1.
        count = self.count_optimizer_steps()
        return count if count == number - 1 else None

    def count_optimizer_steps(self) -> int | None:
        """Count the steps of the whole training, if that is possible."""
        optimizers = self.tracker.optimizers()
        if not optimizers:
            return None
        has_started_at_zero = "hooked" in link.status and "loaded" not in link.status
        if self.tracker.uses_scaler:  # The optimizer has not counted the steps that the scaler has skipped.
            return self.tracker.steps if has_started_at_zero and step_counter.origin == 0 else None
        stored = stored_step(optimizers[-1], may_wait_for_gpu=True)
        return stored or (step_counter.steps if has_started_at_zero else None)

    def prepare(self) -> int | None:
        problem = self.variable_check.find_problem(self.function)
        if problem:
            raise RefusalError(problem)
        step = self.step_number()
        if step is None and takes_step(self.function):
            raise RefusalError(
                "its function takes the step's number, which is not certain; "
                "pass that number to stepwatch.beat after optimizer.step()"
            )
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

    def note_checkpoint(self, checkpoint: dict[object, object]) -> None:
        has_own_number = self.last_beat is not None and takes_step(self.function)
        if not self.is_rescuing:
            self.checkpoint_check.learn(checkpoint, self.tracker.steps)
        elif not has_own_number and not self.wrong_counter:
            self.wrong_counter = self.checkpoint_check.find_problem(checkpoint, self.tracker.steps)


def takes_step(function: Callable[..., object]) -> bool:
    """Return whether a function needs an argument. Raise TypeError if it needs more than the step's number."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some functions that are written in C have no signature.
        return False
    try:
        signature.bind()
    except TypeError:
        signature.bind(0)
        return True
    return False


@refuse_on_error
def after_beat(number: int, *, is_numbered: bool) -> None:
    if isinstance(rescuer.saver, ScriptSaver):
        rescuer.saver.after_beat(number, is_numbered=is_numbered)


@functools.cache
def watch_saved_counters() -> None:
    def before_save(saved: object, *_args: object, **_kwargs: object) -> None:
        if isinstance(rescuer.saver, ScriptSaver) and isinstance(saved, dict):
            rescuer.saver.note_checkpoint(saved)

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
    set_saver(ScriptSaver(function))
    link.watch_beats(after_beat)
