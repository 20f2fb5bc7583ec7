"""Counts a PyTorch process's optimizer steps, and finds the step from which the process has resumed."""

from __future__ import annotations

import sys
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._page import BATCHES, OPTIMIZER
from ._wrap import Ending

# A script may take some steps to warm up before it loads its checkpoint. A later load is no resume.
WARMUP_STEPS = 32


class StepCounter:
    def __init__(self) -> None:
        # origin is the number of steps that earlier processes have done. steps counts those of this process since.
        self.origin = 0
        self.steps = 0
        # These optimizers, by id, have already called step() in the current training step.
        self.stepped: set[int] = set()
        # An optimizer's own count is read at the first step, and again after something has been loaded.
        self.should_read_count = True
        # A step that only creates an optimizer's state trains nothing.
        self.is_initialising_state = False
        # These optimizers have stepped in the latest CUDA graph, whose capture may still be under way.
        self.captured: list[int] | None = None

    def after_step(self, optimizer: Any) -> None:
        if self.is_initialising_state:
            return
        if self.captured is not None and sys.modules["torch"].cuda.is_current_stream_capturing():
            self.captured.append(id(optimizer))
            return
        if self.should_read_count:
            self.should_read_count = False
            with ignore_errors:
                self.resume_at(own_count(optimizer, may_wait_for_gpu=False) - 1)
        self.count_step(id(optimizer))

    def count_step(self, optimizer_id: int) -> None:
        # A GAN steps two optimizers in turn, and ZeRO steps one inside another. So a new training step begins only when
        # an optimizer steps for the second time.
        if not self.stepped or optimizer_id in self.stepped:
            self.stepped.clear()
            self.steps += 1
            link.count(OPTIMIZER, self.origin + self.steps - link.counters[OPTIMIZER])
        self.stepped.add(optimizer_id)

    def after_optimizer_load(self, optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if self.steps <= WARMUP_STEPS:
            self.resume_at(own_count(optimizer, may_wait_for_gpu=True))

    def resume_at(self, count: int) -> None:
        """Continue from an optimizer's own step count, if the count includes steps of an earlier process."""
        # A fresh optimizer may have had one step only to create its state.
        if count <= max(self.origin + self.steps, 1):
            return
        self.origin = count
        self.steps = 0
        self.stepped.clear()
        link.say("loaded", "loaded")
        link.say("optimizer origin", f"origin {count} optimizer")

    def begin_state_initialisation(self, *_args: object, **_kwargs: object) -> Ending:
        """Ignore the step with which torch.distributed.checkpoint makes an optimizer create its state."""
        self.is_initialising_state = True

        def end(_returned: bool) -> None:
            self.is_initialising_state = False

        return end

    def after_capture_begin(self, graph: Any, *_args: object, **_kwargs: object) -> None:
        """Note the steps that go into a CUDA graph. They are done when the graph is replayed."""
        self.captured = []
        graph._stepwatch_optimizers = self.captured

    def after_replay(self, graph: Any, *_args: object, **_kwargs: object) -> None:
        optimizer_ids = getattr(graph, "_stepwatch_optimizers", None)
        if not optimizer_ids:
            link.count(BATCHES)  # The graph may update the weights without an optimizer.
            return
        for optimizer_id in optimizer_ids:
            self.count_step(optimizer_id)


def own_count(optimizer: Any, *, may_wait_for_gpu: bool) -> int:
    """Return the number of steps that an optimizer has counted for itself, as Adam does, or else 0."""
    first_state: Any = next(iter(optimizer.state.values()), {})
    count = first_state.get("step", optimizer.param_groups[0].get("step", 0))
    if isinstance(count, (int, float)):
        return int(count)
    is_plain_tensor = type(count) is sys.modules["torch"].Tensor and count.numel() == 1
    if is_plain_tensor and (count.is_cpu or (count.is_cuda and may_wait_for_gpu)):
        return int(count)
    return 0


counter = StepCounter()
