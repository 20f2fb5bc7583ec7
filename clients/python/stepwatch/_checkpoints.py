"""Reports what a process saves and loads through torch, torch.distributed.checkpoint and safetensors.

The supervisor delays a kill while a checkpoint is being written, and names one that is left half written. From the
saves and the loads it also works out whether a restart would resume, or would start over.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._page import SAVES
from ._steps import MAX_WARMUP_STEPS, step_counter
from ._wrap import OnFinish, call_after, call_around

# A longer path would not fit into a line of the protocol.
MAX_QUOTED_PATH_SIZE = 4000

# unfinished_paths has the checkpoints that are being written, the outermost first.
unfinished_paths: list[str] = []


class ProcessState:
    saves_under_way = 0
    finished_saves = 0
    # newest_load_mtime is the modification time of the newest file that was loaded, in Unix nanoseconds.
    newest_load_mtime = 0


class ThreadState(_thread._local):
    # torch.distributed.checkpoint calls torch.save and torch.load for the parts of a checkpoint. Those inner calls are
    # not reported, and in_distributed_call is set while they can happen.
    in_distributed_call = False
    # in_rescue is set while a rescue saves. The rescuer reports that checkpoint, so this module does not.
    in_rescue = False
    # report_save is set when torch.save has opened its file, and is called once the data has been written.
    report_save: OnFinish | None = None
    opened_path: str | None = None


this_thread = ThreadState()


def local_path(target: Any) -> str | None:
    """Return the absolute path of a file that is given by name or as an open file, or None if it is no local file."""
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    if not isinstance(name, (str, os.PathLike)) or "://" in str(name):
        return None
    return os.path.abspath(name)


def metadata_path(storage: Any) -> str | None:
    """Return the path of the file that a distributed checkpoint gets when the checkpoint is complete."""
    folder = local_path(getattr(storage, "path", None))
    return folder and os.path.join(folder, ".metadata")


@contextlib.contextmanager
def without_reports() -> Iterator[None]:
    """Report none of the saves that this thread makes in a block."""
    this_thread.in_rescue = True
    try:
        yield
    finally:
        this_thread.in_rescue = False


def report_write_started(path: str | None) -> OnFinish:
    """Tell the supervisor that a file or a folder is being written, until the result is called."""
    if path is None or this_thread.in_rescue or in_loader_worker() or len(json.dumps(path)) > MAX_QUOTED_PATH_SIZE:
        return lambda _succeeded: None
    unfinished_paths.append(path)
    link.set_status("writing", f"writing {json.dumps(unfinished_paths[0])}")

    def finish(succeeded: bool) -> None:
        unfinished_paths.remove(path)
        link.set_status("saved path", f"{'wrote' if succeeded else 'write-failed'} {json.dumps(path)}")
        link.set_status("writing", f"writing {json.dumps(unfinished_paths[0])}" if unfinished_paths else "writing")

    return finish


def prepare_save_report(path: str | None) -> OnFinish:
    """Return a callback that reports a checkpoint if the save succeeds. The path is None if it is not known.

    This function must run before the file is created, since it checks whether the path is new.
    """
    is_late = step_counter.steps > 1 or link.is_past_first_beat()
    is_new = is_late and path is not None and not os.path.exists(path)

    def report_save(succeeded: bool) -> None:
        if not succeeded:
            return
        ProcessState.finished_saves += 1
        link.set_status("saved steps", f"saved-after {step_counter.steps} {ProcessState.finished_saves}")
        if path is not None:
            link.set_status("saved file", "saved file")
        if is_new and len(json.dumps(path)) <= MAX_QUOTED_PATH_SIZE:
            link.set_status("saved new", f"saved late {json.dumps(path)}")
        else:
            line = "saved late" if is_late else "saved early"
            link.set_status(line, line)

    return report_save


def begin_writing(report_save: OnFinish | None, path: str | None) -> OnFinish:
    """Note that this thread writes a checkpoint, until the result is called. The result also calls `report_save`.

    The counter SAVES changes at each start and each end, and is odd for as long as any thread is writing.
    """
    if this_thread.in_rescue:
        return lambda _succeeded: None
    report_write_ended = report_write_started(path)
    ProcessState.saves_under_way += 1
    link.add_to_counter(SAVES, 1 + link.counters[SAVES] % 2)

    def finish_writing(succeeded: bool) -> None:
        ProcessState.saves_under_way -= 1
        link.add_to_counter(SAVES, 2 if ProcessState.saves_under_way else link.counters[SAVES] % 2)
        report_write_ended(succeeded)
        if report_save is not None:
            report_save(succeeded)

    return finish_writing


def in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def report_load(path: str | None) -> None:
    """Report a load. The file's modification time lets the supervisor tell a checkpoint from pretrained weights."""
    if step_counter.steps > MAX_WARMUP_STEPS or not link.is_open or in_loader_worker():
        return
    step_counter.should_read_stored_step = True
    link.set_status("loaded", "loaded")
    mtime = 0
    if path is not None and step_counter.steps <= 1:
        with ignore_errors:
            mtime = os.stat(path).st_mtime_ns
    if mtime > 0:
        ProcessState.newest_load_mtime = max(ProcessState.newest_load_mtime, mtime)
        link.set_status("loaded file", f"loaded file {ProcessState.newest_load_mtime}")
    else:
        link.set_status("loaded undated", "loaded undated")


def after_load_state_dict(*_args: object, **_kwargs: object) -> None:
    if step_counter.steps <= 1:
        link.set_status("loaded", "loaded")


def begin_distributed_call(on_finish: OnFinish | None) -> OnFinish:
    """Ignore this thread's torch.save and torch.load until the result is called. The result also calls `on_finish`."""
    this_thread.in_distributed_call = True

    def finish_distributed_call(succeeded: bool) -> None:
        this_thread.in_distributed_call = False
        if on_finish is not None:
            on_finish(succeeded)

    return finish_distributed_call


def watch_serialization(serialization: ModuleType) -> None:
    """Watch torch.save and torch.load.

    Only their private helpers are wrapped, because the warnings of torch.save and torch.load must name the user's line.
    """

    def after_open(target: object, mode: str) -> None:
        if this_thread.in_distributed_call:
            return
        if "r" in mode:
            report_load(local_path(target))
        elif local_path(target) is not None:  # Pickling a tensor writes the legacy format to memory.
            this_thread.report_save = prepare_save_report(None)
            this_thread.opened_path = local_path(target)

    def before_open_zip_writer(target: object) -> None:
        # A save to memory counts too, since Lightning and others then write that buffer out themselves.
        if not this_thread.in_distributed_call:
            this_thread.report_save = prepare_save_report(local_path(target))
            this_thread.opened_path = local_path(target)

    def before_writing_data(*_args: object, **_kwargs: object) -> OnFinish:
        report_save = this_thread.report_save
        this_thread.report_save = None
        return begin_writing(report_save, this_thread.opened_path if report_save else None)

    call_after(serialization, "_open_file_like", after_open)
    call_around(serialization, "_open_zipfile_writer", before_open_zip_writer)
    call_around(serialization, "_save", before_writing_data)
    call_around(serialization, "_legacy_save", before_writing_data)


def watch_distributed_saves(saver: ModuleType) -> None:
    # The parameters have PyTorch's names, since PyTorch passes them by keyword.
    def before_save(state_dict: object, storage_writer: object, *_args: object, **_kwargs: object) -> OnFinish:
        folder = local_path(getattr(storage_writer, "path", None))
        report_save = prepare_save_report(metadata_path(storage_writer))
        return begin_distributed_call(begin_writing(report_save, folder))

    call_around(saver, "_save_state_dict", before_save)


def watch_saves_in_subprocess(executor: ModuleType) -> None:
    """Report an asynchronous checkpoint from the parent, because the subprocess that writes it makes no steps."""
    call_around(executor._AsyncCheckpointProcess, "save", lambda *_args, **_kwargs: prepare_save_report(None))


def watch_distributed_loads(loader: ModuleType) -> None:
    def before_load(state_dict: object, storage_reader: object, *_args: object, **_kwargs: object) -> OnFinish:
        report_load(metadata_path(storage_reader))
        return begin_distributed_call(None)

    call_around(loader, "_load_state_dict", before_load)


def watch_safetensors(safetensors: ModuleType) -> None:
    def on_open(_self: object, filename: object = None, *_args: object, **_kwargs: object) -> None:
        with ignore_errors:
            report_load(local_path(filename))

    def before_save(
        _data: object = None, filename: object = None, *_args: object, **_kwargs: object
    ) -> OnFinish | None:
        if not link.is_open:
            return None
        return begin_writing(prepare_save_report(local_path(filename)), local_path(filename))

    # safe_open does all its work in __new__, so the hook is free to set __init__. If setting __init__ fails, the saves
    # are not watched either: a job whose saves are seen and whose loads are not would seem never to resume.
    safetensors.safe_open.__init__ = on_open
    call_after(safetensors, "deserialize", lambda *_args, **_kwargs: report_load(None))
    call_around(safetensors, "serialize_file", before_save)
    call_around(safetensors, "serialize", lambda *_args, **_kwargs: before_save())
