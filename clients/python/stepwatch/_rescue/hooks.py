"""Tells the tracker of each update, through the hooks of PyTorch's optimizers and of DistributedDataParallel."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .._errors import describe_exception, ignore_errors, raised_by_signal_handler
from .._steps import step_counter
from .._wrap import Function, OnFinish, call_around
from .rescuer import Saver, rescuer
from .tracker import DIGESTED_UPDATES, world_size


def set_saver(saver: Saver) -> None:
    """Begin to follow a training, in the place of any earlier one."""
    rescuer.saver = saver
    if saver.tracker.refusal:
        rescuer.offer()
    if "torch" in sys.modules:
        refuse_on_error(watch_optimizers)()


def refuse_on_error(method: Function) -> Function:
    """Wrap a function that follows the training. An error in it must not reach the job, but it ends the offer."""

    def guarded(*args: object, **kwargs: object) -> Any:
        if rescuer.saver is None:
            return None
        tracker = rescuer.saver.tracker
        refusal_before = tracker.refusal
        result = None
        try:
            result = method(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            tracker.refusal = f"stepwatch cannot follow its updates ({describe_exception(error)})"
        if tracker.refusal != refusal_before:
            with ignore_errors:
                rescuer.offer()
        return result

    return guarded


@refuse_on_error
def begin_update(optimizer: Any) -> None:
    if rescuer.saver is not None and not step_counter.is_initialising_state:
        rescuer.saver.tracker.begin_update(optimizer)


@refuse_on_error
def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Begin the update, or do so after the closure, in which Lightning runs its forward and backward passes."""
    is_positional = len(args) > 1  # The optimizer itself comes first.
    closure = args[1] if is_positional else kwargs.get("closure")
    if not callable(closure):
        begin_update(optimizer)
        return None
    calls = 0

    def closure_then_update(*closure_args: object, **closure_kwargs: object) -> object:
        nonlocal calls
        result = closure(*closure_args, **closure_kwargs)
        calls += 1
        if calls == 1:  # L-BFGS calls its closure many times in one update.
            begin_update(optimizer)
        return result

    if is_positional:
        return (args[0], closure_then_update, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_update}


@refuse_on_error
def after_step(_optimizer: Any, *_: object) -> None:
    if rescuer.saver is None or step_counter.is_initialising_state:
        return
    tracker = rescuer.saver.tracker
    tracker.end_update()
    if tracker.open_updates == 0 and not tracker.refusal:
        rescuer.saver.after_update()
        if tracker.updates in DIGESTED_UPDATES:
            rescuer.offer()


@refuse_on_error
def before_scaler_step(scaler: Any, optimizer: Any, *_args: object, **_kwargs: object) -> OnFinish | None:
    """Treat a step that a GradScaler skips as an update, since the script's bookkeeping follows it as usual."""
    if rescuer.saver is None or not scaler.is_enabled():
        return None
    tracker = rescuer.saver.tracker
    tracker.uses_scaler = True
    updates_before = tracker.updates

    def after_scaler_step(succeeded: bool) -> None:
        if succeeded and tracker.updates == updates_before:
            begin_update(optimizer)
            after_step(optimizer)

    return after_scaler_step


@refuse_on_error
def before_ddp_forward(model: Any) -> None:
    if rescuer.saver is not None:
        rescuer.uses_ddp = rescuer.uses_ddp or model.process_group.size() == world_size()
        rescuer.saver.tracker.begin_forward()


@functools.cache
def watch_optimizers() -> None:
    optimizer_module = sys.modules["torch.optim.optimizer"]
    # Dynamo must be there before it can be told to skip the hooks. The first optimizer would import it anyway.
    __import__("torch._dynamo")
    disable = sys.modules["torch._dynamo"].disable
    optimizer_module.register_optimizer_step_pre_hook(disable(before_step))
    optimizer_module.register_optimizer_step_post_hook(disable(after_step))
    call_around(getattr(sys.modules["torch"].amp, "GradScaler", None), "step", disable(before_scaler_step))

    # DistributedDataParallel calls this private method in each forward pass, just before it broadcasts the buffers.
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    original: Any = getattr(ddp, "_check_sync_bufs_pre_fwd", None)

    def check_sync_bufs_pre_fwd(model: Any) -> Any:
        before_ddp_forward(model)
        return original(model)

    if original is not None:
        ddp._check_sync_bufs_pre_fwd = disable(check_sync_bufs_pre_fwd)
