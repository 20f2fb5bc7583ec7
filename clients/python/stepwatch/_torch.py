"""Counts PyTorch's optimizer steps, loader batches, saves and compiles.

Each part is installed on its own, so that a version of PyTorch that lacks one loses only that one.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._link import BATCHES, COMPILES, OPTIMIZER, SAVES, link

Function = Callable[..., Any]

stepped: set[int] = set()  # the optimizers that have had their turn in the current step
step_hooks: list[Any] = []
wrappers: list[tuple[object, str, Function]] = []


def after_step(optimizer: object, *_: object) -> None:
    # A GAN steps two optimizers, and ZeRO one inside the other. A step ends when one comes again.
    if not stepped or id(optimizer) in stepped:
        stepped.clear()
        link.count(OPTIMIZER)
    stepped.add(id(optimizer))


def watch_optimizers(hook: Function) -> None:
    step_hooks.append(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook))
    while len(step_hooks) > 1:
        step_hooks.pop(0).remove()


def wrap(owner: object, name: str, after: Function, before: Function | None = None) -> None:
    """Call `before` and `after` around a function. `after` gets its arguments, unless it has raised."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        if before is not None:
            before()
        result = original(*args, **kwargs)
        after(*args)
        return result

    setattr(owner, name, wrapper)
    wrappers.append((owner, name, wrapper))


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
            wrap(modules["torch.serialization"], name, counting(SAVES), counting(SAVES))
    with contextlib.suppress(Exception):
        wrap(modules["torch.distributed.distributed_c10d"], "_update_default_pg", joined)


def dynamo_imported(dynamo: ModuleType) -> None:
    """Hide our functions from torch.compile. Doing so earlier would have cost the import of Dynamo."""
    try:
        watch_optimizers(dynamo.disable(after_step))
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
