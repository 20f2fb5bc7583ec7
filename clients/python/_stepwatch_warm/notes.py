"""Exchanges a few facts with stepwatch, through files beside the folder of the recordings.

supervisor/node/warmstart.go has the same file names.
"""

from __future__ import annotations

import contextlib
import os


def leave_note(folder: str, text: str) -> None:
    """Say why a process could not use the standby as it is. stepwatch prints and records the note."""
    with contextlib.suppress(OSError), open(folder + ".notes", "ab", buffering=0) as file:
        file.write(os.fsencode(" ".join(text.split()) + "\n"))


def mark_outdated(folder: str) -> None:
    """Say that a new standby would fit the job better. The next attempt then starts cold, and records again."""
    with contextlib.suppress(OSError):
        os.close(os.open(folder + ".outdated", os.O_WRONLY | os.O_CREAT, 0o600))


def job_has_stepped(folder: str) -> bool:
    """Return whether stepwatch has seen a step of this attempt on this node, from any process or in the output."""
    return os.path.exists(folder + ".stepped")
