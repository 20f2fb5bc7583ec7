"""Answers the supervisor's questions, which cover only what cannot be read from outside the process."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import json
import operator
import os
import sys
from types import FrameType
from typing import Any

from ._errors import ignore_errors

# An answer lists at most this many frames of each thread.
MAX_FRAMES = 128
# An answer lists at most this many unfinished operations of each flight recorder.
MAX_PENDING = 64
# An answer describes its process groups with at most this many ranges of ranks in all.
MAX_RANGES = 8192
# This is a constant of the CUDA driver.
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
    call = getattr(operator, "call")  # noqa: B009 (operator.call is new in 3.11)
    calls_if_enabled = {True: (gc.disable, sys._current_frames, gc.enable), False: (sys._current_frames,)}
    calls = itertools.chain.from_iterable(map(calls_if_enabled.__getitem__, map(call, [gc.isenabled])))
    frames.extend(filter(None, map(call, calls)))
    return frames[0]


def thread_stacks() -> list[dict[str, Any]]:
    """List the Python frames of the job's threads, by the kernel's id of each thread."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return []  # Only the GIL keeps another thread's frames from vanishing while they are read.
    threading = sys.modules.get("threading")
    if threading is None:  # Then the main thread, which is the oldest and so comes last, is the only one that is known.
        return [{"id": os.getpid(), "frames": describe_frames(next(reversed(current_frames().values())))}]
    native_ids = {ident: thread.native_id for ident, thread in threading._active.copy().items()}
    native_ids[threading.main_thread().ident] = os.getpid()
    return [
        {"id": native_ids[ident], "frames": describe_frames(frame)}
        for ident, frame in current_frames().items()
        if ident in native_ids
    ]


def describe_frames(frame: FrameType | None) -> list[dict[str, object]]:
    """List a frame and its callers, the innermost first."""
    frames: list[dict[str, object]] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        frames.append({"function": frame.f_code.co_name, "file": frame.f_code.co_filename, "line": frame.f_lineno or 0})
        frame = frame.f_back
    return frames


def last_collective_numbers() -> dict[str, int]:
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


@functools.lru_cache(maxsize=MAX_PENDING)
def rank_ranges(ranks_json: str) -> list[list[int]]:
    """Convert a JSON list of ranks to ascending ranges of the form [first, count, stride].

    The result is cached. In a very large job, converting at every look would make a hung rank seem to compute.
    """
    ranks = sorted(set(json.loads(ranks_json)))
    ranges = []
    start = 0
    while start < len(ranks):
        end = start + 1
        stride = ranks[end] - ranks[start] if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == stride:
            end += 1
        ranges.append([ranks[start], end - start, stride])
        start = end
    return ranges


def describe_operation(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert an entry of a flight recorder to the form that the supervisor reads."""
    return {
        "group": entry["process_group"][0],
        "operation": entry["profiling_name"].partition(":")[2],
        "number": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        "p2p": entry["is_p2p"],
    }


def read_flight_recorders() -> dict[str, object]:
    """Return the oldest unfinished operations in PyTorch's flight recorders, and the members of their groups."""
    c10d = sys.modules["torch._C"]._distributed_c10d
    tolerate_graph_capture()
    pending = []
    ranks_json_by_group = {}
    for dump_function in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if not hasattr(c10d, dump_function):
            continue
        dump = json.loads(getattr(c10d, dump_function)(True, True))  # Include collectives, and only active ones.
        unfinished = [entry for entry in dump.get("entries", []) if not entry["retired"]]
        for operation in map(describe_operation, unfinished[:MAX_PENDING]):
            pending.append(operation)
            group = operation["group"]
            ranks_json_by_group[group] = dump["pg_config"].get(group, {}).get("ranks") or "[]"
    return {**describe_groups(ranks_json_by_group), "pending": pending}


def describe_groups(ranks_json_by_group: dict[str, str]) -> dict[str, object]:
    """Return the members of each process group as ranges. A group that needs too many ranges is left out."""
    groups = {}
    ranges_left = MAX_RANGES
    for group, ranks_json in ranks_json_by_group.items():
        ranges = rank_ranges(ranks_json)
        if len(ranges) <= ranges_left:
            groups[group] = ranges
            ranges_left -= len(ranges)
    if len(groups) < len(ranks_json_by_group):
        return {"groups": groups, "too_long": True}
    return {"groups": groups}


def collect_answer(topic: str) -> dict[str, object]:
    """Return the parts of the answer to a topic, the most valuable part first. A part that fails is left out."""
    answer: dict[str, object] = {}
    if topic == "stacks":
        with ignore_errors:
            answer["stacks"] = thread_stacks()
    if topic in ("pace", "state"):
        with ignore_errors:
            answer["joined"] = last_collective_numbers()
    if topic == "state":
        with ignore_errors:
            answer.update(read_flight_recorders())
    return answer


def answer_json(topic: str, max_size: int) -> str:
    """Return the answer to a topic in at most max_size bytes. An answer that had to lose parts says so."""
    answer = collect_answer(topic)
    text = json.dumps(answer)
    while len(text) > max_size and answer:
        answer.popitem()
        text = json.dumps({**answer, "too_long": True})
    return text
