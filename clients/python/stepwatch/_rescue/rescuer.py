"""Offers the supervisor a rescue, and carries out its requests. docs/protocol.md describes the lines and the requests.

A rescue has two requests, so that a rank which answers too late never saves at the same time as the next.
"prepare" stops the training thread and checks the state, and "save" writes the checkpoint. Both run on the thread that
answers the supervisor's questions.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys

from .. import _checkpoints, _hold
from .._errors import describe_exception
from .._link import link
from .._locations import where_raised
from .._steps import step_counter
from . import RefusalError, gpus, no_collectives, pause, tensors
from .journal import Journal
from .tracker import Tracker, world_size

MAX_PATH_LENGTH = 600
# The size of a checkpoint shows nothing about a smaller model, since a random state alone takes 14 KB.
MIN_WEIGHTS_TO_CHECK = 100_000


class Saver:
    """Knows how to save one kind of training."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    def prepare(self) -> int | None:
        """Return the number of the step that would be saved, if that is known, or raise RefusalError."""
        raise NotImplementedError

    def save(self) -> None:
        raise NotImplementedError

    def after_update(self) -> None:
        """Take note of an update, on the training thread."""


class Rescuer:
    def __init__(self) -> None:
        self.saver: Saver | None = None
        # uses_ddp means that DistributedDataParallel has run over all ranks.
        self.uses_ddp = False
        # request is the number that the supervisor has given to the rescue.
        self.request = 0
        # prepared_updates is the tracker's number of updates while a rescue is prepared, and None at other times.
        self.prepared_updates: int | None = None
        self.step: int | None = None

    def offer(self) -> None:
        """Tell the supervisor that this rank can be asked for a rescue, or why it cannot."""
        if self.saver is None:
            return
        link.open(at_once=True)
        link.start_answering()
        _hold.allow_holds()
        tracker = self.saver.tracker
        offer = {
            "refusal": tracker.refusal,
            "digests": tracker.digests,
            "world": world_size(),
            "ddp": self.uses_ddp,
            "sees_aborts": tracker.gpus is None or gpus.can_see_aborts(),
        }
        link.set_status("rescue offer", f"rescue offer {json.dumps(offer)}")

    def handle(self, words: list[str]) -> None:
        """Carry out a request whose topic has these words after "rescue"."""
        if self.saver is None:
            return
        try:
            rank_gpus = self.saver.tracker.gpus
            with rank_gpus.use_rescue_streams() if rank_gpus else contextlib.nullcontext():
                if words[0] == "prepare":
                    self.request = int(words[1])
                    self.prepare(self.saver, stuck_after=float(words[2]), timeout=float(words[3]))
                elif words[0] == "save" and int(words[1]) == self.request and self.prepared_updates is not None:
                    self.save(self.saver)
        except RefusalError as refusal:
            self.resume_training()
            self.report("refused", reason=str(refusal))
        except BaseException as error:  # The function may even call sys.exit.
            self.resume_training()
            # A printed traceback would be taken for the job's own error.
            self.report("failed", reason=f"{describe_exception(error)}, in {where_raised(error)}")

    def prepare(self, saver: Saver, stuck_after: float, timeout: float) -> None:
        tracker = saver.tracker
        self.report("stopping")
        pause.pause_between_steps(tracker, stuck_after, timeout)
        updates = tracker.updates
        error = getattr(sys, "last_value", None)
        if error is not None and not is_other_rank_lost(error):
            raise RefusalError("it is the rank that has raised the exception")
        self.step = saver.prepare()
        optimizers = tracker.optimizers()
        if tracker.snapshot is not None:
            tensors.digest(optimizers)  # This small copy shows within seconds whether the GPU can be read at all.
            self.report("checking")
            tensors.check_finite(optimizers, tracker.snapshot.copies)
        self.prepared_updates = updates
        self.report("ready")

    def save(self, saver: Saver) -> None:
        tracker = saver.tracker
        self.report("saving")
        journal = Journal(_hold.journal_path())
        with tracker.snapshot.restored() if tracker.snapshot else contextlib.nullcontext():
            thread_before = pause.thread_fingerprint(tracker)
            state_before = fingerprint_of_state(tracker)
            with no_collectives.without_other_ranks(), _checkpoints.without_reports(), journal.recording():
                saver.save()
            # A thread that was only slow cannot get past its next update, but it can go on with a forward pass.
            has_moved = pause.thread_fingerprint(tracker) != thread_before
            has_updated = tracker.updates != self.prepared_updates or tracker.open_updates > 0
            if has_updated or (has_moved and fingerprint_of_state(tracker) != state_before):
                raise RefusalError("its training thread has changed the state during the save")
        self.prepared_updates = None
        check_size(journal, tracker)
        journal.commit()
        paths = journal.existing_paths()
        files = [path for path in paths if not any(other.startswith(path + "/") for other in paths)]
        path = os.path.commonpath(files) if files else ""
        self.report("saved", step=self.step, steps=step_counter.steps, path=path[:MAX_PATH_LENGTH])

    def resume_training(self) -> None:
        self.prepared_updates = None
        if self.saver is not None:
            self.saver.tracker.is_asked_to_pause = False

    def report(self, stage: str, **details: object) -> None:
        state = {"request": self.request, "stage": stage, **details}
        link.set_status("rescue state", f"rescue state {json.dumps(state, ensure_ascii=False)}")


rescuer = Rescuer()


def check_size(journal: Journal, tracker: Tracker) -> None:
    """Refuse files that are too small for the weights, as when a library writes the weights only in rank 0."""
    weights = sum(parameter.numel() for parameter in tensors.parameters_of(tracker.optimizers()))
    size = sum(map(os.path.getsize, journal.existing_files()))
    if weights >= MIN_WEIGHTS_TO_CHECK and 0 < size < weights // 2:
        raise RefusalError(
            f"its function has written only {size} bytes for {weights} weights; "
            "make the function save the whole model in whichever rank it runs"
        )


def fingerprint_of_state(tracker: Tracker) -> object:
    """Return a value that changes with the weights, the buffers and the random states."""
    if tracker.snapshot is None:
        return None
    return tensors.sum_of_versions(tracker.optimizers()), tracker.snapshot.checksum()


def is_other_rank_lost(error: BaseException) -> bool:
    """Recognise the exceptions that gloo and NCCL raise in a healthy rank when another rank has died."""
    return "gloo" in str(error) or "remote process exited" in str(error)
