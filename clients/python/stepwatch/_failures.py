"""Reports the threads and futures that have failed in a process that goes on, since it may wait for them for ever."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Hashable
from time import time_ns
from types import ModuleType
from typing import Any

from . import _page
from ._attributes import watch_attribute
from ._errors import MAX_DESCRIPTION_LENGTH, describe_exception
from ._locations import frames_of, where_raised
from ._table import Table, cell

MAX_FAILURES = 8
MAX_SUBJECT_SIZE = 100
MAX_LOCATION_SIZE = 200

# Each row has the time in Unix nanoseconds, the subject, the exception, its location, and a child's return code.
table = Table(_page.FAILURES_OFFSET, _page.CHILDREN_OFFSET, MAX_FAILURES)


def report_exception(subject: str, error: BaseException) -> Hashable:
    """Add a failure to the table, and return its key. A failure that repeats itself takes only one row."""
    cells = (
        cell(subject, MAX_SUBJECT_SIZE),
        cell(describe_exception(error), MAX_DESCRIPTION_LENGTH),
        cell(where_raised(error), MAX_LOCATION_SIZE),
    )
    table.set(cells, time_ns(), *cells, "")
    return cells


def report_child(pid: int, name: str, return_code: int) -> None:
    table.set(pid, time_ns(), cell(f"child {pid} ({name})", MAX_SUBJECT_SIZE), "", "", return_code)


def before_thread_excepthook(thread: Any, _invoke_excepthook: object) -> None:
    error = sys.exc_info()[1]
    if error is not None and not isinstance(error, SystemExit) and thread.ident == _thread.get_ident():
        report_exception(f"thread {thread.name}", error)


def watch_threads(threading: ModuleType) -> None:
    """Watch the attribute through which a thread calls threading.excepthook, since the job may replace that hook."""
    watch_attribute(threading.Thread, "_invoke_excepthook", on_read=before_thread_excepthook)


def after_future_fails(future: Any, error: BaseException) -> None:
    functions = [function for function, file, _line in frames_of(error) if "/concurrent/futures/" not in file]
    subject = f"future {functions[0]}" if functions else "future"
    future._stepwatch_failure = report_exception(subject, error)


def after_exception_is_retrieved(future: Any, _error: BaseException) -> None:
    table.remove(future.__dict__.pop("_stepwatch_failure", None))


def watch_futures(futures: ModuleType) -> None:
    """Report the exception of a concurrent.futures.Future until the job has called result() or exception()."""
    watch_attribute(futures.Future, "_exception", on_read=after_exception_is_retrieved, on_write=after_future_fails)
