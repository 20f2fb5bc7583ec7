"""Installs the parts of the hook that concern Hugging Face's Trainer and Lightning's."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from . import _checkpoints
from ._wrap import OnFinish, call_around


def is_rescue_on() -> bool:
    return os.environ.get("STEPWATCH_RESCUE_TRAINERS") == "on"


def watch_transformers(module: ModuleType) -> None:
    def before_save(trainer: Any, *_args: object, **_kwargs: object) -> OnFinish | None:
        """Name the whole folder as being written, since the Trainer can also get stuck between two of its files."""
        if not trainer.args.should_save or trainer.hp_search_backend is not None:
            return None
        folder = os.path.join(trainer._get_output_dir(trial=None), f"checkpoint-{trainer.state.global_step}")
        return _checkpoints.report_write_started(os.path.abspath(folder))

    call_around(module.Trainer, "_save_checkpoint", before_save)
    if is_rescue_on():
        from ._rescue import transformers

        transformers.watch_trainer(module)


def watch_lightning(module: ModuleType) -> None:
    if is_rescue_on():
        from ._rescue import lightning

        lightning.watch_trainer(module)
