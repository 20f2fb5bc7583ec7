"""Holds up the end of a job for as long as its ranks are needed for a checkpoint.

When one rank fails, torchrun ends the others within 0.1 s, and it kills whichever of them is still saving 30 s later.
So the failed rank waits before it exits, and torchrun waits before it signals. The supervisor says when each may go on.
"""

from __future__ import annotations

import os
import signal
import time
from types import ModuleType
from typing import Any

from ._errors import ignore_errors
from ._link import link
from ._wrap import call_around

# This file lies beside the socket. It exists once a rank has offered a rescue, or the job has been asked to save.
JOURNAL_NAME = "rescue-journal"
POLL_INTERVAL = 0.01


class Holds:
    # count numbers this process's holds, and released is the number of the last hold that the supervisor has ended.
    count = 0
    released = 0


def journal_path() -> str:
    return os.path.join(os.path.dirname(link.socket_path), JOURNAL_NAME)


def allow_holds() -> None:
    """Tell the other processes on this node to wait after a failure, because a rank may be able to save."""
    open(journal_path(), "a").close()


def hold(reason: str) -> None:
    """Wait until the supervisor lets this process go on, or has removed its socket."""
    link.open(at_once=True)
    link.start_answering()
    if link.responder is None:
        return
    Holds.count += 1
    link.set_status("hold", f"hold {Holds.count} {reason}")
    try:
        while Holds.released < Holds.count and os.path.exists(link.socket_path):
            time.sleep(POLL_INTERVAL)
    finally:
        link.set_status("hold", "hold")


def release() -> None:
    Holds.released = Holds.count


def hold_after_failure() -> None:
    if os.path.exists(journal_path()):
        hold("failure")


def watch_torchrun(api: ModuleType) -> None:
    """Make torchrun wait before it ends the ranks that have survived a failure, and before it kills a rank."""
    if os.environ.get("STEPWATCH_RESTARTS") == "off":
        return

    def before_closing(context: Any, *_args: object, **_kwargs: object) -> None:
        has_live_ranks = any(handler.proc.poll() is None for handler in context.subprocess_handlers.values())
        if context._failures and has_live_ranks:
            hold_after_failure()

    def before_signal(_handler: object, death_sig: int | None = None) -> None:
        if death_sig == signal.SIGKILL:
            hold("kill")

    with ignore_errors:
        call_around(api.SubprocessContext, "_close", before_closing)
    with ignore_errors:
        call_around(api.SubprocessHandler, "close", before_signal)
