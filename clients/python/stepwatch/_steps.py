"""Counts a process's optimizer steps, and finds the step from which the process has resumed."""

from __future__ import annotations

import sys
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._page import BATCHES, OPTIMIZER
from ._wrap import OnFinish

# A script may take some steps to warm up before it loads its checkpoint. A load after more steps is not a resume.
MAX_WARMUP_STEPS = 32


class StepCounter:
    """Turns the calls of optimizers, of CUDA graphs and of jitted functions into a number of training steps."""

    def __init__(self) -> None:
        # origin is the number of steps that earlier processes have done.
        self.origin = 0
        # steps counts the steps that this process has done since the origin.
        self.steps = 0
        # stepped_ids holds the ids of the optimizers that have called step() in the current training step.
        self.stepped_ids: set[int] = set()
        # The step number that an optimizer stores is read at the first step, and again after something was loaded.
        self.should_read_stored_step = True
        # is_initialising_state is set during a step that only creates an optimizer's state, and trains nothing.
        self.is_initialising_state = False
        # captured_ids holds the ids of the optimizers that have stepped in the latest CUDA graph. The capture of that
        # graph may still be under way.
        self.captured_ids: list[int] | None = None
        # keras_calls counts the calls of Keras's fit and train_on_batch that are under way. Only Keras's batches are
        # steps during those calls.
        self.keras_calls = 0

    def after_step(self, optimizer: Any) -> None:
        if self.is_initialising_state:
            return
        if self.captured_ids is not None and sys.modules["torch"].cuda.is_current_stream_capturing():
            self.captured_ids.append(id(optimizer))
            return
        if self.should_read_stored_step:
            self.should_read_stored_step = False
            link.name_stepping_thread()
            with ignore_errors:  # The stored number already includes the step that has just been done.
                self.resume_at(stored_step(optimizer, may_wait_for_gpu=False) - 1)
        if self.keras_calls == 0:
            self.count_step(id(optimizer))

    def count_step(self, optimizer_id: int, steps: int = 1) -> bool:
        """Count an optimizer's step, or several that it has made in one call. Return whether the count has risen."""
        # A GAN steps two optimizers in turn, and ZeRO steps one inside another. So a new training step begins only when
        # an optimizer steps for the second time.
        is_new_step = not self.stepped_ids or optimizer_id in self.stepped_ids or steps > 1
        if is_new_step:
            self.stepped_ids.clear()
            self.steps += steps
            link.add_to_counter(OPTIMIZER, self.origin + self.steps - link.counters[OPTIMIZER])
        self.stepped_ids.add(optimizer_id)
        return is_new_step

    def after_optimizer_load(self, optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if self.steps <= MAX_WARMUP_STEPS:
            self.resume_at(stored_step(optimizer, may_wait_for_gpu=True))

    def resume_at(self, origin: int) -> None:
        """Continue from an optimizer's stored step number, if that number includes steps of an earlier process."""
        # A fresh optimizer may have had one step only to create its state.
        if origin <= max(self.origin + self.steps, 1):
            return
        self.origin = origin
        self.steps = 0
        self.stepped_ids.clear()
        link.set_status("loaded", "loaded")
        link.set_status("optimizer origin", f"origin {origin} optimizer")

    def report_unknown_origin(self) -> None:
        """Keep the supervisor from assuming that this process has started from step 0."""
        link.set_status("unknown origin", "origin unknown")

    def begin_state_initialisation(self, *_args: object, **_kwargs: object) -> OnFinish:
        """Ignore the step with which torch.distributed.checkpoint makes an optimizer create its state."""
        self.is_initialising_state = True

        def finish_state_initialisation(_succeeded: bool) -> None:
            self.is_initialising_state = False

        return finish_state_initialisation

    def after_capture_begin(self, graph: Any, *_args: object, **_kwargs: object) -> None:
        """Collect the optimizer steps that go into a CUDA graph. Those steps happen when the graph is replayed."""
        self.captured_ids = []
        graph._stepwatch_optimizers = self.captured_ids

    def after_replay(self, graph: Any, *_args: object, **_kwargs: object) -> None:
        optimizer_ids = getattr(graph, "_stepwatch_optimizers", None)
        if not optimizer_ids or self.keras_calls > 0:
            link.add_to_counter(BATCHES)  # The graph may update the weights without an optimizer.
            return
        for optimizer_id in optimizer_ids:
            self.count_step(optimizer_id)


def stored_step(optimizer: Any, *, may_wait_for_gpu: bool) -> int:
    """Return the step number that an optimizer keeps in its state, as Adam does, or 0 if there is none.

    Reading a tensor on a GPU waits for that GPU, so such a number is read only if `may_wait_for_gpu` is set.
    """
    first_state: Any = next(iter(optimizer.state.values()), {})
    step = first_state.get("step", optimizer.param_groups[0].get("step", 0))
    if isinstance(step, (int, float)):
        return int(step)
    is_plain_tensor = type(step) is sys.modules["torch"].Tensor and step.numel() == 1
    if is_plain_tensor and (step.is_cpu or (step.is_cuda and may_wait_for_gpu)):
        return int(step)
    return 0


step_counter = StepCounter()
