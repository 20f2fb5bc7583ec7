"""Reports the asyncio tasks whose exceptions nobody has retrieved.

A callback on each task would change the task's description and its lifetime. So the hook only keeps weak references,
and checks the tasks whenever their event loop is about to sleep.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from . import _failures
from ._attributes import watch_method
from ._errors import hide_frame, ignore_errors
from ._wrap import Function

# At most this many tasks of a loop are watched, so that a check takes only some microseconds. Newer ones are left out.
MAX_WATCHED_TASKS = 128


class WatchedTasks:
    """Holds the tasks of one event loop."""

    def __init__(self) -> None:
        self.unfinished: list[Callable[[], Any]] = []
        # reported holds the tasks that are in the table of failures, each with the key of its row.
        self.reported: list[tuple[Callable[[], Any], Hashable]] = []

    def add(self, task: object) -> None:
        if len(self.unfinished) < MAX_WATCHED_TASKS:
            self.unfinished.append(weakref.ref(task))

    def check(self) -> None:
        """Report the tasks that have failed, and withdraw the reports of exceptions that have since been retrieved."""
        for reference, key in self.reported:
            task = reference()
            if task is None or not is_unretrieved(task):
                self.reported = [entry for entry in self.reported if entry[0] is not reference]
                _failures.table.remove(key)
        references = self.unfinished
        self.unfinished = []
        for reference in references:
            task = reference()
            if task is None:
                continue
            if not task.done():
                self.unfinished.append(reference)
            elif is_unretrieved(task):
                self.reported = [*self.reported[-_failures.MAX_FAILURES :], (reference, report_task(task))]

    def report_destroyed(self, task: Any) -> None:
        """Report a task for good, since nobody can retrieve its exception any more."""
        key = report_task(task)
        self.reported = [entry for entry in self.reported if entry[1] != key]


def is_unretrieved(task: Any) -> bool:
    return bool(task._log_traceback)


def report_task(task: Any) -> Hashable:
    """Report a task under the name that the job has given it, or else under the name of its coroutine."""
    name = task.get_name()
    if name.startswith("Task-"):
        name = getattr(task.get_coro(), "__name__", name)
    return _failures.report_exception(f"task {name}", task._exception)


def tasks_of(loop: Any) -> WatchedTasks:
    tasks: WatchedTasks = loop.__dict__.get("_stepwatch_tasks") or WatchedTasks()
    loop._stepwatch_tasks = tasks
    return tasks


def before_turn(loop: Any, _run_once: object) -> None:
    if not loop._ready:
        tasks_of(loop).check()


def watching_create_task(create_task: Function) -> Function:
    @functools.wraps(create_task)
    def wrapper(loop: object, *args: object, **kwargs: object) -> object:
        try:
            task = create_task(loop, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        with ignore_errors:
            tasks_of(loop).add(task)
            if task._source_traceback and task._source_traceback[-1].filename == __file__:
                del task._source_traceback[-1]  # In debug mode, a task says where the job has created it.
        return task

    return wrapper


def watching_exception_handler(loop: object, call_exception_handler: Function) -> Function:
    def wrapper(context: dict[str, Any]) -> object:
        with ignore_errors:
            if context["message"] == "Task exception was never retrieved":
                tasks_of(loop).report_destroyed(context["future"])
        return call_exception_handler(context)

    return wrapper


def watch_tasks(base_events: ModuleType) -> None:
    loop_class = base_events.BaseEventLoop
    loop_class.create_task = watching_create_task(loop_class.create_task)
    watch_method(loop_class, "_run_once", before_turn)
    watch_method(loop_class, "call_exception_handler", watching_exception_handler)
