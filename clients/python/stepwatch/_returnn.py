"""Takes the place of RETURNN's train proc manager: switches it off, and tells the supervisor what it went by."""

from __future__ import annotations

import json
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from ._link import link
from ._wrap import call_after


def in_main() -> bool:
    """RETURNN's tools read the same configurations, and train nothing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "main" and frame.f_code.co_filename.endswith("returnn/__main__.py"):
            return True
        frame = frame.f_back
    return False


def after_configuration(_log: object, config: Any) -> None:
    if not in_main():
        return
    model = config.value("model", "")
    task = config.value("task", "train")
    unmanaged = ""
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
    link.say("returnn", f"returnn {json.dumps(training, ensure_ascii=False)}")


def watch_returnn(log: ModuleType) -> None:
    """Hook Log.init_by_config, which RETURNN calls as soon as its configuration is complete."""
    if os.environ.get("STEPWATCH_RESTARTS") != "off" and hasattr(log.Log, "init_by_config"):
        call_after(log.Log, "init_by_config", after_configuration)
        os.environ["__RETURNN_PROC_MANAGED"] = "1"
