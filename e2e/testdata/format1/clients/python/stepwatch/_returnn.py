"""Takes the place of RETURNN's train proc manager: switches it off, and tells the supervisor what it went by."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from ._link import link
from ._wrap import wrap


def in_main() -> bool:
    """RETURNN's tools read the same configurations, and train nothing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "main" and frame.f_code.co_filename.endswith("returnn/__main__.py"):
            return True
        frame = frame.f_back
    return False


def configured(_log: object, config: Any = None, *_: object) -> None:
    with contextlib.suppress(Exception):
        if not in_main():
            return
        model, task, unmanaged = config.value("model", ""), config.value("task", "train"), ""
        if task != "train":
            unmanaged = f"its task is {task}"
        elif config.value("start_epoch", "auto") != "auto":
            unmanaged = "start_epoch is fixed"
        training = {
            "model": os.path.join(os.getcwd(), model) if model else "",
            "epochs": max(config.int("num_epochs", 5), config.int("load_epoch", 0)),
            "unmanaged": unmanaged,
        }
        link.open()
        link.say(f"returnn {json.dumps(training, ensure_ascii=False)}")


def imported(module: ModuleType) -> None:
    """Called with returnn.log, which is set up from the configuration as soon as that is complete."""
    if os.environ.get("STEPWATCH_RESTARTS") != "off":
        wrap(module.Log, "init_by_config", configured)
        os.environ["__RETURNN_PROC_MANAGED"] = "1"
