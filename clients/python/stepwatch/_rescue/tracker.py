"""Follows a rank's updates, and knows at any moment whether the rank's state is that of a completed step.

A step goes through three parts. In the update, the optimizer changes the weights. In the bookkeeping, the script steps
its scheduler and counts the step. Then the next step's forward and backward passes run, which change neither weights
nor counters. Only in that last part is the state that of a completed step.

On a GPU, Python would queue the next update behind a collective that never ends, and its counters would be a step
ahead of the weights. So a rank of a distributed job waits for its GPU before each update.
"""

from __future__ import annotations

import _thread
import sys
import time
import weakref
from typing import Any

from . import gpus, position, tensors
from .gpus import GPUs
from .position import Position
from .snapshot import Snapshot

POLL_INTERVAL = 0.01
# The ranks' states are compared after these numbers of updates. A warm-up can make the first updates too small to show.
DIGESTED_UPDATES = (1, 2, 8, 32)


class Tracker:
    def __init__(self, trainer_model: Any = None) -> None:
        """Track a script, or a trainer that has this model and that calls end_step after each step's bookkeeping."""
        self.trainer_model = None if trainer_model is None else weakref.ref(trainer_model)
        self.optimizer_references: list[weakref.ref[Any]] = []
        self.gpus: GPUs | None = None
        self.snapshot: Snapshot | None = None
        self.thread = _thread.get_ident()
        self.is_distributed = False
        self.uses_scaler = False
        # refusal says why no state of this process can be rescued any more, or is empty.
        self.refusal = ""
        self.digests: list[int] = []

        # open_updates counts the calls of optimizer.step() that are changing the weights. Optimizers can be nested.
        self.open_updates = 0
        # updates counts the outermost calls that have ended, and steps counts the training steps. One step may
        # update several optimizers.
        self.updates = 0
        self.steps = 0
        # stepped_ids holds the ids of the optimizers that have been updated in the latest step.
        self.stepped_ids: set[int] = set()
        # update_position is where a script has made its last update.
        self.update_position: Position = []
        # versions_at_step_end is tensors.sum_of_versions at the end of the last bookkeeping, or None before that.
        self.versions_at_step_end: int | None = None
        # digest_before_evaluation is set if a trainer has begun an evaluation since the last update.
        self.digest_before_evaluation: int | None = None

        # is_asked_to_pause keeps the training thread from beginning an update, and is_paused means that it is waiting.
        self.is_asked_to_pause = False
        self.is_paused = False

    def optimizers(self) -> list[Any]:
        optimizers = [reference() for reference in self.optimizer_references]
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizer_references = [weakref.ref(known) for known in [*self.optimizers(), optimizer]]
        optimizers = self.optimizers()
        self.is_distributed = world_size() > 1
        sharding = tensors.describe_sharding(optimizers)
        if sharding:
            self.refusal = f"its state is sharded by {sharding}"
        for parameter in tensors.parameters_of([optimizer]):
            if parameter.device.type not in ("cpu", "cuda"):
                self.refusal = f"stepwatch cannot wait for its device, which is {parameter.device.type}"
        if self.refusal:
            return
        self.gpus = GPUs(optimizers)
        models = [self.trainer_model()] if self.trainer_model else tensors.find_models(optimizers)
        self.snapshot = Snapshot(models, self.gpus.devices)

    def begin_update(self, optimizer: Any) -> None:
        if gpus.is_capturing_graph():
            self.refusal = "its updates are part of a CUDA graph, which hides where they begin"
        if not any(known is optimizer for known in self.optimizers()):
            self.add_optimizer(optimizer)
        if self.refusal or self.gpus is None:
            return
        if self.open_updates == 0:
            self.thread = _thread.get_ident()
            if self.is_distributed and self.gpus.devices:
                self.gpus.wait()
            if self.is_asked_to_pause and self.has_ended_bookkeeping(position.of_frame(sys._getframe())):
                self.pause_if_asked()
            if self.is_distributed and self.gpus.devices and gpus.has_aborted_collective():
                self.refusal = "it has updated its weights after NCCL had failed"
            if not self.stepped_ids or id(optimizer) in self.stepped_ids:
                self.stepped_ids.clear()
                self.steps += 1
        self.open_updates += 1
        self.stepped_ids.add(id(optimizer))
        self.reopen_step()

    def end_update(self) -> None:
        if self.refusal or self.snapshot is None:
            return
        if self.open_updates == 0:
            self.refusal = "its optimizer changes the weights without calling its closure first"
            return
        if self.open_updates == 1:
            self.updates += 1
            if self.updates in DIGESTED_UPDATES:
                self.digests.append(tensors.digest(self.optimizers()))
            if not self.trainer_model:
                self.update_position = position.of_frame(sys._getframe())
                self.snapshot.take()
        self.open_updates -= 1

    def is_step_open(self) -> bool:
        """Return whether there has been an update that end_step has not followed."""
        return self.updates > 0 and self.versions_at_step_end is None and not self.refusal

    def end_step(self) -> None:
        """Note that the bookkeeping after the last update is over."""
        if not self.is_step_open() or self.snapshot is None or self.gpus is None:
            return
        if self.trainer_model:
            self.snapshot.take()
        self.gpus.record_step_end()
        self.open_updates = 0  # An update that has raised an exception was never closed.
        self.versions_at_step_end = tensors.sum_of_versions(self.optimizers())

    def reopen_step(self) -> None:
        """Note that the state has changed, and is not that of a completed step until the next end_step."""
        self.versions_at_step_end = None
        self.digest_before_evaluation = None

    def begin_forward(self) -> None:
        """Note a forward pass of DistributedDataParallel, before its first collective."""
        if gpus.is_capturing_graph():
            return
        is_training = self.is_step_open() and sys.modules["torch"].is_grad_enabled()
        if is_training and self.has_ended_bookkeeping(position.of_frame(sys._getframe())):
            self.end_step()
        if self.versions_at_step_end is not None:  # The forward pass would change the buffers while they are saved.
            self.pause_if_asked()

    def begin_evaluation(self) -> None:
        """Remember the weights, because an evaluation may swap in their moving average without leaving a trace."""
        if self.updates > 0 and not self.refusal and self.digest_before_evaluation is None:
            self.digest_before_evaluation = tensors.digest(self.optimizers())

    def has_ended_bookkeeping(self, current: Position) -> bool:
        """Return whether the training thread, which is at this position, has done all that follows the last update."""
        if self.versions_at_step_end is not None:
            return True
        return self.has_updated_all_optimizers() and position.is_above(current, self.update_position)

    def has_updated_all_optimizers(self) -> bool:
        """Return False in the middle of a GAN's step."""
        return all(id(optimizer) in self.stepped_ids for optimizer in self.optimizers())

    def pause_if_asked(self) -> None:
        try:
            while self.is_asked_to_pause:
                self.is_paused = True
                time.sleep(POLL_INTERVAL)
        finally:
            self.is_paused = False


def world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return 1
    return int(distributed.get_world_size())
