"""Installs the hook in PyTorch. Each part is installed on its own, so a version that lacks one loses only that one."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from . import _checkpoints
from ._errors import ignore_errors, raised_by_signal_handler
from ._link import link
from ._page import BATCHES, COMPILES
from ._steps import counter
from ._wrap import Function, call_after, call_around, visible_wrappers

step_hooks: list[Any] = []


def after_step(optimizer: object, *_: object) -> None:
    try:  # This runs for every step, and a try costs less than ignore_errors.
        counter.after_step(optimizer)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise


def watch_optimizers(hook: Function) -> None:
    step_hooks.append(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook))


def counting(position: int) -> Function:
    return lambda *_args, **_kwargs: link.count(position)


def after_joining(group: Any) -> None:
    """Say which rank we are, since under mp.spawn and Lightning the environment does not."""
    if group is not None and group.size() > 1:
        link.open()
        link.say("rank", f"rank {group.rank()}")
        link.start_answering()  # Only PyTorch itself knows which collectives a rank has issued.


def watch_torch(torch: ModuleType) -> None:
    modules = sys.modules
    link.open()  # The supervisor should know of a crash before the first step too.
    with ignore_errors:
        watch_optimizers(after_step)
        link.say("hooked", "hooked")
    with ignore_errors:
        call_after(modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "__next__", counting(BATCHES))
    with ignore_errors:
        _checkpoints.watch_torch(modules["torch.serialization"])
    with ignore_errors:
        call_after(torch.nn.Module, "load_state_dict", _checkpoints.after_load_state_dict)
    with ignore_errors:
        call_after(torch.optim.Optimizer, "load_state_dict", counter.after_optimizer_load)
    with ignore_errors:
        call_after(torch.cuda.CUDAGraph, "capture_begin", counter.after_capture_begin)
        call_after(torch.cuda.CUDAGraph, "replay", counter.after_replay)
    with ignore_errors:
        call_after(modules["torch.distributed.distributed_c10d"], "_update_default_pg", after_joining)
    if "torch._dynamo" in modules:
        watch_dynamo(modules["torch._dynamo"])


def watch_state_initialisation(state_dict: ModuleType) -> None:
    call_around(state_dict, "_init_optim_state", counter.begin_state_initialisation)


def hidden_step_hook(dynamo: ModuleType) -> Function:
    """Only a step that is being compiled pays for the hiding, which costs more than the counting."""
    disabled = dynamo.disable(after_step)
    tracing = getattr(sys.modules["torch"].compiler, "is_dynamo_compiling", lambda: True)

    def hook(optimizer: object, *_: object) -> None:
        (disabled if tracing() else after_step)(optimizer)

    return hook


def watch_dynamo(dynamo: ModuleType) -> None:
    """Hide our functions from torch.compile. Doing so earlier would have cost the import of Dynamo."""
    if not step_hooks:
        return  # PyTorch is still being imported, and watch_torch will call this function again.
    step_hooks.pop().remove()  # Counting no steps is better than letting Dynamo trace our hook.
    with ignore_errors:
        watch_optimizers(hidden_step_hook(dynamo))
    while visible_wrappers:
        owner, name, wrapper = visible_wrappers.pop()
        if getattr(owner, name) is wrapper:  # Otherwise the job has put its own function there since.
            with ignore_errors:
                setattr(owner, name, dynamo.disable(wrapper, recursive=False))
    # Callbacks that are registered in the usual way would be lost in torch.compiler.reset().
    for name in ("run_start_callbacks", "run_end_callbacks"):
        call_after(dynamo.callback_handler, name, counting(COMPILES))
