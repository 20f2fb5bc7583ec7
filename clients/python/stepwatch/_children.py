"""Reports the children of multiprocessing that have failed. A Pool silently replaces such a child.

This process learns how a child has ended only when it asks. Until then the child is a zombie, whose status the
supervisor can read. So the children that this process has not yet waited for are listed too.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from . import _failures, _page
from ._attributes import watch_attribute, watch_method
from ._table import Table, cell

MAX_CHILDREN = 128
MAX_NAME_SIZE = 64

# Each row has the pid and the name of a child that this process has neither waited for nor terminated.
table = Table(_page.CHILDREN_OFFSET, _page.SIZE, MAX_CHILDREN)


def after_start(process: Any, popen: Any) -> None:
    popen._stepwatch_name = cell(process.name, MAX_NAME_SIZE)
    table.set(popen.pid, popen.pid, popen._stepwatch_name)


def before_signal(popen: Any, _send_signal: object) -> None:
    """Stop watching a child that this process terminates, unless that child has already ended by itself."""
    from multiprocessing.connection import wait

    if popen.returncode is None and not wait([popen.sentinel], 0):
        popen._stepwatch_is_terminated = True
        table.remove(popen.pid)


def after_exit(popen: Any, return_code: int) -> None:
    if return_code != 0 and not hasattr(popen, "_stepwatch_is_terminated"):
        _failures.report_child(popen.pid, getattr(popen, "_stepwatch_name", "Process"), return_code)
    table.remove(popen.pid)


def watch_children(popen_fork: ModuleType) -> None:
    """Watch the class Popen, from which those of the start methods spawn and forkserver are derived."""
    watch_attribute(sys.modules["multiprocessing.process"].BaseProcess, "_popen", on_write=after_start)
    watch_attribute(popen_fork.Popen, "returncode", on_write=after_exit)
    watch_method(popen_fork.Popen, "_send_signal", before_signal)
