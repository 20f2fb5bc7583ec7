"""Counts PyTorch's optimizer steps, loader batches, saves and compiles, and notes what is loaded.

Each part is installed on its own, so that a version of PyTorch that lacks one loses only that one.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from types import ModuleType
from typing import Any

from ._link import BATCHES, COMPILES, OPTIMIZER, SAVES, link
from ._wrap import Function, wrap, wrappers

stepped: set[int] = set()  # the optimizers that have had their turn in the current step
step_hooks: list[Any] = []


class Story:
    """Where this process has begun, and how far it has come since."""

    origin = 0
    steps = 0
    loaded = False


def after_step(optimizer: object, *_: object) -> None:
    # A GAN steps two optimizers, and ZeRO one inside the other. A step ends when one comes again.
    if not stepped or id(optimizer) in stepped:
        stepped.clear()
        link.count(OPTIMIZER, 1 if Story.steps else 1 + Story.origin)
        Story.steps += 1
    stepped.add(id(optimizer))


def loaded(*_: object) -> None:
    if not Story.loaded and not Story.steps:
        Story.loaded = True
        link.say("loaded")


def optimizer_loaded(_optimizer: object, state: Any = None, *_: object) -> None:
    """Count on from the optimizer's own count, if it keeps one. A step could not read that: it may be on a GPU."""
    loaded()
    with contextlib.suppress(Exception):
        if not Story.steps:
            Story.origin = max(Story.origin, int(next(iter(state["state"].values()))["step"]))
            link.say(f"origin {Story.origin} optimizer")


def announce_saves(serialization: Any) -> None:
    """Say when a file is opened for torch.save, and whether its name is new."""
    original = serialization._open_zipfile_writer

    def open_writer(target: Any, *args: object, **kwargs: object) -> object:
        with contextlib.suppress(Exception):
            path = os.path.abspath(target if isinstance(target, (str, os.PathLike)) else target.name)
            name = "" if os.path.exists(path) else " " + json.dumps(path)
            link.say("saved late" + name if Story.steps > 1 else "saved early")
        return original(target, *args, **kwargs)

    serialization._open_zipfile_writer = open_writer


def watch_optimizers(hook: Function) -> None:
    step_hooks.append(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook))
    while len(step_hooks) > 1:
        step_hooks.pop(0).remove()


def counting(counter: int) -> Function:
    return lambda *_: link.count(counter)


def joined(group: Any = None, *_: object) -> None:
    """Say which rank we are: under mp.spawn and Lightning the environment does not."""
    with contextlib.suppress(Exception):
        if group.size() > 1:
            link.open()
            link.say(f"rank {group.rank()}")


def torch_imported() -> None:
    modules = sys.modules
    link.open()  # now, so that a hang before the first step can be asked about
    with contextlib.suppress(Exception):
        watch_optimizers(after_step)
        link.announcements.append("hooked")
        link.say("hooked")
    with contextlib.suppress(Exception):
        wrap(modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "__next__", counting(BATCHES))
    for name in ("_save", "_legacy_save"):
        with contextlib.suppress(Exception):
            wrap(modules["torch.serialization"], name, lambda *_: None, counting(SAVES))
    with contextlib.suppress(Exception):
        announce_saves(modules["torch.serialization"])
    for name in ("_load", "_legacy_load"):
        with contextlib.suppress(Exception):
            wrap(modules["torch.serialization"], name, loaded)
    with contextlib.suppress(Exception):
        wrap(modules["torch.nn.modules.module"].Module, "load_state_dict", loaded)
    with contextlib.suppress(Exception):
        wrap(modules["torch.optim.optimizer"].Optimizer, "load_state_dict", optimizer_loaded)
    with contextlib.suppress(Exception):
        wrap(modules["torch.distributed.distributed_c10d"], "_update_default_pg", joined)


def hidden(dynamo: ModuleType) -> Function:
    """Only a step that is being compiled pays for the hiding, which costs more than the counting."""
    disabled = dynamo.disable(after_step)
    tracing = getattr(sys.modules["torch"].compiler, "is_dynamo_compiling", lambda: True)

    def hook(optimizer: object, *_: object) -> None:
        (disabled if tracing() else after_step)(optimizer)

    return hook


def dynamo_imported(dynamo: ModuleType) -> None:
    """Hide our functions from torch.compile. Doing so earlier would have cost the import of Dynamo."""
    try:
        watch_optimizers(hidden(dynamo))
    except Exception:
        while step_hooks:  # better no steps than a traced hook
            step_hooks.pop().remove()
    for owner, name, wrapper in wrappers:
        with contextlib.suppress(Exception):
            setattr(owner, name, dynamo.disable(wrapper, recursive=False))
    # Callbacks that are registered in the usual way would be lost in torch.compiler.reset().
    for name in ("run_start_callbacks", "run_end_callbacks"):
        with contextlib.suppress(Exception):
            wrap(dynamo.callback_handler, name, counting(COMPILES))


def imported(module: ModuleType) -> None:
    if module.__name__ == "torch":
        torch_imported()
    if "torch._dynamo" in sys.modules and link.announcements:
        dynamo_imported(sys.modules["torch._dynamo"])
