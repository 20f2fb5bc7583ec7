"""Tell stepwatch about a job's progress. Without a supervisor these calls do nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import SupportsInt

from ._link import STEP, link

__all__ = ["beat", "phase"]


def beat(step: SupportsInt | None = None) -> None:
    """Report a step. Any number but the last one is progress; without one, the count goes up by one.

    It only writes to memory: it never blocks and never raises.
    """
    try:
        if type(step) is int and step > link.step:  # the usual case, which takes a single store
            link.counters[STEP] = link.step = step  # type: ignore[index]
        else:
            link.beat(step)
    except Exception:
        pass


@contextlib.contextmanager
def phase(name: str, timeout: float | None = None) -> Iterator[None]:
    """Name a stretch of the job, such as an evaluation. Phases nest, and work as decorators too.

    While it lasts, `timeout` seconds take the place of --timeout; 0 allows any time.
    """
    entry = [name, timeout]
    link.phases.append(entry)
    link.publish_phase()
    try:
        yield
    finally:
        link.phases[:] = [other for other in link.phases if other is not entry]
        link.publish_phase()
