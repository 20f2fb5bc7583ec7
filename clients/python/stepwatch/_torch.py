"""Installs the hook in PyTorch, and hides the hook from torch.compile.

Each part is installed on its own, so a version of PyTorch that lacks some function loses only the part that needs it.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from . import _checkpoints, _gloo, _recorders
from ._errors import ignore_errors, raised_by_signal_handler
from ._link import link
from ._page import BATCHES, COMPILES
from ._steps import step_counter
from ._wrap import Function, call_after, call_around, wrappers_to_hide

# This list holds the handle with which the registered step hook can be removed. It is empty until there is such a hook.
step_hook_handles: list[Any] = []


def after_step(optimizer: object, *_: object) -> None:
    try:  # This runs for every step, and a try costs less than ignore_errors.
        step_counter.after_step(optimizer)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise


def register_step_hook(hook: Function) -> None:
    step_hook_handles.append(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook))


def make_counting_callback(counter: int) -> Function:
    return lambda *_args, **_kwargs: link.add_to_counter(counter)


def after_init_process_group(group: Any) -> None:
    """Report this process's rank. Under mp.spawn and Lightning, the environment does not name the rank."""
    if group is None:
        _recorders.forget_entries()
    elif group.size() > 1:
        link.open()
        link.set_status("rank", f"rank {group.rank()}")
        link.start_answering()  # Only PyTorch itself knows which collectives a rank has issued.
        _gloo.watch_transfers()


def after_cuda_init() -> None:
    """Start the answering thread, which shows whether the main thread still returns from its calls to the GPU."""
    with ignore_errors:
        link.open(at_once=True)
        link.start_answering()


def watch_torch(torch: ModuleType) -> None:
    """Count steps and batches, and watch checkpoints, CUDA, its graphs and the default process group."""
    modules = sys.modules
    link.open()  # The supervisor should know of a crash before the first step too.
    with ignore_errors:
        register_step_hook(after_step)
        link.set_status("hooked", "hooked")
    with ignore_errors:
        loader_iterator = modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
        call_after(loader_iterator, "__next__", make_counting_callback(BATCHES))
    with ignore_errors:
        _checkpoints.watch_serialization(modules["torch.serialization"])
    with ignore_errors:
        call_after(torch.nn.Module, "load_state_dict", _checkpoints.after_load_state_dict)
    with ignore_errors:
        call_after(torch.optim.Optimizer, "load_state_dict", step_counter.after_optimizer_load)
    with ignore_errors:
        call_after(torch.cuda.CUDAGraph, "capture_begin", step_counter.after_capture_begin)
        call_after(torch.cuda.CUDAGraph, "replay", step_counter.after_replay)
    with ignore_errors:
        torch.cuda._lazy_call(after_cuda_init)
    with ignore_errors:
        call_after(modules["torch.distributed.distributed_c10d"], "_update_default_pg", after_init_process_group)
    if "torch._dynamo" in modules:
        watch_dynamo(modules["torch._dynamo"])
    if "stepwatch._rescue.script" in modules:  # The script has called on_rescue before it has imported PyTorch.
        modules["stepwatch._rescue.hooks"].watch_optimizers()


def watch_state_initialisation(state_dict: ModuleType) -> None:
    call_around(state_dict, "_init_optim_state", step_counter.begin_state_initialisation)


def make_untraced_step_hook(dynamo: ModuleType) -> Function:
    """Return a step hook that Dynamo does not trace.

    Disabling Dynamo costs more than counting a step, so the hook does that only in a step that is being compiled.
    """
    untraced_after_step = dynamo.disable(after_step)
    is_compiling = getattr(sys.modules["torch"].compiler, "is_dynamo_compiling", lambda: True)

    def hook(optimizer: object, *_: object) -> None:
        (untraced_after_step if is_compiling() else after_step)(optimizer)

    return hook


def watch_dynamo(dynamo: ModuleType) -> None:
    """Hide the hook's functions from torch.compile, and count compilations.

    Hiding needs Dynamo, whose import is slow, so this function runs only once the job has imported Dynamo itself.
    """
    if not step_hook_handles:
        return  # PyTorch is still being imported, and watch_torch will call this function again.
    step_hook_handles.pop().remove()  # Counting no steps is better than letting Dynamo trace the hook.
    with ignore_errors:
        register_step_hook(make_untraced_step_hook(dynamo))
    _gloo.hide_from_dynamo()
    while wrappers_to_hide:
        owner, name, wrapper = wrappers_to_hide.pop()
        if getattr(owner, name) is wrapper:  # Otherwise the job has since put its own function there.
            with ignore_errors:
                setattr(owner, name, dynamo.disable(wrapper, recursive=False))
    # Callbacks that are registered in the usual way would be lost in torch.compiler.reset().
    for name in ("run_start_callbacks", "run_end_callbacks"):
        call_after(dynamo.callback_handler, name, make_counting_callback(COMPILES))
