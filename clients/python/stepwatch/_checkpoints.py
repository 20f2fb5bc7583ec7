"""Notes what a process saves and loads through torch, torch.distributed.checkpoint and safetensors."""

from __future__ import annotations

import _thread
import json
import os
import sys
from types import ModuleType
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._page import SAVES
from ._steps import WARMUP_STEPS, counter
from ._wrap import Ending, call_after, call_around

# A longer path would not fit into a line of the protocol.
MAX_QUOTED_PATH = 4000


class State:
    saves_under_way = 0
    newest_load = 0


class ThreadState(_thread._local):
    # torch.distributed.checkpoint calls torch.save and torch.load for the parts of a checkpoint.
    in_distributed_call = False
    # torch.save has opened its file, and this callback reports the checkpoint once the data is written.
    report_save: Ending | None = None


this_thread = ThreadState()


def local_path(target: Any) -> str | None:
    """Return the absolute path of a file that is given by its name or as an open file, if it is a local one."""
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    if not isinstance(name, (str, os.PathLike)) or "://" in str(name):
        return None
    return os.path.abspath(name)


def metadata_path(storage: Any) -> str | None:
    """Return the file that a distributed checkpoint gets when it is complete."""
    folder = local_path(getattr(storage, "path", None))
    return folder and os.path.join(folder, ".metadata")


def begin_writing(*_args: object, **_kwargs: object) -> Ending:
    """Keep the counter of saves odd for as long as any thread is writing, which makes the supervisor delay a kill."""
    State.saves_under_way += 1
    link.count(SAVES, 1 + link.counters[SAVES] % 2)

    def end(_returned: bool) -> None:
        State.saves_under_way -= 1
        link.count(SAVES, 2 if State.saves_under_way else link.counters[SAVES] % 2)

    return end


def begin_save(path: str | None) -> Ending:
    """Return a callback that reports a checkpoint if the wrapped call succeeds. The path is None if unknown."""
    is_late = counter.steps > 1 or link.has_beaten_twice()
    is_new = is_late and path is not None and not os.path.exists(path)

    def end(returned: bool) -> None:
        if not returned:
            return
        if path is not None:
            link.say("saved file", "saved file")
        if is_new and len(json.dumps(path)) <= MAX_QUOTED_PATH:
            link.say("saved new", f"saved late {json.dumps(path)}")
        else:
            link.say(f"saved {is_late}", "saved late" if is_late else "saved early")

    return end


def begin_writing_and_report(report: Ending | None) -> Ending:
    end_writing = begin_writing()

    def end(returned: bool) -> None:
        end_writing(returned)
        if report is not None:
            report(returned)

    return end


def in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def note_load(path: str | None) -> None:
    """Report a load. The file's mtime lets the supervisor tell a new checkpoint from pretrained weights."""
    if counter.steps > WARMUP_STEPS or not link.opened or in_loader_worker():
        return
    counter.should_read_count = True
    link.say("loaded", "loaded")
    changed = 0
    if path is not None and counter.steps <= 1:
        with ignore_errors:
            changed = os.stat(path).st_mtime_ns
    if changed > 0:
        State.newest_load = max(State.newest_load, changed)
        link.say("loaded file", f"loaded file {State.newest_load}")
    else:
        link.say("loaded undated", "loaded undated")


def after_load_state_dict(*_args: object, **_kwargs: object) -> None:
    if counter.steps <= 1:
        link.say("loaded", "loaded")


def begin_distributed_call(then: Ending | None) -> Ending:
    this_thread.in_distributed_call = True

    def end(returned: bool) -> None:
        this_thread.in_distributed_call = False
        if then is not None:
            then(returned)

    return end


def watch_torch(serialization: ModuleType) -> None:
    # Only private functions are wrapped: the warnings of torch.save and torch.load must name the user's line.
    def after_open(target: object, mode: str) -> None:
        if this_thread.in_distributed_call:
            return
        if "r" in mode:
            note_load(local_path(target))
        elif local_path(target) is not None:  # Pickling a tensor writes the legacy format to memory.
            this_thread.report_save = begin_save(None)

    def before_open_writer(target: object) -> None:
        # A save to memory counts too, since Lightning and others then write that buffer out themselves.
        if not this_thread.in_distributed_call:
            this_thread.report_save = begin_save(local_path(target))

    def begin_data(*_args: object, **_kwargs: object) -> Ending:
        report = this_thread.report_save
        this_thread.report_save = None
        return begin_writing_and_report(report)

    call_after(serialization, "_open_file_like", after_open)
    call_around(serialization, "_open_zipfile_writer", before_open_writer)
    call_around(serialization, "_save", begin_data)
    call_around(serialization, "_legacy_save", begin_data)


def watch_distributed_saves(saver: ModuleType) -> None:
    def begin(state_dict: object, storage_writer: object, *_args: object, **_kwargs: object) -> Ending:
        return begin_distributed_call(begin_writing_and_report(begin_save(metadata_path(storage_writer))))

    call_around(saver, "_save_state_dict", begin)


def watch_saves_in_subprocess(executor: ModuleType) -> None:
    """The process that writes an asynchronous checkpoint makes no steps, so its parent must report the save."""
    call_around(executor._AsyncCheckpointProcess, "save", lambda *_args, **_kwargs: begin_save(None))


def watch_distributed_loads(loader: ModuleType) -> None:
    def begin(state_dict: object, storage_reader: object, *_args: object, **_kwargs: object) -> Ending:
        note_load(metadata_path(storage_reader))
        return begin_distributed_call(None)

    call_around(loader, "_load_state_dict", begin)


def watch_safetensors(safetensors: ModuleType) -> None:
    def on_open(_self: object, filename: object = None, *_args: object, **_kwargs: object) -> None:
        with ignore_errors:
            note_load(local_path(filename))

    def begin(_tensors: object = None, filename: object = None, *_args: object, **_kwargs: object) -> Ending | None:
        return begin_writing_and_report(begin_save(local_path(filename))) if link.opened else None

    # safe_open does all its work in __new__, so its __init__ is free for us to set. If setting __init__ fails, the
    # saves are not watched either: a job whose saves are seen and whose loads are not would seem never to resume.
    safetensors.safe_open.__init__ = on_open
    call_after(safetensors, "deserialize", lambda *_args, **_kwargs: note_load(None))
    call_around(safetensors, "serialize_file", begin)
    call_around(safetensors, "serialize", lambda *_args, **_kwargs: begin())
