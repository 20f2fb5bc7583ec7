"""Rescues Lightning's Trainer, with the checkpoint that a ModelCheckpoint would have written after the last step."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from types import ModuleType
from typing import Any

from .._wrap import call_after, call_around
from . import RefusalError
from .hooks import refuse_on_error, set_saver
from .rescuer import Saver, rescuer
from .script import ScriptSaver
from .tracker import Tracker

# These strategies keep the full state in each rank.
WHOLE_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy"}


class LightningSaver(Saver):
    def __init__(self, trainer: Any) -> None:
        super().__init__(Tracker(trainer.lightning_module))
        self.trainer = weakref.ref(trainer)
        # counters has the entries of a checkpoint that move on as soon as the next batch is fetched.
        self.counters: dict[str, Any] = {}
        strategy_classes = {owner.__name__ for owner in type(trainer.strategy).__mro__}
        checkpoint_io = trainer.strategy.checkpoint_io
        checkpoint_io = getattr(checkpoint_io, "checkpoint_io", None) or checkpoint_io  # AsyncCheckpointIO wraps one.
        if "DeepSpeedStrategy" in strategy_classes or not strategy_classes & WHOLE_STRATEGIES:
            self.tracker.refusal = f"its state is sharded by {type(trainer.strategy).__name__}"
        elif type(checkpoint_io).__name__ != "TorchCheckpointIO":
            self.tracker.refusal = f"its checkpoints have the format of {type(checkpoint_io).__name__}"

    def keep_counters(self, trainer: Any) -> None:
        self.counters = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "loops": copy.deepcopy(trainer._checkpoint_connector._get_loops_state_dict()),
        }

    def choose_path(self, trainer: Any) -> tuple[str, Any]:
        """Return the path from which the job's usual resume loads, and the callback whose "last" file that path is."""
        connector = trainer._checkpoint_connector
        callbacks = [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)]
        resumed_from = str(trainer.ckpt_path or "")
        resumed_from_hpc_ckpt = os.path.basename(resumed_from).startswith("hpc_ckpt_")
        for callback in callbacks:
            if callback.save_last and not resumed_from_hpc_ckpt:
                return last_path(callback, resumed_from), callback
        is_under_slurm = type(trainer._accelerator_connector.cluster_environment).__name__ == "SLURMEnvironment"
        if resumed_from_hpc_ckpt or (is_under_slurm and not resumed_from):
            return connector.hpc_save_path(trainer.default_root_dir), None
        if not callbacks:
            raise RefusalError("its Trainer has no folder for checkpoints; give the Trainer a ModelCheckpoint callback")
        name = "epoch={epoch}-step={global_step}".format(**self.counters) + callbacks[0].FILE_EXTENSION
        path = os.path.join(callbacks[0].dirpath, name)
        if os.path.exists(path):
            raise RefusalError(f"{path} already exists for this step")
        return path, None

    def prepare(self) -> int:
        trainer = self.trainer()
        if trainer is None or trainer.state.fn != "fit" or trainer.state.finished:
            raise RefusalError("its training has ended")
        path, _callback = self.choose_path(trainer)
        if "://" in path:
            raise RefusalError(f"its checkpoints go to {path}, where a failed rescue could not be undone")
        return int(self.counters["global_step"])

    def save(self) -> None:
        trainer: Any = self.trainer()
        path, callback = self.choose_path(trainer)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint.update(copy.deepcopy(self.counters))
        complete_epoch_after_last_batch(checkpoint["loops"]["fit_loop"])
        if callback is not None:  # Without this, the resumed job would go on with last-v1.ckpt.
            checkpoint["callbacks"][callback.state_key]["last_model_path"] = path
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.islink(path):  # With save_last="link", the target is another checkpoint, which must stay as it is.
            os.remove(path)
        sys.modules["torch"].save(checkpoint, path)


def complete_epoch_after_last_batch(fit_loop: dict[str, Any]) -> None:
    """Turn the counters from the end of an epoch's last batch into those from between two epochs.

    Lightning skips the rest of that epoch in either case. But it would not count the start of the next epoch, and a
    resume from any later checkpoint of that epoch would do the epoch's first batches twice.
    """
    batches = fit_loop["epoch_loop.batch_progress"]
    if not batches["is_last_batch"] or batches["current"]["ready"] == 0:
        return
    batches["is_last_batch"] = False
    batches["current"] = dict.fromkeys(batches["current"], 0)
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"])
    epochs = fit_loop["epoch_progress"]
    for scope in ("current", "total"):
        epochs[scope] = dict.fromkeys(epochs[scope], epochs[scope]["processed"] + 1)
    fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1


def last_path(callback: Any, resumed_from: str) -> str:
    """Return the callback's last.ckpt. Like the callback, take last-v1.ckpt if another training has left that name."""
    if callback.last_model_path:
        return str(callback.last_model_path)
    version = None
    while True:
        path = str(callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST, ver=version))
        is_own = os.path.realpath(path) == os.path.realpath(resumed_from)
        if is_own or not os.path.lexists(path) or not getattr(callback, "_enable_version_counter", True):
            return path
        version = (version or 0) + 1


def before_fit(loop: Any) -> None:
    if not isinstance(rescuer.saver, ScriptSaver):
        set_saver(LightningSaver(loop.trainer))


@refuse_on_error
def after_batch(connector: Any) -> None:
    saver = rescuer.saver
    if isinstance(saver, LightningSaver) and connector.trainer.training and saver.tracker.is_step_open():
        saver.keep_counters(connector.trainer)
        saver.tracker.end_step()


@refuse_on_error
def after_epoch_start(loop: Any, *_args: object) -> None:
    """Move the counters on to the new epoch, because the hooks at the end of the last epoch have changed the state."""
    saver = rescuer.saver
    if isinstance(saver, LightningSaver) and saver.counters and not saver.tracker.refusal:
        saver.tracker.reopen_step()
        saver.keep_counters(loop.trainer)
        saver.tracker.end_step()


@refuse_on_error
def before_evaluation(*_args: object) -> None:
    if isinstance(rescuer.saver, LightningSaver):
        rescuer.saver.tracker.begin_evaluation()


def watch_trainer(module: ModuleType) -> None:
    """Watch the trainer of lightning.pytorch or of pytorch_lightning. A callback would show in the user's logs."""
    call_after(module._FitLoop, "reset", before_fit)
    call_after(module._LoggerConnector, "on_batch_end", after_batch)
    call_after(module._TrainingEpochLoop, "on_run_start", after_epoch_start)
    call_around(module._EvaluationLoop, "on_run_start", before_evaluation)
