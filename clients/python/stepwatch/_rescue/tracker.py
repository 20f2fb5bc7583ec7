"""Follows a rank's updates, and knows at any moment whether the rank's state is that of a whole step.

A step goes through three stages. In the update, the optimizer changes the weights. In the bookkeeping, the script steps
its scheduler and counts the step. Then the next step's forward and backward passes run, which change neither weights
nor counters. Only in that last stage is the state whole.

On a GPU, the host would queue the next update behind a collective that never ends, and its counters would be a step
ahead of the weights. So a rank that has peers waits for its GPU before each update.

The training thread calls the methods down to stop_if_asked, and the rescue's thread calls the others.
"""

from __future__ import annotations

import _thread
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from .._answers import current_frames
from . import RefusalError, gpus, position, tensors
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
        self.has_peers = False
        # refusal says why no state of this process can be rescued any more, or is empty.
        self.refusal = ""
        self.digests: list[int] = []

        # open_updates counts the calls of optimizer.step() that are changing the weights. Optimizers can be nested.
        self.open_updates = 0
        # updates counts the outermost calls that have ended, and steps counts the rounds in which they came.
        self.updates = 0
        self.steps = 0
        # stepped_ids holds the ids of the optimizers that have been updated in the latest round.
        self.stepped_ids: set[int] = set()
        # update_position is where a script has made its last update.
        self.update_position: Position = []
        # changes_at_step_end is tensors.count_changes when the last bookkeeping had ended, or None until that is seen.
        self.changes_at_step_end: int | None = None
        # digest_before_evaluation is set if a trainer has begun an evaluation since the last update.
        self.digest_before_evaluation: int | None = None

        # is_asked_to_stop keeps the training thread from beginning an update, and is_stopped means that it is waiting.
        self.is_asked_to_stop = False
        self.is_stopped = False

    def optimizers(self) -> list[Any]:
        optimizers = [reference() for reference in self.optimizer_references]
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizer_references = [weakref.ref(known) for known in [*self.optimizers(), optimizer]]
        optimizers = self.optimizers()
        self.has_peers = world_size() > 1
        sharding = tensors.describe_sharding(optimizers)
        if sharding:
            self.refusal = f"its state is sharded by {sharding}"
        if self.refusal:
            return
        self.gpus = GPUs(optimizers)
        models = [self.trainer_model()] if self.trainer_model else tensors.find_models(optimizers)
        self.snapshot = Snapshot(models, self.gpus.devices)

    def begin_update(self, optimizer: Any) -> None:
        if self.gpus and self.gpus.devices and self.gpus.cuda.is_current_stream_capturing():
            self.refusal = "its updates are part of a CUDA graph, which hides where they begin"
        if not any(known is optimizer for known in self.optimizers()):
            self.add_optimizer(optimizer)
        if self.refusal or self.gpus is None:
            return
        if self.open_updates == 0:
            self.thread = _thread.get_ident()
            if self.has_peers and self.gpus.devices:
                self.gpus.wait()
            if self.is_asked_to_stop and self.has_ended_bookkeeping(position.of_frame(sys._getframe())):
                self.stop_if_asked()
            if self.has_peers and self.gpus.devices and gpus.has_aborted_collective():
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
        return self.updates > 0 and self.changes_at_step_end is None and not self.refusal

    def end_step(self) -> None:
        """Note that the bookkeeping after the last update is over."""
        if not self.is_step_open() or self.snapshot is None or self.gpus is None:
            return
        if self.trainer_model:
            self.snapshot.take()
        self.gpus.mark()
        self.open_updates = 0  # An update that has raised an exception was never closed.
        self.changes_at_step_end = tensors.count_changes(self.optimizers())

    def reopen_step(self) -> None:
        """Note that the state has changed, and is not whole again until the next end_step."""
        self.changes_at_step_end = None
        self.digest_before_evaluation = None

    def begin_forward(self) -> None:
        """Note a forward pass of DistributedDataParallel, before its first collective."""
        is_training = self.is_step_open() and sys.modules["torch"].is_grad_enabled()
        if is_training and self.has_ended_bookkeeping(position.of_frame(sys._getframe())):
            self.end_step()

    def begin_evaluation(self) -> None:
        """Remember the weights, because an evaluation may swap in their moving average without leaving a trace."""
        if self.updates > 0 and not self.refusal and self.digest_before_evaluation is None:
            self.digest_before_evaluation = tensors.digest(self.optimizers())

    def has_ended_bookkeeping(self, current: Position) -> bool:
        """Return whether the training thread, which is at this position, has done all that follows the last update."""
        if self.changes_at_step_end is not None:
            return True
        # A GAN's step is not over until both of its optimizers have been updated.
        all_are_updated = all(id(optimizer) in self.stepped_ids for optimizer in self.optimizers())
        return all_are_updated and position.is_above(current, self.update_position)

    def stop_if_asked(self) -> None:
        try:
            while self.is_asked_to_stop:
                self.is_stopped = True
                time.sleep(POLL_INTERVAL)
        finally:
            self.is_stopped = False

    def current_position(self) -> Position:
        traceback = getattr(sys, "last_traceback", None)
        if traceback is not None:
            return position.of_traceback(traceback)
        return position.of_frame(current_frames().get(self.thread))

    def await_whole_state(self, still_for: float, patience: float) -> Callable[[], bool]:
        """Stop the training thread in a whole state, or find that it has been stuck in one for `still_for` seconds.

        This method refuses after `patience` seconds. Its result tells whether the thread has stayed where it was.
        """
        self.is_asked_to_stop = True
        deadline = time.monotonic() + patience
        last_seen = None
        still_since = 0.0
        while True:
            now = time.monotonic()
            seen = self.observe()
            if seen != last_seen:
                last_seen = seen
                still_since = now
            problem = "it is still running, and has not come to the end of a step"
            if self.is_stopped or now - still_since >= still_for:
                problem = self.why_not_whole()
            if not problem:
                return lambda: self.observe() == last_seen
            if self.refusal or now >= deadline:
                raise RefusalError(self.refusal or problem)
            time.sleep(POLL_INTERVAL)

    def observe(self) -> object:
        """Return a value that changes when the training thread moves."""
        return self.updates, self.open_updates, None if self.is_stopped else self.current_position()

    def why_not_whole(self) -> str:
        if self.refusal:
            return self.refusal
        if self.gpus is None:  # Without an optimizer, only stepwatch.beat shows where a step ends.
            return "" if self.is_stopped else "it has no PyTorch optimizer, and is not in stepwatch.beat"
        if self.open_updates > 0:
            return "it is in the middle of an update"
        if not self.is_stopped and not self.has_ended_bookkeeping(self.current_position()):
            return "it is between an update and the next step, so its counters may not match its weights"
        if self.changes_at_step_end is None:
            return "" if self.gpus.are_idle() else "its GPU is not known to have finished the last step"
        if not self.gpus.have_reached_mark():
            return "its GPU has not finished the last step"
        optimizers = self.optimizers()
        earlier_digest = self.digest_before_evaluation
        is_swapped = earlier_digest is not None and tensors.digest(optimizers) != earlier_digest
        if is_swapped or tensors.count_changes(optimizers) != self.changes_at_step_end:
            return "its weights have been changed since the last update"
        return ""


def world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return 1
    return int(distributed.get_world_size())
