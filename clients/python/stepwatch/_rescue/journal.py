"""Makes all that a rescue does to files undoable, so that a rescue which fails or is killed costs no checkpoint.

Before the rescue's thread overwrites or removes a file, the file gets a second name, and the journal gets a line. The
supervisor undoes the lines of a journal that lacks the final line "done". docs/protocol.md describes the format.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from .._errors import ignore_errors
from .._wrap import Function
from .no_collectives import replaced_in_this_thread

# For each audit event that creates a name, this has the index of that name among the event's arguments. The descriptor
# of the folder to which the name is relative comes last.
CREATING_EVENTS = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1}
HIDDEN_PREFIX = ".stepwatch-"


class Journal:
    def __init__(self, path: str) -> None:
        self.path = path
        # watched_thread is the rescue's thread, except while that thread does the journal's own work.
        self.watched_thread: int | None = None
        self.backups: list[str] = []
        # written has the paths that the rescue has written, in order.
        self.written: list[str] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record what this thread does to files in a block."""
        with open(self.path, "w"):
            pass
        sys.addaudithook(self.audit)
        with contextlib.ExitStack() as stack:
            # These two libraries open their files in native code, which raises no audit event.
            serialization = sys.modules.get("torch.serialization")
            if serialization is not None:
                open_writer = make_atomic_writer(serialization._open_zipfile_writer, self)
                stack.enter_context(replaced_in_this_thread(serialization, "_open_zipfile_writer", open_writer))
            for module in filter(None, map(sys.modules.get, ("safetensors.torch", "safetensors.numpy"))):
                if hasattr(module, "serialize_file"):
                    serialize_file = self.make_recorded_serializer(module.serialize_file)
                    stack.enter_context(replaced_in_this_thread(module, "serialize_file", serialize_file))
            self.watched_thread = _thread.get_ident()
            try:
                yield
            finally:
                self.watched_thread = None

    def make_recorded_serializer(self, original: Function) -> Function:
        def serialize_file(data: object, filename: str, *args: object, **kwargs: object) -> object:
            self.audit("open", (filename, "w", os.O_WRONLY | os.O_TRUNC))
            return original(data, filename, *args, **kwargs)

        return serialize_file

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Prepare for an operation that is about to happen. An exception here keeps the operation from happening."""
        if self.watched_thread != _thread.get_ident() or not event.startswith(("open", "os.", "shutil.")):
            return
        self.watched_thread = None
        try:
            if event == "open" and not isinstance(arguments[0], int):
                self.before_open(os.path.realpath(os.fsdecode(arguments[0])), arguments[2])
            elif event == "os.remove":
                self.back_up(absolute(*arguments))
            elif event == "os.rename":
                self.before_rename(absolute(arguments[0], arguments[2]), absolute(arguments[1], arguments[3]))
            elif event == "shutil.rmtree":
                self.before_removing_folder(absolute(*arguments))
            elif event == "os.rmdir" and self.holds_only_backups(absolute(*arguments)):
                self.before_removing_folder(absolute(*arguments))
            elif event in CREATING_EVENTS:
                self.before_creating(absolute(arguments[CREATING_EVENTS[event]], arguments[-1]))
        finally:
            self.watched_thread = _thread.get_ident()

    def before_open(self, path: str, flags: int) -> None:
        # A file that is only appended to is a log.
        if flags & os.O_ACCMODE == os.O_RDONLY or flags & os.O_APPEND or "__pycache__" in path:
            return
        self.before_creating(path)
        if not os.path.isfile(path) or flags & os.O_EXCL:
            return
        self.written.append(path)
        backup = self.back_up(path)
        os.remove(path)  # The write must go to a new file, and not to the one that the backup names too.
        if flags & os.O_TRUNC:
            open(path, "wb").close()
            shutil.copymode(backup, path)
        else:
            shutil.copy2(backup, path)

    def before_creating(self, path: str) -> None:
        if not os.path.lexists(path):
            self.append({"action": "created", "path": path})
            self.written.append(path)

    def before_rename(self, source: str, target: str) -> None:
        if not os.path.lexists(source) or source == target:
            return
        self.back_up(target)
        self.append({"action": "renamed", "path": source, "to": target})
        self.written.append(target)

    def before_removing_folder(self, path: str) -> None:
        if not os.path.isdir(path) or os.path.islink(path):
            return
        try:
            os.rename(path, self.record_backup(path, os.getcwd()))
        except OSError:
            os.rename(path, self.record_backup(path, os.path.dirname(path)))
        os.mkdir(path)  # The caller removes this empty folder instead.

    def holds_only_backups(self, folder: str) -> bool:
        """Return whether a folder would be empty if the journal had not kept the files that were removed from it."""
        return os.path.isdir(folder) and all(os.path.join(folder, name) in self.backups for name in os.listdir(folder))

    def back_up(self, path: str) -> str:
        """Give a file a second name, and return that name. Return "" if there is no such file.

        A function that prunes its checkpoints lists their folder, so the working directory is tried first.
        """
        if not os.path.isfile(path) and not os.path.islink(path):
            return ""
        for folder in (os.getcwd(), os.path.dirname(path)):
            backup = self.record_backup(path, folder)
            with contextlib.suppress(OSError):
                os.link(path, backup, follow_symlinks=False)
                return backup
        # Some file systems have no hard links. A backup must never be seen half written.
        shutil.copy2(path, backup + ".new", follow_symlinks=False)
        os.rename(backup + ".new", backup)
        return backup

    def record_backup(self, path: str, folder: str) -> str:
        backup = hidden_name_in(folder, "kept")
        self.append({"action": "kept", "path": path, "to": backup})
        self.backups.append(backup)
        return backup

    def append(self, entry: dict[str, str]) -> None:
        with open(self.path, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def existing_paths(self) -> list[str]:
        """Return the paths that the rescue has written and left."""
        existing = filter(os.path.exists, dict.fromkeys(self.written))
        return [path for path in existing if not os.path.basename(path).startswith(HIDDEN_PREFIX)]

    def existing_files(self) -> set[str]:
        """Return the files among existing_paths, and those in the folders among them."""
        paths = self.existing_paths()
        inner = [os.path.join(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names]
        return set(filter(os.path.isfile, paths + inner))

    def commit(self) -> None:
        """Flush the new files to their disks, and then let go of what the rescue has overwritten or removed."""
        for file in self.existing_files():
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
        self.append({"action": "done"})
        for backup in self.backups:
            with ignore_errors:
                if os.path.isdir(backup) and not os.path.islink(backup):
                    shutil.rmtree(backup)
                else:
                    os.remove(backup)


def absolute(path: Any, folder_descriptor: int | None = None) -> str:
    """Return the absolute path of a name from an audit event, without following a link of that name."""
    name = os.fsdecode(path)
    if folder_descriptor is not None and folder_descriptor >= 0:
        name = os.path.join(os.readlink(f"/proc/self/fd/{folder_descriptor}"), name)
    folder, last = os.path.split(os.path.abspath(name))
    return os.path.join(os.path.realpath(folder), last)


def hidden_name_in(folder: str, purpose: str) -> str:
    """Return an unused path in a folder, which no pattern for checkpoints matches."""
    return os.path.join(folder, f"{HIDDEN_PREFIX}{purpose}-{os.urandom(6).hex()}")


def make_atomic_writer(open_writer: Function, journal: Journal) -> Function:
    """Make torch.save write under a temporary name. The old file then survives even the death of the whole node."""

    @contextlib.contextmanager
    def open_atomic_writer(target: object) -> Iterator[object]:
        path = os.path.realpath(target) if isinstance(target, (str, os.PathLike)) else None
        if path is None or (os.path.exists(path) and not os.path.isfile(path)):
            with open_writer(target) as writer:
                yield writer
            return
        # PyTorch names its archive by the part before the last dot, which must not be empty.
        temporary = hidden_name_in(os.path.dirname(path), "rescue") + ".tmp"
        journal.before_creating(temporary)
        with open_writer(temporary) as writer:
            yield writer
        os.replace(temporary, path)

    return open_atomic_writer
