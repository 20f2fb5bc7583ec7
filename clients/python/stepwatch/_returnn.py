"""Lets stepwatch take the place of RETURNN's train proc manager, which restarts a training that has crashed.

This module switches that manager off, and sends the supervisor the settings by which the manager would have decided.
"""

from __future__ import annotations

import json
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from ._link import link
from ._wrap import call_after


def is_called_from_returnn_main() -> bool:
    """Tell RETURNN's main program from its tools, which read the same configurations but train nothing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "main" and frame.f_code.co_filename.endswith("returnn/__main__.py"):
            return True
        frame = frame.f_back
    return False


def after_configuration(_log: object, config: Any) -> None:
    if not is_called_from_returnn_main():
        return
    model = config.value("model", "")
    task = config.value("task", "train")
    # why_unmanaged says why RETURNN's manager would not have restarted this job, if that is so.
    why_unmanaged = ""
    if task != "train":
        why_unmanaged = f"its task is {task}"
    elif config.value("start_epoch", "auto") != "auto":
        why_unmanaged = "start_epoch is fixed"
    training = {
        "model": os.path.join(os.getcwd(), model) if model else "",
        "epochs": max(config.int("num_epochs", 5), config.int("load_epoch", 0)),
        "unmanaged": why_unmanaged,
        "resubmits": config.bool("stop_for_resubmission_when_low_time_left", False),
    }
    link.open()
    link.set_status("returnn", f"returnn {json.dumps(training, ensure_ascii=False)}")


def watch_returnn(log: ModuleType) -> None:
    """Hook Log.init_by_config, which RETURNN calls as soon as its configuration is complete."""
    if os.environ.get("STEPWATCH_RESTARTS") != "off" and hasattr(log.Log, "init_by_config"):
        call_after(log.Log, "init_by_config", after_configuration)
        os.environ["__RETURNN_PROC_MANAGED"] = "1"
