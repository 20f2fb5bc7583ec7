"""Pauses the training thread between two steps, or finds it stuck there. This runs on the rescue's thread."""

from __future__ import annotations

import sys
import time

from .._answers import current_frames
from . import RefusalError, position, tensors
from .position import Position
from .tracker import POLL_INTERVAL, Tracker

# If the thread is stuck in the middle of a step, the rescue is refused after this many times `stuck_after`.
GIVE_UP_FACTOR = 10


def current_position(tracker: Tracker) -> Position:
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None:
        return position.of_traceback(traceback)
    return position.of_frame(current_frames().get(tracker.thread))


def thread_fingerprint(tracker: Tracker) -> object:
    """Return a value that changes when the training thread moves."""
    return tracker.updates, tracker.open_updates, None if tracker.is_paused else current_position(tracker)


def pause_between_steps(tracker: Tracker, stuck_after: float, timeout: float) -> None:
    """Return once the state is that of a completed step, and the thread is paused or has not moved for `stuck_after`.

    This function refuses after `timeout`. Both times are in seconds.
    """
    tracker.is_asked_to_pause = True
    deadline = time.monotonic() + timeout
    last_fingerprint = None
    moved_at = 0.0
    while True:
        now = time.monotonic()
        fingerprint = thread_fingerprint(tracker)
        if fingerprint != last_fingerprint:
            last_fingerprint = fingerprint
            moved_at = now
        problem = "it is still running, and has not come to the end of a step"
        if tracker.is_paused or now - moved_at >= stuck_after:
            problem = why_not_between_steps(tracker)
        if not problem:
            return
        if tracker.refusal or now >= deadline or now - moved_at >= GIVE_UP_FACTOR * stuck_after:
            raise RefusalError(tracker.refusal or problem)
        time.sleep(POLL_INTERVAL)


def why_not_between_steps(tracker: Tracker) -> str:
    """Return "" if the weights and the counters are those of a completed step."""
    if tracker.refusal:
        return tracker.refusal
    if tracker.gpus is None:  # Without an optimizer, only stepwatch.beat shows where a step ends.
        return "" if tracker.is_paused else "it has no PyTorch optimizer, and is not in stepwatch.beat"
    if tracker.open_updates > 0:
        return "it is in the middle of an update"
    if tracker.versions_at_step_end is None and not tracker.has_updated_all_optimizers():
        return "it has updated only some of its optimizers"
    if not tracker.is_paused and not tracker.has_ended_bookkeeping(current_position(tracker)):
        return "it is between an update and the next step, so its counters may not match its weights"
    if tracker.versions_at_step_end is None:
        return "" if tracker.gpus.are_idle() else "its GPU is not known to have finished the last step"
    if not tracker.gpus.have_finished_step():
        return "its GPU has not finished the last step"
    optimizers = tracker.optimizers()
    earlier_digest = tracker.digest_before_evaluation
    is_swapped = earlier_digest is not None and tensors.digest(optimizers) != earlier_digest
    if is_swapped or tensors.sum_of_versions(optimizers) != tracker.versions_at_step_end:
        return "its weights have been changed since the last update"
    return ""
