"""Answers the supervisor's questions, which cover only what it cannot read from outside the process."""

from __future__ import annotations

import ctypes
import gc
import itertools
import json
import operator
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._errors import ignore_errors

MAX_FRAMES = 128
MAX_PENDING = 64
CU_STREAM_CAPTURE_MODE_RELAXED = 2


def current_frames() -> dict[int, FrameType]:
    """Return sys._current_frames() without the deadlock that it has in Python 3.11.

    That version makes frame objects while it holds the interpreter's own lock. If making one starts a garbage
    collection, a finalizer can wait for the same lock. So the collector is off during the call.
    """
    if sys.version_info[:2] != (3, 11):
        return sys._current_frames()
    # The iterators below do this: if the collector is on, disable it, get the frames, and enable it again. They run no
    # bytecode between those calls, so no other thread can see or change the collector's state meanwhile.
    frames: list[dict[int, FrameType]] = []
    call = getattr(operator, "call")  # noqa: B009 (it is new in 3.11)
    calls_if_enabled = {True: (gc.disable, sys._current_frames, gc.enable), False: (sys._current_frames,)}
    calls = itertools.chain.from_iterable(map(calls_if_enabled.__getitem__, map(call, [gc.isenabled])))
    frames.extend(filter(None, map(call, calls)))
    return frames[0]


def stacks() -> list[dict[str, Any]]:
    """List the Python frames of the job's threads, by the kernel's id of each thread."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return []  # Only the GIL keeps another thread's frames from vanishing while they are read.
    threading = sys.modules.get("threading")
    if threading is None:
        return [{"id": os.getpid(), "frames": describe_frames(next(reversed(current_frames().values())))}]
    ids = {ident: thread.native_id for ident, thread in threading._active.copy().items()}
    ids[threading.main_thread().ident] = os.getpid()
    return [
        {"id": ids[ident], "frames": describe_frames(frame)}
        for ident, frame in current_frames().items()
        if ident in ids
    ]


def describe_frames(frame: FrameType | None) -> list[dict[str, object]]:
    frames: list[dict[str, object]] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        frames.append({"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": frame.f_lineno or 0})
        frame = frame.f_back
    return frames


def joined() -> dict[str, int]:
    """Return, for each process group, the number of the last collective that this process issued."""
    groups = sys.modules["torch.distributed.distributed_c10d"]._world.pg_names
    numbers = {}
    for group, name in groups.copy().items():
        with ignore_errors:
            numbers[name] = group._get_sequence_number_for_group()
    return numbers


def tolerate_graph_capture() -> None:
    """Keep this thread's CUDA calls from spoiling a graph that another thread is capturing.

    The flight recorder queries CUDA events, and by default such a query makes any capture in the process fail.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return
    cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(CU_STREAM_CAPTURE_MODE_RELAXED)))


def recorded() -> dict[str, Any]:
    """Return the oldest unfinished operations in PyTorch's flight recorders, and the members of their groups."""
    native = sys.modules["torch._C"]._distributed_c10d
    tolerate_graph_capture()
    pending = []
    members = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if not hasattr(native, name):
            continue
        record = json.loads(getattr(native, name)(True, True))
        unfinished = [entry for entry in record.get("entries", []) if not entry["retired"]]
        for entry in unfinished[:MAX_PENDING]:
            group = entry["process_group"][0]
            members[group] = json.loads(record["pg_config"].get(group, {}).get("ranks") or "[]")
            pending.append(
                {
                    "group": group,
                    "operation": entry["profiling_name"].partition(":")[2],
                    "number": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
                    "p2p": entry["is_p2p"],
                }
            )
    return {"pending": pending, "members": members}


TOPICS: dict[str, list[Callable[[], object]]] = {
    "stacks": [stacks],
    "pace": [joined],
    "state": [joined, recorded],
}


def answer(topic: str) -> dict[str, object]:
    parts: dict[str, object] = {}
    for part in TOPICS.get(topic, []):
        with ignore_errors:
            parts[part.__name__] = part()
    return parts
