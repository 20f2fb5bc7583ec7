"""Finds the line of the user's code at which an exception was raised."""

from __future__ import annotations

import os
import sys

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
THIS_PACKAGE = os.path.dirname(__file__) + os.sep

# A Frame is a function's name, a file and a line.
Frame = tuple[str, str, int]


def frames_of(error: BaseException) -> list[Frame]:
    """List the frames of an exception's traceback, the outermost first."""
    cause = error.__cause__
    if type(cause).__name__ == "_RemoteTraceback":  # ProcessPoolExecutor passes a worker's traceback on as text.
        found = sys.modules["re"].findall(r'(?m)^  File "(.*)", line (\d+), in (.*)$', str(cause))
        return [(function, file, int(line)) for file, line, function in found]
    frames = []
    traceback = error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append((code.co_name, code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames


def is_users_code(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    is_hook = file.startswith(THIS_PACKAGE) or file.endswith("/_stepwatch_imports.py")
    return not is_installed and not is_hook and not file.startswith((STANDARD_LIBRARY, "<frozen"))


def where_raised(error: BaseException) -> str:
    """Describe the innermost frame of the user's code in an exception's traceback, or else the innermost frame."""
    frames = frames_of(error)
    candidates = [frame for frame in frames if is_users_code(frame[1])] or frames
    if not candidates:
        return ""
    function, file, line = candidates[-1]
    return f"{function} ({os.path.basename(file)}:{line})"
