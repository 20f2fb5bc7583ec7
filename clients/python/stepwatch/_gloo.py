"""Watches gloo's sends and receives.

Older versions of PyTorch do not record these transfers. Newer ones record a transfer as unfinished until the job calls
wait(), since gloo itself learns of its end only in that call. So a transfer is known to be unfinished only while a
thread is inside its wait(), and only then is the transfer listed.
"""

from __future__ import annotations

import _thread
import functools
import sys
import weakref
from time import time_ns
from typing import Any

from ._errors import hide_frame, ignore_errors
from ._wrap import Function

# These are the methods of a process group that begin a transfer, each with the name of its operation.
OPERATION_NAMES = {"send": "send", "recv": "recv", "recv_anysource": "recv"}


class GroupCounts:
    def __init__(self) -> None:
        # transfers counts this process's sends and receives in the group.
        self.transfers = 0
        # surplus is how much the group's sequence number exceeds its number of collectives. Each rank has its own.
        self.surplus = 0


class Transfer:
    """A send or a receive. It keeps neither its tensor nor its process group alive."""

    def __init__(self, name: str, group: object, number: int, peer: int | None, tensor: Any) -> None:
        self.name = name
        self.group = weakref.ref(group)
        self.number = number
        # peer is a rank within the group, or None for a receive from any rank.
        self.peer = peer
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.created_ns = time_ns()
        # thread_id is the kernel's id of the thread that waits for the transfer, or 0 while no thread does.
        self.thread_id = 0


counts_by_group: weakref.WeakKeyDictionary[Any, GroupCounts] = weakref.WeakKeyDictionary()
# This holds the transfers whose wait() has not yet returned.
transfers_by_work: weakref.WeakKeyDictionary[Any, Transfer] = weakref.WeakKeyDictionary()


def open_transfers() -> list[Transfer]:
    """List the transfers that are not known to have finished, whether or not a thread is waiting for them."""
    works = [reference() for reference in transfers_by_work.keyrefs()]
    found = [transfers_by_work.get(work) for work in works if work is not None and not work.is_completed()]
    return [transfer for transfer in found if transfer is not None]


def has_gloo(group: object) -> bool:
    return "gloo" in sys.modules["torch.distributed.distributed_c10d"]._world.pg_backend_config.get(group, "")


def note_call(method_name: str, group: Any, sequence_before: int, work: object, args: tuple[Any, ...]) -> None:
    counts = counts_by_group.setdefault(group, GroupCounts())
    advance = group._get_sequence_number_for_group() - sequence_before
    if method_name == "monitored_barrier":  # This barrier is made of transfers, most of them on rank 0.
        counts.surplus += advance
        return
    tensor = args[0][0]
    if group._get_backend(tensor.device).name() != "gloo":
        return
    counts.transfers += 1
    counts.surplus += min(advance, 1)  # Any further advance comes from another thread.
    peer = None if method_name == "recv_anysource" else int(args[1])
    watch_waits()
    transfers_by_work[work] = Transfer(OPERATION_NAMES[method_name], group, counts.transfers, peer, tensor)


def replace_method(owner: type, name: str, wrapper: Function) -> None:
    """Replace a method of a class that is written in C++. The wrapper's first parameter must be the instance.

    In a subclass that is written in Python, pybind11 takes the wrapper for an override. It ends the resulting recursion
    only if the code that calls the original has the method's name.
    """
    functools.update_wrapper(wrapper, getattr(owner, name))
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__dict__["_torchdynamo_disable"] = True  # torch.compile does not trace into the original either.
    setattr(owner, name, wrapper)
    not_to_compile.append(wrapper)
    hide_from_dynamo()


def watch_group_method(process_group: type, name: str) -> None:
    original = getattr(process_group, name)

    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        sequence_before = None
        with ignore_errors:
            sequence_before = self._get_sequence_number_for_group() if has_gloo(self) else None
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if sequence_before is not None:
            with ignore_errors:
                note_call(name, self, sequence_before, work, args)
        return work

    replace_method(process_group, name, wrapper)


@functools.cache
def watch_waits() -> None:
    """Begin to watch Work.wait. This happens at the first transfer, so other jobs do not pay for the wrapper."""
    work_class = sys.modules["torch._C"]._distributed_c10d.Work
    original = work_class.wait

    def wrapper(self: object, *args: object, **kwargs: object) -> object:
        transfer = transfers_by_work.get(self) if type(self) is work_class else None
        if transfer is not None:
            transfer.thread_id = _thread.get_native_id()
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if transfer is not None:
                transfers_by_work.pop(self, None)

    replace_method(work_class, "wait", wrapper)


@functools.cache
def watch_transfers() -> None:
    """Watch the methods of ProcessGroup.

    The functions isend and irecv cannot be wrapped instead, because PyTorch compares them by identity.
    """
    for name in (*OPERATION_NAMES, "monitored_barrier"):
        watch_group_method(sys.modules["torch.distributed.distributed_c10d"].ProcessGroup, name)


# These functions get tensors, so torch.compile would try to compile them.
not_to_compile: list[Function] = [note_call, Transfer.__init__]


def hide_from_dynamo() -> None:
    """Keep torch.compile away from this module's functions, if the job has imported Dynamo."""
    with ignore_errors:
        for function in not_to_compile:
            sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)
