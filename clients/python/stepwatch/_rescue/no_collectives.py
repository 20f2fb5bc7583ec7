"""Lets a save function that was written for all ranks run in one rank, while the others are stuck or gone."""

from __future__ import annotations

import _thread
import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from .._wrap import Function

# The methods of ProcessGroup whose names begin like this need other ranks.
COLLECTIVE_PREFIXES = (
    "allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "broadcast", "gather", "scatter",
    "reduce", "_reduce", "send", "recv",
)  # fmt: skip


@contextlib.contextmanager
def replaced_in_this_thread(owner: object, name: str, replacement: Function) -> Iterator[None]:
    """Replace a function, a method or a property for the length of a block. Other threads still get the original."""
    if name not in vars(owner):
        yield
        return
    stored = inspect.getattr_static(owner, name)
    original: Any = stored.fget if isinstance(stored, property) else getattr(owner, name)
    thread = _thread.get_ident()

    def choose(*args: object, **kwargs: object) -> object:
        return (replacement if _thread.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, property(choose) if isinstance(stored, property) else choose)
    try:
        yield
    finally:
        setattr(owner, name, stored)


class FinishedWork:
    """Stands in for the result of a barrier."""

    def wait(self, *_args: object, **_kwargs: object) -> bool:
        return True


def reject_collective(*_args: object, **_kwargs: object) -> None:
    raise RuntimeError("a rescue runs in one rank alone, so its function cannot call a collective")


@contextlib.contextmanager
def without_other_ranks() -> Iterator[None]:
    """Skip this thread's barriers and its waits for the whole GPU, and make its other collectives fail.

    Any of them would wait for ever. Worse, a collective could be matched with one that another rank has waiting.
    """
    torch = sys.modules.get("torch")
    replacements: list[tuple[object, str, Function]] = []
    if torch is not None:
        replacements.append((torch.cuda, "synchronize", lambda device=None: torch.cuda.current_stream().synchronize()))
        replacements.append((torch.cuda, "empty_cache", lambda: None))
    if torch is not None and torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        replacements += [
            (group, name, reject_collective) for name in dir(group) if name.startswith(COLLECTIVE_PREFIXES)
        ]
        for name in ("barrier", "monitored_barrier"):
            replacements.append((group, name, lambda *_args, **_kwargs: FinishedWork()))
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is not None:  # Accelerator.save_state writes the weights only in the main process.
        for name in ("is_main_process", "is_local_main_process"):
            replacements.append((accelerate.PartialState, name, lambda _state: True))
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(replaced_in_this_thread(owner, name, replacement))
        yield
