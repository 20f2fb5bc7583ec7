"""Rescues Hugging Face's Trainer, by having it write its usual checkpoint-N under a hidden name first."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import weakref
from types import ModuleType
from typing import Any

from .._wrap import call_after, call_around
from . import RefusalError
from .hooks import refuse_on_error, set_saver
from .journal import hidden_name_in
from .no_collectives import replaced_in_this_thread
from .rescuer import Saver, rescuer
from .script import ScriptSaver
from .tracker import Tracker

# The Trainer writes this file last.
STATE_FILE = "trainer_state.json"


class TransformersSaver(Saver):
    def __init__(self, trainer: Any) -> None:
        super().__init__(Tracker(trainer.model))
        self.trainer = weakref.ref(trainer)
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            self.tracker.refusal = "its state is sharded by DeepSpeed or FSDP"
        elif trainer.args.save_on_each_node and trainer.args.world_size > 1:
            self.tracker.refusal = "with save_on_each_node, one rank cannot write the checkpoints of the other nodes"
        elif trainer.hp_search_backend is not None:
            self.tracker.refusal = "it is a trial of a hyperparameter search"

    def folder(self) -> str:
        trainer: Any = self.trainer()
        return os.path.abspath(os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}"))

    def prepare(self) -> int:
        trainer = self.trainer()
        if trainer is None or not trainer.is_in_train or trainer.control.should_training_stop:
            # A Trainer that resumes from its last step makes one step too many.
            raise RefusalError("its training has ended")
        if os.path.exists(os.path.join(self.folder(), STATE_FILE)):
            raise RefusalError(f"{self.folder()} already exists for this step")
        return int(trainer.state.global_step)

    def save(self) -> None:
        trainer: Any = self.trainer()
        folder = self.folder()
        staging = hidden_name_in(os.path.dirname(folder), "rescue")
        # The copy differs from the trainer only where a save would need other ranks, or would go beyond this folder.
        # It finds no other checkpoint in the staging folder, so save_total_limit removes none.
        writer = copy.copy(trainer)
        writer.state = copy.deepcopy(trainer.state)
        writer.store_flos = lambda: None
        writer._push_from_checkpoint = lambda *_args, **_kwargs: None
        writer._get_output_dir = lambda *_args, **_kwargs: staging
        with contextlib.ExitStack() as stack:
            for owner in (*type(trainer.args).__mro__, *sys.modules["transformers"].PreTrainedModel.__mro__):
                for name in ("should_save", "should_save_on_this_rank"):
                    stack.enter_context(replaced_in_this_thread(owner, name, lambda *_args, **_kwargs: True))
            writer._save_checkpoint(trainer.model_wrapped, trial=None)
        staged = os.path.join(staging, os.path.basename(folder))
        if os.path.exists(folder):  # Another rank got stuck while it was writing the same step.
            os.rename(folder, hidden_name_in(os.path.dirname(folder), "half-written"))
        os.rename(staged, folder)
        os.rmdir(staging)


def before_training(trainer: Any, *_args: object, **_kwargs: object) -> None:
    """Begin to follow a training. Its model is final only by now, since model_init and a resume can replace it."""
    if not isinstance(rescuer.saver, ScriptSaver):
        set_saver(TransformersSaver(trainer))


@refuse_on_error
def after_step_end(*_args: object, **_kwargs: object) -> None:
    if isinstance(rescuer.saver, TransformersSaver):
        rescuer.saver.tracker.end_step()


@refuse_on_error
def before_evaluation(*_args: object, **_kwargs: object) -> None:
    if isinstance(rescuer.saver, TransformersSaver):
        rescuer.saver.tracker.begin_evaluation()


def watch_trainer(module: ModuleType) -> None:
    # Each training calls set_initial_training_values once. Subclasses rarely override that method.
    call_after(module.Trainer, "set_initial_training_values", before_training)
    call_after(module.CallbackHandler, "on_step_end", after_step_end)
    call_around(module.Trainer, "_evaluate", before_evaluation)
