"""Counts the steps of Keras 3 on any backend, and reports what Keras saves and loads.

The hook wraps the list that calls a model's callbacks. A callback of the hook's own would be visible to the job, and
would make Keras wait for the device after each batch.
"""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from . import _checkpoints
from ._errors import ignore_errors
from ._link import link
from ._page import BATCHES
from ._steps import MAX_WARMUP_STEPS, step_counter
from ._wrap import OnFinish, call_after, call_around


def stored_step(model: Any) -> int:
    """Return the number of batches on which a model's optimizer has trained."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)  # Mixed precision wraps the optimizer.
    # With gradient accumulation, "iterations" divides this variable, which would run a computation on the device.
    variable = optimizer._iterations if hasattr(optimizer, "_iterations") else optimizer.iterations
    return int(variable.numpy())


def prepare_counting(model: Any) -> None:
    """Find the origin before the first steps. No step is under way then, so reading the count waits for nothing."""
    if step_counter.steps > MAX_WARMUP_STEPS:
        return
    was_read = False
    with ignore_errors:
        step_counter.resume_at(stored_step(model))
        was_read = True
    if not was_read:
        step_counter.report_unknown_origin()
    link.name_stepping_thread()
    link.set_status("hooked", "hooked")


def begin_training_call(*_args: object, **_kwargs: object) -> OnFinish:
    """Leave the counting to this module until the result is called, since a train_step may use torch.optim or optax."""
    step_counter.keras_calls += 1

    def finish_training_call(_succeeded: bool) -> None:
        step_counter.keras_calls -= 1

    return finish_training_call


def before_train_on_batch(model: Any, *_args: object, **_kwargs: object) -> OnFinish:
    prepare_counting(model)
    finish_training_call = begin_training_call()

    def finish_batch(succeeded: bool) -> None:
        finish_training_call(succeeded)
        if succeeded:
            step_counter.count_step(id(model))

    return finish_batch


def after_train_begin(callbacks: Any, *_args: object, **_kwargs: object) -> None:
    """Begin to count a fit. A callback such as BackupAndRestore has loaded its checkpoint by now."""
    if step_counter.keras_calls > 0:  # A training loop of the job's own may use a list of callbacks too.
        step_counter.stepped_ids.clear()
        prepare_counting(callbacks.model)


def after_epoch_begin(_callbacks: object, epoch: int, *_args: object, **_kwargs: object) -> None:
    """Notice a fit that begins at a later epoch with a fresh optimizer. Such a job has resumed in its own way."""
    if epoch > 0 and step_counter.origin + step_counter.steps == 0:
        step_counter.report_unknown_origin()


def after_train_batch_begin(callbacks: Any, batch: int, *_args: object, **_kwargs: object) -> None:
    # The number that Keras passes at a batch's end is that of the first or of the last step, depending on its version.
    callbacks._stepwatch_batch = batch


def before_train_batch_end(callbacks: Any, *_args: object, **_kwargs: object) -> None:
    """Count the steps of one execution, before a callback can save them or hang."""
    if step_counter.keras_calls == 0:
        link.add_to_counter(BATCHES)
        return
    steps = callbacks.model.steps_per_execution
    steps_in_epoch = callbacks.params.get("steps")
    if steps > 1 and steps_in_epoch:  # An epoch's last execution can be shorter.
        steps = max(min(steps, steps_in_epoch - callbacks._stepwatch_batch), 1)
    step_counter.count_step(id(callbacks.model), steps)


def count_batch(*_args: object, **_kwargs: object) -> None:
    link.add_to_counter(BATCHES)


def watch_keras(keras: ModuleType) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        return
    link.open()  # The supervisor should know of a crash before the first step too.
    callback_list = keras.callbacks.CallbackList
    call_after(callback_list, "on_train_begin", after_train_begin)
    call_after(callback_list, "on_epoch_begin", after_epoch_begin)
    call_after(callback_list, "on_train_batch_begin", after_train_batch_begin)
    call_around(callback_list, "on_train_batch_end", before_train_batch_end)
    call_after(callback_list, "on_test_batch_end", count_batch)
    call_after(callback_list, "on_predict_batch_end", count_batch)
    trainer = next(base for base in keras.Model.__mro__ if "fit" in vars(base))  # Each backend has its own trainer.
    call_around(trainer, "fit", begin_training_call)
    call_around(trainer, "train_on_batch", before_train_on_batch)
    call_after(trainer, "test_on_batch", count_batch)
    call_after(trainer, "predict_on_batch", count_batch)
    call_after(keras.layers.Layer, "set_weights", after_weights_set)
    call_after(keras.Model, "set_state_tree", after_weights_set)


def after_weights_set(*_args: object, **_kwargs: object) -> None:
    """Report weights that may have come from a checkpoint in a format of the job's own."""
    if step_counter.steps == 0:
        step_counter.report_unknown_origin()


def watch_saving(saving_api: ModuleType) -> None:
    """Watch Keras's saves and loads, before Keras imports these functions from their module."""

    # The parameters have Keras's names, since the job may pass them by keyword.
    def before_save(model: object, filepath: object, *_args: object, **_kwargs: object) -> OnFinish | None:
        if not link.is_open:
            return None
        path = _checkpoints.local_path(filepath)
        return _checkpoints.begin_writing(_checkpoints.prepare_save_report(path), path)

    def after_load_model(filepath: object, *_args: object, **_kwargs: object) -> None:
        path = _checkpoints.local_path(filepath)
        # A folder keeps its modification time when the files in it are written again.
        _checkpoints.report_load(path if path is not None and os.path.isfile(path) else None)

    def after_load_weights(model: object, filepath: object, *_args: object, **_kwargs: object) -> None:
        after_load_model(filepath)

    call_after(saving_api, "load_model", after_load_model)
    call_after(saving_api, "load_weights", after_load_weights)
    call_around(saving_api, "save_model", before_save)
    call_around(saving_api, "save_weights", before_save)
