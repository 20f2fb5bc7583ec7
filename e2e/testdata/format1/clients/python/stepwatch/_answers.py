"""What the supervisor may ask a process. It runs on the link's thread, and only reads."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

MAX_FRAMES = 512
MAX_PENDING = 64

# For the libraries that poll for a file lock: the attribute of `self` that has its path.
LOCK_PATHS = {"filelock": "lock_file", "file_baton": "lock_file_path"}
# The classes whose lock is the mere existence of that file.
MARKER_LOCKS = ("FileBaton", "SoftFileLock")


def describe(error: BaseException | None) -> str:
    return " ".join(f"{type(error).__name__}: {error}"[:900].split()) if error is not None else ""


def threads() -> Iterator[tuple[int, list[FrameType]]]:
    """Yield the kernel's id, or 0, and the frames of each thread but ours."""
    ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
    ids[threading.main_thread().ident] = os.getpid()
    frame: FrameType | None
    for ident, frame in sys._current_frames().items():
        frames: list[FrameType] = []
        while frame is not None and len(frames) < MAX_FRAMES:
            frames.append(frame)
            frame = frame.f_back
        if ident != _thread.get_ident():
            yield ids.get(ident) or 0, frames


def stacks() -> list[dict[str, Any]]:
    return [
        {
            "id": tid,
            "frames": [
                {"function": f.f_code.co_name, "file": f.f_code.co_filename, "line": f.f_lineno or 0} for f in frames
            ],
        }
        for tid, frames in threads()
    ]


def awaited_lock(frames: list[FrameType]) -> dict[str, object] | None:
    for frame in frames[:8]:
        for library, attribute in LOCK_PATHS.items():
            lock = frame.f_locals.get("self") if library in frame.f_code.co_filename else None
            if hasattr(lock, attribute):
                path = os.path.abspath(getattr(lock, attribute))
                marker = any(kind.__name__ in MARKER_LOCKS for kind in type(lock).__mro__)
                return {"path": path, "marker": marker, "inode": os.stat(path).st_ino}
    return None


def locks() -> list[dict[str, object]]:
    return [{"id": tid, "lock": lock} for tid, frames in threads() if (lock := awaited_lock(frames))]


def rendezvous() -> dict[str, int] | None:
    """Return the rank and world size with which the process is waiting to join, if it is."""
    for _, frames in threads():
        for frame in frames:
            if frame.f_code.co_name == "init_process_group":
                rank, world = frame.f_locals["rank"], frame.f_locals["world_size"]
                return {
                    "rank": rank if rank >= 0 else int(os.environ["RANK"]),
                    "world": world if world > 0 else int(os.environ["WORLD_SIZE"]),
                }
    return None


def joined() -> dict[str, int]:
    """Return, for each process group, the number of the last collective that this process issued."""
    groups = sys.modules["torch.distributed.distributed_c10d"]._world.pg_names
    numbers = {}
    for group, name in list(groups.items()):
        with contextlib.suppress(Exception):
            numbers[name] = group._get_sequence_number_for_group()
    return numbers


def flight_records() -> Iterator[dict[str, Any]]:
    """Read the unfinished entries of PyTorch's flight recorders. Either function may be missing."""
    native = sys.modules["torch._C"]._distributed_c10d
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if hasattr(native, name):
            yield json.loads(getattr(native, name)(True, True))


def pending() -> list[dict[str, Any]]:
    """List the oldest operations that have not finished."""
    return [
        {
            "group": entry["process_group"][0],
            "members": json.loads(record["pg_config"].get(entry["process_group"][0], {}).get("ranks") or "[]"),
            "operation": entry["profiling_name"].partition(":")[2],
            "number": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
            "p2p": entry["is_p2p"],
        }
        for record in flight_records()
        for entry in [entry for entry in record.get("entries", []) if not entry["retired"]][:MAX_PENDING]
    ]


def error() -> str:
    return describe(getattr(sys, "last_value", None))


def handling() -> str:
    """Describe the exception that the main thread is cleaning up after, as in a `finally` block."""
    if sys.version_info < (3, 10):
        return ""
    current: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    exception = current[1] if isinstance(current, tuple) else current
    return describe(exception) if isinstance(exception, Exception) else ""


TOPICS: dict[str, list[Callable[[], object]]] = {
    "stacks": [stacks],
    "pace": [joined],
    "state": [error, handling, locks, rendezvous, joined, pending],
}


def answer(topic: str) -> dict[str, object]:
    parts: dict[str, object] = {}
    for part in TOPICS.get(topic, []):
        with contextlib.suppress(Exception):
            parts[part.__name__] = part()
    return parts
