"""Offers the supervisor a rescue, and carries out its requests. docs/protocol.md describes the lines and the requests.

A rescue has two requests, so that a rank which answers too late never saves beside the rank that was asked next.
"prepare" stops the training thread and checks the state, and "save" writes the checkpoint. Both run on the thread that
answers the supervisor's questions.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import _checkpoints, _hold
from .._errors import describe_exception, ignore_errors, raised_by_signal_handler
from .._link import link
from .._locations import where_raised
from .._steps import step_counter
from .._wrap import Function
from . import RefusalError, alone, gpus, tensors
from .journal import Journal
from .tracker import DIGESTED_UPDATES, Tracker, world_size

MAX_PATH_LENGTH = 600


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
        # stays_in_place is set while a rescue is prepared. It tells whether the training thread is still where it was.
        self.stays_in_place: Callable[[], bool] | None = None
        self.step: int | None = None

    def use(self, saver: Saver) -> None:
        self.saver = saver
        if "torch" in sys.modules:
            watch_optimizers()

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
            with self.saver.tracker.gpus.use_rescue_streams() if self.saver.tracker.gpus else contextlib.nullcontext():
                if words[0] == "prepare":
                    self.request = int(words[1])
                    self.prepare(self.saver, still_for=float(words[2]), patience=float(words[3]))
                elif words[0] == "save" and int(words[1]) == self.request and self.stays_in_place is not None:
                    self.save(self.saver, self.stays_in_place)
        except RefusalError as refusal:
            self.release()
            self.report("refused", reason=str(refusal))
        except BaseException as error:  # The function may even call sys.exit.
            self.release()
            # A printed traceback would be taken for the job's own error.
            self.report("failed", reason=f"{describe_exception(error)}, in {where_raised(error)}")

    def prepare(self, saver: Saver, still_for: float, patience: float) -> None:
        tracker = saver.tracker
        self.report("stopping")
        stays_in_place = tracker.await_whole_state(still_for, patience)
        error = getattr(sys, "last_value", None)
        if error is not None and not is_loss_of_peer(error):
            raise RefusalError("it has failed itself")
        self.step = saver.prepare()
        optimizers = tracker.optimizers()
        if tracker.snapshot is not None:
            tensors.digest(optimizers)  # This small copy shows within seconds whether the GPU can be read at all.
            self.report("checking")
            tensors.check_finite(optimizers, tracker.snapshot.copies)
        self.stays_in_place = stays_in_place
        self.report("ready")

    def save(self, saver: Saver, stays_in_place: Callable[[], bool]) -> None:
        self.stays_in_place = None
        self.report("saving")
        snapshot = saver.tracker.snapshot
        journal = Journal(_hold.journal_path())
        state_of_step = snapshot.in_place() if snapshot else contextlib.nullcontext()
        with state_of_step, alone.without_other_ranks(), _checkpoints.unreported(), journal.recording():
            saver.save()
        if not stays_in_place():
            raise RefusalError("it moved on while it was being saved")
        journal.commit()
        paths = journal.existing_paths()
        files = [path for path in paths if not any(other.startswith(path + "/") for other in paths)]
        path = os.path.commonpath(files) if files else ""
        self.report("saved", step=self.step, steps=step_counter.steps, path=path[:MAX_PATH_LENGTH])

    def release(self) -> None:
        """Let the training go on."""
        self.stays_in_place = None
        if self.saver is not None:
            self.saver.tracker.is_asked_to_stop = False

    def report(self, stage: str, **details: object) -> None:
        state = {"request": self.request, "stage": stage, **details}
        link.set_status("rescue state", f"rescue state {json.dumps(state, ensure_ascii=False)}")


rescuer = Rescuer()


def is_loss_of_peer(error: BaseException) -> bool:
    """Recognise the exceptions that gloo and NCCL raise in a healthy rank when another rank has died."""
    return "gloo" in str(error) or "remote process exited" in str(error)


def on_training_thread(method: Function) -> Function:
    """Wrap a function that follows the training. An error in it must not reach the job, but it ends the offer."""

    def guarded(*args: object, **kwargs: object) -> Any:
        if rescuer.saver is None:
            return None
        tracker = rescuer.saver.tracker
        refusal_before = tracker.refusal
        result = None
        try:
            result = method(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            tracker.refusal = f"stepwatch cannot follow its updates ({describe_exception(error)})"
        if tracker.refusal != refusal_before:
            with ignore_errors:
                rescuer.offer()
        return result

    return guarded


@on_training_thread
def begin_update(optimizer: Any) -> None:
    if rescuer.saver is not None and not step_counter.is_initialising_state:
        rescuer.saver.tracker.begin_update(optimizer)


@on_training_thread
def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Begin the update, or do so after the closure, in which Lightning runs its forward and backward passes."""
    is_positional = len(args) > 1  # The optimizer itself comes first.
    closure = args[1] if is_positional else kwargs.get("closure")
    if not callable(closure):
        begin_update(optimizer)
        return None
    calls = 0

    def closure_then_update(*closure_args: object, **closure_kwargs: object) -> object:
        nonlocal calls
        result = closure(*closure_args, **closure_kwargs)
        calls += 1
        if calls == 1:  # L-BFGS calls its closure many times in one update.
            begin_update(optimizer)
        return result

    if is_positional:
        return (args[0], closure_then_update, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_update}


@on_training_thread
def after_step(_optimizer: Any, *_: object) -> None:
    if rescuer.saver is None or step_counter.is_initialising_state:
        return
    tracker = rescuer.saver.tracker
    tracker.end_update()
    if tracker.open_updates == 0 and not tracker.refusal:
        rescuer.saver.after_update()
        if tracker.updates in DIGESTED_UPDATES:
            rescuer.offer()


@on_training_thread
def before_ddp_forward(model: Any) -> None:
    if rescuer.saver is not None:
        rescuer.uses_ddp = rescuer.uses_ddp or model.process_group.size() == world_size()
        rescuer.saver.tracker.begin_forward()


@functools.cache
def watch_optimizers() -> None:
    optimizer_module = sys.modules["torch.optim.optimizer"]
    # Dynamo must be there before it can be told to skip the hooks. The first optimizer would import it anyway.
    __import__("torch._dynamo")
    disable = sys.modules["torch._dynamo"].disable
    optimizer_module.register_optimizer_step_pre_hook(disable(before_step))
    optimizer_module.register_optimizer_step_post_hook(disable(after_step))

    # DistributedDataParallel calls this private method in each forward pass, just before it broadcasts the buffers.
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    original: Any = getattr(ddp, "_check_sync_bufs_pre_fwd", None)

    def check_sync_bufs_pre_fwd(model: Any) -> Any:
        before_ddp_forward(model)
        return original(model)

    if original is not None:
        ddp._check_sync_bufs_pre_fwd = disable(check_sync_bufs_pre_fwd)
